"""Reductions that first go down the aligned columns of a wider view of their operand."""

import pytest
import torch
from support import (
    assert_close,
    assert_equal,
    counting,
    define,
    execute,
    plan_of,
    run_on_reference,
    sample,
    shrunken_target,
)

import nvfuser

SMALL = shrunken_target(sm_count=1)


def whole_numbers(*shape):
    return sample(*shape, dtype=torch.int32).to(torch.bfloat16)


@pytest.mark.parametrize("name", ["sum", "max", "min"])
@pytest.mark.parametrize(
    ("shape", "order", "axes"),
    [
        ((1031, 7), (0, 1), [0]),
        ((1031, 7), (1, 0), [1]),
        ((33, 35, 9), (0, 1, 2), [0, 1]),
        ((33, 35, 9), (1, 2, 0), [0, 2]),
        ((521, 3, 5), (0, 2, 1), [0]),
    ],
)
def test_rows_that_fill_no_wide_row_wait_for_the_second_step(name, shape, order, axes):
    x = whole_numbers(*shape)
    x[-1].view(-1)[-2:] = torch.tensor([-20, 20])
    x = x.permute(order)
    fd = define(lambda ops, x: getattr(ops, name)(ops.mul(x, 2), axes), [x], target=SMALL)
    (result,) = execute(fd, [x], kernels=2)
    assert_equal(result, getattr(2 * x.float(), name if name == "sum" else f"a{name}")(axes).to(result.dtype))
    assert "_cat_" in plan_of(fd)


def test_operands_for_each_row_and_column_follow_them():
    def body(ops, x, for_row, for_column):
        return ops.sum(ops.mul(ops.add(x, for_column), for_row), [0])

    inputs = [whole_numbers(1031, 7), whole_numbers(1031, 1).float(), whole_numbers(7)]
    assert_equal(execute(define(body, inputs, target=SMALL), inputs, kernels=2), run_on_reference(body, inputs))


def test_a_sum_stays_with_the_store_of_its_operand():
    def body(ops, x):
        return [doubled := ops.mul(x, 2), ops.sum(doubled, [0])]

    inputs = [whole_numbers(1031, 7).float()]
    assert_equal(execute(define(body, inputs, target=SMALL), inputs, kernels=1), run_on_reference(body, inputs))


def test_a_sum_stays_with_a_reduction_along_its_rows():
    def body(ops, x):
        return ops.sum(ops.sub(x, ops.max(x, [1], True)), [0])

    inputs = [whole_numbers(1024, 67).float()]
    fd = define(body, inputs, target=SMALL)
    assert_equal(execute(fd, inputs), run_on_reference(body, inputs))
    assert "partial sums of the columns" in plan_of(fd)


def test_a_channels_last_norm_of_each_channel_gets_a_transposing_kernel():
    def norm(x):
        return torch.group_norm(x, 32).contiguous().relu()

    x = sample(8, 32, 64, 64).contiguous(memory_format=torch.channels_last)
    with counting() as counts:
        assert_close(nvfuser.fuse(norm)(x), norm(x))
    assert counts["kernel_launches"] == 3
