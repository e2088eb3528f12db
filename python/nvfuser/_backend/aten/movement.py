"""Views, and the ops that copy elements to places known in advance."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from ..tensors import is_always
from ..terms import Operand, Term, ops
from .pointwise import converted
from .reductions import once
from .table import Kind, require, translates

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
    order = list(range(max(x.ndim, 1)))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return _permute(result, x, order)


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
    require(step == 1, "its slice has a step")
    before = _slice(result, x, dim, 0, 0 if start is None else start)
    after = _slice(result, x, dim, ops.size(before, dim) + src.size(dim))
    return ops.cat([before, src.to(result.dtype), after], dim)


@once("repeat")
def _repeat(result: Tensor, x: Operand, repeats: list[Any]) -> Term:
    pairs = list(zip(repeats, [1] * (result.ndim - x.ndim) + x.sizes(), strict=True))
    spaced = ops.reshape(x, [each for _, size in pairs for each in (1, size)])
    return ops.reshape(ops.expand(spaced, [each for pair in pairs for each in pair]), [a * b for a, b in pairs])
