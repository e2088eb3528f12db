"""In-place outputs: every read sees the inputs as they were before the call."""

import os
from unittest import mock

import pytest
import torch
from support import DEVICE, as_list, assert_close, assert_equal, execute, sample, shrunken_target

from nvfuser import DataType, FusionDefinition


def define_updates(body, inputs, *, returns=None, **options):
    """`body` gives the new value of each input in turn, or None. `returns` gives outputs from inputs and new values."""
    with FusionDefinition() as fd:
        for name, value in options.items():
            setattr(fd._options, name, value)
        handles = [fd.from_pytorch(each) for each in inputs]
        values = as_list(body(fd.ops, *handles))
        for value, target in zip(values, handles, strict=False):
            if value is not None:
                fd.add_output(value, alias_input=target)
        for output in as_list(returns(fd.ops, *handles, *values)) if returns else []:
            fd.add_output(output)
    return fd


def update(body, inputs, *, kernels=None, **options):
    return execute(define_updates(body, inputs, **options), inputs, kernels=kernels)


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return sample(*shape, dtype=torch.int32).float()


def negated(ops, x, *_):
    return ops.neg(x)


def test_a_pointwise_update_is_one_kernel_and_returns_nothing():
    x, y = sample(33, 20), sample(20)
    expected = x + y
    assert update(lambda ops, x, y: ops.add(x, y), [x, y], kernels=1) == []
    assert_equal(x, expected)


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("sm_count", [1, 8])
def test_a_normalization_is_written_directly(axis, sm_count):
    x = whole_numbers(3, 3000) if axis else whole_numbers(3000, 3)
    expected = x - x.sum(axis, keepdim=True)
    target = shrunken_target(sm_count=sm_count, cluster_size=1, threads_per_block=64, threads_per_sm=64)
    update(lambda ops, x: ops.sub(x, ops.sum(x, [axis], keepdim=True)), [x], kernels=1, target=target)
    assert_equal(x, expected)


def test_an_optimizer_step_writes_two_inputs_in_one_kernel():
    weight, velocity, gradient = sample(500), sample(500), sample(500)
    expected = [weight - (velocity * 0.5 + gradient), velocity * 0.5 + gradient]

    def step(ops, weight, velocity, gradient):
        velocity = ops.add(ops.mul(velocity, 0.5), gradient)
        return [ops.sub(weight, velocity), velocity]

    update(step, [weight, velocity, gradient], kernels=1)
    assert_equal([weight, velocity], expected)


def test_a_read_in_an_earlier_kernel_needs_no_temporary():
    x = sample(40, 40)
    expected = x - x.t()
    update(lambda ops, x: ops.add(x, ops.segment_set(ops.neg(ops.permute(x, [1, 0])))), [x], kernels=2)
    assert_equal(x, expected)


READS_ELSEWHERE = {
    "transpose": (lambda ops, x: ops.permute(x, [1, 0]), lambda x: x.t()),
    "shift": (lambda ops, x: ops.pad(x, [1, -1]), lambda x: torch.constant_pad_nd(x, [1, -1])),
    "first_row": (lambda ops, x: ops.sub(x, ops.select(x, 0, 0)), lambda x: x - x[0]),
    "reversal": (lambda ops, x: ops.index_select(x, ops.iota(70, 69, -1), 0), lambda x: x.flip(0)),
}


@pytest.mark.parametrize(("body", "reference"), READS_ELSEWHERE.values(), ids=READS_ELSEWHERE)
def test_a_read_at_another_index_goes_through_a_temporary(body, reference):
    x = sample(70, 70)
    expected = reference(x.clone())
    update(body, [x], kernels=2)
    assert_equal(x, expected)


def test_a_library_call_can_be_written_into_its_own_operand():
    x = whole_numbers(9, 9)
    expected = x @ x
    define_updates(lambda ops, x: ops.matmul(x, x), [x]).execute([x])
    assert_equal(x, expected)


def test_a_running_total_is_read_by_its_row_and_then_written():
    total, x = whole_numbers(5, 1), whole_numbers(5, 700)
    expected = (x + total).sum(1, keepdim=True)
    update(lambda ops, total, x: ops.sum(ops.add(x, total), [1], keepdim=True), [total, x])
    assert_equal(total, expected)


def test_two_inputs_can_be_swapped():
    x, y = sample(300), sample(300)
    expected = [y.clone(), x.clone()]
    update(lambda ops, x, y: [ops.set(y), ops.set(x)], [x, y])
    assert_equal([x, y], expected)


def test_a_later_kernel_reads_the_old_values():
    x = whole_numbers(20, 30)
    old = x.clone()
    outputs = update(negated, [x], returns=lambda ops, x, new: ops.mul(x, ops.segment_set(ops.sum(new))))
    assert_equal([x, *outputs], [-old, old * -old.sum()])


def test_only_the_elements_of_a_strided_target_change():
    whole = sample(12, 21)
    expected = whole.clone()
    expected[1::2, 3:19].neg_()
    update(negated, [whole[1::2, 3:19].t()], kernels=1)
    assert_equal(whole, expected)


def test_an_empty_target_needs_no_kernel():
    assert update(negated, [sample(0, 4)], kernels=0) == []


def test_a_returned_update_shares_its_target():
    x = sample(50)
    expected = -x
    (output,) = update(negated, [x], returns=lambda ops, x, new: new, kernels=1)
    assert output.data_ptr() == x.data_ptr()
    assert_equal(output, expected)


def test_a_returned_view_of_a_target_is_a_copy_of_the_old_values():
    x = sample(6, 10)
    old = x.clone()
    outputs = update(negated, [x], returns=lambda ops, x, new: ops.permute(x, [1, 0]))
    assert_equal([x, *outputs], [-old, old.t()])


@pytest.mark.parametrize("shift", [-4, -1, 0, 1, 4])
def test_an_argument_that_overlaps_the_target_is_read_first(shift):
    pool = sample(2100)
    x, y = pool[8:2008], pool[8 + shift : 2008 + shift]
    expected = [x + y, y.clone()]
    outputs = update(lambda ops, x, y: ops.add(x, y), [x, y], returns=lambda ops, x, y, new: y)
    assert_equal([x, *outputs], expected)


def test_overlap_is_judged_on_every_call():
    x, y = sample(48, 48), sample(48, 48)
    fd = define_updates(lambda ops, x, y: ops.add(x, ops.permute(y, [1, 0])), [x, y])
    for other, kernels in [(y, 1), (x, 2), (y, 1)]:
        expected = x + other.t()
        execute(fd, [x, other], kernels=kernels)
        assert_equal(x, expected)


@pytest.mark.parametrize("axis", [0, 1])
def test_disjoint_parts_of_one_tensor_can_both_be_written(axis):
    whole = sample(8, 16)
    x, y = whole.chunk(2, axis)
    expected = torch.cat([x + y, x - y], axis)
    update(lambda ops, x, y: [ops.add(x, y), ops.sub(x, y)], [x, y])
    assert_equal(whole, expected)


@pytest.mark.parametrize("strides", [(0, 1), (2, 1), (1, 1)])
def test_a_target_that_overlaps_itself_is_refused(strides):
    x = sample(40).as_strided((5, 4), strides)
    with pytest.raises(RuntimeError, match=r"overlap|expanded"):
        update(negated, [x])


@pytest.mark.parametrize("shift", [0, 1, 19])
def test_targets_that_overlap_each_other_are_refused(shift):
    pool = sample(40)
    old = pool.clone()
    with pytest.raises(RuntimeError, match="overlap"):
        update(lambda ops, x, y: [ops.neg(x), ops.neg(y)], [pool[:20], pool[shift : shift + 20]])
    assert_equal(pool, old)


def test_a_target_must_be_an_input():
    with FusionDefinition() as fd:
        made = fd.ops.neg(fd.define_tensor([-1], dtype=DataType.Float))
        with pytest.raises(RuntimeError, match="input"):
            fd.add_output(fd.ops.abs(made), alias_input=made)
        fd.add_output(made)


def test_an_input_cannot_be_written_twice():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], dtype=DataType.Float)
        fd.add_output(fd.ops.neg(x), alias_input=x)
        with pytest.raises(RuntimeError):
            fd.add_output(fd.ops.abs(x), alias_input=x)


@pytest.mark.parametrize("body", [lambda ops, x, y, z: ops.add(y, z), lambda ops, x, y, z: ops.matmul(y, z)])
def test_a_refused_call_changes_nothing(body):
    x, y = sample(6, 6), sample(6, 6)
    fd = define_updates(negated, [x, y, y], returns=lambda ops, x, y, z, new: body(ops, new, y, z))
    old, version = x.clone(), x._version
    with pytest.raises(RuntimeError):
        fd.execute([x, y, sample(5, 5)])
    assert_equal(x, old)
    assert x._version == version


def test_a_value_of_another_size_is_refused():
    x, y = sample(6), sample(5)
    old = x.clone()
    with pytest.raises(RuntimeError):
        update(lambda ops, x, y: ops.neg(y), [x, y])
    assert_equal(x, old)


def test_each_call_advances_the_version_of_the_target_alone():
    x, y = sample(10), sample(10)
    fd = define_updates(lambda ops, x, y: ops.add(x, y), [x, y])
    for _ in range(3):
        x_version, y_version = x._version, y._version
        execute(fd, [x, y])
        assert x._version > x_version
        assert y._version == y_version


def test_autograd_notices_that_a_saved_tensor_was_written():
    weight, x = torch.ones(10, device=DEVICE, requires_grad=True), sample(10)
    loss = (weight * x).sum()
    update(negated, [x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_reference_evaluator_follows_the_same_rules():
    x, y = torch.randn(7, 7), torch.randn(7, 7)
    expected = [y.t().clone(), x + y, x.t().clone()]
    with mock.patch.dict(os.environ, NVFUSER_ENABLE=""):
        outputs = define_updates(
            lambda ops, x, y: [ops.permute(y, [1, 0]), ops.add(x, y)],
            [x, y],
            returns=lambda ops, x, *_: ops.permute(x, [1, 0]),
        ).execute([x, y])
    assert_close([x, y, *outputs], expected)


@pytest.mark.parametrize("emulates", [True, False], ids=["kernel", "reference"])
def test_a_written_input_is_returned_updated_and_a_copy_of_it_is_not(emulates):
    x, y = (whole_numbers(8).to(DEVICE if emulates else "cpu") for _ in range(2))
    old_x, old_y = x.clone(), y.clone()
    with mock.patch.dict(os.environ, {} if emulates else {"NVFUSER_ENABLE": ""}):
        fd = define_updates(
            lambda ops, x, y: [ops.add(x, 1), x], [x, y], returns=lambda ops, x, y, new_x, _: [x, y, new_x, ops.set(x)]
        )
        first, second, value, copy = fd.execute([x, y])
    assert [id(first), id(second), id(value)] == [id(x), id(y), id(x)]
    assert_equal([x, y, copy], [old_x + 1, old_x, old_x])
    assert not torch.equal(y, old_y)
