"""Inputs and outputs of any strides and alignment, and broadcasts."""

import pytest
import torch
from support import assert_equal, define, dtype_name, execute, run, sample

from nvfuser import DataType, FusionDefinition, compute_tensor_descriptor

SHAPE = (6, 16)
LAYOUTS = {
    "contiguous": lambda dtype: sample(*SHAPE, dtype=dtype),
    "transposed": lambda dtype: sample(16, 6, dtype=dtype).t(),
    "padded_rows": lambda dtype: sample(6, 24, dtype=dtype)[:, :16],
    "odd_row_stride": lambda dtype: sample(6, 17, dtype=dtype)[:, :16],
    "stepped": lambda dtype: sample(12, 48, dtype=dtype)[::2, ::3],
    "misaligned": lambda dtype: sample(97, dtype=dtype)[1:].view(SHAPE),
    "half_aligned": lambda dtype: sample(98, dtype=dtype)[2:].view(SHAPE),
    "expanded_rows": lambda dtype: sample(16, dtype=dtype).expand(SHAPE),
    "expanded_columns": lambda dtype: sample(6, 1, dtype=dtype).expand(SHAPE),
    "overlapping": lambda dtype: sample(21, dtype=dtype).unfold(0, 16, 1),
}


def channels_last(x):
    return x.contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool], ids=dtype_name)
def test_every_layout_beside_the_others(dtype):
    inputs = [make(dtype) for make in LAYOUTS.values()]
    outputs = run(lambda ops, first, *rest: [ops.maximum(first, x) for x in rest], inputs)
    for output, x in zip(outputs, inputs[1:], strict=True):
        assert_equal(output.to(dtype), torch.maximum(inputs[0], x))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_definition_takes_any_layout_after_a_contiguous_call(layout):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1, -1], contiguity=False, dtype=DataType.Half)))
    for x in (LAYOUTS["contiguous"](torch.float16), LAYOUTS[layout](torch.float16)):
        assert_equal(execute(fd, [x], kernels=1), -x.float())


def test_lengths_around_the_vector_and_tile_sizes():
    fd = define(lambda ops, x: ops.abs(x), [sample(2, dtype=torch.bfloat16)])
    for length in (1, 7, 8, 9, 1023, 1024, 1025):
        x = sample(length, dtype=torch.bfloat16)
        assert_equal(execute(fd, [x], kernels=1), x.abs())


def test_channels_last_input_gives_channels_last_output():
    x, bias = channels_last(sample(2, 8, 3, 5)), sample(8, 1, 1)
    (output,) = run(lambda ops, x, bias: ops.add(x, bias), [x, bias], kernels=1)
    assert_equal(output, x + bias)
    assert output.stride() == x.stride()


@pytest.mark.parametrize("to_channels_last", [True, False])
def test_stride_order_decides_the_output_layout(to_channels_last):
    plain = sample(2, 8, 3, 5)
    x, expected = (plain, channels_last(plain)) if to_channels_last else (channels_last(plain), plain)
    order = [3, 0, 2, 1] if to_channels_last else [3, 2, 1, 0]
    outputs = run(lambda ops, x: [ops.stride_order(x, order), ops.stride_order(ops.neg(x), order)], [x])
    assert_equal(outputs, [expected, -expected])
    assert [output.stride() for output in outputs] == [expected.stride()] * 2


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "stride_order"),
    [
        ((5, 7), (7, 1), [True, True], [1, 0]),
        ((5, 7), (1, 5), [True, True], [0, 1]),
        ((5, 7), (8, 1), [False, True], [1, 0]),
        ((5, 7), (14, 2), [True, False], [1, 0]),
        ((5, 7), (0, 1), [None, True], [1, 0]),
        ((5, 1, 7), (7, 7, 1), [True, None, True], [2, 1, 0]),
        ((2, 3, 4, 5), (60, 1, 15, 3), [True] * 4, [3, 0, 2, 1]),
        ((), (), [], []),
    ],
    ids=str,
)
def test_tensor_descriptor(sizes, strides, contiguity, stride_order):
    assert compute_tensor_descriptor(sizes, strides) == (contiguity, stride_order)


@pytest.mark.parametrize("static_sizes", [False, True])
def test_operands_broadcast_as_in_torch(static_sizes):
    inputs = [sample(*shape) for shape in [(3, 1, 8), (5, 1), (8,), (), (1, 1, 1)]]
    outputs = run(lambda ops, x, *rest: [ops.sub(x, y) for y in rest], inputs, static_sizes=static_sizes)
    assert_equal(outputs, [inputs[0] - y for y in inputs[1:]])


def test_explicit_broadcasts():
    def body(ops, x, middle):
        column = ops.broadcast(middle, [True, False, True])
        return [
            ops.add(x, column),
            ops.sub(x, ops.broadcast_in_dim(middle, x.shape(), [1])),
            ops.neg(ops.expand(column, [2, x.size(0), -1, 4])),
        ]

    x, middle = sample(3, 5, 4), sample(5)
    column = middle[:, None]
    assert_equal(run(body, [x, middle]), [x + column, x - column, -column.expand(2, 3, 5, 4)])


def test_a_cpu_scalar_tensor_is_read_at_each_call():
    x = sample(9)
    fd = define(lambda ops, x, scale: ops.mul(x, scale), [x, torch.tensor(0.0)])
    for scale in (2.0, -3.0):
        assert_equal(execute(fd, [x, torch.tensor(scale)]), x * scale)


def test_rank_0_and_empty_tensors():
    point, empty = sample(), sample(3, 0, 2)
    assert_equal(run(lambda ops, x: ops.neg(x), [point], kernels=1), -point)
    assert_equal(run(lambda ops, x: ops.neg(x), [empty], kernels=0), empty)


def test_eight_permuted_axes():
    x = sample(2, 3, 2, 2, 3, 2, 2, 3)
    y = sample(*reversed(x.shape)).permute(*reversed(range(8)))
    assert_equal(run(lambda ops, x, y: ops.add(x, y), [x, y], kernels=1), x + y)
