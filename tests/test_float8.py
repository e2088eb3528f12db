"""The 8-bit floats convert bit for bit as torch's do."""

import pytest
import torch
from support import DEVICE, assert_equal, define, dtype_name, run, run_on_reference, sample

from nvfuser import DataType

TYPES = {
    torch.float8_e4m3fn: DataType.Float8_e4m3fn,
    torch.float8_e5m2: DataType.Float8_e5m2,
    torch.float8_e8m0fnu: DataType.Float8_e8m0fnu,
}

every_type = pytest.mark.parametrize("dtype", TYPES, ids=dtype_name)
both_ways = pytest.mark.parametrize("evaluate", [run, run_on_reference])


def assert_same(actual, expected):
    """Equal bits, but for those that tell one NaN from another."""
    actual, expected = actual.cpu(), expected.cpu()
    assert actual.dtype == expected.dtype
    assert_equal(actual.float(), expected.float())
    assert_equal(actual.float().nan_to_num().signbit(), expected.float().nan_to_num().signbit())


@every_type
@both_ways
def test_every_value_widens(evaluate, dtype):
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    wide, half = evaluate(lambda ops, x: [ops.cast(x, DataType.Float), ops.cast(x, DataType.BFloat16)], [x.to(DEVICE)])
    assert_same(wide, x.float())
    assert_same(half, x.bfloat16())


@every_type
@both_ways
def test_every_tie_and_its_neighbours_round(evaluate, dtype):
    ties = torch.arange(-(2**15), 2**15, dtype=torch.int32) << 16
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    (actual,) = evaluate(lambda ops, x: ops.cast(x, TYPES[dtype]), [x.to(DEVICE)])
    # Older versions of torch overflow to NaN.
    assert_same(actual, (x.clamp(-448, 448) if dtype == torch.float8_e4m3fn else x).to(dtype))


@every_type
@both_ways
def test_arithmetic_is_in_float_and_movement_keeps_the_type(evaluate, dtype):
    def body(ops, x, index):
        moved = ops.cat([ops.index_select(x, index, 0), ops.pad(x, [0, 0, 1, 0], 1.0)], 0)
        return ops.mul(x, 3.0), moved, ops.max(x, [1])

    x, index = sample(5, 16, dtype=dtype), torch.tensor([4, 0], device=DEVICE)
    tripled, moved, largest = evaluate(body, [x, index])
    wide = x.float()
    assert_equal(tripled, wide * 3)
    assert_same(moved, torch.cat([wide[index], torch.ones_like(wide[:1]), wide]).to(dtype))
    assert_same(largest, wide.amax(1).to(dtype))


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_nvrtc_accepts_the_conversions(target):
    inputs = [torch.empty(1024, dtype=dtype) for dtype in TYPES]
    fd = define(lambda ops, *xs: [ops.cast(x, each) for x in xs for each in TYPES.values()], inputs)
    assert all(kernel.cubin for kernel in fd.compile_for(inputs, target).kernels)
