"""Scatters in `fd.ops`: what they cost in place, what other ops see meanwhile, and how repeated indices are settled."""

import math

import pytest
import torch
from support import (
    DEVICE,
    as_list,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    execute,
    on_both_evaluators,
    plan_of,
    run,
    run_on_reference,
    sample,
)

import nvfuser
from nvfuser import FusionDefinition


def places(count, *shape):
    return torch.randint(count, shape, device=DEVICE)


def updating(body, inputs):
    """The first result of `body` is written over the first input, and the others are returned."""
    with FusionDefinition() as fd:
        handles = [fd.from_pytorch(each) for each in inputs]
        written, *returned = as_list(body(fd.ops, *handles))
        fd.add_output(written, alias_input=handles[0])
        for each in returned:
            fd.add_output(each)
    return fd


def measured(fd, inputs):
    """The outputs, and the bytes that the kernels moved."""
    with nvfuser.PythonProfiler() as profiler:
        outputs = fd.execute(inputs)
    return outputs, sum(each.input_bytes + each.output_bytes for each in profiler.profile.kernel_profiles)


def row(ops, x, number):
    return ops.slice(x, [number, 0], [number + 1, ops.size(x, 1)])


def with_row(ops, x, number, value):
    return ops.slice_scatter(x, value, 0, number, number + 1)


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x.t().contiguous().t(), lambda x: x.repeat(1, 2)[:, 1:65]])
def test_a_scatter_into_its_own_input_moves_only_what_it_writes(layout):
    x, index, source = layout(sample(100, 64)), torch.tensor([[7], [3]], device=DEVICE).expand(2, 64), sample(2, 64)
    expected, version = x.scatter(0, index, -source), x._version
    fd = updating(lambda ops, x, index, source: ops.scatter(x, index, ops.neg(source), 0), [x, index, source])
    _, moved = measured(fd, [x, index, source])
    assert_equal(x, expected)
    assert moved == 2 * source.nbytes + 16
    assert x._version == version + 1


def test_a_slice_of_a_slice_is_written_by_one_kernel_of_vectors():
    def body(ops, x, source):
        slab = ops.slice(x, [1, 0, 0], [9, 50, 64])
        return ops.slice_scatter(x, ops.slice_scatter(slab, source, 1, -6, None, 3), 0, 1, 9)

    x, source = sample(10, 50, 64, dtype=torch.bfloat16), sample(8, 2, 64, dtype=torch.bfloat16)
    expected, fd = x.clone(), updating(body, [x, source])
    expected[1:9, -6::3] = source
    assert measured(fd, [x, source])[1] == 2 * source.nbytes
    assert_equal(x, expected)
    (kernel,) = fd.compile_for([x, source], target="sm_90").kernels
    assert "store_vector<8>" in kernel._text
    assert "checked_index" not in kernel._text


def test_rows_that_share_an_index_are_scattered_as_vectors():
    inputs = [sample(50, 64), torch.randperm(50, device=DEVICE)[:9], sample(9, 64)]
    expected = inputs[0].index_copy(0, *inputs[1:])
    fd = updating(lambda ops, x, i, source: ops.scatter(x, ops.broadcast_in_dim(i, [9, 64], [0]), source, 0), inputs)
    execute(fd, inputs, kernels=1)
    assert_equal(inputs[0], expected)
    assert "store_vector<4>" in fd.compile_for(inputs, target="sm_90").kernels[0]._text


def swapped_rows(ops, x):
    return with_row(ops, with_row(ops, x, 0, row(ops, x, 1)), 1, row(ops, x, 0))


def shifted(ops, x):
    return ops.slice_scatter(x, ops.slice(x, [0, 0], [5, 300]), 0, 1, 6)


def old_peak(ops, x):
    return with_row(ops, x, 2, ops.neg(row(ops, x, 2))), ops.max(x, [0])


def new_peak(ops, x):
    written = with_row(ops, x, 2, ops.neg(row(ops, x, 2)))
    return written, ops.max(written, [0])


def old_and_new(ops, x):
    written = with_row(ops, x, 2, ops.neg(row(ops, x, 2)))
    return written, ops.sub(written, x)


def two_branches(ops, x):
    first = with_row(ops, x, 0, row(ops, x, 3))
    return first, with_row(ops, first, 1, row(ops, x, 4)), with_row(ops, x, 5, row(ops, first, 0))


def halfway_returned(ops, x):
    first = with_row(ops, x, 0, row(ops, x, 3))
    return with_row(ops, first, 1, row(ops, x, 4)), first


def product_of_old_and_new(ops, x):
    old = row(ops, x, 0)
    written = with_row(ops, x, 0, ops.neg(old))
    return written, old, ops.matmul(old, ops.permute(written, [1, 0]))


@pytest.mark.parametrize(
    "body",
    [swapped_rows, shifted, old_peak, new_peak, old_and_new, two_branches, halfway_returned, product_of_old_and_new],
)
def test_every_read_sees_the_input_as_it_was(body):
    x = sample(40, 300, dtype=torch.int32).float()
    written, *returned = run_on_reference(body, [x.clone()])
    outputs, moved = measured(updating(body, [x]), [x])
    assert_equal([x, *outputs], [written, *returned])
    if body in (swapped_rows, shifted):
        assert moved < x.nbytes


def test_an_input_that_overlaps_the_target_is_read_as_it_was():
    x = sample(40, 300)
    inputs, expected = [x, x[:5]], x.slice_scatter(x[:5], 0, 1, 6)
    updating(lambda ops, x, part: ops.slice_scatter(x, part, 0, 1, 6), inputs).execute(inputs)
    assert_equal(x, expected)


def test_a_product_that_fails_leaves_a_scatters_input_alone(monkeypatch):
    def body(ops, x, a):
        return with_row(ops, x, 0, ops.neg(row(ops, x, 0))), ops.matmul(ops.neg(a), a)

    def fail(*_, **__):
        raise MemoryError

    inputs = [sample(9, 8), sample(4, 4)]
    fd, before = updating(body, inputs), inputs[0].clone()
    monkeypatch.setitem(nvfuser._library.FUNCTIONS, "matmul", fail)
    with pytest.raises(MemoryError):
        fd.execute(inputs)
    assert_equal(inputs[0], before)


def test_a_chain_of_scatters_copies_its_tensor_once():
    def body(ops, x):
        for number in range(20):
            x = with_row(ops, x, number, ops.add(row(ops, x, number), float(number)))
        return x

    x = sample(20, 64)
    before = x.clone()
    outputs, moved = measured(fd := define(body, [x]), [x])
    assert_equal([*outputs, x], [before + torch.arange(20, device=DEVICE)[:, None], before])
    assert moved == 4 * x.nbytes
    assert len({kernel.source for kernel in fd.compile_for([x], target="sm_90").kernels}) <= 4


@on_both_evaluators
@pytest.mark.parametrize("bounds", [(None, None, 1), (-3, None, 2), (1, 99, 3), (4, 2, 1)])
def test_slice_scatter(evaluate, bounds):
    x = sample(3, 7)
    source = sample(*x[:, slice(*bounds)].shape)
    outputs = evaluate(lambda ops, x, source: ops.slice_scatter(x, source, -1, *bounds), [x, source])
    assert_equal(outputs, x.slice_scatter(source, -1, *bounds))


def test_refusals():
    x, index = sample(3, 7), places(3, 3, 7)
    with pytest.raises(RuntimeError, match="axis 1 has size 7, so it cannot be expanded to 2"):
        run(lambda ops, x: ops.slice_scatter(x, x, 1, 0, 2), [x])
    with pytest.raises(RuntimeError, match="slice_scatter: axis 2 is out of range"):
        run(lambda ops, x: ops.slice_scatter(x, x, 2), [x])
    with pytest.raises(RuntimeError, match="scatter_add: expected src of the operand's dtype"):
        run(lambda ops, x, index: ops.scatter_add(x, index, index, 0), [x, index])
    with pytest.raises(RuntimeError, match="scatter_add: expected a real operand"):
        run(lambda ops, x, index: ops.scatter_add(x, index, x, 0), [x.cfloat(), index])


# Few positions are compared with every index. More take atomics, in the base's positions or in the source's.
SIZES = {
    "few_targets": (5, 40, 3),
    "few_sources": (40, 5, 3),
    "small_base": (2100, 4100, 2),
    "large_base": (4100, 3000, 2),
}
sizes = pytest.mark.parametrize(("extent", "count", "width"), SIZES.values(), ids=SIZES)
# So many values meet in each row that their atomics go round several copies of it.
CROWDED = 64, 33000, 8


def exactly_added(x, index, source):
    return x.double().scatter_add(0, index, source.double())


@on_both_evaluators
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.float16, torch.int64, torch.int8, torch.bool], ids=dtype_name
)
def test_scatter_add(evaluate, dtype):
    x, source = (sample(*shape, dtype=torch.int8).to(dtype) for shape in [(4, 6), (4, 30)])
    index = places(6, 3, 25)
    outputs = evaluate(
        lambda ops, x, i, s: [ops.scatter_add(x, i, s, 1), ops.scatter_add(x, i, 1, -1)], [x, index, source]
    )
    assert_equal(outputs, [x.scatter_add(1, index, source), x.scatter_add(1, index, torch.ones_like(source))])


def test_a_scatter_add_in_place_is_one_kernel_with_its_producer():
    inputs = [sample(500, 8), places(500, 30, 8), sample(30, 8)]
    expected = inputs[0].scatter_add(0, inputs[1], inputs[2].exp())
    execute(updating(lambda ops, x, i, s: ops.scatter_add(x, i, ops.exp(s), 0), inputs), inputs, kernels=1)
    assert_close(inputs[0], expected)


@sizes
def test_narrow_floats_are_rounded_once(extent, count, width):
    x, index = sample(extent, width, dtype=torch.bfloat16), places(min(extent, 3), count, width)
    source = torch.ones(count, width, dtype=torch.bfloat16, device=DEVICE)
    outputs = run(lambda ops, x, i, s: ops.scatter_add(x, i, s, 0), [x, index, source])
    assert_equal(outputs, exactly_added(x, index, source).float().bfloat16())


@pytest.mark.parametrize(("extent", "count", "width"), [SIZES["small_base"], SIZES["large_base"], CROWDED])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=dtype_name)
def test_reproducible_sums_do_not_depend_on_the_order_of_their_terms(extent, count, width, dtype):
    x, index = sample(extent, width, dtype=dtype), places(9, count, 1).expand(count, width) * 5
    source = sample(count, width, dtype=dtype) * sample(count, width, dtype=dtype).mul(3).exp()
    # One column is tiny, and the other nearly overflows or is not finite.
    limits = torch.finfo(dtype)
    x[:, 0] *= limits.tiny * 1e9
    source[:, 0] *= limits.tiny * 1e9
    index[:7], x[-1] = torch.tensor([[1], [1], [2], [2], [3], [4], [4]]), -0.0
    source[:7, 1] = torch.tensor(
        [math.inf, 1, math.inf, -math.inf, math.nan, limits.max / 2, limits.max / 4], dtype=dtype
    )
    fd = define(lambda ops, x, i, s: ops.scatter_add(x, i, s, 0, reproducible=True), [x, index, source])
    order = torch.randperm(count, device=DEVICE)
    (first,), (second,) = execute(fd, [x, index, source]), execute(fd, [x, index[order], source[order]])
    assert_equal(first, second)
    expected, size = exactly_added(x, index, source), exactly_added(x.abs(), index, source.abs())
    assert_equal(first[1:4, 1].double(), expected[1:4, 1])
    assert ((first - expected).abs() <= 20 * limits.eps * size)[expected.isfinite()].all()
    assert first[-1].signbit().all()


def test_crowded_atomics_are_spread_over_copies():
    extent, count, width = CROWDED
    x, index = sample(extent, width, dtype=torch.bfloat16), places(3, count, width)
    source = sample(count, width, dtype=torch.int8).bfloat16()
    fd = define(lambda ops, x, i, s: ops.scatter_add(x, i, s, 0), [x, index, source])
    assert_equal(execute(fd, [x, index, source]), (x.float() + exactly_added(0 * x, index, source).float()).bfloat16())
    assert f"{4 * extent * width} elements" in plan_of(fd)


@pytest.fixture
def deterministic():
    yield torch.use_deterministic_algorithms
    torch.use_deterministic_algorithms(False)


@sizes
def test_deterministic_mode_takes_effect_between_calls(deterministic, extent, count, width):
    inputs = [sample(extent, width), places(4, count, width), sample(count, width)]
    fd = define(lambda ops, x, i, s: [ops.scatter(x, i, s, 0), ops.scatter_add(x, i, s, 0)], inputs)
    execute(fd, inputs)
    usual = fd.last_cuda_code()
    deterministic(True)
    first = execute(fd, inputs)
    assert "atomic_add" in usual
    assert fd.last_cuda_code() != usual
    assert_equal(execute(fd, inputs), first)
    x, index, source = (each.cpu() for each in inputs)
    assert_equal(first[0], x.scatter(0, index, source))  # on the CPU, the last value of an index stays
    assert_close(first[1], exactly_added(x, index, source).float(), rtol=1e-5, atol=1e-4)
    deterministic(False)
    execute(fd, inputs)
    assert fd.last_cuda_code() == usual


@pytest.mark.skipif(DEVICE == "cuda", reason="a device assert costs the CUDA context")
@pytest.mark.parametrize("extent", [1, 3, 30])
@pytest.mark.parametrize("reproducible", [False, True])
def test_an_index_out_of_range_is_an_error(extent, reproducible):
    inputs = [sample(extent), torch.tensor([0, 0, extent, 0]), sample(4)]
    with pytest.raises(RuntimeError, match="out of range"):
        run(lambda ops, x, i, s: ops.scatter_add(x, i, s, 0, reproducible), inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=dtype_name)
def test_nvrtc_accepts_the_atomics(deterministic, dtype):
    inputs = [sample(9000, 2, dtype=dtype), places(9, 5000, 2), sample(5000, 2, dtype=dtype)]
    fd = define(
        lambda ops, x, i, s: [ops.scatter_add(x, i, s, 0), ops.scatter_add(x, i, s, 0, True), ops.scatter(x, i, s, 0)],
        inputs,
    )
    for mode in False, dtype == torch.int32:
        deterministic(mode)
        assert all(kernel.cubin for kernel in fd.compile_for(inputs, target="sm_80").kernels)
