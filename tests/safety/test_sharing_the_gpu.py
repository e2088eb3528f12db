"""Kernels beside other users of the GPU: a green context, and another stream's long kernel."""

import pytest
import torch
from support import assert_close, define, execute, plan_of, sample

pytestmark = pytest.mark.gpu

# Sizes whose rows are shared by a cluster or by the grid, and the axis that is normalised.
SHARED_ROWS = [((8, 131072), 1), ((2, 1 << 23), 1), ((1 << 17, 64), 0)]

HOLD = """extern "C" __global__ void __launch_bounds__(1024) hold(volatile int* is_released) {
  for (long long start = clock64(); !*is_released && clock64() - start < 20000000000LL;) {}
}"""


def softmax_of(shape, axis):
    x = sample(*shape)
    fd = define(lambda ops, x: ops.softmax(x, axis), [x])
    execute(fd, [x])
    assert "each shared by" in plan_of(fd)
    return fd, x, x.softmax(axis)


@pytest.mark.parametrize(("shape", "axis"), SHARED_ROWS, ids=str)
@pytest.mark.parametrize("is_current", [False, True], ids=["its_stream", "as_current_context"])
def test_a_green_context_gets_a_plan_for_its_own_sms(shape, axis, is_current):
    from torch.cuda.green_contexts import GreenContext

    fd, x, expected = softmax_of(shape, axis)
    whole = fd._executor.last_program()
    torch.cuda.synchronize()
    share = GreenContext.create(num_sms=16, device_id=0)
    if is_current:
        share.set_context()
    try:
        with torch.cuda.stream(torch.cuda.current_stream() if is_current else share.Stream()):
            assert_close(execute(fd, [x]), expected)
    finally:
        if is_current:
            share.pop_context()
    assert fd._executor.last_program() is not whole


@pytest.mark.parametrize(("shape", "axis"), SHARED_ROWS, ids=str)
def test_a_kernel_finishes_while_another_holds_some_sms(shape, axis):
    fd, x, expected = softmax_of(shape, axis)
    hold, side = torch.cuda._compile_kernel(HOLD, "hold"), torch.cuda.Stream()
    is_released = torch.zeros(1, dtype=torch.int32).pin_memory()
    torch.cuda.synchronize()
    hold(grid=(16, 1, 1), block=(1024, 1, 1), args=[is_released], stream=side)
    try:
        result = execute(fd, [x])
        torch.cuda.current_stream().synchronize()
        assert not side.query()
    finally:
        is_released.fill_(1)
    assert_close(result, expected)
