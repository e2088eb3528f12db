"""A result that the loss does not use adds nothing to any gradient."""

from contextlib import nullcontext

import pytest
import torch
from support import DEVICE, assert_close, counting
from torch._dynamo import compiled_autograd
from torch.testing._internal.two_tensor import TwoTensor

import nvfuser
from nvfuser._backend.aot import tangents

from .comparing import compiled, leaf

routes = pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled], ids=["fuse", "compile"])


def plain(x):
    return x


def paired(x):
    return TwoTensor(x, x * 2)


def compiling_autograd():
    return compiled_autograd._enable(lambda graph: compiled(graph, fullgraph=True))


def assert_same_gradients(fast, function, used, size=4, kind=plain, around_backward=nullcontext):
    """Each input has a zero, where a square root's derivative is infinite."""
    gradients = []
    for each, around in (fast, around_backward), (function, nullcontext):
        inputs = [kind(torch.arange(size, dtype=torch.float32, device=DEVICE)).requires_grad_() for _ in range(2)]
        results = each(*inputs)
        loss = sum(results[place].sum() for place in used)
        with around():
            loss.backward(kind(torch.ones((), device=DEVICE)))
        gradients.append([x.grad for x in inputs])
    assert [each is None for each in gradients[0]] == [each is None for each in gradients[1]]
    parts = ([(x.a, x.b) if kind is paired else x for x in side if x is not None] for side in gradients)
    assert_close(*parts)


def with_views(x, y):
    hidden = x * 3
    return hidden[1:], (hidden * y).sqrt(), hidden[:2], x[1:]


def with_a_view_of_what_is_written(x, y):
    hidden = x * 3
    view = hidden[1:]
    hidden.add_(1)
    return view.sin(), y.sqrt()


def halves(x, y):
    first, second = (x * y).chunk(2)
    return second * 2, first.sqrt()


@routes
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x * 2, x.sqrt()),
        lambda x, y: (x * 2, y.sqrt()),
        with_a_view_of_what_is_written,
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
@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, _: (x * 2, (x * x).sqrt().round()),
        lambda x, y: (x * 2, (x.sqrt().relu()[None] @ y.outer(y)).floor()),
        lambda x, y: (x * 2, x.sqrt().softmax(0).sign(), y.clone().zero_()),
        lambda x, y: (x * 2 + y.round(), y.sqrt()),
    ],
)
def test_gradients_that_are_constant_zeros_are_eagers(function, wrap):
    assert_same_gradients(wrap(function), function, [0])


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


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_graph_from_disk_keeps_its_factories(dynamic):
    def function(x, _):
        """The gradient of `round` is zeros, whose sizes start with a plain number."""
        return x * 2, torch.stack([x, x]).sqrt().round()

    for _ in range(2):
        torch.compiler.reset()
        assert_same_gradients(compiled(function, dynamic=dynamic), function, [0])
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


def shared_and_own(x, y):
    return x * 2, (x * y).sqrt()


@pytest.mark.parametrize(
    ("kind", "around"),
    [(plain, compiling_autograd), (paired, nullcontext), (paired, compiling_autograd)],
    ids=["compiled_autograd", "subclass", "both"],
)
@pytest.mark.usefixtures("on_reference")
class TestSubclassesAndCompiledAutograd:
    @pytest.mark.parametrize("function", [shared_and_own, halves])
    def test_gradients_are_eagers(self, function, kind, around):
        fast = compiled(function)
        for used in [0], [0, 1]:
            assert_same_gradients(fast, function, used, 4, kind, around)

    def test_changing_sizes_and_a_graph_from_disk(self, kind, around):
        def function(x, y):
            return x * 2, torch.cat([x, y]).sqrt(), (y * y).sqrt().round()

        for _ in range(2):
            torch.compiler.reset()
            fast = compiled(function, dynamic=True)
            for size in 4, 6:
                assert_same_gradients(fast, function, [0], size, kind, around)

    def test_an_absent_gradient_passes_through_torch_and_is_added(self, kind, around):
        def chain(first, second):
            return lambda x, y: (second(x, first(y).sqrt() * x)[0] + x.sin(),)

        parts = lambda y: y.sqrt(), shared_and_own
        assert_same_gradients(chain(*map(compiled, parts)), chain(*parts), [0], 4, kind, around)


def test_the_setting_of_compiled_autograd_keeps_an_optimiser_from_stepping_an_unused_weight():
    used, unused = (torch.nn.Parameter(torch.ones(4, device=DEVICE)) for _ in range(2))

    def step():
        results = used * 2, unused.sqrt()
        results[0].sum().backward()
        return results

    with torch._dynamo.config.patch(compiled_autograd=True):
        compiled(step)()
    assert torch._dynamo.utils.counters["compiled_autograd"]["captures"] == 1
    torch.optim.SGD([used, unused], lr=0.25, weight_decay=1).step()
    assert (used.tolist(), unused.tolist()) == ([0.25] * 4, [1] * 4)


LARGE_RESULTS = {
    "read by a fusion": (lambda x, y: ((z := x.outer(y)).square().sum(), z), 4),
    "pruned": (lambda x, y: ((z := x.outer(y)).square().sum(), z.sqrt()), 4),
    "returned as a gradient": (lambda x, y: (x.square().sum(), y.clone()), 16 * 4),
}


@routes
@pytest.mark.parametrize("name", LARGE_RESULTS)
def test_a_large_absent_gradient_takes_no_memory(wrap, name, monkeypatch):
    (function, most_bytes), made, make = LARGE_RESULTS[name], [], tangents.Layout.zeros
    monkeypatch.setattr(tangents, "LEAST_REPEATED_BYTES", 1)
    monkeypatch.setattr(tangents.Layout, "zeros", lambda *given: made.append(make(*given)) or made[-1])
    fast = wrap(function)
    for _ in range(4):
        assert_same_gradients(fast, function, [0], size=16)
    assert made[-1].untyped_storage().nbytes() == most_bytes
