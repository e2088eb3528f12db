"""Products of operands with block scales, against products of what the scales stand for."""

import float4_formulas as formulas
import pytest
import torch
from float4_formulas import E4M3, FLOAT4
from support import DEVICE, assert_close, assert_equal, counting, define, on_both_evaluators, run_on_reference, sample

from nvfuser import DataType
from nvfuser._library import block_scaled, products
from nvfuser_direct import nvf_cutlass

CLOSE = {"rtol": 1e-4, "atol": 1e-4}
COUNTS = [5, 0, 130, 2]


def quantized(rows, depth, counts=None, is_float8=False):
    """The values, their tiled scales, and what they stand for."""
    values, scales = (formulas.to_float8 if is_float8 else formulas.to_float4)(sample(rows, depth))
    elements = values.float() if is_float8 else formulas.values_of(values)
    meant = elements * scales.float().repeat_interleave(32 if is_float8 else 16, 1)
    values = values if is_float8 else values.view(FLOAT4)
    return values.to(DEVICE), formulas.tiled(scales, counts).to(DEVICE), meant


def run(body, inputs):
    with counting() as counts:
        outputs = define(body, inputs).execute(inputs)
    assert counts["library_calls"] == 1
    return outputs


both_ways = pytest.mark.parametrize("evaluate", [run, run_on_reference], ids=["kernel", "reference"])


@both_ways
@pytest.mark.parametrize("is_float8", [False, True])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(128, 128, 128), (130, 96, 7)])
def test_scaled_mm(evaluate, is_float8, rows, depth, columns):
    (a, scale_a, left), (b, scale_b, right) = (quantized(each, depth, None, is_float8) for each in (rows, columns))
    outputs = evaluate(lambda ops, *x: ops.scaled_mm(*x, dtype=DataType.Float)[0], [a, b.t(), scale_a, scale_b])
    assert_close(outputs, left @ right.t(), **CLOSE)


@on_both_evaluators
def test_scaled_mm_of_what_the_fusion_quantises(evaluate):
    def body(ops, x, weight):
        (a, scale_a), (b, scale_b) = (ops.nv_block_quantize(each, None, True) for each in (x, weight))
        return ops.scaled_mm(a, ops.permute(b, [1, 0]), scale_a, scale_b, 0.5, dtype=DataType.Float)[0]

    inputs = [sample(9, 80), sample(6, 80)]
    left, right = (
        formulas.values_of(v) * s.float().repeat_interleave(16, 1) for v, s in map(formulas.to_float4, inputs)
    )
    assert_close(evaluate(body, inputs), left @ right.t() / 2, **CLOSE)


@both_ways
def test_float4_that_is_packed_along_the_other_axis_with_scales_for_rows(evaluate):
    a, b, scales = quantized(4, 16)[0], quantized(16, 16)[0], [sample(4, 1), sample(1, 16)]
    expected = formulas.values_of(a) @ formulas.values_of(b) * scales[0].cpu() * scales[1].cpu()
    assert_close(
        evaluate(lambda ops, *x: ops.scaled_mm(*x, dtype=DataType.Float)[0], [a, b, *scales]), expected, **CLOSE
    )


def test_float_scales_of_large_blocks():
    a, b, scale_a, scale_b = sample(3, 200, dtype=E4M3), sample(200, 130, dtype=E4M3), sample(3, 2), sample(2, 2)
    left = a.float() * scale_a.repeat_interleave(128, 1)[:, :200]
    right = b.float() * scale_b.kron(torch.ones(128, 128, device=DEVICE))[:200, :130]
    outputs = run(lambda ops, *x: ops.scaled_mm(*x, dtype=DataType.Float)[0], [a, b, scale_a, scale_b])
    assert_close(outputs, left @ right, **CLOSE)


@pytest.mark.parametrize("refusal", [None, ValueError, torch.OutOfMemoryError])
def test_torch_is_asked_first_on_blackwell(monkeypatch, refusal):
    calls = []

    def scaled_mm(*operands, out_dtype):
        calls.append(torch.ops.aten._scaled_mm(*(each.to("meta") for each in operands), out_dtype=out_dtype))
        assert (operands[0].stride(1), operands[1].stride(0)) == (1, 1)
        if refusal:
            raise refusal("no")
        return calls[-1]

    monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    monkeypatch.setattr(products, "capability", lambda x: (10, 0))
    (a, scale_a, left), (b, scale_b, right) = quantized(40, 128), quantized(32, 128)
    if refusal is torch.OutOfMemoryError:
        with pytest.raises(refusal):
            block_scaled.scaled_mm(a, b.t(), scale_a, scale_b, dtype=torch.float32)
        return
    product = block_scaled.scaled_mm(a, b.t(), scale_a, scale_b, dtype=torch.float32)
    assert [each.shape for each in calls] == [(40, 32)]
    assert product is calls[0] if refusal is None else torch.allclose(product.cpu(), left @ right.t(), **CLOSE)


def experts(depth=80, columns=24):
    """The weights as [g, n, k], the op's operands from scale2 on, and a function that gives the result."""
    weights, scales, meant = zip(*(quantized(columns, depth) for _ in COUNTS), strict=True)
    weights, scales = (
        torch.stack([x.view(torch.uint8) for x in each]).view(each[0].dtype) for each in (weights, scales)
    )
    alpha, sizes = sample(len(COUNTS)), torch.tensor([[rows, columns, depth] for rows in COUNTS], dtype=torch.int32)

    def result(rows):
        return torch.cat([x @ w.t() * k for x, w, k in zip(rows.split(COUNTS), meant, alpha.cpu(), strict=True)])

    return weights, [each.to(DEVICE) for each in (scales, alpha, sizes, *formulas.offsets_of(COUNTS))], result


@both_ways
def test_grouped(evaluate):
    (a, scale_a, meant), (weights, others, result) = quantized(sum(COUNTS), 80, COUNTS), experts()
    inputs = [a, weights.mT, scale_a, *others]
    assert_close(
        evaluate(lambda ops, *x: ops.cutlass_nvfp4_grouped_mm(*x, DataType.Float), inputs), result(meant), **CLOSE
    )


@on_both_evaluators
@pytest.mark.parametrize("is_fused", [False, True])
def test_grouped_takes_the_quantisers_scales(evaluate, is_fused):
    def quantize(ops, x, *offsets):
        return ops.nv_grouped_block_quantize(x, *offsets)

    def body(ops, x, b, *others):
        a, scales = quantize(ops, x, *others[-2:])
        return ops.cutlass_nvfp4_grouped_mm(a, b, scales, *others)

    x, (weights, others, result) = sample(sum(COUNTS), 80), experts()
    if is_fused:
        outputs = evaluate(body, [x, weights.mT, *others])
    else:
        a, scales = evaluate(quantize, [x, *others[-2:]])
        inputs = [a, weights.mT.to(a.device), scales, *(each.to(a.device) for each in others)]
        outputs = define(lambda ops, *x: ops.cutlass_nvfp4_grouped_mm(*x), inputs).execute(inputs)
    values, scales = formulas.to_float4(x)
    assert_close(outputs, result(formulas.values_of(values) * scales.float().repeat_interleave(16, 1)).bfloat16())


def test_operands_that_do_not_fit_are_refused():
    (a, scale_a, _), (weights, (scale_b, alpha, sizes, *offsets), _) = quantized(sum(COUNTS), 80, COUNTS), experts()
    for message, inputs in {
        "scales of group 2 are elements 1024 to 3072": [a, weights.mT, scale_a[:137].clone(), scale_b, alpha, sizes],
        r"group 0 starts at row 0 and has the problem sizes \[6, 25, 81": [
            a,
            weights.mT,
            scale_a,
            scale_b,
            alpha,
            sizes + 1,
        ],
        "an entry for each of 4 groups": [a, weights.mT, scale_a, scale_b, alpha[:2], sizes],
        "alpha must be Float of rank 1": [a, weights.mT, scale_a, scale_b, alpha.double(), sizes],
    }.items():
        with pytest.raises(RuntimeError, match=message):
            run(lambda ops, *x: ops.cutlass_nvfp4_grouped_mm(*x), [*inputs, *offsets])
    with pytest.raises(RuntimeError, match=r"scale1 must hold 137 x 5 scales in whole tiles .* 2048 elements"):
        run(lambda ops, *x: ops.scaled_mm(*x)[0], [a, weights[0].t(), scale_a, scale_b[0]])
    with pytest.raises(RuntimeError, match="grouped_mm: only the matrices of scaled_mm"):
        run(lambda ops, *x: ops.grouped_mm(*x), [a, weights.mT, offsets[0]])


def test_nvf_cutlass_products():
    alpha = torch.tensor([0.5], device=DEVICE)
    for function, is_float8 in ((nvf_cutlass.mxfp8_scaled_mm, True), (nvf_cutlass.nvfp4_scaled_mm, False)):
        (a, scale_a, left), (b, scale_b, right) = (quantized(rows, 64, None, is_float8) for rows in (9, 32))
        product = function(a.view(torch.uint8), b, scale_a, scale_b, alpha, torch.float32)
        assert_close(product, left @ right.t() / 2, **CLOSE)
    values, scales = nvf_cutlass.nvfp4_scaled_mm_blockscale(a, b, scale_a, scale_b, alpha, alpha * 3)
    expected = formulas.to_float4(product, alpha[0] * 3)
    found = [values.view(torch.uint8), formulas.stored(scales)[formulas.places(9, 2)]]
    assert_equal(found, [expected[0], expected[1].view(torch.uint8)])
    with pytest.raises(RuntimeError, match=r"nvfp4_scaled_mm: scales_a must have dtype torch.float8_e4m3fn"):
        nvf_cutlass.nvfp4_scaled_mm(a, b, alpha, scale_b, alpha, torch.float32)


@pytest.mark.parametrize("arranged", [lambda b: b, lambda b: b.mT], ids=["g n k", "g k n"])
def test_nvf_cutlass_groups(arranged):
    a, scale_a, meant = quantized(sum(COUNTS), 80, COUNTS)
    weights, (scale_b, alpha, sizes, *offsets), result = experts(columns=40)
    operands = a, arranged(weights), scale_a, scale_b, alpha, None, None, sizes, *offsets
    assert_close(nvf_cutlass.nvfp4_scaled_grouped_mm(*operands, torch.float32), result(meant), **CLOSE)

    x, dense = sample(sum(COUNTS), 80), sample(len(COUNTS), 40, 80)
    expected = torch.cat([rows @ each.t() for rows, each in zip(x.split(COUNTS), dense, strict=True)])
    assert_close(nvf_cutlass.grouped_mm(x, arranged(dense), None, None, sizes, offsets[0]), expected, **CLOSE)
