"""Products of few rows are generated kernels. Operands are small whole numbers, so every order of adding is exact."""

import re

import pytest
import torch
from norms import layer_norm, rms_norm
from support import (
    DATA_TYPES,
    DEVICE,
    assert_close,
    assert_equal,
    counting,
    define,
    dtype_name,
    execute,
    plan_of,
    run_on_reference,
    sample,
    shrunken_target,
)
from test_candidates import fixed

from nvfuser import DataType, FusionDefinition

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0), reason="needs sm_90")

BF16 = torch.bfloat16
NARROW = pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=dtype_name)


def whole(*shape, dtype=BF16):
    return torch.randint(-3, 4, shape, device=DEVICE).to(dtype)


def meta(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def exact_linear(x, weight, bias=None):
    return torch.nn.functional.linear(*(each if each is None else each.double() for each in (x, weight, bias))).to(
        x.dtype
    )


def linear(ops, *operands):
    return ops.linear(*operands)


def narrow(ops, x):
    return ops.cast(x, DataType.BFloat16)


def check(body, inputs, *, kernels=1, **tolerances):
    """Compare with the reference evaluator, and return the definition."""
    fd = define(body, inputs)
    with counting() as counts:
        outputs = execute(fd, inputs, kernels=kernels)
    assert counts["library_calls"] == 0
    assert_close(outputs, run_on_reference(body, inputs), **(tolerances or {"rtol": 0, "atol": 0}))
    return fd


@NARROW
@pytest.mark.parametrize(
    ("rows", "features", "depth"),
    [(1, 1, 8), (1, 40, 64), (2, 17, 104), (5, 37, 200), (9, 48, 520), (33, 20, 96), (64, 24, 64)],
)
def test_ragged_sizes(rows, features, depth, dtype):
    inputs = [whole(rows, depth, dtype=dtype), whole(features, depth, dtype=dtype), whole(features, dtype=dtype)]
    assert_equal(execute(define(linear, inputs), inputs, kernels=1), exact_linear(*inputs))


@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (2, 1, 2, 32)], ids=str)
def test_matmul_with_a_transposed_weight(shape):
    x, weight = whole(*shape), whole(24, 32)
    assert_equal(
        execute(define(lambda ops, a, b: ops.matmul(a, b), [x, weight.T]), [x, weight.T], kernels=1),
        exact_linear(x, weight),
    )


def test_operands_with_gaps_and_odd_offsets():
    x, weight = whole(72, 5).T[1:4, 3:67], whole(40, 75)[::2, 1:65]
    assert_equal(execute(define(linear, [x, weight]), [x, weight], kernels=1), exact_linear(x, weight))


def test_what_lies_beyond_an_operand_does_not_reach_the_result():
    x, weight = (torch.full(shape, torch.nan, dtype=BF16, device=DEVICE) for shape in [(8, 64), (32, 64)])
    x, weight = x[:3, :40].copy_(whole(3, 40)), weight[:19, :40].copy_(whole(19, 40))
    weight[4, 7] = torch.inf
    assert_equal(execute(define(linear, [x, weight]), [x, weight], kernels=1), exact_linear(x, weight))


def normed_weight(ops, x, w):
    return ops.linear(x, narrow(ops, ops.sub(w, ops.max(w, [1], True))))


def weight_just_written(ops, x, w):
    return ops.linear(x, ops.slice_scatter(w, x, 0, 3, 7))


def queries_by_keys(ops, x, w):
    keys = narrow(ops, ops.sign(ops.linear(x, narrow(ops, ops.neg(w)))))
    return ops.matmul(narrow(ops, ops.sign(ops.linear(x, w))), ops.permute(keys, [1, 0]))


def sorted_weight(ops, x, w):
    return ops.linear(x, ops.topk(w, 16, 1, sorted=True)[0])


@pytest.mark.parametrize("body", [normed_weight, weight_just_written, queries_by_keys, sorted_weight])
def test_a_weight_that_an_earlier_step_makes(body):
    inputs = [whole(4, 16), whole(24, 16)]
    fd = define(body, inputs)
    assert_equal(execute(fd, inputs), run_on_reference(body, inputs))
    assert "not generated" not in plan_of(fd)


def test_every_candidate_runs_rightly():
    inputs = [whole(9, 328), whole(100, 328)]
    target = shrunken_target(sm_count=2, cluster_size=2, threads_per_block=128)
    plans = ""
    for choices in define(linear, inputs)._executor.candidates(inputs, target):
        choices.runs, choices.tiles_in_block = min(choices.runs, 2), 2
        choices.preloads_epilogue = choices.reloads_each_run = "shares_sm=true" in repr(choices)
        fd = define(linear, inputs, target=target, constraints=fixed(choices))
        assert torch.equal(execute(fd, inputs, kernels=1)[0], exact_linear(*inputs)), choices
        plans += plan_of(fd)
    assert all(words in plans for words in ["3 warps x 1", "1 warp x 4", "a cluster of 2", "3 steps"])


def gated(ops, x, gate, up, residual):
    return narrow(ops, ops.add(ops.mul(ops.relu(ops.linear(x, gate)), ops.linear(x, up)), residual))


def gated_by_halves(ops, x, weight):
    both = ops.linear(x, weight)
    return ops.mul(ops.relu(ops.slice(both, [0, 0], [3, 20])), ops.slice(both, [0, 20], [3, 40]))


def test_a_gate_and_a_residual_are_the_epilogue():
    assert "2 sums" in plan_of(check(gated, [whole(3, 64), whole(21, 64), whole(21, 64), whole(3, 21)]))
    assert "2 sums" in plan_of(check(gated_by_halves, [whole(3, 64), whole(40, 64)]))


def rotated_halves(ops, x, weight, cos, sin):
    heads = ops.reshape(ops.linear(x, weight), [3, 4, 12])
    low, high = ops.slice(heads, [0, 0, 0], [3, 4, 6]), ops.slice(heads, [0, 0, 6], [3, 4, 12])
    turned = ops.cat([ops.neg(high), ops.cast(low, DataType.Float)], 2)
    return ops.permute(ops.add(ops.mul(heads, cos), ops.mul(turned, sin)), [1, 0, 2])


def rotated_neighbours(ops, x, weight, cos, sin):
    pairs = ops.reshape(ops.linear(x, weight), [3, 4, 6, 2])
    even, odd = ops.slice(pairs, [0, 0, 0, 0], [3, 4, 6, 1]), ops.slice(pairs, [0, 0, 0, 1], [3, 4, 6, 2])
    turned = ops.reshape(ops.cat([ops.neg(odd), ops.cast(even, DataType.Float)], 3), [3, 4, 12])
    return ops.add(ops.mul(ops.reshape(pairs, [3, 4, 12]), cos), ops.mul(turned, sin))


@pytest.mark.parametrize("body", [rotated_halves, rotated_neighbours])
def test_a_rotation_is_the_epilogue(body):
    assert "2 sums" in plan_of(check(body, [whole(3, 32), whole(48, 32), whole(3, 1, 12), whole(3, 1, 12)]))


def test_an_epilogue_that_mixes_rows_is_another_kernel():
    def shifted(ops, x, weight):
        y = ops.linear(x, weight)
        return ops.add(y, ops.cat([ops.slice(y, [1, 0], [3, 16]), ops.slice(y, [0, 0], [1, 16])], 0))

    check(shifted, [whole(3, 32), whole(16, 32)], kernels=2)


def test_a_product_that_is_also_returned_is_computed_once():
    def both(ops, x, weight):
        y = ops.linear(x, weight)
        return [y, ops.neg(y)]

    assert plan_of(check(both, [whole(3, 32), whole(16, 32)], kernels=2)).count("features of depth") == 1


def test_the_larger_of_two_products_with_other_inputs_takes_the_epilogue():
    def low_rank(ops, x, base, down, up):
        return ops.add(ops.linear(x, base), ops.linear(ops.linear(x, down), up))

    fd = check(low_rank, [whole(2, 32), whole(40, 32), whole(8, 32), whole(40, 8)], kernels=3)
    assert fd._executor.last_program().kernels[-1].name == "nvfuser_product_add"


@pytest.mark.parametrize("rows", [1, 3, 20])
def test_a_norm_is_the_prologue_and_siblings_share_a_launch(rows):
    def projections(ops, x, gain, *weights):
        normed = narrow(ops, rms_norm(ops, x, gain))
        return [ops.linear(normed, weight) for weight in weights]

    inputs = [sample(rows, 264, dtype=BF16), sample(264, dtype=BF16), whole(48, 264), whole(16, 264), whole(16, 264)]
    assert re.search("3 independent tasks.*reduces the input", plan_of(check(projections, inputs, rtol=2e-2, atol=0.2)))


def test_a_layer_norm_is_the_prologue():
    def normed(ops, x, gain, shift, weight):
        return ops.linear(narrow(ops, layer_norm(ops, x, gain, shift)), weight)

    check(normed, [sample(2, 2, 96, dtype=BF16), whole(96), whole(96), whole(24, 96)], rtol=2e-2, atol=0.2)


@pytest.mark.parametrize(("axis", "is_returned"), [(0, False), (1, True)])
def test_a_reduction_that_is_no_prologue_has_its_own_kernel(axis, is_returned):
    def centred(ops, x, weight):
        peak = ops.max(x, [axis], True)
        return [ops.linear(narrow(ops, ops.sub(x, peak)), weight), *[peak] * is_returned]

    check(centred, [whole(16, 16), whole(24, 16)], kernels=2)


def cache_write(inputs):
    with FusionDefinition() as fd:
        x, weight, cache, position = map(fd.from_pytorch, inputs)
        new = fd.ops.reshape(fd.ops.linear(x, weight), [2, 1, 24])
        fd.add_output(fd.ops.scatter(cache, fd.ops.broadcast_in_dim(position, [2, 1, 24], [1]), new, 1), cache)
    return fd


def test_a_write_into_a_cache_is_the_epilogue():
    x, weight, cache = whole(2, 32), whole(24, 32), whole(2, 5, 24)
    expected = cache.clone()
    expected[:, 3] = exact_linear(x, weight)
    inputs = [x, weight, cache, torch.tensor([3], device=DEVICE)]
    execute(cache_write(inputs), inputs, kernels=1)
    assert_equal(cache, expected)


@pytest.mark.skipif(DEVICE == "cuda", reason="a device assertion ends the CUDA context")
@pytest.mark.parametrize("position", [-1, 5])
def test_a_position_outside_the_cache_is_an_assertion_and_writes_nothing(position):
    memory = torch.zeros(4, 5, 24, dtype=BF16)
    inputs = [whole(2, 32), whole(24, 32), memory[1:3], torch.tensor([position])]
    with pytest.raises(RuntimeError, match="index is out of range"):
        cache_write(inputs).execute(inputs)
    assert not memory.any()


def test_a_product_reads_its_input_before_that_is_overwritten():
    x, weight = whole(3, 32), whole(32, 32)
    expected = exact_linear(x, weight)
    with FusionDefinition() as fd:
        handle = fd.from_pytorch(x)
        fd.add_output(fd.ops.linear(handle, fd.from_pytorch(weight)), handle)
    execute(fd, [x, weight], kernels=2)
    assert_equal(x, expected)


def every_byte(features, length, dtype):
    return (torch.arange(features * length, device=DEVICE) * 7 % 256).to(torch.uint8).view(dtype).view(features, length)


def nibbles(ops, packed, high_first=False):
    parts = [ops.bitwise_and(packed, 15), ops.bitwise_right_shift(packed, 4)][:: -1 if high_first else 1]
    return ops.reshape(ops.cat([ops.broadcast(each, [False, False, True]) for each in parts], 2), [16, 64])


def eight_in_a_word(ops, packed):
    shifts = ops.mul(ops.iota(8, 0, 1, DataType.Int32), 4)
    return ops.reshape(
        ops.bitwise_and(ops.bitwise_right_shift(ops.broadcast(packed, [False, False, True]), shifts), 15), [16, 64]
    )


def by_group(ops, values, scale):
    return ops.reshape(ops.mul(ops.reshape(values, [16, 2, 32]), ops.broadcast(scale, [False, False, True])), [16, 64])


# For each format: the stored type, how many of it a row has, the weights, and the device function that converts them.
FORMATS = {
    "int8": (torch.int8, 64, lambda ops, w, s: w, "fields_as_pair"),
    "uint8": (torch.uint8, 64, lambda ops, w, s: w, "fields_as_pair"),
    "uint8_less_128": (
        torch.uint8,
        64,
        lambda ops, w, s: ops.sub(ops.cast(w, DataType.Float), 128.0),
        "fields_as_pair",
    ),
    "int8_by_group": (torch.int8, 64, by_group, "multiply_pairs"),
    "int4": (
        torch.uint8,
        32,
        lambda ops, w, s: by_group(ops, ops.sub(ops.cast(nibbles(ops, w), DataType.Float), 8.0), s),
        "multiply_pairs",
    ),
    "int4_that_wraps": (torch.uint8, 32, lambda ops, w, s: ops.sub(nibbles(ops, w), 8), "pair_of"),
    "signed_int4": (torch.int8, 32, lambda ops, w, s: nibbles(ops, w, high_first=True), "fields_as_pair"),
    "int4_in_words": (torch.int32, 8, lambda ops, w, s: eight_in_a_word(ops, w), "fields_as_pair"),
    "int8_divided": (torch.int8, 64, lambda ops, w, s: ops.div(ops.cast(w, DataType.Float), 3.0), "field_as_float"),
    "float8_e4m3": (
        torch.float8_e4m3fn,
        64,
        lambda ops, w, s: by_group(ops, ops.cast(w, DataType.Float), s),
        "float8_as_pair",
    ),
    "float8_e5m2": (torch.float8_e5m2, 64, lambda ops, w, s: w, "pair_of"),
}


@NARROW
@pytest.mark.parametrize("name", FORMATS)
def test_quantised_weights_are_converted_in_registers_to_the_same_bits(name, dtype):
    stored, length, unpack, converter = FORMATS[name]

    def weights(ops, packed, scale):
        return ops.cast(unpack(ops, packed, scale), DATA_TYPES[dtype])

    packed = every_byte(16, length * stored.itemsize, torch.uint8).view(stored)
    scale = sample(16, 2, dtype=dtype)
    # Each row of the identity picks out one column of the weights.
    inputs = [torch.eye(64, dtype=dtype, device=DEVICE), packed, scale]
    fd = define(lambda ops, x, *rest: ops.linear(x, weights(ops, *rest)), inputs)
    (expected,) = run_on_reference(weights, [packed, scale])
    assert_equal(execute(fd, inputs, kernels=1), exact_linear(inputs[0].cpu(), expected))
    assert converter in fd._executor.last_program().kernels[0]._text


def test_weights_from_a_table():
    def looked_up(ops, x, codes, table):
        return ops.linear(x, ops.reshape(ops.gather(table, ops.reshape(codes, [-1]), 0), [20, 40]))

    check(looked_up, [whole(3, 40), torch.randint(16, (20, 40), device=DEVICE), whole(16)])


@pytest.mark.parametrize(
    ("inputs", "target", "reason"),
    [
        ([meta(2, 64, dtype=torch.float32), meta(32, 64, dtype=torch.float32)], "sm_90", "not 16-bit floats"),
        ([meta(65, 64), meta(32, 64)], "sm_90", "too few tiles"),
        ([meta(2, 60), meta(32, 60)], "sm_90", "not a whole number of vectors"),
        ([meta(2, 64), meta(64, 32).T], "sm_90", "not stored with the summed axis innermost"),
        ([meta(64, 1 << 16), meta(4096, 1 << 16)], "sm_90", "does not fit in shared memory"),
        ([meta(16, 32768), meta(1024, 32768)], "sm_90", "so large beside its weight"),
        ([meta(24, 4096), meta(4096, 4096)], "sm_90", "so many rows"),
        ([meta(1, 2048), meta(128256, 2048)], "sm_90", "its weight is so large"),
        ([meta(2, 64), meta(32, 64)], "sm_75", "no tensor cores"),
    ],
)
def test_explain_says_why_the_library_runs_a_product(inputs, target, reason):
    program = define(linear, inputs).compile_for(inputs, target)
    assert not program.kernels
    assert re.search(f"not generated: .*{reason}", str(program))


@pytest.mark.parametrize("depth", [8192, 5504], ids=["whole_steps", "ragged"])
def test_no_branch_surrounds_the_products_of_a_step(depth):
    """After one, ptxas may wait for the loads that the step has just issued."""
    inputs = [meta(1, depth), meta(8192, depth)]
    lines = define(linear, inputs).compile_for(inputs).kernels[0]._text.splitlines()
    (at,) = (number for number, line in enumerate(lines) if "multiply_fragments" in line)
    enclosing = []
    for line in reversed(lines[:at]):
        if line.endswith("{") and indent(line) < indent((enclosing or [lines[at]])[-1]):
            enclosing.append(line)
    assert [line.split()[0] for line in enclosing[:3]] == ["for"] * 3


def indent(line):
    return len(line) - len(line.lstrip())


def test_a_weight_that_the_library_would_need_stored_allows_a_larger_input():
    inputs = [meta(32, 8192), meta(2048, 8192, dtype=torch.int8)]
    program = define(lambda ops, x, w: ops.linear(x, narrow(ops, w)), inputs).compile_for(inputs, "sm_90")
    assert "library call" not in str(program)


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"])
def test_a_quantised_gate_compiles_for_each_gpu(target):
    def body(ops, x, gain, gate, up, residual):
        return gated(ops, narrow(ops, rms_norm(ops, x, gain)), narrow(ops, gate), up, residual)

    inputs = [meta(8, 2048), meta(2048), meta(8192, 2048, dtype=torch.int8), meta(8192, 2048), meta(8, 8192)]
    (kernel,) = define(body, inputs).compile_for(inputs, target).kernels
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize(("features", "is_short"), [(4096, True), (8192, False)])
def test_a_short_product_leaves_half_of_an_sm(features, is_short):
    inputs = [meta(1, 2048), meta(features, 2048)]
    program = define(linear, inputs).compile_for(inputs, "sm_90")
    assert ("half of each SM" in str(program)) == is_short


@pytest.mark.parametrize("weight", ["only read", "updated", "overlapping an update", "computed"])
def test_a_weight_is_loaded_before_the_wait_only_if_no_running_kernel_can_write_it(weight):
    memory = whole(3, 16, 16)
    inputs = [whole(2, 16), memory[0], memory[1], memory[1 if weight == "overlapping an update" else 2]]
    with FusionDefinition() as fd:
        x, first, second, other = map(fd.from_pytorch, inputs)
        used = fd.ops.segment_set(second) if weight == "computed" else second
        fd.add_output(fd.ops.linear(fd.ops.linear(x, first), used))
        updated = second if weight == "updated" else other
        fd.add_output(narrow(fd.ops, fd.ops.neg(updated)), alias_input=updated)
    expected = exact_linear(exact_linear(*inputs[:2]), inputs[2])
    assert_equal(execute(fd, inputs), [expected])
    texts = [kernel._text for kernel in fd._executor.last_program().kernels if "product" in kernel.name]
    loads_early = ["load_vector" in text.partition("wait_for_previous_kernel")[0] for text in texts]
    assert loads_early == [False, weight == "only read"]


def test_weights_are_only_prefetched_before_the_wait(monkeypatch):
    inputs = [meta(1, 2048), meta(2048, 2048)]

    def statements():
        return define(linear, inputs).compile_for(inputs, "sm_90").kernels[0]._text.split(") {", 1)[1]

    early, late = statements().split("wait_for_previous_kernel()")
    assert {line.split("(")[0].strip() for line in early.splitlines() if "in_" in line} == {"prefetch"}
    assert "load_vector<8, ReadOnce>" in late
    monkeypatch.setenv("NVFUSER_DISABLE", "early_starts")
    assert not re.search("prefetch|wait_for_previous_kernel|admit_next_kernel", statements())
