"""The plans for awkward shapes: each is reached, and is right."""

import math
import re

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, define, execute, plan_of, sample, shrunken_target
from torch.nn import functional

from nvfuser import DataType, FusionDefinition

SMALL = {"sm_count": 2, "threads_per_block": 64, "threads_per_sm": 128}
STREAMING = shrunken_target(**SMALL, cluster_size=1)
CLUSTERED = shrunken_target(**SMALL, cluster_size=8)


def planned(words, body, inputs, *, kernels=1, **options):
    fd = define(body, inputs, **options)
    outputs = execute(fd, inputs, kernels=kernels)
    assert words in plan_of(fd)
    return outputs


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("length", [129, 131, 258, 1023])
def test_misaligned_rows_are_peeled(length, dtype):
    x, weight, bias = sample(9, length, dtype=dtype), sample(length, dtype=dtype), sample(length + 1, dtype=dtype)[1:]
    if length % (16 // x.element_size()) == 0:
        x = sample(9, length + 1, dtype=dtype)
        weight, bias = sample(length + 1, dtype=dtype), sample(length + 2, dtype=dtype)[1:]
    outputs = planned("peeled", lambda ops, x, w, b: ops.layer_norm(x, [x.size(1)], w, b), [x, weight, bias])
    assert_close(outputs, functional.layer_norm(x.double(), x.shape[1:], weight.double(), bias.double()).to(dtype))


@pytest.mark.parametrize(("dtype", "shortest"), [(torch.int8, 65), (torch.int16, 33), (torch.int32, 65)], ids=str)
def test_peeled_rows_have_every_head_and_tail(dtype, shortest):
    fd = define(lambda ops, x: ops.sub(x, ops.max(x, [1], True)), [sample(2, 2, dtype=dtype)], target=STREAMING)
    for length in range(shortest, shortest + 16 // dtype.itemsize - 1):
        x = sample(17, length, dtype=dtype)
        assert_equal(execute(fd, [x]), x - x.amax(1, True))
        assert "peeled" in plan_of(fd)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("length", [1001, 4099])
@pytest.mark.parametrize("spacing", [0, 5])
def test_pointwise_work_on_long_odd_rows_is_cut_at_their_ends(spacing, length, dtype):
    def body(ops, x, for_row, for_column):
        return [ops.where(ops.gt(x, for_row), x, for_column), ops.lt(x, for_column)]

    x = sample(2, 9, length + spacing, dtype=dtype)[..., :length]
    for_row, for_column = sample(9, 1, dtype=dtype), sample(length, dtype=dtype)
    outputs = planned("nothing is reduced", body, [x, for_row, for_column], target=STREAMING)
    assert_equal(outputs, [torch.where(x > for_row, x, for_column), x < for_column])


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_vectors_are_read_from_every_misalignment(dtype):
    pool = sample(700, dtype=dtype)
    fd = define(lambda ops, x: ops.set(x), [pool])
    for start in range(17):
        assert_equal(execute(fd, [pool[start : start + 613]]), pool[start : start + 613])
    assert "Shifted" in fd.cuda_code_for([pool[1:614]]) or dtype == torch.float64


@pytest.mark.parametrize("target", [STREAMING, CLUSTERED], ids=["streamed", "cluster"])
def test_online_softmax_keeps_the_special_values(target):
    x = sample(6, 9001) * 30
    x[0, :8000] = -math.inf
    x[1] = -math.inf
    x[2, 77] = math.inf
    x[3, 8999] = math.nan

    def body(ops, x):
        peak = ops.max(x, [1], True)
        return [peak, ops.sum(ops.exp(ops.sub(x, peak)), [1]), ops.softmax(x, 1)]

    peak = x.double().amax(1, True)
    expected = [peak, (x.double() - peak).exp().sum(1), x.double().softmax(1)]
    assert_close(planned("online", body, [x], target=target), [each.float() for each in expected])


def test_a_log_sum_exp_reads_its_row_once():
    def body(ops, x):
        peak = ops.max(x, [1], True)
        return ops.add(ops.log(ops.sum(ops.exp(ops.sub(x, peak)), [1], True)), peak)

    x = sample(5, 9000)
    assert_close(planned("in 1 pass", body, [x], target=STREAMING), x.double().logsumexp(1, True).float())


@pytest.mark.parametrize("axis", [0, 1])
def test_online_variance_survives_a_large_mean(axis):
    x = (sample(12, 9000) + 1000).transpose(1, axis).contiguous()
    outputs = planned("online", lambda ops, x: ops.var_mean(x, [axis], 0), [x], target=STREAMING)
    assert_close(outputs, [each.float() for each in torch.var_mean(x.double(), axis, correction=0)], rtol=2e-5, atol=0)


@pytest.mark.parametrize(
    "shared_bytes", [20 << 10, 40 << 10, 200 << 10], ids=["pipelined", "partly persistent", "persistent"]
)
@pytest.mark.parametrize(("shape", "axis"), [((5, 20000), 1), ((3, 20003), 1), ((6000, 16), 0)], ids=str)
def test_streamed_tiles_wait_in_shared_memory_for_later_passes(shape, axis, shared_bytes):
    def body(ops, x):
        lowered = ops.sub(x, ops.max(x, [axis], True))
        return ops.add(lowered, ops.min(ops.mul(lowered, x), [axis], True))

    x = torch.randint(-999, 1000, shape, device=DEVICE).float()
    target = shrunken_target(**SMALL, cluster_size=1, shared_bytes_per_block=shared_bytes)
    lowered = x - x.amax(axis, True)
    expected = lowered + (lowered * x).amin(axis, True)
    assert_equal(planned("wait in shared memory", body, [x], target=target), expected)


@pytest.mark.parametrize(
    ("shape", "axis"), [((5, 20000), 1), ((3, 20003), 1), ((6000, 16), 0), ((6000, 67), 0)], ids=str
)
def test_a_later_pass_reads_back_what_an_earlier_one_wrote(shape, axis):
    def body(ops, a, b, x):
        total = ops.add(a, b)
        return [total, ops.sub(ops.mul(total, x), ops.sum(ops.mul(total, x), [axis], True))]

    a, b, x = (sample(*shape, dtype=torch.int32).float() for _ in range(3))
    expected = [a + b, (a + b) * x - ((a + b) * x).sum(axis, True)]
    assert_equal(planned("read back", body, [a, b, x], target=STREAMING), expected)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.int32], ids=str)
@pytest.mark.parametrize("shape", [(3000, 16), (20000, 64), (900, 200)], ids=str)
def test_many_accumulators_in_each_thread_are_regrouped(shape, dtype):
    x = sample(*shape, dtype=dtype)
    fd = define(lambda ops, x: ops.sum(ops.cast(x, DataType.Float), [0]), [x], target=shrunken_target(sm_count=8))
    assert_equal(execute(fd, [x], kernels=1), x.sum(0).float())
    assert "regroup_publish" in fd.last_cuda_code()


@pytest.mark.parametrize(
    ("shape", "axes", "words"),
    [
        ((2, 170, 32, 10), [1, 3], "640 rows of 170 elements"),
        ((2, 24, 32, 8, 6), [1, 2, 4], "384 rows of 192 elements"),
        ((80, 16, 7, 7), [0, 2, 3], "784 rows of 80 elements"),
    ],
    ids=["groups", "folded groups", "odd images"],
)
def test_interleaved_moments_read_whole_vectors_once(shape, axes, words):
    def body(ops, x):
        variance, mean = ops.var_mean(x, axes, 0, True)
        return [ops.mul(ops.sub(x, mean), ops.rsqrt(variance)), variance]

    x = sample(*shape) + 3 * sample(*shape[-2:]) + 100
    x[(0,) * len(shape)] = math.inf
    variance, mean = torch.var_mean(x.double(), axes, correction=0, keepdim=True)
    expected = [((x - mean) * variance.rsqrt()).float(), variance.float()]
    assert_close(planned(words, body, [x], kernels=3, target=CLUSTERED), expected, rtol=1e-5, atol=1e-4)


def test_squares_about_a_centre_that_varies_down_the_columns_are_not_regrouped():
    def body(ops, x):
        mean = ops.div(ops.sum(x, [0, 2], True), 640.0)
        distance = ops.sub(x, ops.permute(ops.reshape(mean, [1, 1, 64]), [2, 0, 1]))
        return ops.sum(ops.mul(distance, distance), [0, 2])

    x = sample(64, 64, 10, dtype=torch.float64)
    expected = (x - (x.sum([0, 2]) / 640).view(64, 1, 1)).square().sum([0, 2])
    assert_close(execute(define(body, [x], target=CLUSTERED), [x]), expected)


@pytest.mark.parametrize(
    ("shape", "words"),
    [((1024, 33), "528 rows of 64"), ((3, 200, 51), "408 rows of 75"), ((1025, 33), "33 rows of 1025")],
)
def test_odd_rows_are_folded_to_sum_their_columns(shape, words):
    def body(ops, x, bias):
        shifted = ops.add(x, bias)
        return [shifted, ops.sum(shifted, axes), ops.max(x, axes)]

    axes = list(range(len(shape) - 1))
    x, bias = sample(*shape, dtype=torch.int32).float(), sample(shape[-1], dtype=torch.int32).float()
    outputs = planned(words, body, [x, bias], kernels=1 if shape[-2] % 2 else 2, target=CLUSTERED)
    assert_equal(outputs, [x + bias, (x + bias).sum(axes), x.amax(axes)])


@pytest.mark.parametrize("dtype", [torch.int8, torch.int16, torch.float64], ids=str)
@pytest.mark.parametrize(("shape", "small"), [((3, 37, 96), (3, 1, 96)), ((50, 8, 7, 7), (8, 1, 1))], ids=str)
def test_threads_keep_to_the_channels_whose_operands_they_hold(shape, small, dtype):
    def body(ops, x, low, high, other):
        return ops.where(ops.lt(x, low), other, ops.minimum(x, high))

    x, low, high, other = sample(*shape, dtype=dtype), *(sample(*small, dtype=dtype) for _ in range(3))
    outputs = planned("nothing is reduced", body, [x, low, high, other], target=STREAMING)
    assert_equal(outputs, torch.where(x < low, other, x.minimum(high)))


@pytest.mark.parametrize("threads", [1024, 64], ids=["block", "cluster"])
def test_unrolled_iterations_move_on_by_whole_runs_of_memory(threads):
    target = shrunken_target(sm_count=2, threads_per_block=threads)
    x = sample(90, 4, 3, 5, dtype=torch.int32).float()
    fd = define(lambda ops, x: ops.sub(x, ops.sum(x, [0, 2, 3], True)), [x], target=target)
    assert_equal(execute(fd, [x], kernels=1), x - x.sum([0, 2, 3], True))
    assert re.search(r"column_step \* (60|120|255)\b", fd.last_cuda_code())


@pytest.mark.parametrize("length", [3, 11, 17, 31])
def test_many_short_rows_are_summed_by_few_threads(length):
    x = sample(3000, length, dtype=torch.int32).float()
    words = f"columns by {1 + (length > 12)} thread"
    assert_equal(planned(words, lambda ops, x: ops.sum(x, [1]), [x], target=STREAMING), x.sum(1))


@pytest.mark.parametrize(("rows", "columns"), [(150, 8), (150, 72), (101, 131), (64, 2048), (33, 4000)])
def test_column_sums_join_the_kernel_that_reduces_rows(rows, columns):
    def body(ops, grad, x):
        along = ops.sum(ops.mul(grad, x), [1], True)
        return [ops.sub(grad, along), ops.sum(ops.mul(grad, along), [0]), ops.max(x, [0])]

    grad, x = (sample(rows, columns, dtype=torch.int32).double() for _ in range(2))
    along = (grad * x).sum(1, True)
    outputs = planned(
        "partial sums of the columns", body, [grad, x], kernels=2, target=shrunken_target(**SMALL | {"sm_count": 4})
    )
    assert_equal(outputs, [grad - along, (grad * along).sum(0), x.amax(0)])


@pytest.mark.parametrize(("gigabytes_per_second", "prefetches"), [(1, False), (3350, True)])
def test_rows_are_prefetched_only_if_memory_would_be_idle(gigabytes_per_second, prefetches):
    def body(ops, x):
        centred = ops.sub(x, ops.max(x, [1], True))
        return [centred, ops.sum(centred, [0])]

    x = sample(150, 72, dtype=torch.int32).double()
    target = shrunken_target(**SMALL | {"sm_count": 4}, bytes_per_second=gigabytes_per_second * 10**9)
    fd = define(body, [x], target=target, early_starts=False)  # an early start prefetches too
    centred = x - x.amax(1, True)
    assert_equal(execute(fd, [x], kernels=2), [centred, centred.sum(0)])
    assert ("prefetch their next rows" in plan_of(fd)) == prefetches
    assert ("prefetch(&" in fd.last_cuda_code()) == prefetches


@pytest.mark.parametrize("columns", [768, 2048])
def test_partial_sums_under_register_pressure_get_no_more_blocks_than_the_gpu_holds(columns):
    def body(ops, *tensors):
        a, b, c, d = (ops.cast(each, DataType.Float) for each in tensors)
        result = a - ops.sum((a + b) * c, [1], True) * (b + d) * c
        return [ops.cast(result, DataType.BFloat16), *(ops.sum(each, [0]) for each in (result, a * c, b))]

    inputs = [torch.empty(16384, columns, dtype=torch.bfloat16, device="meta")] * 4
    plan = str(define(body, inputs).compile_for(inputs))
    blocks, threads, registers = map(
        int, re.search(r"grid (\d+) .* (\d+) threads in a block, .* (\d+) registers", plan).groups()
    )
    assert "partial sums of the columns" in plan
    assert blocks <= 132 * (65536 // (threads * registers))


def test_rows_that_depend_on_column_sums_wait_for_them():
    def body(ops, x):
        return ops.sum(ops.mul(x, ops.sum(x, [0], True)), [1])

    x = sample(150, 72, dtype=torch.int64)
    assert_equal(execute(define(body, [x], target=CLUSTERED), [x], kernels=2), (x * x.sum(0)).sum(1))


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.complex128], ids=str)
@pytest.mark.parametrize(("rows", "columns"), [(16, 16), (128, 256), (67, 131), (200, 24), (259, 517)])
def test_operands_in_another_order_go_through_shared_memory(rows, columns, dtype):
    def body(ops, a, b, keep):
        return ops.stride_order(ops.where(keep, a, ops.permute(b, [0, 2, 1])), [2, 1, 0])

    a, b = sample(2, rows, columns, dtype=dtype), sample(2, columns, rows, dtype=dtype)
    keep = sample(2, rows, columns, dtype=torch.bool)
    assert_equal(planned("transposed", body, [a, b, keep]), torch.where(keep, a, b.mT))


def test_a_norm_of_a_transposed_operand_gives_each_block_many_rows():
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((64, 196, 768), (64, 768, 196))]
    fd = define(
        lambda ops, x, y: ops.cast(ops.softmax(ops.add(x, ops.permute(y, [0, 2, 1])), 2), DataType.BFloat16), inputs
    )
    assert "rows by 16 threads" in str(fd.compile_for(inputs))


def test_random_numbers_are_drawn_once_for_all_passes():
    fd = define(lambda ops, x: ops.softmax(ops.add(x, ops.rand_like(x)), 1), [x := sample(8, 256)])
    execute(fd, [x], kernels=1)
    assert fd.last_cuda_code().count("philox(") == 1


@pytest.mark.parametrize("spacing", [0, 2])
def test_the_vectors_of_a_peeled_row_share_their_draws_if_it_is_dense(spacing):
    def draws(ops, x):
        return ops.add(x, ops.rand_like(x))

    x = sample(9, 131 + spacing)[:, :131]
    torch.manual_seed(0)
    (expected,) = execute(define(draws, [x]), [x])
    fd = define(lambda ops, x: ops.max(draws(ops, x), [1]), [x])
    torch.manual_seed(0)
    assert_equal(execute(fd, [x]), expected.amax(1))
    assert "peeled" in plan_of(fd)
    assert bool(re.search(r"position_\d+ = convert<int64>\(element\)", fd.last_cuda_code())) == (spacing == 0)


def compiles(counts):
    return counts["nvrtc_compiles"] + counts["emulator_compiles"] + counts["disk_cache_hits"]


def test_few_kernels_serve_every_length_of_row():
    pool = sample(2 * 4096)
    fd = define(lambda ops, x: ops.softmax(x, 1), [pool.view(2, -1)])
    kernels = set()
    for length in range(1, 4097):
        x = pool[: 2 * length].view(2, length)
        outputs = fd.execute([x])
        kernels.add(fd.last_cuda_code())
        if length % 61 < 4:
            assert_close(outputs, x.softmax(1))
    assert len(kernels) <= 48


@pytest.mark.parametrize("rows", [7000, 12000, 50000])
def test_few_kernels_serve_every_length_of_many_rows(rows):
    fd = define(lambda ops, x: ops.softmax(x, 1), [sample(2, 2)])
    programs = (fd.compile_for([torch.empty(rows, length, device="meta")]) for length in range(1, 4097))
    assert len({kernel.source for program in programs for kernel in program.kernels}) <= 48


@pytest.mark.parametrize("length", [10, 14, 33, 128, 197, 1000, 4096])
def test_few_kernels_serve_every_number_of_rows(length):
    fd = define(lambda ops, x: ops.softmax(x, 1), [sample(2, length)])
    row_counts = [*range(1000, 100_000, 3571), 1024, 4096, 100_000]
    programs = [fd.compile_for([torch.empty(rows, length, device="meta")]) for rows in row_counts]
    assert len({kernel.source for program in programs for kernel in program.kernels}) <= 3


def test_a_new_scalar_compiles_nothing():
    x = torch.ones(4, 40, device=DEVICE)
    fd = define(lambda ops, x, gain: ops.sum(ops.mul(x, gain), [1]), [x, 2.0])
    execute(fd, [x, 2.0])
    with counting() as counts:
        assert_equal(fd.execute([x, 0.25]), x.sum(1) * 0.25)
    assert compiles(counts) == 0


def test_a_kernel_that_needs_too_much_shared_memory_gets_smaller_blocks():
    def body(ops, x):
        return [ops.sum(ops.mul(x, k), [0]) for k in range(2, 22)]

    x = sample(500, 64, dtype=torch.int64)
    fd = define(body, [x], target=shrunken_target(shared_bytes_per_block=8192))
    assert_equal(execute(fd, [x]), [(x * k).sum(0) for k in range(2, 22)])
    assert max(map(int, re.findall(r"(\d+) bytes of shared", plan_of(fd)))) <= 8192


@pytest.mark.parametrize(("first", "second", "products"), [(32, 32, 2), (40, 24, 2), (24, 40, 3), (12, 12, 3)])
def test_the_halves_of_a_rotation_are_computed_once(first, second, products):
    def body(ops, x, weight):
        scaled, width = ops.mul(ops.sub(x, ops.max(x, [1], True)), weight), first + second
        halves = [ops.neg(ops.slice(scaled, [0, second], [9, width])), ops.slice(scaled, [0, 0], [9, second])]
        return ops.add(scaled, ops.cat(halves, 1))

    x, weight = sample(9, first + second, dtype=torch.int32), sample(first + second, dtype=torch.int32)
    fd, scaled = define(body, [x, weight]), (x - x.amax(1, True)) * weight
    assert_equal(execute(fd, [x, weight], kernels=1), scaled + torch.cat([-scaled[:, second:], scaled[:, :second]], 1))
    assert len(re.findall(r" mul_\d+ =", fd.last_cuda_code())) == products


def test_joined_halves_stay_under_the_guard_of_a_pad_around_them():
    def body(ops, x):
        def rows(tensor, start, end):
            return ops.slice(tensor, [start, 0], [end, 1 << 18])

        square = ops.mul(x, x)
        padded = ops.pad(rows(ops.cat([rows(square, 0, 8), rows(square, 7, 9)], 0), 0, 8), [0, 0, 0, 8])
        return ops.add(padded, padded)

    x = sample(10, 1 << 18, dtype=torch.int32)
    fd = define(body, [x])
    assert_equal(execute(fd, [x]), functional.pad(2 * x[:8] * x[:8], [0, 0, 0, 8]))
    assert len(re.findall(r" mul_\d+ =", fd.last_cuda_code())) == 2


@pytest.mark.parametrize(("stride_order", "kernels"), [([3, 0, 2, 1], 1), ([3, 2, 1, 0], 3)], ids=["same", "another"])
def test_a_norm_that_is_written_in_another_order_reads_whole_vectors(stride_order, kernels):
    x = sample(3, 104, 7, 7).to(memory_format=torch.channels_last)
    with FusionDefinition() as fd:
        fd._options.target = shrunken_target(sm_count=2)
        groups = fd.ops.reshape(fd.from_pytorch(x), [3, 2, 52, 49])
        lowered = fd.ops.reshape(fd.ops.sub(groups, fd.ops.max(groups, [2, 3], True)), [*x.shape])
        fd.add_output(fd.ops.neg(lowered), stride_order=stride_order)
    peaks = x.reshape(3, 2, -1).amax(2).repeat_interleave(52, 1)
    assert_equal(execute(fd, [x], kernels=kernels), peaks[..., None, None] - x)


@pytest.mark.parametrize(
    ("length", "words"), [(8640, "registers$"), (40000, "registers, each shared by 4"), (90000, "streamed")]
)
def test_few_rows_are_summed_as_one_tile_if_a_cluster_holds_them(length, words):
    x = torch.empty(60, length, dtype=torch.bfloat16, device="meta")
    program = define(lambda ops, x: ops.sum(x, [1]), [x]).compile_for([x], "H100")
    assert re.search(words, str(program), re.MULTILINE)
