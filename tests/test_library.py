"""The ops that torch runs: products, attention and sorting."""

import math

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, define, dtype_name, run_on_reference, sample
from torch.nn import functional

from nvfuser import DataType


def run_with_library(body, inputs, **options):
    with counting() as counts:
        outputs = define(body, inputs, **options).execute(inputs, device=DEVICE)
    assert counts["library_calls"] > 0 or not all(output.numel() for output in outputs)
    return outputs


both_ways = pytest.mark.parametrize("evaluate", [run_with_library, run_on_reference])
ROUGHLY = {"rtol": 0.03, "atol": 0.03}


@both_ways
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 4, 5), (5,)),
        ((4, 5), (5, 1)),
        ((2, 1, 4, 5), (3, 5, 6)),
        ((3, 4, 5), (3, 5, 6)),
        ((4, 0), (0, 3)),
        ((0, 4), (4, 3)),
    ],
)
def test_matmul(evaluate, left, right):
    a, b = sample(*left), sample(*right)
    assert_close(evaluate(lambda ops, a, b: ops.matmul(a, b), [a, b]), a @ b)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_linear_between_kernels_ignores_autocast(evaluate, dtype):
    def body(ops, x, weight, bias):
        hidden = ops.linear(ops.relu(x), ops.permute(weight, [1, 0]), bias)
        return ops.abs(hidden), ops.linear(x, ops.select(weight, 0, 1))

    x, weight, bias = sample(2, 3, 8, dtype=dtype), sample(8, 6, dtype=dtype).requires_grad_(), sample(6, dtype=dtype)
    with torch.autocast(DEVICE, torch.float16):
        outputs = evaluate(body, [x, weight, bias])
    assert_close(outputs, [functional.linear(x.relu(), weight.t(), bias).abs(), x @ weight[:, 0]], **ROUGHLY)
    with pytest.raises(RuntimeError, match="gradient"):
        outputs[1].sum().backward()


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.bool, torch.float8_e5m2], ids=dtype_name)
def test_sorting(evaluate, dtype):
    def body(ops, x, k):
        return ops.argsort(x, 0, True, True), *ops.topk(x, k, sorted=True), ops.topk(x, 2, 0, False, True)[0]

    x = sample(9, 4, dtype=dtype).t()
    order, largest, places, smallest = (each.to(DEVICE) for each in evaluate(body, [x, 3]))
    wide = x.double()
    assert largest.dtype == smallest.dtype == dtype
    assert_equal(order, wide.argsort(dim=0, descending=True, stable=True))
    assert_equal([largest.double(), wide.gather(1, places)], [wide.topk(3).values] * 2)
    assert_equal(smallest.double(), wide.topk(2, 0, False).values)


@both_ways
def test_sorting_rank_0(evaluate):
    x, zero = sample(), torch.tensor(0)
    assert_equal(evaluate(lambda ops, x: [ops.argsort(x, 0), *ops.topk(x, 1)], [x]), [zero, x, zero])


def attention_both_directions(dropout_p=None, is_causal=None, scale=None):
    def body(ops, grad, q, k, v, bias=None, mask=None):
        output, logsumexp, *state = ops.sdpfa_fwd(q, k, v, bias, mask, dropout_p, is_causal, scale)
        saved = output, logsumexp, dropout_p, is_causal, *state, scale
        return output, logsumexp, *ops.sdpfa_bwd(grad, q, k, v, *saved, bias=bias, mask=mask)

    return body


@both_ways
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize(
    ("batch", "key_heads", "keys", "widths", "is_causal", "is_masked"),
    [
        ((2,), 4, 6, (16, 16), True, False),
        ((2, 3), 2, 9, (8, 8), False, False),
        ((2,), 4, 9, (8, 8), True, False),
        ((2,), 1, 9, (5, 7), False, True),
    ],
    ids=["causal", "shared_heads_rank_5", "causal_not_square", "masked_odd_widths"],
)
def test_attention(evaluate, dtype, batch, key_heads, keys, widths, is_causal, is_masked):
    q, grad = (sample(*batch, 6, 4, width, dtype=dtype).transpose(-2, -3) for width in widths)
    k, v = (sample(*batch, key_heads, keys, width, dtype=dtype) for width in widths)
    extras, added = [], torch.zeros(6, keys, dtype=torch.float64, device=DEVICE)
    if is_masked:
        extras = [sample(1, 4, 6, keys, dtype=dtype), sample(2, 1, 6, keys, dtype=torch.bool)]
        extras[1][0, 0, 2] = False
        added = extras[0].double().where(extras[1], -math.inf)
    if is_causal:
        added = added.masked_fill(torch.ones_like(added).triu(1).bool(), -math.inf)
    scale = 0.3 if is_masked else None
    output, logsumexp, *grads = evaluate(attention_both_directions(None, is_causal, scale), [grad, q, k, v, *extras])

    leaves = [each.double().requires_grad_() for each in (q, k, v)]
    wide_q, wide_k, wide_v = (each.repeat_interleave(4 // each.shape[-3], -3) for each in leaves)
    expected = functional.scaled_dot_product_attention(wide_q, wide_k, wide_v, added, scale=scale)
    expected = [expected, *torch.autograd.grad(expected, leaves, grad.double())]
    assert_close([output, *grads], [each.to(dtype) for each in expected], **ROUGHLY if dtype.itemsize == 2 else {})
    scores = wide_q @ wide_k.mT * (scale or widths[0] ** -0.5) + added
    assert_close(logsumexp, scores.logsumexp(-1).float(), rtol=1e-3, atol=1e-3)


@both_ways
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=dtype_name)
def test_attention_drops_the_same_weights_in_both_directions(evaluate, dtype):
    q, k = sample(2, 2, 16, 16, dtype=dtype), sample(2, 2, 16, 16, dtype=dtype)
    identity = torch.eye(16, dtype=dtype, device=DEVICE).repeat(2, 2, 1, 1)
    dropped, _, grad_q, _, grad_v = evaluate(attention_both_directions(0.25), [identity, q, k, identity])
    is_kept = dropped.to(DEVICE) != 0
    assert is_kept.float().mean().item() == pytest.approx(0.75, abs=0.07)
    leaf = q.float().requires_grad_()
    expected = (leaf @ k.float().mT / 4).softmax(-1) * is_kept / 0.75
    expected = [expected, expected.mT, *torch.autograd.grad(expected, leaf, identity.float())]
    assert_close([dropped, grad_v, grad_q], [each.to(dtype) for each in expected], rtol=0.01, atol=2e-3)


def test_attention_returns_its_random_state_as_torch_does():
    q = sample(1, 2, 4, 8)
    output, _, seed, offset = run_with_library(lambda ops, q: ops.sdpfa_fwd(q, q, q, is_causal=True, scale=0.5), [q])
    assert_close(output, functional.scaled_dot_product_attention(q, q, q, is_causal=True, scale=0.5))
    assert [(each.dtype, each.shape) for each in (seed, offset)] == [(torch.uint64, (2,)), (torch.uint64, ())]


@both_ways
@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("split", ["m", "n", "k"])
def test_grouped_mm(evaluate, split, is_scaled):
    dtype = torch.float8_e4m3fn if is_scaled else torch.bfloat16
    a = sample(*[3] * (split == "n"), 48, 48, dtype=dtype)
    b = sample(*[3] * (split == "m"), 48, 48, dtype=dtype)
    offsets = torch.tensor([16, 16, 48], dtype=torch.int32, device=DEVICE)
    scales = [sample(48) if split == own else sample(3, 48) for own in "mn"]
    if split == "k":
        scales = [each.flatten() for each in scales]

    def body(ops, *operands):
        return ops.grouped_mm(*operands)[0] if is_scaled else ops.grouped_mm(*operands)

    outputs = evaluate(body, [a, b, offsets, *scales[: 2 * is_scaled]])
    whole = a.float() @ b.float()
    if split == "k":
        whole = torch.stack([a.float()[:, i:j] @ b.float()[i:j] for i, j in ((0, 16), (16, 16), (16, 48))])
    if is_scaled:
        whole = whole * scales[0].view(-1, 48, 1) * scales[1].view(-1, 1, 48)
    expected = {
        "m": torch.cat([whole[0, :16], whole[2, 16:]]),
        "n": torch.cat([whole[0, :, :16], whole[2, :, 16:]], 1),
        "k": whole,
    }
    assert_close(outputs, expected[split].bfloat16(), **ROUGHLY)


@both_ways
@pytest.mark.parametrize("size", [32, 5])
@pytest.mark.parametrize("is_rowwise", [False, True])
def test_scaled_mm(evaluate, size, is_rowwise):
    def body(ops, a, b, scale_a, scale_b, bias):
        plain, *absent = ops.scaled_mm(a, b, scale_a, scale_b)
        assert absent == [None, None]
        return plain, ops.scaled_mm(a, b, scale_a, scale_b, 2.0, bias, 0.5, DataType.Float)[0]

    a, b = sample(7, size, dtype=torch.float8_e4m3fn), sample(size, size, dtype=torch.float8_e4m3fn)
    scales, bias = [sample(7, 1), sample(1, size)] if is_rowwise else [sample(), sample()], sample(size)
    product = (a.float() * scales[0]) @ (b.float() * scales[1])
    assert_close(evaluate(body, [a, b, *scales, bias]), [product.bfloat16(), 2 * product + bias / 2], **ROUGHLY)


MISTAKES = {
    "matmul: the inner sizes must be equal, but got 4 and 3": lambda ops, x: ops.matmul(x, x),
    "matmul: expected operands of one dtype": lambda ops, x: ops.matmul(x, ops.cast(x, DataType.Half)),
    "topk: k is 5, but there are 4": lambda ops, x: ops.topk(x, 5),
    "argsort: axis 2 is out of range": lambda ops, x: ops.argsort(x, 2),
    "sdpfa_fwd: expected operands of one rank, 4 or more": lambda ops, x: ops.sdpfa_fwd(x, x, x),
    "scaled_mm: scaling the output": lambda ops, x: ops.scaled_mm(x, ops.permute(x, [1, 0]), x, x, output_gamma=True),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    with pytest.raises(RuntimeError, match=message):
        define(MISTAKES[message], [sample(3, 4)], static_sizes=True)
