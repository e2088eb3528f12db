"""A result that the loss does not use adds nothing to any gradient."""

import pytest
import torch
from support import DEVICE, assert_close, counting

import nvfuser

from .comparing import compiled, leaf

routes = pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled], ids=["fuse", "compile"])


def assert_same_gradients(fast, function, used, size=4):
    """Each input has a zero, where a square root's derivative is infinite."""
    gradients = []
    for each in fast, function:
        inputs = [torch.arange(size, dtype=torch.float32, device=DEVICE).requires_grad_() for _ in range(2)]
        results = each(*inputs)
        sum(results[place].sum() for place in used).backward()
        gradients.append([x.grad for x in inputs])
    assert [each is None for each in gradients[0]] == [each is None for each in gradients[1]]
    assert_close(*([each for each in side if each is not None] for side in gradients))


def with_views(x, y):
    hidden = x * 3
    return hidden[1:], (hidden * y).sqrt(), hidden[:2], x[1:]


def halves(x, y):
    first, second = (x * y).chunk(2)
    return second * 2, first.sqrt()


@routes
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 2, x.sqrt()),
        lambda x, y: (x * 2, y.sqrt()),
        lambda x, y: (x * 2, (x + y).norm() / x.sum(), x > 0),
        lambda x, y: (x.sin().sum(), x.sin()),
        with_views,
        halves,
    ],
)
def test_gradients_are_eagers_whichever_results_are_used(function, wrap):
    fast = wrap(function)
    for used in [0], [0, 1], [0]:
        assert_same_gradients(fast, function, used)


@routes
def test_an_unused_result_whose_gradient_is_constant_adds_no_nan(wrap):
    assert_same_gradients(wrap(function := lambda x, _: (x * 2, (x * x).sqrt().round())), function, [0])


@routes
def test_an_absent_gradient_passes_through_a_chain_of_graphs(wrap):
    def chain(first, second):
        return lambda x, y: second(x, first(y))

    parts = lambda y: y.sqrt(), lambda x, root: (x * 2, root + 1)
    assert_same_gradients(chain(*map(wrap, parts)), chain(*parts), [0])


@routes
def test_a_written_input_that_goes_unused_adds_nothing(wrap):
    def function(x, kept):
        kept.copy_(x.sqrt())
        return x * 2

    x = torch.zeros(4, device=DEVICE, requires_grad=True)
    wrap(function)(x, leaf(4) + 0).sum().backward()
    assert_close(x.grad, torch.full_like(x, 2))


@pytest.mark.parametrize("function", [lambda x, y: (x * y, x.sqrt()), halves])
def test_it_holds_for_changing_sizes_and_for_a_graph_from_disk(function):
    for _ in range(2):
        torch.compiler.reset()
        fast = compiled(function, dynamic=True)
        for size in 4, 6, 8, 4:
            assert_same_gradients(fast, function, [0], size)
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1


def test_it_holds_where_the_compiled_function_calls_backward():
    def step(x):
        used, root = x * 2, x.sqrt()
        used.sum().backward()
        return root

    x = torch.zeros(4, device=DEVICE, requires_grad=True)
    compiled(step)(x)
    assert_close(x.grad, torch.full_like(x, 2))


def test_a_graph_that_zeros_cannot_spoil_is_not_compiled_again():
    fused, x = nvfuser.fuse(lambda y: ((z := y.sin()).sum(), z)), leaf(4)
    sum(each.sum() for each in fused(x)).backward()
    with counting() as counts:
        fused(x)[0].backward()
    assert counts["nvrtc_compiles"] == counts["emulator_compiles"] == counts["disk_cache_hits"] == 0
