"""A scatter shares its kernel with the reductions that make its source or its index."""

import pytest
import torch
from norms import softmax, standardize
from safety.plan_kinds import CASES
from support import DEVICE, assert_close, define, execute, run_on_reference, sample, shrunken_target
from test_scatters import updating

from nvfuser import DataType


def stretched(ops, values, like, axis):
    return ops.broadcast_in_dim(values, ops.shape(like), [axis])


def into_rows(ops, cache, x, rows, _):
    return ops.scatter(cache, stretched(ops, rows, x, 0), standardize(ops, x, [1]), 0)


def along_rows(ops, cache, x, _, columns):
    return ops.scatter(cache, stretched(ops, columns, x, 1), softmax(ops, x, 1), 1)


def down_columns(ops, cache, x, rows, _):
    return ops.scatter(cache, stretched(ops, rows, x, 0), softmax(ops, x, 0), 0)


def one_for_each_row(ops, cache, x, rows, _):
    return ops.scatter(cache, ops.broadcast(rows, [False, True]), ops.max(x, [1], True), 0)


def where_a_reduction_says(ops, cache, x, rows, _):
    places = ops.add(rows, ops.cast(ops.gt(ops.max(x, [1]), 3), DataType.Int))
    return ops.scatter(cache, stretched(ops, places, x, 0), x, 0)


def into_a_slice(ops, cache, x, *_):
    return ops.slice_scatter(cache, softmax(ops, x, 1), 0, 1, 2**31, 2)


BODIES = into_rows, along_rows, down_columns, one_for_each_row, where_a_reduction_says, into_a_slice


def inputs_for(rows, columns):
    """The rows go to even places, so that no two meet even if some move on by one."""
    places = 2 * torch.randperm(rows, device=DEVICE), torch.randperm(columns, device=DEVICE)
    return [sample(2 * rows, columns), sample(rows, columns), *places]


@pytest.mark.parametrize("body", BODIES)
@pytest.mark.parametrize("shape", [(6, 64), (5, 1003)])
def test_in_place_it_is_one_kernel(body, shape):
    inputs = inputs_for(*shape)
    (expected,) = run_on_reference(body, inputs)
    execute(updating(body, inputs), inputs, kernels=1)
    assert_close(inputs[0], expected)


@pytest.mark.parametrize("body", [into_rows, along_rows, where_a_reduction_says])
@pytest.mark.parametrize("name", ["rows_in_a_cluster", "streamed_rows", "rows_streamed_by_a_grid", "staged_rows"])
def test_under_each_way_to_hold_a_row(body, name):
    case = CASES[name]
    if not case.fits_the_device:
        pytest.skip("needs sm_90")
    inputs = inputs_for(*case.inputs()[0].shape)
    fd = define(body, inputs, target=shrunken_target(**case.limits))
    assert_close(execute(fd, inputs, kernels=2), run_on_reference(body, inputs))


def test_a_reduction_of_the_target_runs_first():
    def body(ops, cache, x, rows, _):
        return ops.scatter(cache, stretched(ops, rows, cache, 0), softmax(ops, cache, 1), 0)

    inputs = inputs_for(6, 64)
    inputs[2] = torch.randperm(12, device=DEVICE)
    (expected,) = run_on_reference(body, inputs)
    execute(updating(body, inputs), inputs, kernels=2)
    assert_close(inputs[0], expected)
