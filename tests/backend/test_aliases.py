"""Views, writes in place and inputs that share memory, under torch.compile and `fuse`."""

import pytest
import torch
from support import DEVICE, assert_equal, sample
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import nvfuser

from .comparing import assert_like_eager, compiled, leaf
from .programs.program import add_one_, sharing, values

on_both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])


def effects(function, cut, shape, needs_gradient):
    source = values(shape, torch.float32, 0, DEVICE).requires_grad_(needs_gradient)
    memory = source.clone()
    tensors = [memory, *(x for x in tree_leaves(function(*cut(memory))) if x is not None)]
    total = sum((x * values(x.shape, x.dtype, seed, DEVICE)).sum() for seed, x in enumerate(tensors))
    gradient = torch.autograd.grad(total, source)[0].tolist() if needs_gradient else None
    return [(x.tolist(), x.requires_grad) for x in tensors], sharing(dict(enumerate(tensors))), gradient


def assert_same_effects(fast, function, cut=lambda memory: [memory], shape=(6, 6), needs_gradient=False):
    """`cut` takes the arguments out of one tensor. That is compared too, as is which elements are one in memory."""
    assert effects(fast, cut, shape, needs_gradient) == effects(function, cut, shape, needs_gradient)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, weight: x + functional.linear(x.float(), weight),
        lambda x, weight: (x.float().transpose(0, 1)[1] @ weight).sum() * x,
        lambda x, weight: ((x[0, 0, :, None] * x[0, 1]).t().sort(0)[0] + weight).sum() + x,
    ],
    ids=["reshaped cast", "chain of views", "outer product"],
)
def test_a_torch_call_waits_for_a_repeated_op_behind_a_view(function):
    inputs = [values((2, 3, 8), torch.bfloat16, 0, DEVICE), values((8, 8), torch.float32, 1, DEVICE)]
    assert_like_eager(function, inputs)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_view_of_a_written_input_keeps_its_place_when_sizes_vary(needs_gradient):
    def function(x):
        x[:, 0] = 7
        return x[:, : x.shape[1] - 1], x.chunk(2)[1], x.t()[x.shape[1] // 2]

    fast = compiled(function)
    for width, first in (6, 2), (8, 2), (9, 1):
        assert_same_effects(fast, function, lambda m, at=first: [m[at : at + 4, 1:]], (7, width), needs_gradient)


DETACHING = {
    "beside a view": lambda x: ((h := x * 2).view(-1), h.detach()),
    "a view of it": lambda x: ((h := x * 2)[1:], h.detach()[2], h.t()),
    "a detached view": lambda x: ((v := (x * 2)[1:].t()), v.detach()),
    "an input": lambda x: (x.detach()[1], x[2], x.detach()),
    "written": lambda x: (x.detach().mul_(3)[1], x + 1),
}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.view_as(x)

    @staticmethod
    def backward(_, grad):
        return -grad


OWN_HISTORIES = {
    "custom": lambda x: Reversed.apply(x),
    "a view of custom": lambda x: Reversed.apply(x)[1:],
    "custom beside its operand": lambda x: ((h := x * 2), Reversed.apply(h)),
    "detached and written": lambda x: ((h := x * 2), h.detach().add_(x)),
}


@on_both_routes
@pytest.mark.parametrize("name", OWN_HISTORIES)
def test_an_alias_keeps_a_history_of_its_own(name, wrap):
    assert_same_effects(wrap(OWN_HISTORIES[name]), OWN_HISTORIES[name], needs_gradient=True)


@on_both_routes
def test_an_alias_of_a_written_input_with_a_history_of_its_own_is_refused(wrap):
    with pytest.raises(Exception, match="history of its own"):
        wrap(lambda x, y: x.detach().add_(y))(sample(3), leaf(3))


@on_both_routes
@pytest.mark.parametrize("name", DETACHING)
def test_a_detached_result_needs_no_gradient(name, wrap):
    assert_same_effects(wrap(DETACHING[name]), DETACHING[name], needs_gradient=True)


@on_both_routes
def test_a_returned_view_passes_a_later_gradient_to_its_base(wrap):
    memory, row = torch.zeros(2, 3, device=DEVICE), leaf(3)
    wrap(lambda x: x.add_(1)[1])(memory).add_(row * 2)
    assert torch.autograd.grad(memory.sum(), row)[0].tolist() == [2, 2, 2]


@on_both_routes
def test_a_view_of_a_leaf_is_written_through_a_detached_alias(wrap):
    weight = torch.zeros(4, device=DEVICE, requires_grad=True)
    wrap(lambda x: x.detach().add_(1) * 2)(weight[1:3])
    assert weight.tolist() == [0, 1, 1, 0]
    assert weight.is_leaf


def write_one_and_view_the_other(a, b):
    a.mul_(5)
    b[0] += 1
    return b - 1, b[1:], a, b.reshape(-1)


OVERLAPS = {
    "rows": lambda m: (m[:3], m[2:5]),
    "a corner": lambda m: (m[2:, 2:], m[:4, :4]),
    "transposed": lambda m: (m, m.t()),
    "one tensor": lambda m: (m, m),
    "detached": lambda m: (m[1:4], m.detach()[2:5]),
    "side by side": lambda m: (m[:, :2], m[:, 2:5]),
}


@on_both_routes
@pytest.mark.parametrize("name", OVERLAPS)
def test_inputs_that_overlap_see_each_others_writes(name, wrap):
    assert_same_effects(wrap(write_one_and_view_the_other), write_one_and_view_the_other, OVERLAPS[name])


@on_both_routes
def test_inputs_that_overlap_have_gradients(wrap):
    function = write_one_and_view_the_other
    assert_same_effects(wrap(function), function, OVERLAPS["a corner"], needs_gradient=True)


@on_both_routes
@pytest.mark.parametrize("function", [write_one_and_view_the_other, lambda a, b: (add_one_(a), b * 2)])
def test_inputs_that_overlap_are_written_in_inference_mode(function, wrap):
    with torch.inference_mode():
        assert_same_effects(wrap(function), function, OVERLAPS["rows"])


@on_both_routes
@pytest.mark.parametrize(
    ("function", "cut", "reason"),
    [
        (lambda a, b: a.add_(1) + b, lambda m: (m.detach(), m.detach().view(torch.int32)), "different types"),
        (lambda a, b: a.add_(b.clone()), lambda m: (m.detach(), m), "come to need gradients"),
        (lambda a, b: a.mul_(2) + b, lambda m: (m, m.detach().requires_grad_()), "not views of one tensor that does"),
    ],
)
def test_overlaps_that_no_trace_can_follow_are_refused(function, cut, reason, wrap):
    with pytest.raises(Exception, match=f"inputs that share memory.*{reason}"):
        wrap(function)(*cut(leaf(4).clone()))


@on_both_routes
def test_parameters_that_overlap_are_updated(wrap):
    def step(a, b):
        with torch.no_grad():
            a.add_(1)
            b.mul_(2)

    memory = torch.zeros(4, device=DEVICE)
    wrap(step)(torch.nn.Parameter(memory[:3]), torch.nn.Parameter(memory[1:]))
    assert memory.tolist() == [1, 2, 2, 0]


@on_both_routes
def test_inputs_that_are_only_read_may_overlap_in_any_way(wrap):
    x = sample(5)
    assert_equal(wrap(lambda a, b: a.contiguous() * (b < 0))(x, x.detach().view(torch.int32)), x * (x < 0))


@on_both_routes
def test_a_written_input_is_returned_beside_one_whose_write_is_recorded(wrap):
    def function(plain, recorded):
        recorded.mul_(2)
        return plain.add_(1)

    plain, recorded = torch.zeros(3, device=DEVICE), torch.ones(3, device=DEVICE, requires_grad=True).clone()
    assert wrap(function)(plain, recorded) is plain
    assert (plain.tolist(), recorded.tolist()) == ([1] * 3, [2] * 3)


@on_both_routes
def test_a_float64_scalar_on_the_cpu_is_written(wrap):
    fast, total = wrap(lambda total, x: (total.add_(1.5), x * 2)[1]), torch.zeros((), dtype=torch.float64)
    for expected in 1.5, 3.0:
        fast(total, sample(3))
        assert total.item() == expected


AFTER_A_WRITE = {
    "a copy stays one": (lambda x: x.add_(1)[0].contiguous().mul_(2), lambda m: [m[:, ::2]]),
    "a reshape copies": (lambda x: x.relu_()[1:].reshape(-1), lambda m: [m[:, 1:]]),
    "a view stays one": (lambda x: x.tril_().t().reshape(-1).add_(1), lambda m: [m.t()]),
    "behind a reshape": (lambda x: (v := x.view(2, 3, 6).permute(2, 1, 0)).masked_fill_(v > 0, 1), lambda m: [m]),
    "by a custom op": (lambda x: (v := x.diagonal()[1::2], x.mul_(3), add_one_(v))[0], lambda m: [m[1:5]]),
    "first by a custom op": (lambda x: (add_one_(x[1:2]), x * 2)[1], lambda m: [m[1:5]]),
    "reshaped in place": (lambda x: x.add_(1).t_().mul_(2), lambda m: [m[1:5, 1:]]),
    "tiles": (lambda x: x.unfold(0, 4, 4).mul_(2), lambda m: [m]),
}


@on_both_routes
@pytest.mark.parametrize("name", AFTER_A_WRITE)
def test_a_write_changes_no_strides_and_no_other_elements(name, wrap):
    function, cut = AFTER_A_WRITE[name]
    assert_same_effects(wrap(function), function, cut)


@on_both_routes
def test_a_copy_of_an_input_with_gaps_is_one_when_gradients_are_traced(wrap):
    def function(x):
        before = x.flatten(), x[1].contiguous(), x[2].reshape(2, 2)
        x.mul_(3)
        return [each + 1 for each in before]

    assert_same_effects(wrap(function), function, lambda m: [m[:, 1:5]], needs_gradient=True)


@on_both_routes
def test_a_write_through_windows_with_gaps_is_refused(wrap):
    with pytest.raises(Exception, match="write through `unfold`"):
        wrap(lambda x: x.unfold(0, 2, 3).zero_())(sample(8))


@on_both_routes
def test_an_offset_in_the_storage_of_a_written_input_is_refused(wrap):
    with pytest.raises(Exception, match="`as_strided` at an offset"):
        wrap(lambda x: x.mul_(2).as_strided((2,), (1,), 3) + 1)(sample(8)[2:])


@on_both_routes
def test_the_gradient_of_a_write_to_a_view_transposed_in_place_is_refused(wrap):
    def function(x):
        h = x * 1
        h[:].t_().mul_(x)
        return h

    assert_same_effects(wrap(function), function)
    with pytest.raises(Exception, match="changed its shape in place"):
        wrap(function)(leaf(6, 6))


@on_both_routes
@pytest.mark.parametrize("use", [lambda view: view, lambda view: view.sin()], ids=["returned", "read"])
@pytest.mark.parametrize("reshape", [torch.Tensor.t_, lambda h: h.unsqueeze_(0)], ids=["t_", "unsqueeze_"])
def test_the_gradient_of_a_view_whose_base_is_then_reshaped_in_place_is_refused(wrap, use, reshape):
    def function(x):
        h = x * 2
        view = h[:, :2]
        reshape(h)
        return use(view)

    assert_same_effects(wrap(function), function)
    with pytest.raises(Exception, match="base has since changed its shape in place"):
        wrap(function)(leaf(6, 6))


@on_both_routes
def test_views_that_end_before_a_reshape_in_place_or_start_after_it_have_gradients(wrap):
    def function(x):
        h = x * 2
        before = h[:, :2] + 1
        h.t_()
        return before, h[1] * 3, h

    assert_same_effects(wrap(function), function, needs_gradient=True)


@on_both_routes
def test_a_foreach_op_on_a_view_is_in_the_history_of_the_others(wrap):
    def function(x):
        row = x[1]
        torch._foreach_mul_([row.view(2, 3)], 3)
        return row + 1

    assert_same_effects(wrap(function), function, needs_gradient=True)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_row_that_item_names_is_read_and_written(needs_gradient):
    def function(x, place):
        row = x[0] * 2
        x[place[0].item()] = row
        return x[place[0].item() :] + 1

    fast = compiled(function, fullgraph=True)
    with torch._dynamo.config.patch(capture_scalar_outputs=True):
        for place in 2, -1:
            cut = lambda m, place=place: [m, torch.tensor([place], device=DEVICE)]  # noqa: E731
            assert_same_effects(fast, function, cut, needs_gradient=needs_gradient)
        with pytest.raises((IndexError, RuntimeError), match=r"out of range|assertion"):
            fast(sample(6, 6), torch.tensor([6], device=DEVICE))


@torch.library.custom_op("nvfuser_tests::double_both_", mutates_args=["a", "b"])
def double_both_(a: torch.Tensor, b: torch.Tensor) -> None:
    a.mul_(2)
    b.mul_(2)


@on_both_routes
def test_a_custom_op_writes_two_views_rightly_or_is_refused(wrap):
    def function(x):
        double_both_(x[:2], x[1:3, ::2])
        return x + 1

    fast, ours, theirs = wrap(function), sample(6, 4), sample(6, 4)
    ours.copy_(theirs)
    assert torch.equal(fast(ours[:4]), function(theirs[:4]))
    with pytest.raises(Exception, match="writes several views of an input"):
        fast(ours[1:5])
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    "write", [lambda x, view: torch.add(x[:1], 2, out=view), lambda x, view: view.resize_(1).zero_()]
)
def test_a_write_that_enlarges_a_view_is_refused(write):
    def function(x):
        y = x * 2
        write(x, y[:1][1::2])
        return y

    with pytest.raises(RuntimeError, match="resizes a view"):
        nvfuser.fuse(function)(sample(2))


def test_out_may_enlarge_a_tensor_that_is_no_view():
    def function(x):
        out = x.new_empty(0)
        torch.add(x, 2, out=out)
        return out * len(out)

    x = sample(3)
    try:
        assert_equal(nvfuser.fuse(function)(x), 3 * (x + 2))
    except RuntimeError as error:
        if "not allowed in the functionalization pass" not in str(error):
            raise
        pytest.skip("this torch cannot trace a tensor that grows")


@on_both_routes
@pytest.mark.parametrize(
    "view", [lambda x: x.expand(1, -1), lambda x: x.expand_as(x), lambda x: x.broadcast_to(1, 1, 3)]
)
def test_a_write_through_an_expand_that_repeats_nothing_forgets_the_old_values(view, wrap):
    x = torch.tensor([torch.inf, 1e8, 1], device=DEVICE)
    result = wrap(lambda x: view(x).fill_(0.1) * 2)(x)
    assert_equal((x, result.flatten()), (torch.full_like(x, 0.1), torch.full_like(x, 0.2)))


@on_both_routes
def test_a_write_through_an_expand_that_repeats_is_refused(wrap):
    with pytest.raises(Exception, match="a write through `expand`"):
        wrap(lambda x: x.expand(2, 3)[0].fill_(0.1) * 2)(sample(3))
