"""Ops that write or add elements at places which a tensor names.

They work in the type that the tensor is stored in, so that a kernel can write its memory. Sums use float atomics only
where torch's CUDA kernel does. Where that sorts the indices, they are reproducible.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..common.tensors import inverse, is_always
from .indexing import IndexedAxes, product, wrapped
from .pointwise import converted
from .reductions import once
from .table import require
from .terms import Operand, Term, ops


def _require_elements(*operands: Operand) -> None:
    require(not any(is_always(size, 0) for each in operands for size in each.example.shape), "an operand is empty")


def as_source(result: Tensor, value: Any) -> Term:
    """A tensor or a number, in the type that the result is stored in."""
    is_tensor = isinstance(value, Operand) and value.is_tensor
    require(not is_tensor or value.example.dtype == result.dtype, "its operands differ in dtype")
    return ops.cast(value if is_tensor else converted(result.dtype, value), result.dtype)


def _require_like_gather(x: Operand, index: Operand, src: Any) -> None:
    is_tensor = isinstance(src, Operand) and src.is_tensor
    require(x.ndim == index.ndim == (src.ndim if is_tensor else x.ndim) > 0, "an operand has no axes")
    _require_elements(x, index)


@once("scatter.src scatter.value")
def _scatter(result: Tensor, x: Operand, dim: int, index: Operand, src: Any) -> Term:
    _require_like_gather(x, index, src)
    return ops.scatter(as_source(result, x), index, as_source(result, src), dim).to(result.dtype)


@once("scatter_add")
def _scatter_add(result: Tensor, x: Operand, dim: int, index: Operand, src: Operand) -> Term:
    _require_like_gather(x, index, src)
    return ops.scatter_add(as_source(result, x), index, as_source(result, src), dim).to(result.dtype)


def _along(x: Operand, dim: int, index: Operand, places: Term) -> tuple[Term, list[Term | int]]:
    """A vector of places on one axis as the index of a scatter, and the sizes of that."""
    require(x.ndim > 0 and index.ndim <= 1, "its operand has no axes")
    _require_elements(x, index)
    sizes = x.sizes()
    sizes[dim] = product(index.sizes())
    return ops.broadcast_in_dim(ops.reshape(places, [sizes[dim]]), sizes, [dim % x.ndim]), sizes


@once("index_copy")
def _index_copy(result: Tensor, x: Operand, dim: int, index: Operand, source: Operand) -> Term:
    require(source.ndim == x.ndim, "its source has no axes")
    places, _ = _along(x, dim, index, index)
    return ops.scatter(as_source(result, x), places, as_source(result, source), dim).to(result.dtype)


@once("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(result: Tensor, x: Operand, dim: int, index: Operand, value: Any) -> Term:
    places, sizes = _along(x, dim, index, wrapped(index, x.size(dim) if x.ndim else 1))
    source = as_source(result, value)
    if isinstance(value, Operand) and value.is_tensor:
        source = ops.expand(source, sizes)
    return ops.scatter(as_source(result, x), places, source, dim).to(result.dtype)


@once("index_add")
def _index_add(result: Tensor, x: Operand, dim: int, index: Operand, source: Operand, alpha: Any = 1) -> Term:
    require(source.ndim == x.ndim, "its source has no axes")
    places, _ = _along(x, dim, index, index)
    terms = as_source(result, source)
    if isinstance(alpha, Term) or alpha != 1:
        terms = ops.cast(source * converted(result.dtype, alpha), result.dtype)
    return ops.scatter_add(as_source(result, x), places, terms, dim).to(result.dtype)


@once("index_put _unsafe_index_put")
def _index_put(
    result: Tensor, x: Operand, indices: list[Operand | None], values: Operand, accumulate: bool = False
) -> Term:
    axes = IndexedAxes(x, indices)
    _require_elements(x, *filter(None, indices))
    picked = [*axes.before, *axes.index_sizes, *axes.after]
    source = as_source(result, values)
    if values.ndim > len(picked):  # the axes in front have size 1
        source = ops.reshape(source, values.sizes()[values.ndim - len(picked) :])
    count = product(axes.index_sizes)
    sizes = [*axes.before, count, *axes.after]
    places = ops.broadcast_in_dim(ops.reshape(axes.flat, [count]), sizes, [axes.place])
    operands = axes.table(as_source(result, x)), places, ops.reshape(ops.expand(source, picked), sizes), axes.place
    table = ops.scatter_add(*operands, reproducible=True) if accumulate else ops.scatter(*operands)
    together = ops.reshape(table, [*axes.before, *axes.sizes, *axes.after])
    return ops.permute(together, inverse(axes.order)).to(result.dtype)


@once("embedding_dense_backward")
def _embedding_gradient(
    result: Tensor, grad: Operand, indices: Operand, count: Any, padding_idx: Any, scale_grad_by_freq: bool
) -> Term:
    require(grad.example.dtype == result.dtype, "its operands differ in dtype")
    _require_elements(grad)
    sizes = [product(indices.sizes()), grad.size(-1)]
    index = ops.reshape(indices, sizes[:1])
    rows, places = ops.reshape(grad, sizes), ops.broadcast_in_dim(index, sizes, [0])
    if scale_grad_by_freq:
        counts = ops.scatter_add(ops.full([count], 0, torch.int64), index, 1, 0)
        rows = rows / ops.broadcast(ops.index_select(counts, index, 0).to(result.dtype), [False, True])
    if isinstance(padding_idx, Term) or padding_idx >= 0:
        rows = ops.where(ops.eq(places, padding_idx), 0.0, rows)
    zeros = ops.full([count, sizes[1]], 0, result.dtype)
    return ops.scatter_add(zeros, places, ops.cast(rows, result.dtype), 0, reproducible=True).to(result.dtype)


def slice_in_place(
    result: Tensor, x: Operand, src: Operand, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Term:
    """`slice_scatter` for a tensor that can be overwritten. Its usual translation makes every element anew."""
    source = ops.cast(src, result.dtype)
    return ops.slice_scatter(as_source(result, x), source, dim, start, end, step).to(result.dtype)
