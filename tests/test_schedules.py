"""Reductions scheduled by hand, which reach the loop IR without the planner."""

import pytest
import torch
from support import assert_equal, define, execute, plan_of, sample

from nvfuser._active import activated
from nvfuser._C import ParallelType


def scheduled_row_sum(schedule):
    def body(ops, x):
        total = ops.sum(x, [1])
        with activated(ops._definition._fusion):
            schedule(total._value)
        return total

    return define(body, [sample(2, 2, dtype=torch.int64)], auto_schedule=False)


def bind(tensor, *types):
    for axis, name in enumerate(types):
        tensor.axis(axis).parallelize(getattr(ParallelType, name))


def serial(total):
    bind(total, "serial", "serial")


def thread_for_each_row(total):
    total.split(0, 32)
    bind(total, "grid_x", "block_x")


def block_for_each_row(total):
    total.split(1, 128)
    partial = total.rfactor([1])
    bind(partial, "grid_x", "serial", "block_x")
    bind(total, "grid_x", "block_x")


def warp_for_each_row_with_vectors(total):
    total.split(1, 4)
    total.split(1, 32)
    total.split(0, 3)
    partial = total.rfactor([2, 4])
    bind(partial, "grid_x", "block_y", "serial", "block_x", "vectorize")
    bind(total, "grid_x", "block_y", "block_x")


def chunk_for_each_thread(total):
    total.split(1, 48, inner_split=False)
    partial = total.rfactor([2])
    bind(partial, "grid_y", "block_x")
    bind(total, "grid_y", "block_x")


@pytest.mark.parametrize(
    "schedule", [serial, thread_for_each_row, block_for_each_row, warp_for_each_row_with_vectors, chunk_for_each_thread]
)
def test_schedule_keeps_the_result_for_even_and_uneven_sizes(schedule):
    fd = scheduled_row_sum(schedule)
    for shape in [(96, 384), (7, 301), (2, 5)]:
        x = sample(*shape, dtype=torch.int64)
        assert_equal(execute(fd, [x], kernels=1), x.sum(1))
        assert "scheduled by hand" in plan_of(fd)


def test_schedule_decides_the_launch():
    fd = scheduled_row_sum(block_for_each_row)
    execute(fd, [sample(96, 384, dtype=torch.int64)])
    assert "grid 96 x 1 x 1, 128 threads" in plan_of(fd)


def stages_bound_differently(total):
    total.split(1, 32)
    bind(total.rfactor([1]), "grid_x", "serial", "block_x")
    bind(total, "grid_y", "block_x")


def split_after_binding(total):
    bind(total, "grid_x")
    total.split(0, 2)


BAD_SCHEDULES = {
    "expected a factor from 1 to .*, but got 0": lambda total: total.split(1, 0),
    "axis 2 is out of range": lambda total: total.split(2, 4),
    "split: axis .* is already parallelized": split_after_binding,
    "merge: only one of axes 0 and 1 .* is a reduction": lambda total: total.merge(0, 1),
    "rFactor: axis 0 .* is not a reduction": lambda total: total.split(1, 4).rfactor([0]),
    "rFactor: expected some but not all": lambda total: total.rfactor([1]),
    "axis 0 is not the only one bound to": lambda total: bind(total, "block_x", "block_x"),
    "axis 1 is reduced across blocks": lambda total: bind(total, "block_x", "grid_x"),
    "axis 1 .* needs a constant extent": lambda total: bind(total, "grid_x", "vectorize"),
    "needs 2048 threads in a block": lambda total: bind(total, "grid_x", "block_x"),
    "each thread would hold over 1024 results": serial,
    "would read it from other threads": stages_bound_differently,
}


@pytest.mark.parametrize("message", BAD_SCHEDULES)
def test_bad_schedule_is_refused(message):
    x = torch.empty(2000, 2000, dtype=torch.int64, device="meta")
    with pytest.raises(RuntimeError, match=message):
        scheduled_row_sum(BAD_SCHEDULES[message]).compile_for([x])
