"""Diagonals and `as_strided`, and writes through them: evenly spaced elements of a flattened tensor."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ..common.tensors import inverse, memory_order
from .indexing import product
from .movement import view
from .reductions import once
from .scatters import as_source
from .table import require
from .terms import Operand, Term, ops


class _Flattened:
    """A tensor with its axes in `order`, of which all but the first `kept` are joined into one."""

    def __init__(self, x: Operand, order: list[int], kept: int) -> None:
        self._order, self._sizes = order, [x.size(axis) for axis in order]
        self.sizes = [*self._sizes[:kept], product(self._sizes[kept:])]

    def of(self, x: Term) -> Term:
        return ops.reshape(ops.permute(x, self._order), self.sizes)

    def undo(self, flat: Term) -> Term:
        return ops.permute(ops.reshape(flat, self._sizes), inverse(self._order))


def _diagonal_of(x: Operand, offset: int, dim1: int, dim2: int) -> tuple[_Flattened, Any, Any, Any]:
    """The tensor with each matrix as one row, and the start, end and step of the diagonal in that."""
    pair = [dim1 % x.ndim, dim2 % x.ndim]
    flat = _Flattened(x, [axis for axis in range(x.ndim) if axis not in pair] + pair, x.ndim - 2)
    rows, columns = x.size(dim1), x.size(dim2)
    top, left = max(-offset, 0), max(offset, 0)
    are_known = isinstance(rows, int) and isinstance(columns, int)
    least: Any = min if are_known else ops.minimum
    most: Any = max if are_known else ops.maximum
    length, start = most(least(rows - top, columns - left), 0), top * columns + left
    return flat, start, start + length * (columns + 1), columns + 1


@view("diagonal")
def _diagonal(result: Tensor, x: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    flat, start, end, step = _diagonal_of(x, offset, dim1, dim2)
    batch = flat.sizes[:-1]
    return ops.slice(flat.of(x), [*[0] * len(batch), start], [*batch, end], [*[1] * len(batch), step])


@once("diagonal_scatter")
def _diagonal_scatter(result: Tensor, x: Operand, src: Operand, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Term:
    flat, *bounds = _diagonal_of(x, offset, dim1, dim2)
    written = ops.slice_scatter(flat.of(as_source(result, x)), ops.cast(src, result.dtype), result.ndim - 2, *bounds)
    return flat.undo(written).to(result.dtype)


def _places(x: Operand, size: list[Any], stride: list[Any], offset: Any) -> tuple[_Flattened, Term]:
    """The tensor as its memory holds it, and a vector of the places in that which the strides reach."""
    order, own = memory_order(x.example), x.example.storage_offset()
    require(order, "its operand has gaps or repeats in memory")
    assert order is not None
    numbers = *x.example.shape, own, *size, *stride, offset or 0
    require(all(type(each) is int for each in numbers), "its strides vary")
    require(0 not in size, "it has no elements")
    start = 0 if offset is None else offset - own
    last = start + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    require(start >= 0 and last < x.example.numel(), "it reaches outside its operand")
    places = None
    for axis, (length, step) in enumerate(list(zip(size, stride, strict=True)) or [(1, 1)]):
        along = ops.broadcast_in_dim(ops.iota(length, 0 if axis else start, step), size or [1], [axis])
        places = along if places is None else places + along
    return _Flattened(x, order, 0), ops.reshape(places, [-1])


def as_strided_of_written(
    _result: Tensor, x: Operand, size: list[Any], stride: list[Any], storage_offset: Any = None
) -> Term:
    """If torch took this view, a fusion would get two inputs that overlap, and could not write either in place."""
    flat, places = _places(x, size, stride, storage_offset)
    return ops.reshape(ops.index_select(flat.of(x), places, 0), size)


def as_strided_in_place(
    result: Tensor, x: Operand, src: Operand, size: list[Any], stride: list[Any], storage_offset: Any = None
) -> Term:
    flat, places = _places(x, size, stride, storage_offset)
    # A later `as_strided` of the result may reach any part of the storage.
    require(x.example.untyped_storage().nbytes() == x.example.nbytes, "it copies more than its operand")
    reach = 0
    for step, length in sorted((step, length) for step, length in zip(stride, size, strict=True) if length > 1):
        require(step > reach, "it may write an element twice")
        reach += (length - 1) * step
    source = ops.reshape(ops.cast(src, result.dtype), [-1])
    return flat.undo(ops.scatter(flat.of(as_source(result, x)), places, source, 0)).to(result.dtype)
