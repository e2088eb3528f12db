"""Views, and the ops that copy elements to places known in advance."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..common.tensors import base_of, is_always, transposed
from .pointwise import converted
from .reductions import once
from .table import Kind, require, translates
from .terms import Operand, Term, ops

view = functools.partial(translates, Kind.VIEW)

_TO_THE_END = 2**63 - 1


@view("alias detach prims::view_of")
def _alias(_result: Tensor, x: Operand) -> Term:
    return x


@view("view _unsafe_view")
def _reshape(_result: Tensor, x: Operand, size: list[Any]) -> Term:
    return ops.reshape(x, size)


@view("expand")
def _expand(_result: Tensor, x: Operand, size: list[Any], implicit: bool = False) -> Term:
    return ops.expand(x, size)


@view("prims::broadcast_in_dim")
def _broadcast_in_dim(_result: Tensor, x: Operand, shape: list[Any], axes: list[int]) -> Term:
    return ops.broadcast_in_dim(x, shape, axes)


@view("permute")
def _permute(_result: Tensor, x: Operand, dims: list[int]) -> Term:
    return ops.permute(x, dims) if x.ndim > 1 else x


@view("t transpose.int")
def _transpose(result: Tensor, x: Operand, dim0: int = 0, dim1: int = -1) -> Term:
    return _permute(result, x, transposed(x.ndim, dim0, dim1))


@view("squeeze squeeze.dim squeeze.dims prims::squeeze")
def _squeeze(result: Tensor, x: Operand, dim: int | list[int] | None = None) -> Term:
    if result.ndim == x.ndim:
        return x
    asked = range(x.ndim) if dim is None else [dim] if isinstance(dim, int) else dim
    units = [axis for axis in asked if is_always(x.example.shape[axis], 1)]
    require(len(units) == x.ndim - result.ndim, "it is not known which axes have size 1")
    return ops.squeeze(x, units)


@view("unsqueeze")
def _unsqueeze(result: Tensor, x: Operand, dim: int) -> Term:
    return ops.broadcast(x, [axis == dim % result.ndim for axis in range(result.ndim)])


def _from_the_front(x: Operand, dim: int, bound: Any) -> Any:
    if isinstance(bound, Term) or bound >= 0:
        return bound
    size = x.size(dim)
    return max(size + bound, 0) if isinstance(size, int) else ops.maximum(size + bound, 0)


@view("slice.Tensor")
def _slice(_result: Tensor, x: Operand, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Term:
    start, end = _from_the_front(x, dim, start or 0), _from_the_front(x, dim, _TO_THE_END if end is None else end)
    if isinstance(start, int) and isinstance(end, int):
        end = max(start, end)
    starts, ends, steps = [0] * x.ndim, [_TO_THE_END] * x.ndim, [1] * x.ndim
    starts[dim], ends[dim], steps[dim] = start, end, step
    return ops.slice(x, starts, ends, steps)


@view("select.int")
def _select(_result: Tensor, x: Operand, dim: int, index: Any) -> Term:
    return ops.select(x, index, dim)


@once("cat")
def _cat(result: Tensor, tensors: list[Operand], dim: int = 0) -> Term:
    require(-result.ndim <= dim < result.ndim, "its operands are all empty vectors")
    # Torch skips empty vectors among tensors of any rank.
    return ops.cat([each.to(result.dtype) for each in tensors if each.ndim == result.ndim], dim)


@once("constant_pad_nd")
def _pad(result: Tensor, x: Operand, pad: list[Any], value: Any = 0) -> Term:
    return ops.pad(x, pad, converted(result.dtype, value))


@once("slice_scatter")
def _slice_scatter(
    result: Tensor, x: Operand, src: Operand, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Term:
    require(isinstance(step, int), "the step of its slice varies")
    dim %= x.ndim
    before = _slice(result, x, dim, 0, 0 if start is None else start)
    first = ops.size(before, dim)
    if step == 1 or is_always(src.example.shape[dim], 1):
        return ops.cat([before, src.to(result.dtype), _slice(result, x, dim, first + src.size(dim))], dim)
    # Each element of `src` stands `step` times in a row, and the first of those is taken.
    sizes, span = src.sizes(), src.size(dim) * step
    repeated = ops.broadcast_in_dim(
        src.to(result.dtype),
        [*sizes[: dim + 1], step, *sizes[dim + 1 :]],
        [axis + (axis > dim) for axis in range(x.ndim)],
    )
    spaced = ops.reshape(repeated, [*sizes[:dim], span, *sizes[dim + 1 :]])
    placed = ops.pad(spaced, [*[0, 0] * (x.ndim - 1 - dim), first, x.size(dim) - first - span])
    distance = ops.iota(x.size(dim), 0 - first, 1)
    is_taken = ops.ge(distance, 0) & ops.lt(distance, span) & ops.eq(ops.fmod(distance, step), 0)
    return ops.where(ops.broadcast_in_dim(is_taken, x.sizes(), [dim]), placed, x)


def _runs(sizes: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """The sizes and strides of the same walk through memory, in the fewest axes."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(sizes, strides, strict=True):
        if size != 1:
            runs.append((runs.pop()[0] * size if runs and runs[-1][1] == size * stride else size, stride))
    return runs


def _require_same_elements(operand: Operand, size: list[Any], stride: list[Any], offset: Any) -> None:
    """Require that these sizes and strides only reshape the operand.

    They do where torch marks the result of a global pool as channels-last.
    """
    # No guard holds an input to the offset, or the size of storage, that it had while tracing.
    require(base_of(operand.node).op != "placeholder", "it addresses the storage of an input")
    x = operand.example
    numbers = *x.shape, *x.stride(), x.storage_offset(), *size, *stride, offset or 0
    require(all(type(each) is int for each in numbers), "its strides vary")
    is_same = _runs(x.shape, x.stride()) == _runs(size, stride) and offset in (None, x.storage_offset())
    require(is_same, "its strides are not those of its operand")


@view("as_strided")
def _as_strided(_result: Tensor, x: Operand, size: list[Any], stride: list[Any], storage_offset: Any = None) -> Term:
    _require_same_elements(x, size, stride, storage_offset)
    return ops.reshape(x, size)


@once("as_strided_scatter")
def _as_strided_scatter(
    result: Tensor, x: Operand, src: Operand, size: list[Any], stride: list[Any], storage_offset: Any = None
) -> Term:
    _require_same_elements(x, size, stride, storage_offset)
    require(x.example.untyped_storage().nbytes() == x.example.nbytes, "it copies more than its operand")
    return ops.reshape(src.to(result.dtype), x.sizes())


@once("repeat")
def _repeat(result: Tensor, x: Operand, repeats: list[Any]) -> Term:
    pairs = list(zip(repeats, [1] * (result.ndim - x.ndim) + x.sizes(), strict=True))
    spaced = ops.reshape(x, [each for _, size in pairs for each in (1, size)])
    return ops.reshape(ops.expand(spaced, [each for pair in pairs for each in pair]), [a * b for a, b in pairs])
