"""Attention that is written as products, sums and a softmax is one kernel."""

import math
import re

import pytest
import torch
from attending import (
    attention,
    dots,
    fixing,
    hiding_after,
    in_torch,
    narrowed,
    operands,
    up_to_position,
    weighted,
    widened,
)
from support import DEVICE, assert_close, assert_equal, define, execute, plan_of, sample, shrunken_target

from nvfuser import DataType

CAPABILITY = (9, 0) if DEVICE == "cpu" else torch.cuda.get_device_capability()
HAS_CLUSTERS = CAPABILITY >= (9, 0)
on_tensor_cores = pytest.mark.skipif(CAPABILITY < (8, 0), reason="this GPU lacks the instruction")


def check(body, inputs, expected, *, kernels=1, is_claimed=True, **options):
    fd = define(body, inputs, **options)
    results = execute(fd, inputs, kernels=kernels)
    expected = expected if isinstance(expected, list) else [expected]
    assert_close(results, [each.float() for each in expected], rtol=1e-4, atol=2e-5)
    assert ("nvfuser_attention" in plan_of(fd)) == is_claimed, plan_of(fd)
    return fd


def position_at(position):
    return torch.tensor([position], device=DEVICE)


@pytest.mark.parametrize(
    "sizes",
    [
        {"group": 1, "keys": 2, "depth": 2},
        {"group": 4, "keys": 300, "depth": 64, "dtype": torch.bfloat16},
        {"group": 7, "keys": 67, "depth": 80, "width": 24, "dtype": torch.float16},
        {"group": 11, "heads": 1, "keys": 19, "depth": 13, "width": 7, "dtype": torch.bfloat16},
        {"group": 3, "queries": 5, "batch": 3, "depth": 12},
        {"batch": 64, "heads": 1, "keys": 9, "depth": 8},
        {"group": 1, "heads": 1, "keys": 5, "depth": 260, "width": 132},
    ],
    ids=lambda sizes: "-".join(f"{name}{size}" for name, size in sizes.items()),
)
def test_ragged_sizes(sizes):
    inputs = operands(**sizes)
    check(attention, inputs, in_torch(*inputs))


@pytest.mark.parametrize(
    ("choices", "words"),
    [
        ({"blocks": 1, "threads": 32, "lanes": 1, "keys_in_flight": 1}, "32 keys at a time, by 1 lane each; keys that"),
        ({"blocks": 1, "threads": 128, "lanes": 32, "queries": 2, "prefetches": False}, "takes 2 of those"),
        ({"blocks": 4, "threads": 32, "keys_in_flight": 3}, "4 blocks of a cluster" if HAS_CLUSTERS else "4 blocks"),
        ({"blocks": 19, "threads": 32, "keys_in_flight": 1}, "19 blocks of the grid"),
    ],
)
def test_any_choices_give_the_same_result_and_skip_what_is_masked(choices, words):
    q, k, v = operands(group=3, keys=201, depth=24)
    fd = define(up_to_position, [q, k, v, position_at(0)], constraints=fixing(**choices))
    for position in 200, 77, 0:
        expected = in_torch(q, k, v, hiding_after(position))
        # A slot that was read would spoil the result.
        stale = [x.index_fill(2, torch.arange(position + 1, 201, device=DEVICE), math.nan) for x in (k, v)]
        first, second = (execute(fd, [q, *stale, position_at(position)], kernels=1) for _ in range(2))
        assert_close(first, expected.float(), rtol=1e-4, atol=2e-5)
        assert_equal(first, second)
    assert words in plan_of(fd)


@on_tensor_cores
@pytest.mark.parametrize(
    ("sizes", "choices"),
    [
        ({"group": 4, "keys": 300, "depth": 64}, {}),
        ({"group": 1, "depth": 8, "dtype": torch.float16}, {"keys_in_flight": 8, "threads": 32}),
        ({"group": 7, "keys": 131, "depth": 80, "width": 136}, {"threads": 32, "blocks": 3}),
        ({"group": 5, "queries": 3, "batch": 2, "keys": 97, "dtype": torch.float16}, {"threads": 32, "blocks": 1}),
    ],
)
def test_16_bit_operands_use_tensor_cores(sizes, choices):
    q, k, v = operands(**{"dtype": torch.bfloat16} | sizes)
    keys, queries = k.shape[2], q.shape[2]
    mask = sample(len(q), q.shape[1], queries, keys, dtype=torch.bool)
    mask[..., 16:33], mask[..., -1] = False, True
    expected = in_torch(q * 2, k, v, lambda scores: scores.masked_fill(~mask, -math.inf))
    k[:, :, 16:33] = v[:, :, 16:33] = math.nan

    def body(ops, q, k, v, mask):
        return attention(ops, q, k, v, lambda scores: ops.where(mask, scores * 2, -math.inf))

    fd = define(narrowed(body, q.dtype), [q, k, v, mask], constraints=fixing(**choices))
    first, second = (execute(fd, [q, k, v, mask], kernels=1) for _ in range(2))
    assert_close(first, expected.to(q.dtype), rtol=torch.finfo(q.dtype).eps, atol=torch.finfo(q.dtype).eps)
    assert_equal(first, second)
    assert "on tensor cores" in plan_of(fd)


@on_tensor_cores
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensor_cores_err_no_more_than_rounding_the_result(dtype):
    inputs = operands(group=8, keys=150, depth=32, dtype=dtype)
    fd = define(narrowed(attention, dtype), inputs)
    (result,), exact = execute(fd, inputs, kernels=1), in_torch(*inputs)
    assert "on tensor cores" in plan_of(fd)
    assert (result - exact).norm() < 1.01 * (exact.to(dtype) - exact).norm()


@on_tensor_cores
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_tensor_cores_keep_an_infinite_value_whatever_its_weight(dtype):
    def body(ops, q, k, v, bias):
        return attention(ops, q, k, v, lambda scores: scores + bias)

    q, k, v = operands(keys=16, dtype=dtype)
    v[0, 0].fill_diagonal_(math.inf)
    inputs = [q * 0, k, v, -torch.arange(16.0, device=DEVICE)]
    fd = define(narrowed(body, dtype), inputs)
    (result,) = execute(fd, inputs, kernels=1)
    assert "on tensor cores" in plan_of(fd)
    assert result[0, :2].isposinf().all()
    assert result[0, 2:].isfinite().all()


@pytest.mark.parametrize("wide", ["query", "result"])
def test_tensor_cores_round_nothing_that_would_show(wide):
    q, k, v = operands(dtype=torch.float16)
    inputs = [q.float() * 1e5 if wide == "query" else q, k, v]
    fd = define(attention if wide == "result" else narrowed(attention, torch.float16), inputs)
    (result,) = execute(fd, inputs, kernels=1)
    assert_close(result, in_torch(*inputs).to(result.dtype))
    with pytest.raises(RuntimeError, match="do not suit tensor cores"):
        define(attention, inputs, constraints=fixing(uses_tensor_cores=True)).execute(inputs)


def test_a_choice_that_cannot_run_is_refused():
    inputs = operands()
    with pytest.raises(RuntimeError, match="attention's lanes: expected a power of two from 1 to 32, but got 3"):
        define(attention, inputs, constraints=fixing(lanes=3)).execute(inputs)


def test_a_cap_a_bias_and_a_window_fuse():
    def body(ops, q, k, v, slopes, start):
        places = ops.iota(k.size(2))

        def change(scores):
            biased = ops.tanh(scores * 0.5) * 2 + ops.broadcast(slopes, [False, True, True]) * widened(ops, places)
            return biased + widened(ops, ops.where(ops.ge(places, start), 0.0, -math.inf))

        return attention(ops, q, k, v, change)

    q, k, v = operands()
    slopes, places = sample(4) / 10, torch.arange(37, device=DEVICE)
    expected = in_torch(
        q, k, v, lambda x: ((x * 0.5).tanh() * 2 + slopes.view(4, 1, 1) * places).masked_fill(places < 20, -math.inf)
    )
    k[:, :, :20] = v[:, :, :20] = math.nan
    check(body, [q, k, v, slopes, position_at(20)], expected)


def test_a_finite_bias_hides_nothing():
    q, k, v = operands(queries=2)
    bias = torch.full((2, 37), torch.finfo(torch.float32).min, device=DEVICE)
    bias[0, :5] = 0
    expected = in_torch(q, k, v, lambda scores: scores + bias)
    check(lambda ops, q, k, v, bias: attention(ops, q, k, v, lambda x: x + bias), [q, k, v, bias], expected)
    assert_close(expected[:, ::2, 1], v.double().mean(2))


def test_special_scores_and_values_spread_as_in_torch():
    q, k, v = operands(group=1, heads=5, queries=2)
    bias = torch.zeros(5, 2, 37, device=DEVICE)
    bias[0, 0] = bias[1, 1, 1:] = -math.inf
    bias[2, 0, 3], bias[3, 1, 30] = math.inf, math.nan
    v[0, 4, 36, 2] = math.inf
    expected = in_torch(q, k, v, lambda scores: scores + bias)
    assert expected.isnan().all(-1).sum() == 3
    check(lambda ops, q, k, v, bias: attention(ops, q, k, v, lambda x: x + bias), [q, k, v, bias], expected)


def test_the_division_may_follow_the_sum_and_guard_a_row_that_is_all_hidden():
    def body(ops, q, k, v, mask):
        scores = ops.where(mask, dots(ops, q, k) * 0.25, -math.inf)
        peak = ops.max(scores, [3], True)
        raised = ops.exp(scores - ops.where(ops.isneginf(peak), 0.0, peak))
        return weighted(ops, raised, v) / ops.maximum(ops.sum(raised, [3], True), 1.0)

    q, k, v = operands(queries=3)
    mask = sample(3, 37, dtype=torch.bool)
    mask[1] = False
    check(body, [q, k, v, mask], in_torch(q, k, v, lambda x: x.masked_fill(~mask, -math.inf)).nan_to_num())


def test_a_quantised_cache_is_converted_in_registers():
    def body(ops, q, k, v, by_key, by_column, position):
        return up_to_position(ops, q, widened(ops, k) * by_key, widened(ops, v) / by_key * by_column, position)

    q, k, v = operands(depth=32)
    k, v = ((x * 20).to(torch.int8) for x in (k, v))
    by_key, by_column = sample(1, 2, 37, 1).abs() / 40 + 0.05, sample(32) / 400
    expected = in_torch(q, k * by_key, v / by_key * by_column, hiding_after(21))
    fd = check(body, [q, k, v, by_key, by_column, position_at(21)], expected)
    assert "writes 512 B" in plan_of(fd)


def test_keys_may_be_gathered_joined_or_transposed():
    def body(ops, q, k, new, v, slots):
        return attention(ops, q, ops.cat([k, new], 2), ops.index_select(v, slots, 2))

    q, k, v = operands()
    slots, k = torch.randperm(37, device=DEVICE), k.mT.contiguous().mT
    check(body, [q, k[:, :, :36], k[:, :, 36:].contiguous(), v, slots], in_torch(q, k, v[:, :, slots]))


def test_the_work_on_the_result_and_on_the_weights_fuses():
    def body(ops, q, k, v, kept, gate):
        weights = ops.softmax(dots(ops, q, k) * 0.25, 3) * kept
        return ops.reshape(ops.permute(weighted(ops, weights, v), [0, 2, 1, 3]), [2, 3, 64]) * ops.sigmoid(gate)

    q, k, v = operands(batch=2, queries=3)
    kept, gate = sample(37), sample(2, 3, 64)
    expected = in_torch(q, k, v * kept.view(37, 1)).transpose(1, 2).flatten(2) * gate.sigmoid()
    check(body, [q, k, v, kept, gate], expected)


def test_only_a_narrow_result_is_stored():
    def body(ops, q, k, v):
        result = widened(ops, ops.cast(attention(ops, q, k, v), DataType.BFloat16))
        return ops.sum(result, [1])

    inputs = operands(dtype=torch.bfloat16)
    fd = define(body, inputs)
    assert_close(execute(fd, inputs, kernels=2), in_torch(*inputs).sum(1).float(), rtol=0, atol=0.02)
    assert "reads 4.86 kB, writes 128 B" in plan_of(fd)


def softmax_of(q, k):
    return (q.double() @ k.double().repeat_interleave(2, 1).mT * 0.25).softmax(-1)


def weights_are_returned(ops, q, k, v):
    weights = ops.softmax(dots(ops, q, k) * 0.25, 3)
    return [weighted(ops, weights, v), weights]


def softmax_is_down_the_queries(ops, q, k, v):
    return weighted(ops, ops.softmax(dots(ops, q, k), 2), v)


def some_weights_are_used(ops, q, k, v):
    weights = ops.softmax(dots(ops, q, k) * 0.25, 3)
    return weighted(ops, ops.slice(weights, [0] * 4, [1, 4, 6, 4]), ops.slice(v, [0] * 4, [1, 2, 4, 16]))


def weights_are_transposed(ops, q, k, v):
    return weighted(ops, ops.permute(ops.softmax(dots(ops, q, k) * 0.25, 3), [0, 1, 3, 2]), v)


def sum_is_of_other_terms(ops, q, k, v):
    scores = dots(ops, q, k) * 0.25
    raised = ops.exp(scores - ops.max(scores, [3], True))
    return weighted(ops, raised / ops.sum(raised * raised, [3], True), v)


@pytest.mark.parametrize(
    ("body", "weights_from"),
    [
        (weights_are_returned, lambda weights: weights),
        (softmax_is_down_the_queries, None),
        (some_weights_are_used, lambda weights: weights * (torch.arange(6, device=DEVICE) < 4)),
        (weights_are_transposed, lambda weights: weights.mT),
        (sum_is_of_other_terms, lambda weights: weights * weights.amax(3, True) / weights.square().sum(3, True)),
    ],
)
def test_what_only_resembles_attention_is_planned_as_usual(body, weights_from):
    q, k, v = operands(queries=6, keys=6)
    weights = weights_from(softmax_of(q, k)) if weights_from else (q @ k.repeat_interleave(2, 1).mT).softmax(2).double()
    expected = [weights @ v.double().repeat_interleave(2, 1), weights][: 2 if body is weights_are_returned else 1]
    check(body, [q, k, v], expected, kernels=None, is_claimed=False)


@pytest.mark.parametrize("reads_old_keys", [False, True])
def test_a_cache_that_the_fusion_writes(reads_old_keys):
    q, k, v = operands()
    new, slot = sample(1, 2, 1, 16), torch.full((1, 2, 1, 16), 5, device=DEVICE)
    new_k, new_v = (x.scatter(2, slot, new) for x in (k, v))
    expected = in_torch(q, *((k, new_k) if reads_old_keys else (new_k, new_v)))

    def body(ops, q, k, v, new, slot):
        written = [ops.scatter(x, slot, new, 2) for x in (k, v)]
        for x, target in zip(written, (k, v), strict=True):
            ops._definition.add_output(x, alias_input=target)
        return attention(ops, q, *((k, written[0]) if reads_old_keys else written))

    check(body, [q, k, v, new, slot], expected, kernels=None, is_claimed=not reads_old_keys)
    assert_equal([k, v], [new_k, new_v])


@on_tensor_cores
@pytest.mark.parametrize("place", ["bias", "gate"])
def test_a_product_s_epilogue_stops_short_of_attention(place):
    def body(ops, q, k, v, x, weight):
        made = ops.reshape(ops.linear(x, weight), [1, 4, 1, 16])
        if place == "bias":
            return attention(ops, q, k, v, lambda scores: scores + made)
        return ops.cast(attention(ops, q, k, v) * ops.sigmoid(made), DataType.Half)

    q, k, v = operands(keys=16, dtype=torch.float16)
    x, weight = (sample(rows, 32, dtype=torch.float16) / 4 for rows in (1, 64))
    made = (x.double() @ weight.double().T).view(1, 4, 1, 16)
    expected = in_torch(q, k, v, lambda x: x + made) if place == "bias" else in_torch(q, k, v) * made.sigmoid()
    fd = define(body, [q, k, v, x, weight])
    (result,) = execute(fd, [q, k, v, x, weight], kernels=2)
    assert_close(result.double(), expected, rtol=3e-3, atol=3e-3)
    assert "nvfuser_attention" in plan_of(fd)
    assert "nvfuser_product" in plan_of(fd)


def test_a_small_gpu_gets_smaller_blocks():
    inputs = operands(group=8, depth=64)
    target = shrunken_target(sm_count=1, cluster_size=1, shared_bytes_per_block=2 << 10)
    fd = check(attention, inputs, in_torch(*inputs), target=target)
    assert "a block of 32 threads takes 2 of those" in plan_of(fd)


def decoding(batch, group, keys, depth, target, dtype=torch.bfloat16):
    sizes = (8 * group, 1), (8, keys), (8, keys)
    inputs = [torch.empty(batch, *each, depth, dtype=dtype, device="meta") for each in sizes]
    inputs.append(torch.empty(1, dtype=torch.int64, device="meta"))
    return define(narrowed(up_to_position, dtype), inputs).compile_for(inputs, target=target)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ((1, 4, 8192, 128, "sm_80"), "on tensor cores.* blocks of the grid"),
        ((1, 4, 1024, 64, "sm_90"), "takes 4 of those.* on tensor cores.* 8 blocks of a cluster"),
        ((2, 4, 1024, 128, "sm_90"), "4 blocks of a cluster"),
        ((64, 16, 4096, 256, "sm_100", torch.float16), "takes 8 of those.* on tensor cores"),
        ((64, 8, 1024, 128, "sm_120", torch.float32), "takes 8 of those.* by 32 lanes"),
    ],
)
def test_a_model_s_attention_compiles_without_spills(case, words):
    program = decoding(*case)
    assert [kernel.spill_bytes for kernel in program.kernels] == [0]
    assert re.search(words, str(program))


def test_sizes_are_not_in_the_text():
    first, second = (decoding(batch, 4, keys, 64, "sm_90").kernels[0] for batch, keys in ((48, 1001), (40, 1531)))
    assert first.source == second.source


def test_a_huge_cache_gets_wide_indices():
    assert "using Index = int;" in decoding(8, 4, 1 << 17, 128, "sm_90").kernels[0].source
    assert "using Index = int;" not in decoding(17, 4, 1 << 17, 128, "sm_90").kernels[0].source
