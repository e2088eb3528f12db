"""The bodies of branches, loops and nested regions are compiled, forward and backward."""

import pickle

import pytest
import torch
from support import DEVICE, assert_close, counting, sample
from torch._higher_order_ops import scan, while_loop
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch._higher_order_ops.map import map as map_rows
from torch.fx.experimental.proxy_tensor import make_fx

import nvfuser
from nvfuser._backend.lowering import control_flow
from nvfuser._backend.lowering.compiled import compile_graph
from nvfuser._backend.lowering.cuda_graphs import _obstacle
from nvfuser._backend.lowering.precompile import Precompiler

from .comparing import assert_like_eager, compiled, leaf, left_to_torch, outcome

CLOSE = {"rtol": 1e-4, "atol": 1e-4}


def whole(function, **options):
    return compiled(function, fullgraph=True, **options)


def assert_like_python(function, plain, inputs, **options):
    """Compare with the same program under Python's own control flow, and return the report."""
    expected = outcome(plain, inputs)
    with nvfuser.report() as report:
        assert_close(outcome(whole(function, **options), inputs), expected, **CLOSE)
    return report


def branch(x, w):
    return torch.cond(x.sum() > 0, lambda x: (x @ w).sin() + 1, lambda x: x.softmax(-1) * 2, (x,))


def plain_branch(x, w):
    return (x @ w).sin() + 1 if x.sum() > 0 else x.softmax(-1) * 2


@pytest.mark.parametrize("dynamic", [False, True])
def test_both_branches_and_their_gradients_fuse(dynamic, on_reference):
    for sign, rows in (1, 5), (-1, 7 if dynamic else 5):
        inputs = [(sign * sample(rows, 4).abs()).requires_grad_(), leaf(4, 4)]
        report = assert_like_python(branch, plain_branch, inputs, dynamic=dynamic)
        assert [graph.bodies for graph in report.graphs] == [{"cond": 2}] * 2
        assert left_to_torch(report) == {"aten.mm"}
    assert "bodies: 2 of cond" in str(report)


def test_only_the_branch_that_is_taken_launches():
    function = whole(lambda x, flag: torch.cond(flag, lambda x: x.sin() * 2 + 1, lambda x: x.sort()[0], (x,)))
    x = sample(40)
    for flag, expected, launches in (True, x.sin() * 2 + 1, 1), (False, x.sort()[0], 0):
        with counting() as counts:
            assert_close(function(x, torch.tensor(flag, device=DEVICE)), expected)
        assert counts["kernel_launches"] == launches


def loop(count, x, w):
    start = torch.zeros_like(count)
    return while_loop(lambda i, x: i < count, lambda i, x: (i + 1, (x * w).tanh() + 1), (start, x))[1]


def plain_loop(count, x, w):
    for _ in range(count):
        x = (x * w).tanh() + 1
    return x.clone()


def test_a_loop_and_its_gradient_fuse(on_reference):
    report = assert_like_python(loop, plain_loop, [torch.tensor(3, device=DEVICE), leaf(3, 4), leaf(4)])
    assert all(graph.bodies and "aten.tanh" in graph.fused for graph in report.graphs)
    # Torch counts the iterations for the gradient in a CPU tensor.
    counting = {"aten.zeros", "aten.add", "aten.sub", "aten.rsub", "aten.lt"} if DEVICE == "cuda" else set()
    assert left_to_torch(report) <= {"aten._local_scalar_dense", *counting}


def test_a_loop_that_never_runs_returns_a_copy(on_reference):
    x = sample(3, 4)
    result = whole(loop)(torch.tensor(0, device=DEVICE), x, sample(4))
    assert torch.equal(result, x)
    assert result.data_ptr() != x.data_ptr()


def test_a_loop_keeps_the_layouts_that_were_traced():
    def step(state):
        return [(state.view(-1).cumsum(0).view(3, 3)).t()]

    step.input_orders = [[0, 1]]
    state, answers = sample(3, 3).t(), iter([True, True, False])
    (result,) = control_flow.while_loop(lambda _: next(answers), step, [state], [], orders=[[0, 1]])
    assert torch.equal(result, step(step(state.contiguous())[0].contiguous())[0])
    assert result.is_contiguous()


def cell(w):
    def step(state, x):
        state = (torch.nn.functional.linear(state, w) + x.view(2, 4)).tanh()
        return state, state[:, :2].t().sin()

    return step


@pytest.mark.parametrize("dim", [0, 1])
def test_a_scan_and_its_gradient_fuse(dim, on_reference):
    def function(state, xs, w):
        last, ys = scan(cell(w), state, xs, dim=dim)
        return last, ys.flatten().sort()[0]  # torch's versions differ in where the scanned axis goes

    def plain(state, xs, w):
        ys = []
        for x in xs.unbind(dim):
            state, y = cell(w)(state, x)
            ys.append(y)
        return state, torch.stack(ys).flatten().sort()[0]

    report = assert_like_python(function, plain, [leaf(2, 4), leaf(5, 8) if dim == 0 else leaf(8, 5), leaf(4, 4)])
    assert [graph.bodies for graph in report.graphs] == [{"scan": 1}] * 2
    assert not any(op.endswith("_copy") or op == "scan" for op in left_to_torch(report))


def test_a_scan_launches_once_for_each_row():
    function = whole(lambda state, xs: scan(lambda c, x: ((c * x).tanh(), c + x), state, xs))
    inputs = sample(8), sample(5, 8)
    with counting() as counts:
        function(*inputs)
    assert counts["kernel_launches"] == 5


def test_a_scan_of_no_rows_has_empty_results():
    def body(state, x):
        return state + 1, x.repeat(2)

    body.input_orders = [[0], [0]]
    state = sample(4)
    last, ys = control_flow.scan(body, [state], [sample(0, 3)], [], orders=[[0], [0, 1]])
    assert torch.equal(last, state)
    assert ys.shape == (0, 6)


def test_a_map_with_a_branch_in_it(on_reference):
    def row(x, w):
        return torch.cond(x[0] > 0, lambda x: (x * w).sin(), lambda x: x * w + 2, (x,))

    def plain(xs, w):
        return torch.stack([(x * w).sin() if x[0] > 0 else x * w + 2 for x in xs])

    report = assert_like_python(lambda xs, w: map_rows(row, xs, w), plain, [leaf(6, 3), leaf(3)])
    assert report.graphs[0].bodies == {"map_impl": 1, "cond": 2}
    assert not left_to_torch(report)


@torch.compiler.nested_compile_region
def layer(x, w):
    return x + torch.nn.functional.layer_norm(x @ w, [4]).sin()


def two_layers(x, first, second):
    return layer(layer(x, first), second)


def test_nested_regions_fuse_and_come_back_from_the_cache(on_reference):
    inputs = [leaf(5, 4), leaf(4, 4), leaf(4, 4)]
    for hits in 0, 1:
        torch.compiler.reset()
        report = assert_like_eager(two_layers, inputs, wrap=whole, kernels=..., **CLOSE)
        assert [graph.bodies for graph in report.graphs] == [{"invoke_subgraph": 2}] * 2
        assert left_to_torch(report) == {"aten.mm"}
        assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == hits


def test_a_nested_region_that_writes_its_operand(on_reference):
    @torch.compiler.nested_compile_region
    def accumulate(total, x):
        total.add_(x.sin())
        return total * x

    def function(total, x):
        return accumulate(total, accumulate(total, x))

    with torch.no_grad():
        report = assert_like_eager(function, [sample(6), sample(6)], wrap=whole, kernels=...)
    assert report.graphs[0].fused["aten.sin"] == 2


def graph_of(function, *inputs):
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    with Precompiler() as precompiler:
        return module, compile_graph(module, "inference", precompiler, False, {})


def raw_branch(x):
    return torch.ops.higher_order.cond(x.sum() > 0, lambda x: (x.sin(),), lambda x: (x.cos(),), (x,))


def test_a_body_that_has_run_can_be_pickled(on_reference):
    x = sample(5).abs()
    _, graph = graph_of(raw_branch, x)
    graph([x])
    assert_close(pickle.loads(pickle.dumps(graph.listing)).load(may_plan=False)([x])[0], x.sin())


def test_a_body_that_is_left_is_named(on_reference):
    x = sample(5, 3)
    _, graph = graph_of(lambda x: associative_scan_op(lambda a, b: (a + b,), [x], ()), x)
    assert_close(graph([x])[0], x.cumsum(0))
    assert graph.report.left == {("associative_scan", "nvfuser cannot compile its body, which torch runs op by op"): 1}


def test_a_branch_is_not_captured(on_reference):
    x = sample(5)
    assert _obstacle(graph_of(raw_branch, x)[0], x.device) == "the host decides which way cond goes"

    def by_size(x):
        return torch.ops.higher_order.cond(x.shape[0] > 3, lambda x: (x.sin(),), lambda x: (x.cos(),), (x,))

    assert _obstacle(graph_of(by_size, x)[0], x.device) is None


@pytest.mark.gpu
def test_branches_follow_the_data_under_cuda_graphs():
    function, w = whole(branch, mode="reduce-overhead"), sample(4, 4)
    for sign in 1, 1, 1, -1, 1:
        x = sign * sample(5, 4).abs()
        assert_close(function(x, w), plain_branch(x, w), **CLOSE)
