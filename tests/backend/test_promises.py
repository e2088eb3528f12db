"""Each decomposition and translation against eager, on the shapes, dtypes and values where they tend to part."""

import math
import re

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, dtype_name
from torch import bfloat16, float16, float32, float64, int32, uint8
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.decompose.promises import faithful

from . import op_table
from .comparing import assert_like_eager, compiled, leaf, left_to_torch, outcome
from .promises import Call, faults_of, operand, taken_by_eager

aten = torch.ops.aten

# The shape of x and y, their dtypes, and the axis. Without --all-samples, each op takes the first few that it accepts.
FORMS = [
    ((3, 1), bfloat16, float32, -1),
    ((3,), float32, float32, 0),
    ((0, 2), float32, float32, -1),
    ((), float32, float32, -1),
    ((2, 1, 1), float32, float32, -2),
    ((1, 2, 3), float32, float64, -3),
    ((2, 3, 2), float16, float16, 1),
    ((1, 3), float32, bfloat16, 0),
    ((1,), float64, float64, -1),
    ((2, 0), float32, float32, -1),
    ((3, 2), int32, uint8, -1),
    ((2, 1), torch.bool, torch.bool, 1),
]
QUICK_FORMS = 3
SPECIAL_VALUES = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1, -1, 0.5, -0.5, 3, -3, 6]
# At some of those, torch's CPU kernels disagree with its CUDA kernels, and with themselves at another length.
ODD_ON_THE_CPU = re.compile(r"logit\(|F\.(.?elu|hard|relu6|softshrink)")


@pytest.fixture
def is_thorough(request):
    return request.config.getoption("all_samples", False)


def groups_of(expressions, size=8):
    groups = [expressions[start : start + size] for start in range(0, len(expressions), size)]
    return pytest.mark.parametrize("expressions", groups, ids=lambda group: group[0])


def assert_no_faults(calls, **options):
    with nvfuser.report() as report:
        faults = faults_of(calls, **options)
    assert not faults, "\n".join(faults)
    assert any(graph.fusions for graph in report.graphs)


@pytest.mark.usefixtures("on_reference")
@groups_of([*op_table.ALONG_AN_AXIS, *op_table.NORMS, *op_table.LOSSES, *op_table.WHOLE])
def test_small_ranks_unit_and_empty_axes_and_mixed_dtypes(expressions, is_thorough):
    calls = []
    for expression in expressions:
        forms = (Call(expression, operand(shape, a), operand(shape, b), axis) for shape, a, b, axis in FORMS)
        accepted = taken_by_eager(forms)
        assert accepted, f"eager takes no form of {expression}"
        calls += accepted[: None if is_thorough else QUICK_FORMS]
    assert_no_faults(calls)


@pytest.mark.usefixtures("on_reference")
@groups_of([*op_table.UNARY, *op_table.BINARY], 16)
def test_elementwise_ops_promote_as_in_eager(expressions, is_thorough):
    forms = [((4,), int32, (), float64), ((3,), bfloat16, (3,), float32)]
    if is_thorough:
        forms += [((), float16, (), float16), ((3,), bfloat16, (), float32), ((), float64, (3,), float16)]
        forms += [((4,), uint8, (4,), torch.int8), ((0,), float32, (1,), float32), ((4,), torch.bool, (4,), torch.bool)]
    calls = [Call(each, operand(*form[:2]), operand(*form[2:])) for each in expressions for form in forms]
    assert_no_faults(taken_by_eager(calls))


@pytest.mark.usefixtures("on_reference")
@groups_of([*op_table.UNARY, *op_table.BINARY], 16)
def test_nan_infinities_and_signed_zeros(expressions):
    values = torch.tensor(SPECIAL_VALUES, device=DEVICE, requires_grad=True)
    pairs = [each.clone() for each in torch.meshgrid(values, values, indexing="ij")]
    calls = []
    for each in expressions:
        x = (
            values[values.isfinite() & (values.abs() > 0.5)]
            if DEVICE == "cpu" and ODD_ON_THE_CPU.search(each)
            else values
        )
        calls.append(Call(each, *pairs) if each in op_table.BINARY else Call(each, x, x))
    assert_no_faults(taken_by_eager(calls), checks_signs=True)


def test_floor_division_gives_a_zero_the_sign_of_the_quotient():
    a, b = torch.tensor([[-1, -0.0, 1, 0, 0, -0.0, 2], [-3, 2, 3, -2, math.inf, -5, math.inf]], device=DEVICE)
    results = nvfuser.fuse(lambda a, b: [1 / (a // b), 1 / a.div(b, rounding_mode="floor"), 1 / (a // -4)])(a, b)
    by_tensor = torch.tensor([1, -1, 1, -1, 1, 1, 1]) * math.inf
    assert_equal(results, [by_tensor, by_tensor, 1 / (a // -4)])


BOUNDED = """
    F.threshold(x,0.1,-1) F.threshold(x,0.3,-1) F.hardtanh(x,-0.1,0.3) x.clamp(-0.3,0.1) F.hardshrink(x,0.1)
    F.softshrink(x,0.3) F.hardsigmoid(x) F.hardswish(x) F.relu6(x) F.softplus(x,1,0.1) x.float()>0.1 x.float().floor()
    x.float().long() x.detach()//0.1 x.detach().div(0.3,rounding_mode='trunc') x%0.1 x.detach()//torch.tensor(0.1)
"""


@pytest.mark.parametrize("dtype", [bfloat16, float16], ids=dtype_name)
def test_numbers_meet_16_bit_tensors_where_they_do_in_eager(dtype):
    edges = torch.tensor([0.1, 0.3, 0.9, 3, 6], dtype=dtype, device=DEVICE)
    around = torch.cat([(edges.view(torch.int16) + step).view(dtype) for step in (-1, 0, 1)])
    x = torch.cat([around, -around]).requires_grad_()
    calls = [Call(expression, x, x) for expression in BOUNDED.split()]

    def function(*copies):
        # Eager rounds the product back to x, while a fusion holds it a little below.
        return [call(each * 0.9999, None) for call, each in zip(calls, copies, strict=True)]

    inputs = [x] * len(calls)
    assert_close(outcome(nvfuser.fuse(function), inputs), outcome(function, inputs), rtol=0.02, atol=2e-3)


def test_threshold_agrees_with_its_gradient():
    x = torch.tensor([0.1, 0.05, 0.2], dtype=bfloat16, device=DEVICE, requires_grad=True)
    y = compiled(lambda x: functional.threshold(x, 0.1, -1.0))(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert (y != -1).tolist() == gradient.bool().tolist() == [DEVICE == "cpu", False, True]


@pytest.mark.parametrize("dynamic", [False, True])
def test_ops_that_torch_describes_wrongly_compile_to_eagers_results(dynamic):
    def function(column, v, g, logits, weights):
        loss = functional.binary_cross_entropy_with_logits(logits, (logits > 0).to(logits.dtype), pos_weight=weights)
        norm = checkpoint(lambda x: x.norm(dim=-1) - x[:, 0], column, use_reentrant=False)
        return norm, torch._weight_norm(v, g, 0), loss, functional.softshrink(v)

    inputs = [leaf(4, 1), leaf(3), leaf(3), leaf(2, 5, dtype=bfloat16), torch.arange(1.0, 6, device=DEVICE)]
    assert_like_eager(
        function, inputs, wrap=lambda f: compiled(f, dynamic=dynamic, fullgraph=True), rtol=0.03, atol=0.03
    )


def test_autocast_widens_the_loss_of_logits():
    logits = leaf(2, 5, dtype=bfloat16)
    with torch.autocast(DEVICE, bfloat16):
        loss = nvfuser.fuse(functional.binary_cross_entropy_with_logits)(logits, logits.detach().sigmoid())
        assert_close(loss, functional.binary_cross_entropy_with_logits(logits, logits.detach().sigmoid()))


def test_a_float16_loss_is_a_mean_of_more_labels_than_float16_counts():
    scores = torch.full((70_000, 2), -0.5, dtype=float16, device=DEVICE)
    assert nvfuser.fuse(functional.nll_loss)(scores, torch.zeros(70_000, dtype=torch.int64, device=DEVICE)) == 0.5


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    "norm",
    [
        lambda x: functional.layer_norm(x, [4]),
        lambda x: functional.group_norm(x, 1),
        lambda x: functional.batch_norm(x, None, None, training=True),
        functional.instance_norm,
    ],
    ids=["layer", "group", "batch", "instance"],
)
def test_norms_leave_their_statistics_to_the_core(norm):
    """Its variance is 0 for a constant row, which that of a plain sum need not be."""
    with nvfuser.report() as report:
        nvfuser.fuse(lambda x: norm(x))(torch.randn(2, 3, 4, device=DEVICE))
    assert {"aten.var", "aten.mean"} <= set(report.graphs[0].fused)
    assert "aten.sum" not in report.graphs[0].fused
    assert not left_to_torch(report)


def traced_with(decomposition):
    table = {aten.cumsum.default: faithful(aten.cumsum.default, decomposition)}
    return make_fx(lambda x: x.cumsum(1), table, "fake")(torch.ones(3, 1, device=DEVICE))


def test_a_decomposition_of_the_wrong_shape_is_not_used():
    x = torch.ones(3, 1, device=DEVICE)
    assert "cumsum" not in traced_with(lambda x, dim: x * 1).code
    assert_equal(traced_with(lambda x, dim: x.sum(dim))(x), x)


def test_a_decomposition_gets_the_dtype_of_its_op():
    x = torch.ones(3, 1, device=DEVICE)
    assert_equal(traced_with(lambda x, dim: x.double() * 2)(x), x * 2)
