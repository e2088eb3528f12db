"""Large products join the fusion that reads them first, wherever the core generates their kernel."""

import pytest
import torch
from support import DEVICE, assert_close, counting, sample
from torch.nn import functional

import nvfuser

from .comparing import compiled, left_to_torch, outcome

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")

BF16 = torch.bfloat16
both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])


@pytest.fixture
def _forced(monkeypatch):
    """These sizes are too small for the default to generate anything."""
    monkeypatch.setenv("NVFUSER_DISABLE", "matmul_expr_eval")


def rows(*shape):
    return sample(*shape, dtype=BF16)


def weight(*shape):
    return rows(*shape) * shape[-1] ** -0.5


def distances(results, exact):
    pairs = zip([*results[0], *results[1]], [*exact[0], *exact[1]], strict=True)
    return [(torch.dist(each.float(), want) / want.norm()).item() for each, want in pairs]


def check(function, inputs, wrap=compiled):
    """Hold the results and gradients to eager's error, and return the report and the names of the matmul kernels."""
    exact = outcome(function, [each.float() if each.is_floating_point() else each for each in inputs])
    with nvfuser.report() as report, nvfuser.PythonProfiler() as profiler:
        actual = outcome(wrap(function), inputs)
    for ours, eagers in zip(distances(actual, exact), distances(outcome(function, inputs), exact), strict=True):
        assert ours <= 1.25 * eagers + 1e-6
    names = [kernel.name for profile in profiler.profiles for kernel in profile.kernel_profiles]
    return report, [name for name in names if name.startswith("nvfuser_matmul")]


def gated(x, gate, up):
    return functional.silu(functional.linear(x, gate)) * functional.linear(x, up)


def rotated(x, w, cos, sin):
    heads = functional.linear(x, w).unflatten(-1, (-1, 64))
    return heads * cos + torch.cat((-heads[..., 32:], heads[..., :32]), -1) * sin


CASES = {
    "activation": (lambda *given: functional.gelu(functional.linear(*given)), [(2, 70, 64), (136, 64), (136,)]),
    "residual": (lambda x, w: x + functional.linear(x, w), [(140, 72), (72, 72)]),
    "gate": (gated, [(140, 64), (136, 64), (136, 64)]),
    "rotation": (rotated, [(140, 64), (128, 64), (140, 1, 64), (140, 1, 64)]),
    "batch": (lambda a, b: (a @ b.mT).tanh(), [(3, 72, 40), (3, 80, 40)]),
}


@both_routes
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("_forced")
def test_one_kernel(name, wrap):
    function, shapes = CASES[name]
    with counting() as counts:
        report, kernels = check(function, [rows(*shapes[0]), *(weight(*shape) for shape in shapes[1:])], wrap)
    assert len(kernels) == counts["kernel_launches"] == 1
    assert counts["library_calls"] == 0
    assert not left_to_torch(report)


@pytest.mark.usefixtures("_forced")
def test_a_low_rank_update_shares_the_accumulators():
    def function(x, base, down, up):
        return functional.linear(x, base) + functional.linear(functional.linear(x, down), up) * 2.0

    with counting() as counts:
        report, kernels = check(function, [rows(140, 64), weight(136, 64), weight(16, 64), weight(136, 16)])
    assert len(kernels) == counts["kernel_launches"] == 1
    assert report.graphs[0].fused["aten.mm"] == 2


@pytest.mark.usefixtures("_forced")
def test_a_block_trains():
    def block(x, up, bias, gate, down):
        wide = functional.gelu(functional.linear(x, up, bias), approximate="tanh") * functional.linear(x, gate)
        return x + functional.linear(wide, down)

    inputs = [rows(2, 72, 72), weight(136, 72), rows(136), weight(136, 72), weight(72, 136)]
    report, kernels = check(block, [each.requires_grad_() for each in inputs])
    # Forward there are the gate and the residual. Backward, the gate's gradients, and each of the input's two.
    assert len(kernels) == 5
    assert report.graphs[1].left == {("aten.mm", "no fusion reads it first, and the library is as quick alone"): 3}


@pytest.mark.usefixtures("_forced")
def test_sizes_may_vary():
    function = compiled(gated, dynamic=True)
    for length in 140, 75, 3:
        check(gated, [rows(length, 64), weight(136, 64), weight(136, 64)], lambda _: function)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.usefixtures("_forced")
def test_an_operand_is_not_taken_over_while_other_tiles_read_it():
    def function(x, first, second):
        hidden = x @ first
        return hidden + functional.linear(hidden, second)

    check(function, [rows(1040, 8), weight(8, 512), weight(512, 512)])


@pytest.mark.usefixtures("_forced")
def test_a_product_does_not_move_past_a_write_to_its_operand():
    def function(x, w, y):
        product = x @ w
        x.add_(y.cumsum(0).sort(1).values)
        return product * x

    inputs = [rows(72, 72), weight(72, 72), rows(72, 72)]
    assert_close(outcome(compiled(function), inputs), outcome(function, inputs), rtol=0.05, atol=0.2)


def test_the_report_says_why_a_product_is_left():
    with nvfuser.report() as report:
        compiled(lambda x, w: functional.linear(x, w).relu())(rows(140, 64), weight(136, 64))
    assert report.graphs[0].left == {("aten.mm", "it has too few tiles to fill the GPU"): 1}
