"""Ops that read elements at places which a tensor names."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ..common.tensors import is_always
from .reductions import once
from .table import require
from .terms import Operand, Term, ops


@once("embedding")
def _embedding(_result: Tensor, weight: Operand, indices: Operand, *_: Any, **__: Any) -> Term:
    return ops.embedding_fwd(indices, weight)


@once("gather")
def _gather(_result: Tensor, x: Operand, dim: int, index: Operand, sparse_grad: bool = False) -> Term:
    require(x.ndim == index.ndim > 0, "an operand has no axes")
    require(not any(is_always(size, 0) for size in index.example.shape), "its index is empty")
    return ops.gather(x, index.to(torch.int64), dim)


@once("index_select")
def _index_select(_result: Tensor, x: Operand, dim: int, index: Operand) -> Term:
    require(x.ndim > 0, "its operand has no axes")
    return ops.index_select(x, index, dim)


@once("flip")
def _flip(_result: Tensor, x: Operand, dims: list[int]) -> Term:
    flipped: Term = x
    for axis in dims if x.ndim else []:
        flipped = ops.index_select(flipped, ops.iota(x.size(axis), x.size(axis) - 1, -1), axis)
    return flipped


def _flat_index(indices: list[Operand], sizes: list[Term | int]) -> Term:
    """Negative indices count from the end. The result is out of range if any index is."""
    places = [ops.where(ops.lt(i, 0), i.to(torch.int64) + size, i) for i, size in zip(indices, sizes, strict=True)]
    flat = places[0]
    for place, size in zip(places[1:], sizes[1:], strict=True):
        flat = ops.where(ops.ge(flat, 0) & ops.ge(place, 0) & ops.lt(place, size), flat * size + place, -1)
    return flat


@once("index.Tensor _unsafe_index.Tensor")
def _index(_result: Tensor, x: Operand, indices: list[Operand | None]) -> Term:
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    require(given and all(i.example.dtype in (torch.int64, torch.int32) for i in given.values()), "it takes a mask")
    axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
    # Indexed axes stay where they are if they are neighbours, and otherwise go first.
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    before, after, sizes = ([x.size(axis) for axis in part] for part in (others[:place], others[place:], axes))
    together = ops.permute(x, [*others[:place], *axes, *others[place:]])
    table = ops.reshape(together, [*before, functools.reduce(lambda a, b: a * b, sizes), *after])
    flat = _flat_index(list(given.values()), sizes)
    index_sizes = [ops.size(flat, axis) for axis in range(max(index.ndim for index in given.values()))]
    return ops.reshape(ops.index_select(table, ops.reshape(flat, [-1]), place), [*before, *index_sizes, *after])
