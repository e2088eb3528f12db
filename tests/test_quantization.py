"""Float4, the block quantisers and the layouts of their scales, bit for bit against the formulas."""

import math
import re

import float4_formulas as formulas
import pytest
import torch
from float4_formulas import E4M3, FLOAT4
from support import (
    DEVICE,
    assert_equal,
    define,
    edge_values,
    execute,
    on_both_evaluators,
    run,
    run_on_reference,
    sample,
    shrunken_target,
)

import nvfuser
import nvfuser_direct
from nvfuser import DataType, FusionCache, FusionDefinition

F4, F8 = DataType.Float4_e2m1fn, DataType.Float8_e4m3fn


def raw(x):
    return x.view(torch.uint8).cpu()


def random_pairs(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, device=DEVICE).view(FLOAT4)


def spread_out(*shape, dtype=torch.float32):
    """Each row of 32 has another magnitude, from where scales are zero to where they saturate."""
    x = sample(*shape).reshape(-1, 16)
    powers = torch.randint(-14, 14, (len(x), 1), device=DEVICE)
    return (x * 2.0**powers).reshape(shape).to(dtype)


def with_edges(size, dtype):
    """A block for each edge value among ordinary ones, one full of it, and ones at the edges of rounding a scale."""
    edges = torch.cat([edge_values(dtype), (448 * torch.tensor([1, 1.01, 2.0**-127, 2.0**-126, 3e-39])).to(dtype)])
    among = (torch.randn(len(edges), size) * 1e-3).to(dtype)
    among[:, 3] = edges
    return torch.cat([among, edges[:, None].expand(-1, size)]).to(DEVICE)


def assert_same_float8(actual, expected):
    """Which NaN a conversion gives is not defined."""
    assert actual.dtype == expected.dtype
    assert_equal(*(raw(each).where(~each.cpu().float().isnan(), 0xFF) for each in (actual, expected)))


def assert_quantized(outputs, expected):
    values, scales = outputs
    if values.dtype == FLOAT4:
        assert_equal(raw(values), expected[0])
    else:
        assert_same_float8(values, expected[0])
    assert_same_float8(scales, expected[1])


def rms_norm(ops, x, weight):
    return ops.cast(ops.rms_norm(x, [x.size(-1)], weight), DataType.BFloat16)


# ---- Float4


@on_both_evaluators
def test_casts_round_to_even_and_saturate(evaluate):
    ties = torch.arange(29) / 4
    near = torch.cat([ties, ties.nextafter(ties + 1), ties.nextafter(ties - 1), edge_values(torch.float32)])
    x = torch.cat([near, -near]).to(DEVICE)
    pairs, back = evaluate(lambda ops, x: [y := ops.cast(x, F4), ops.cast(y, DataType.Float)], [x])
    assert (pairs.dtype, pairs.shape) == (FLOAT4, (len(x) // 2,))
    assert_equal(raw(pairs), formulas.bytes_of(formulas.codes_of(x)))
    assert_equal(raw(back), raw(formulas.values_of(pairs)))


@on_both_evaluators
def test_every_byte_is_read(evaluate):
    pairs = torch.arange(256, dtype=torch.uint8, device=DEVICE).view(FLOAT4).view(4, 64)
    wide, total = evaluate(lambda ops, x: [ops.cast(x, DataType.BFloat16), ops.add(x, x)], [pairs])
    assert_equal([raw(wide), total], [raw(formulas.values_of(pairs).bfloat16()), 2 * formulas.values_of(pairs)])


MOVES = {
    "odd slice": (lambda ops, x: ops.slice(x, [0, 1], [6, 11]), lambda x: x[:, 1:11]),
    "stepped slice": (lambda ops, x: ops.slice(x, [0, 0], [6, 12], [1, 2]), lambda x: x[:, ::2]),
    "pad": (lambda ops, x: ops.pad(x, [3, 1], 1.5), lambda x: torch.nn.functional.pad(x, [3, 1], value=1.5)),
    "cat": (lambda ops, x: ops.cat([x, x], 1), lambda x: torch.cat([x, x], 1)),
    "packed anew": (lambda ops, x: ops.stride_order(ops.permute(x, [1, 0]), [1, 0]), lambda x: x.t()),
    "rows": (lambda ops, x: ops.index_select(x, ops.iota(3, 5, -2), 0), lambda x: x[[5, 3, 1]]),
    "columns": (lambda ops, x: ops.index_select(x, ops.iota(4, 9, -3), 1), lambda x: x[:, [9, 6, 3, 0]]),
    "copy": (lambda ops, x: ops.set(ops.reshape(x, [9, 8])), lambda x: x.reshape(9, 8)),
}


@on_both_evaluators
def test_moves(evaluate):
    pairs = random_pairs(6, 6)
    outputs = evaluate(lambda ops, x: [move(ops, x) for move, _ in MOVES.values()], [pairs])
    expected = [formulas.bytes_of(formulas.codes_of(move(formulas.values_of(pairs)))) for _, move in MOVES.values()]
    assert_equal([*map(raw, outputs)], expected)


def test_views_of_whole_pairs_need_no_kernel():
    def body(ops, x):
        return ops.reshape(x, [3, 24]), ops.slice(x, [1, 4], [5, 10]), ops.permute(x, [1, 0]), x

    pairs = random_pairs(6, 6)
    expected = [raw(pairs).view(3, 12), raw(pairs)[1:5, 2:5], raw(pairs).t(), raw(pairs)]
    outputs = run(body, [pairs], kernels=0)
    assert {each.untyped_storage().data_ptr() for each in outputs} == {pairs.data_ptr()}
    for results in (outputs, run_on_reference(body, [pairs])):
        assert_equal([*map(raw, results)], expected)


@pytest.mark.parametrize(("dtype", "shape"), [(F4, [8, 5]), (DataType.Float4_e2m1fn_x2, [4, 5])])
def test_the_fastest_axis_is_the_packed_one(dtype, shape):
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor(shape, True, dtype, stride_order=[0, 1])
        assert (x.dtype(), x.size(0).value()) == (F4, 8)
        fd.add_output(fd.ops.cast(x, DataType.Float))
        fd.add_output(fd.ops.set(x))
    pairs = random_pairs(5, 4)
    wide, copy = fd.execute([pairs.t()])
    assert_equal([wide, raw(copy)], [formulas.values_of(pairs).t(), raw(pairs).t()])
    assert copy.stride() == (1, 4)
    with pytest.raises(RuntimeError, match=r"expected size 8 on axis 0, but got sizes \[8, 5\], with two elements"):
        fd.execute([random_pairs(5, 8).t()])
    assert nvfuser.pytorch_utils.torch_dtype_to_nvfuser_dtype(FLOAT4) == DataType.Float4_e2m1fn_x2


@on_both_evaluators
def test_packed_along_a_chosen_axis(evaluate):
    x = sample(130, 64)
    (pairs,) = evaluate(lambda ops, x: ops.stride_order(ops.cast(x, F4), [0, 1]), [x])
    assert pairs.stride() == (1, 65)
    assert_equal(raw(pairs).t(), formulas.bytes_of(formulas.codes_of(x.t())))


@pytest.mark.parametrize("enabled", ["emulate", ""])
def test_written_in_place(enabled, monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", enabled)
    whole = random_pairs(4, 12)
    expected = raw(whole).clone()
    with FusionDefinition() as fd:
        x = fd.from_pytorch(whole[:, 1:9])
        fd.add_output(fd.ops.neg(x), alias_input=x)
    fd.execute([whole[:, 1:9]])
    expected[:, 1:9] ^= 0x88
    assert_equal(raw(whole), expected)


def test_stored_between_kernels_at_any_size():
    x = sample(3, 5) * 3
    (y,) = run(lambda ops, x: ops.cast(ops.segment_set(ops.cast(x, F4)), DataType.Float), [x], kernels=2)
    assert_equal(y, formulas.values_of(formulas.codes_of(x))[:, ::2])


# ---- quantisers


@on_both_evaluators
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 0.37), (torch.bfloat16, None), (torch.float16, 900.0)])
def test_to_float4(evaluate, dtype, scale):
    x = torch.cat([with_edges(16, dtype), spread_out(536, 16, dtype=dtype)]).view(2, -1, 48)
    inputs = [x] if scale is None else [x, torch.tensor(scale, device=DEVICE)]
    assert_quantized(evaluate(lambda ops, *given: ops.nv_block_quantize(*given), inputs), formulas.to_float4(*inputs))


@on_both_evaluators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_to_float8(evaluate, dtype):
    x = torch.cat([with_edges(32, dtype), spread_out(100, 32, dtype=dtype)]).flatten()
    outputs = evaluate(lambda ops, x: ops.nv_block_quantize(x, block_size=32, dtype=F8), [x])
    assert_quantized(outputs, formulas.to_float8(x))


LAYOUTS = {
    "one block": lambda: spread_out(1, 16),
    "transposed": lambda: spread_out(48, 7).t(),
    "misaligned": lambda: spread_out(5, 48, dtype=torch.bfloat16)[:, 1:33],
    "expanded": lambda: sample(5, 1).expand(5, 32),
    "empty": lambda: sample(0, 32),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_layout(layout):
    x = LAYOUTS[layout]()
    outputs = run(lambda ops, x: ops.nv_block_quantize(x), [x], kernels={"empty": 0, "expanded": None}.get(layout, 1))
    assert_quantized(outputs, formulas.to_float4(x))
    assert outputs[0].is_contiguous()


@on_both_evaluators
@pytest.mark.parametrize(("rows", "blocks"), [(256, 8), (130, 5), (1, 1)])
def test_tiled_scales(evaluate, rows, blocks):
    x = spread_out(rows, 16 * blocks)
    values, scales = evaluate(lambda ops, x: ops.nv_block_quantize(x, None, True), [x])
    assert scales.shape == (math.ceil(rows / 128) * 128, math.ceil(blocks / 4) * 4)
    assert scales.is_contiguous()
    assert_quantized([values, raw(scales).view(-1)[formulas.places(rows, blocks)].view(E4M3)], formulas.to_float4(x))


@on_both_evaluators
@pytest.mark.parametrize(("counts", "blocks"), [([5, 0, 130, 128, 1, 0], 5), ([3], 4), ([0, 1], 1)])
def test_groups(evaluate, counts, blocks):
    def body(ops, x, scales, *offsets):
        return *ops.nv_grouped_block_quantize(x, *offsets), ops.preprocess_grouped_matmul_input_sf(scales, *offsets)

    x = spread_out(sum(counts), 16 * blocks)
    expected = formulas.to_float4(x)
    inputs = [each.to(DEVICE) for each in (x, expected[1], *formulas.offsets_of(counts))]
    values, *both = evaluate(body, inputs)
    for scales in both:
        storage = formulas.stored(scales)
        assert scales.shape == (sum(counts), blocks)
        assert len(storage) == (sum(counts) + 127 * len(counts)) * math.ceil(blocks / 4) * 4
        assert_quantized([values, storage[formulas.grouped_places(counts, blocks)].view(E4M3)], expected)


@pytest.mark.skipif(DEVICE == "cuda", reason="on a GPU it is a device assert")
@on_both_evaluators
@pytest.mark.parametrize("offsets", [([0, 2], [0, 250]), ([1, 2], [0, 128]), ([0, 2], [-1, 128])])
def test_offsets_that_lead_outside_the_storage_are_caught(evaluate, offsets):
    inputs = [sample(4, 8, dtype=E4M3), *(torch.tensor(each, dtype=torch.int32) for each in offsets)]
    with pytest.raises(RuntimeError, match=r"out of range|outside"):
        evaluate(lambda ops, *given: ops.preprocess_grouped_matmul_input_sf(*given), inputs)


# ---- fusion

PRODUCERS = {
    "norm": ((37, 272), rms_norm),
    "norm of one block": ((70, 16), rms_norm),
    "norm in a cluster": ((2, 16384), rms_norm),
    "streamed softmax": ((5, 80000), lambda ops, x, w: ops.cast(ops.softmax(x, -1) * 1e4, DataType.BFloat16)),
    "gate": ((9, 96), lambda ops, x, w: ops.mul(ops.silu(x), w)),
    "global amax": ((64, 512), lambda ops, x, w: ops.div(x, ops.max(ops.abs(x)))),
}


@pytest.mark.parametrize("producer", PRODUCERS)
def test_one_kernel_with_what_comes_before(producer):
    shape, produce = PRODUCERS[producer]
    inputs = [sample(*shape, dtype=torch.bfloat16), sample(shape[-1], dtype=torch.bfloat16)]

    def body(ops, x, weight):
        return (y := produce(ops, x, weight)), *ops.nv_block_quantize(y, None, True)

    fd = define(body, inputs, target=shrunken_target(sm_count=8, cluster_size=2))
    y, values, scales = execute(fd, inputs, kernels=1)
    untiled = raw(scales).view(-1)[formulas.places(shape[0], shape[1] // 16)].view(E4M3)
    assert_quantized([values, untiled], formulas.to_float4(y))


def test_both_formats_and_groups_share_the_kernel_of_a_norm():
    def body(ops, x, weight, *offsets):
        y = rms_norm(ops, x, weight)
        return y, *ops.nv_block_quantize(y, None, False, 32, F8), *ops.nv_grouped_block_quantize(y, *offsets)

    counts = [7, 0, 20, 1, 3]
    inputs = [sample(31, 160), sample(160), *(each.to(DEVICE) for each in formulas.offsets_of(counts))]
    y, *in_float8, values, scales = run(body, inputs, kernels=1)
    assert_quantized(in_float8, formulas.to_float8(y))
    assert_quantized(
        [values, formulas.stored(scales)[formulas.grouped_places(counts, 10)].view(E4M3)], formulas.to_float4(y)
    )


def test_work_that_cannot_share_its_vectors_gets_other_kernels():
    def body(ops, x):
        values, scales = ops.nv_block_quantize(x)
        sums = ops.sum(x, [0]), ops.sum(ops.cast(scales, DataType.Float), [1]), ops.cumsum(x, 1)
        return values, scales, *ops.nv_block_quantize(ops.permute(x, [1, 0])), *sums

    x = sample(32, 48, dtype=torch.int32).float() * 6
    outputs = run(body, [x])
    assert_quantized(outputs[:2], expected := formulas.to_float4(x))
    assert_quantized(outputs[2:4], formulas.to_float4(x.t()))
    assert_equal(outputs[4:], [x.sum(0), expected[1].float().sum(1), x.cumsum(1)])


def test_dequantising_follows_in_the_same_kernel():
    def body(ops, x):
        values, scales = ops.nv_block_quantize(x)
        return ops.mul(ops.reshape(values, [6, 4, 16]), ops.broadcast(scales, [False, False, True]))

    x = spread_out(6, 64)
    pairs, scales = formulas.to_float4(x)
    assert_equal(run(body, [x], kernels=1), formulas.values_of(pairs).view(6, 4, 16) * scales.float()[..., None])


@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_90"])
def test_a_norm_is_read_once_and_moved_in_vectors(target):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((8192, 4096), (4096,))]
    fd = define(lambda ops, x, weight: ops.nv_block_quantize(rms_norm(ops, x, weight), None, True), inputs)
    (kernel,) = fd.compile_for(inputs, target).kernels
    accesses = re.findall(r"(\w+_vector<\d+>\(&)?\b((?:in|out)_\d)\[", re.sub(r"prefetch\(.*", "", kernel._text))
    assert sorted(accesses) == [
        ("", "out_0"),  # a scale
        *[("load_vector<8>(&", name) for name in ("in_0", "in_0", "in_1", "in_1")],
        ("store_vector<8>(&", "out_1"),
    ]
    assert kernel.spill_bytes == 0


def test_casts_move_pairs_in_vectors():
    wide, pairs = (torch.empty(1024, 4096, dtype=dtype, device="meta") for dtype in (torch.bfloat16, FLOAT4))
    for given, dtype, access in ((wide, F4, "store_vector<4>"), (pairs, DataType.BFloat16, "load_vector<4>")):
        (kernel,) = define(lambda ops, x, dtype=dtype: ops.cast(x, dtype), [given]).compile_for([given]).kernels
        assert access in kernel._text


# ---- definitions


def every_op(ops, x, scale, first_rows, first_padded):
    values, scales = ops.nv_block_quantize(x, scale, swizzle_block_scales=True)
    grouped = ops.nv_grouped_block_quantize(x, first_rows, first_padded, scale)
    moved = ops.preprocess_grouped_matmul_input_sf(ops.nv_block_quantize(x)[1], first_rows, first_padded)
    return values, scales, *grouped, moved, *ops.nv_block_quantize(x, block_size=32, dtype=F8)


def inputs_of_every_op():
    return [each.to(DEVICE) for each in (spread_out(9, 96), torch.tensor(2.0), *formulas.offsets_of([4, 5]))]


def test_printed_and_saved(tmp_path):
    FusionCache.reset()
    pairs = random_pairs(3, 1)
    for fd in (define(every_op, inputs_of_every_op()), define(lambda ops, x: ops.set(x), [pairs])):
        scope = {"FusionDefinition": FusionDefinition, "DataType": DataType}
        exec(repr(fd), scope)
        with FusionDefinition() as again:
            scope[f"nvfuser_fusion_id{fd.id()}"](again)
        assert again.id() == fd.id()
    exec(fd.repro_script_for([pairs]), {})
    FusionCache.get().serialize(tmp_path / "saved.json")
    FusionCache.reset()
    FusionCache.get().deserialize(tmp_path / "saved.json")
    assert (FusionDefinition(id=0).id(), define(every_op, inputs_of_every_op()).id()) == (0, 0)


def test_validate_skips_the_padding_and_nothing_else():
    inputs = inputs_of_every_op()
    fd = define(every_op, inputs)
    fd.validate(inputs)
    inputs[0] = sample(9, 96)  # in a block whose scale may round to zero, any value can be right
    for position, place in ((0, 3), (1, 16), (3, 128 * 8 + 16)):
        outputs = fd.execute(inputs)
        storage = outputs[position].new_empty(0, dtype=torch.uint8).set_(outputs[position].untyped_storage())
        storage[place] = 0x77 if position == 0 and storage[place] & 8 else 0xFE
        with pytest.raises(RuntimeError, match=f"output {position} is wrong"):
            nvfuser_direct.validate_with_auto_inferred_outputs(fd._fusion, outputs, inputs)


MISTAKES = {
    "block_size must be 16 for Float4_e2m1fn, but got 32": lambda ops, x, i: ops.nv_block_quantize(x, block_size=32),
    "block_size must be 32 for Float8_e4m3fn": lambda ops, x, i: ops.nv_block_quantize(x, dtype=F8),
    "dtype must be Float4_e2m1fn or Float8": lambda ops, x, i: ops.nv_block_quantize(x, dtype=DataType.Half),
    "an input of Float, Half or BFloat16, but got Int": lambda ops, x, i: ops.nv_block_quantize(i),
    "an input of rank 1 or more": lambda ops, x, i: ops.nv_block_quantize(ops.sum(x)),
    "global_scale must be a Float tensor of rank 0": lambda ops, x, i: ops.nv_block_quantize(x, x),
    "takes no global_scale": lambda ops, x, i: ops.nv_block_quantize(x, ops.sum(x), False, 32, F8),
    "cannot be swizzled": lambda ops, x, i: ops.nv_block_quantize(x, None, True, 32, F8),
    "needs an input of rank 2": lambda ops, x, i: ops.nv_block_quantize(ops.sum(x, [0]), None, True),
    "has 48 elements, which is no multiple of the block size 32": lambda ops, x, i: ops.nv_block_quantize(
        x, None, False, 32, F8
    ),
    "grouped_block_quantize: dtype must be Float4": lambda ops, x, i: ops.nv_grouped_block_quantize(
        x, i, i, None, 32, F8
    ),
    "output_offsets must be integers of rank 1": lambda ops, x, i: ops.preprocess_grouped_matmul_input_sf(x, i, x),
    "but they hold 2 and 4": lambda ops, x, i: ops.preprocess_grouped_matmul_input_sf(x, i, ops.cat([i, i])),
    "axis 1 must have an even size, but got sizes .48, 3.": lambda ops, x, i: ops.cast(ops.permute(x, [1, 0]), F4),
    "no axis along which two Float4 elements": lambda ops, x, i: ops.cast(ops.sum(x), F4),
    "matmul: its result cannot be of Float4": lambda ops, x, i: ops.matmul(ops.cast(x, F4), ops.full([48, 2], 1, F4)),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    with pytest.raises(RuntimeError, match=message):
        run(MISTAKES[message], [sample(3, 48), torch.zeros(2, dtype=torch.int64, device=DEVICE)])


@pytest.mark.parametrize("dtype", [F4, F8])
def test_a_schedule_by_hand_is_refused(dtype):
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1])
        fd.add_output(fd.ops.cast(x, F4) if dtype == F4 else fd.ops.nv_block_quantize(x, None, False, 32, F8)[0])
    with pytest.raises(RuntimeError, match="cannot be scheduled by hand"):
        fd.manual_execute([sample(64)])
