"""Kinds of program that have broken fusion compilers in public."""

import itertools
import math

import pytest
import torch
from support import DATA_TYPES, DEVICE, assert_close, assert_equal, counting, define, dtype_name, execute, run, sample

from nvfuser import DataType, FusionDefinition

FLOATS = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def whole_numbers(*shape):
    """Their sums are exact in any order."""
    return sample(*shape, dtype=torch.int32).float()


def softmax(ops, x, axis):
    weights = ops.exp(ops.sub(x, ops.max(x, [axis], keepdim=True)))
    return ops.div(weights, ops.sum(weights, [axis], keepdim=True))


def test_one_definition_reduces_empty_and_full_tensors_along_every_axis():
    choices = [[0], [1], [2], [0, 2], [0, 1, 2]]
    with FusionDefinition() as fd:
        shifted = fd.ops.add(fd.define_tensor([-1, -1, -1], contiguity=False), 1)
        for axes in choices:
            fd.add_output(fd.ops.sum(shifted, axes))
        fd.add_output(fd.ops.prod(shifted, [1]))
    for shape in [(2, 0, 5), (2, 3, 5), (0, 3, 5), (2, 3, 0), (0, 0, 0)]:
        x = whole_numbers(*shape)
        assert_equal(fd.execute([x]), [*((x + 1).sum(axes) for axes in choices), (x + 1).prod(1)])


def test_an_empty_axis_gives_the_identity_of_a_maximum_and_no_mean():
    def body(ops, x):
        return [ops.max(x, [1]), ops.min(x, [1]), *ops.var_mean(x, [1], 0)]

    x = sample(3, 0)
    expected = [torch.full([3], value) for value in (-math.inf, math.inf, math.nan, math.nan)]
    assert_equal(define(body, [sample(3, 4)]).execute([x]), expected)


@pytest.mark.parametrize("stored", [(6, 1, 1), (1, 7, 1), (1, 1, 8), (1, 1, 1)])
@pytest.mark.parametrize("axes", [[0], [2], [1, 2]])
def test_a_reduction_counts_every_repeat_of_an_expanded_input(stored, axes):
    x = whole_numbers(*stored).expand(6, 7, 8)
    outputs = run(lambda ops, x: [ops.sum(x, axes), ops.var(x, axes), ops.cumsum(x, axes[0])], [x])
    assert_close(outputs, [x.sum(axes), x.var(axes), x.cumsum(axes[0])])


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :1].expand(8, 8),
        lambda x: x[:1].expand(8, 8),
        lambda x: x.t(),
        lambda x: x[:, :4],
        lambda x: x[::2],
    ],
    ids=["repeated_columns", "repeated_rows", "transposed", "pitched", "stepped"],
)
def test_strides_that_contradict_the_declaration_are_refused_even_when_warm(view):
    x = sample(8, 8)
    fd = define(lambda ops, x: ops.abs(x), [x])
    assert_equal(execute(fd, [x]), x.abs())
    with pytest.raises(RuntimeError, match="stride"):
        fd.execute([view(x)])
    assert_equal(execute(fd, [x]), x.abs())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.int32], ids=dtype_name)
def test_alignment_is_judged_on_every_call(dtype):
    pool, other = sample(600, dtype=dtype), whole_numbers(600)
    fd = define(lambda ops, x, y: ops.maximum(x, y), [pool, other])
    for first, second in [(0, 0), (1, 0), (0, 1), (2, 4), (4, 2), (0, 0)]:
        x, y = pool[first : first + 512], other[second : second + 512]
        assert_equal(execute(fd, [x, y]), torch.maximum(x, y))


def test_a_misaligned_row_pitch_after_an_aligned_one():
    fd = define(lambda ops, x: ops.sum(x, [1]), [sample(5, 136)[:, :128]])
    for pitch in [136, 130, 129]:
        x = whole_numbers(5, pitch)[:, :128]
        assert_equal(execute(fd, [x]), x.sum(1))


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))), ids=str)
def test_a_requested_layout_does_not_depend_on_the_input_layout(order):
    x = sample(5, 4, 9)[:, 1:, :7].permute(2, 0, 1)
    outputs = run(lambda ops, x: [ops.stride_order(ops.neg(x), order), ops.stride_order(x, order)], [x])
    assert_equal(outputs, [-x, x])
    dense = tuple(math.prod(size for size, other in zip(x.shape, order, strict=True) if other < own) for own in order)
    assert [output.stride() for output in outputs] == [dense, dense]


@pytest.mark.parametrize("dtype", FLOATS, ids=dtype_name)
def test_nan_survives_every_op_that_picks_an_operand(dtype):
    x = sample(6, 70, dtype=dtype)
    x[0, 0] = x[2, 33] = x[5, 69] = math.nan

    def body(ops, x):
        picked = [ops.maximum(x, 0), ops.maximum(0, x), ops.minimum(x, 0), ops.minimum(0, x), ops.clamp(x, -1, 1)]
        picked += [ops.relu(x), ops.max(x, [1]), ops.min(x, [0]), ops.cummax(x, 1)]
        return [ops.cast(each, DATA_TYPES[dtype]) for each in picked]

    above, below = x.clamp(min=0), x.clamp(max=0)
    expected = [above, above, below, below, x.clamp(-1, 1), above, x.amax(1), x.amin(0), x.cummax(1).values]
    assert_equal(run(body, [x]), expected)


@pytest.mark.parametrize(("shape", "axis"), [((9, 50), 1), ((50, 12), 0), ((2, 5000), 1)])
@pytest.mark.parametrize("bias", [None, 0.3])
def test_softmax_of_huge_logits_is_exactly_one_hot(shape, axis, bias):
    def body(ops, x, scale):
        logits = ops.mul(x, scale)
        return softmax(ops, logits if bias is None else ops.add(logits, bias), axis)

    x = sample(*shape)
    assert_equal(run(body, [x, 3.3e15]), (x == x.amax(axis, keepdim=True)).float())


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=dtype_name)
@pytest.mark.parametrize("kind", ["tensor", "argument", "constant"])
def test_integer_quotients_truncate_and_remainders_keep_their_signs(dtype, kind):
    largest = torch.iinfo(dtype).max
    x = torch.tensor([-largest, 2 - largest, *range(-9, 10), largest - 2, largest], dtype=dtype, device=DEVICE)
    for divisor in [-8, -3, 1, 3, 8]:

        def body(ops, x, given, constant=divisor):
            y = constant if kind == "constant" else given
            return [ops.div(x, y), ops.mod(x, y), ops.fmod(x, y), ops.remainder(x, y)]

        outputs = run(body, [x, torch.full_like(x, divisor) if kind == "tensor" else divisor])
        assert_equal(outputs, [x.div(divisor, rounding_mode="trunc"), x.fmod(divisor), x.fmod(divisor), x % divisor])


@pytest.mark.parametrize(
    ("wide", "narrow"),
    [
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float64, torch.float32),
        (torch.float32, torch.int32),
        (torch.float32, torch.bool),
    ],
    ids=dtype_name,
)
def test_a_cast_there_and_back_is_not_cancelled(wide, narrow):
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, 2049, -2051, 7e4, 1e-8], dtype=wide, device=DEVICE)
    x = torch.cat([ties, sample(100, dtype=wide) * 9])

    def body(ops, x):
        back = ops.cast(ops.cast(x, DATA_TYPES[narrow]), DATA_TYPES[wide])
        return [back, ops.eq(back, x), ops.max(ops.abs(ops.sub(back, x)))]

    back = x.to(narrow).to(wide)
    assert_equal(run(body, [x]), [back, back == x, (back - x).abs().max()])


def test_groups_whose_number_and_size_are_known_only_at_run_time():
    def body(ops, x, groups):
        grouped = ops.reshape(x, [x.size(0), groups, ops.div(x.size(1), groups), x.size(2)])
        peaks = ops.max(grouped, [2, 3], keepdim=True)
        flat = ops.reshape(ops.sub(grouped, peaks), [x.size(0), -1])
        return [flat, ops.matmul(ops.permute(ops.reshape(peaks, [-1, groups]), [1, 0]), flat)]

    fd = define(body, [sample(2, 12, 5), 3])
    for shape, groups in [((2, 12, 5), 3), ((2, 12, 5), 4), ((3, 10, 4), 1), ((3, 6, 2), 6)]:
        x = whole_numbers(*shape)
        grouped = x.view(shape[0], groups, -1)
        flat = (grouped - grouped.amax(2, keepdim=True)).flatten(1)
        assert_equal(execute(fd, [x, groups]), [flat, grouped.amax(2).t() @ flat])


def test_scalar_arguments_are_never_baked_into_a_kernel():
    def body(ops, x, scale, shift, flag):
        scaled = ops.add(ops.mul(x, ops.neg(scale)), shift)
        return [ops.where(flag, scaled, x), ops.pad(x, [1, 1], scale), ops.full([5], shift, DataType.Int)]

    x = whole_numbers(3, 8)
    fd = define(body, [x, 1.0, 0, True])
    execute(fd, [x, 1.0, 0, True])  # the values most tempting to fold
    for scale, shift, flag in [(0.0, 1, True), (-2.5, -7, True), (-2.5, -7, False), (1.0, 0, True)]:
        with counting() as counts:
            outputs = execute(fd, [x, scale, shift, flag])
        expected = [shift - x * scale if flag else x, torch.constant_pad_nd(x, [1, 1], scale), torch.full([5], shift)]
        assert_equal(outputs, expected)
        assert counts["nvrtc_compiles"] == counts["emulator_compiles"] == 0


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.bool], ids=dtype_name)
def test_a_cpu_scalar_tensor_is_read_on_every_call(dtype):
    x, on_host = whole_numbers(4, 9), torch.zeros((), dtype=dtype)
    fd = define(lambda ops, x, k: [ops.mul(k, x), ops.sum(ops.add(x, k), [0])], [x, on_host])
    for value in [3, 0, -2]:
        on_host.fill_(value)
        assert_equal(execute(fd, [x, on_host]), [x * on_host, (x + on_host).sum(0)])


@pytest.mark.parametrize("order", [(1, 0, 2), (0, 2, 1), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("adds_itself", [False, True])
def test_a_tensor_is_overwritten_from_a_permutation_of_itself(order, adds_itself):
    x = whole_numbers(20, 20, 20)
    with FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        moved = fd.ops.permute(t, order)
        fd.add_output(fd.ops.add(t, moved) if adds_itself else moved, alias_input=t)
    for _ in range(3):
        expected = x.permute(order) + (x if adds_itself else 0)
        execute(fd, [x])
        assert_equal(x, expected)


def test_every_kind_of_value_can_be_output_more_than_once():
    def body(ops, x):
        values = [ops.abs(x), ops.sum(x, [0]), ops.iota(4), ops.permute(x, [1, 0]), x]
        return [*values, *reversed(values), ops.abs(x)]

    x = whole_numbers(3, 5)
    expected = [x.abs(), x.sum(0), torch.arange(4), x.t(), x]
    assert_equal(run(body, [x]), [*expected, *reversed(expected), x.abs()])


@pytest.mark.parametrize(
    "make",
    [lambda: sample(4, 6)[1:, ::2], lambda: sample(1, 6).expand(4, 6), lambda: sample(0, 3), lambda: sample(5).t()],
    ids=["strided", "expanded", "empty", "dense"],
)
def test_an_input_is_returned_as_it_is(make):
    x, y = make(), sample(7)
    (alone,) = run(lambda ops, x, unused: x, [x, y], kernels=0)
    beside, negated = run(lambda ops, x, y: [x, ops.neg(y)], [x, y], kernels=1)
    assert_equal([alone, beside, negated], [x, x, -y])
    assert alone.data_ptr() == beside.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("widths", [(-3, 0), (0, -3), (-1, -2), (-3, 2), (2, -3)], ids=str)
def test_negative_padding_trims_to_one_element_and_to_none(widths):
    def body(ops, x):
        padded = ops.pad(x, [*widths, 0, 1], 7.0)
        return [padded, ops.sum(padded, [1])]

    fd = define(body, [sample(2, 9)])
    before, after = widths
    for columns in [9, 4, 3]:
        x = whole_numbers(2, columns)
        kept = x[:, max(-before, 0) : columns - max(-after, 0)]
        expected = torch.constant_pad_nd(kept, [max(before, 0), max(after, 0), 0, 1], 7.0)
        assert_equal(fd.execute([x]), [expected, expected.sum(1)])


@pytest.mark.parametrize("op", ["gather", "take_along_axis"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("static_sizes", [False, True])
def test_cross_entropy_picks_one_computed_value_for_each_sample(op, axis, static_sizes):
    def body(ops, x, labels):
        index = ops.broadcast(labels, [axis == 0, axis == 1])
        losses = ops.neg(ops.squeeze(getattr(ops, op)(ops.log(softmax(ops, x, axis)), index, axis), [axis]))
        return [losses, ops.sum(losses)]

    x = sample(21, 34)
    labels = torch.randint(x.shape[axis], [x.shape[1 - axis]], device=DEVICE)
    losses = torch.nn.functional.cross_entropy(x if axis else x.t(), labels, reduction="none")
    assert_close(run(body, [x, labels], static_sizes=static_sizes), [losses, losses.sum()])
