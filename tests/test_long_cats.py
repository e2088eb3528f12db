"""The pieces of a long cat are found in a table, so its kernel does not grow with their number."""

import pytest
import torch
from norms import standardize
from support import assert_close, assert_equal, define, execute, run, sample

from nvfuser import DataType


def cat_along(axis):
    return lambda ops, *pieces: ops.cat(list(pieces), axis)


def into_batch_norm(ops, *pieces):
    return ops.relu(standardize(ops, ops.cat([ops.cast(each, DataType.Float) for each in pieces], 1), [0, 2, 3]))


def tables_in(fd):
    return sum(kernel._text.count("  Pieces<") for kernel in fd._executor.last_program().kernels)


@pytest.mark.parametrize(
    ("body", "sizes_of"),
    [
        (cat_along(0), lambda i: (64 + i, 1024)),
        (cat_along(0), lambda i: (100_000 + 37 * i,)),
        (cat_along(1), lambda i: (1024, 64)),
        (into_batch_norm, lambda i: (32, 32, 28, 28)),
    ],
    ids=["rows", "odd", "columns", "batch norm"],
)
def test_ten_times_the_pieces_take_little_more_code(body, sizes_of):
    def kernels(count):
        inputs = [torch.empty(sizes_of(i), device="meta") for i in range(count)]
        return define(body, inputs).compile_for(inputs).kernels

    few, many = kernels(8), kernels(80)
    assert sum(len(kernel._text) for kernel in many) < 3 * sum(len(kernel._text) for kernel in few)
    assert [kernel.spill_bytes for kernel in many] == [0] * len(many)


@pytest.mark.parametrize(
    ("axis", "sizes_of"),
    [
        (0, lambda i: (1 + i % 3, 64)),
        (0, lambda i: (41 + 7 * i,)),
        (1, lambda i: (3, 32 + 16 * (i % 2))),
        (1, lambda i: (3, 1 + i % 4)),
        (1, lambda i: (2, 61 + i)),
    ],
    ids=["rows", "odd", "columns", "narrow", "ragged rows"],
)
def test_a_table_finds_every_element(axis, sizes_of):
    pieces = [sample(*sizes_of(i), dtype=torch.bfloat16) for i in range(37)]
    fd = define(cat_along(axis), pieces)
    assert_equal(execute(fd, pieces, kernels=1), torch.cat(pieces, axis))
    assert tables_in(fd) == 1


def test_a_cat_feeds_a_batch_norm_in_one_kernel():
    pieces = [sample(3, 2 + i % 3, 4, 4, dtype=torch.bfloat16) for i in range(9)]
    fd = define(into_batch_norm, pieces)
    expected = torch.batch_norm(torch.cat(pieces, 1).float(), None, None, None, None, True, 0, 1e-5, False).relu()
    assert_close(execute(fd, pieces, kernels=1), expected, rtol=1e-4, atol=1e-4)
    assert tables_in(fd) == 1


def test_runs_of_like_pieces_each_get_a_table():
    def body(ops, *pieces):
        scaled = [ops.mul(each, 2.0 + i) for i, each in enumerate(pieces[6:])]
        return ops.pad(ops.cat([*pieces[:5], ops.neg(pieces[5]), *scaled], 0), [0, 0, 2, 1], 7.0)

    pieces = [sample(1 + i % 2, 64) for i in range(11)]
    scaled = [each * (2.0 + i) for i, each in enumerate(pieces[6:])]
    expected = torch.nn.functional.pad(torch.cat([*pieces[:5], -pieces[5], *scaled]), [0, 0, 2, 1], value=7.0)
    fd = define(body, pieces)
    assert_equal(execute(fd, pieces, kernels=1), expected)
    assert tables_in(fd) == 2


def test_small_cats_still_share_a_launch():
    pieces = [sample(2, 64) for _ in range(12)]
    outputs = run(lambda ops, *each: [ops.cat(list(each[i : i + 4]), 0) for i in (0, 4, 8)], pieces, kernels=1)
    assert_equal(outputs, [torch.cat(pieces[i : i + 4]) for i in (0, 4, 8)])


def test_narrow_pieces_get_a_table_where_a_thread_keeps_to_one():
    pieces = [sample(300, 8) for _ in range(8)]
    fd = define(lambda ops, *each: standardize(ops, ops.cat(list(each), 1), [0]), pieces)
    whole = torch.cat(pieces, 1).double()
    assert_close(
        execute(fd, pieces, kernels=1), torch.nn.functional.batch_norm(whole, None, None, training=True).float()
    )
    assert tables_in(fd) == 1
