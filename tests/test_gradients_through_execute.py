"""`execute` has no backward pass, so a gradient that would need one is an error, and every other is whole."""

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, define, on_both_evaluators, run, sample
from torch.autograd import forward_ad

from nvfuser import DataType, FusionDefinition

NO_BACKWARD = "no backward pass"


def writer(body, count=1):
    """Writes `body` of its inputs to the first."""
    with FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1]) for _ in range(count)]
        fd.add_output(body(*inputs), alias_input=inputs[0])
    return fd


@on_both_evaluators
def test_a_loss_with_a_second_path_gets_an_error(evaluate):
    x = sample(8).requires_grad_()
    for result in evaluate(lambda ops, x: [ops.mul(x, 3.0), ops.slice(x, [0], [4])], [x]):
        with pytest.raises(RuntimeError, match=NO_BACKWARD):
            torch.autograd.grad(result.sum().to(DEVICE) + x.sum(), x)


@pytest.mark.parametrize("options", [{}, {"profile": True}, {"_disable_options": ["fma"]}], ids=str)
def test_every_way_to_call_is_guarded_when_warm_too(options):
    x = sample(8)
    fd = define(lambda ops, x: ops.neg(x), [x])
    assert not fd.execute([x], **options)[0].requires_grad
    (result,) = fd.execute([[x.requires_grad_()]], **options)
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        result.sum().backward()
    with torch.no_grad():
        assert not fd.execute([x], **options)[0].requires_grad


def test_results_that_no_gradient_reaches_are_plain():
    x, y = sample(8).requires_grad_(), sample(8)
    mask, other, same = run(lambda ops, x, y: (ops.cast(ops.gt(x, 0), DataType.Float), ops.neg(y), x), [x, y])
    ((mask + other) * same).sum().backward()
    assert_close(x.grad, (x > 0).float() - y)


@pytest.mark.parametrize("part", [slice(None), slice(2, 6)], ids=["whole", "view"])
def test_a_written_input_loses_its_old_history(part):
    x = sample(8).requires_grad_()
    hidden = x * 2
    writer(lambda t: t * 3).execute([hidden if part == slice(None) else hidden[part]])
    assert_close(hidden[part], 6 * x[part])
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        (hidden + x).sum().backward()


def test_a_buffer_written_from_a_parameter_needs_its_gradient():
    buffer, x = sample(8), sample(8).requires_grad_()
    writer(lambda t, x: t + x, 2).execute([buffer, x])
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        (buffer + x).sum().backward()


def test_an_optimiser_may_write_a_parameter_but_not_from_another():
    weight, gradient = torch.nn.Parameter(sample(8)), sample(8)
    expected, step = weight.detach() - gradient, writer(lambda p, g: p - g, 2)
    step.execute([weight, gradient])
    assert weight.is_leaf
    with pytest.raises(RuntimeError, match=r"input 0 is a leaf .* written from input 1"):
        step.execute([weight, gradient.requires_grad_()])
    assert_equal(weight, expected)


def made_under(mode, make):
    with mode():
        return make()


@pytest.mark.parametrize(
    "make",
    [
        lambda: sample(2, 8).unbind()[0],
        lambda: (sample(16).requires_grad_() * 2).chunk(2)[1][:],
        lambda: made_under(torch.no_grad, lambda: sample(2, 8)[0]),
        lambda: made_under(torch.inference_mode, lambda: sample(8)),
    ],
    ids=["unbind", "chunk", "no_grad", "inference"],
)
def test_a_write_that_autograd_cannot_record_is_refused_before_it_is_made(make):
    target = make()
    old = target.detach().clone()
    with pytest.raises(RuntimeError, match=r"input 0 .*(does not let change|inference mode)"):
        writer(lambda t, x: t + x, 2).execute([target, sample(8).requires_grad_()])
    assert_equal(target.detach(), old)


def test_a_source_may_be_one_of_several_views_of_what_is_written():
    x = sample(2, 8).requires_grad_()
    hidden = x * 2
    writer(lambda t, other: t + other, 2).execute([hidden[0], hidden.unbind()[1]])
    assert_close(hidden[0], 2 * x.sum(0))
    with pytest.raises(RuntimeError, match=NO_BACKWARD):
        hidden.sum().backward()


def test_running_statistics_get_no_history():
    x, mean, variance = sample(4, 3).requires_grad_(), sample(3), sample(3).abs()
    run(lambda ops, x, m, v: ops.batch_norm(x, None, None, m, v, 0.1, 1e-5, True)[0], [x, mean, variance])
    assert not mean.requires_grad
    assert not variance.requires_grad


def test_a_forward_mode_tangent_is_refused():
    x = sample(8)
    fd = define(lambda ops, x: ops.neg(x), [x])
    with forward_ad.dual_level():
        assert_equal(fd.execute([x]), -x)
        with pytest.raises(RuntimeError, match="input 0 has a forward-mode tangent"):
            fd.execute([forward_ad.make_dual(x, x)])
