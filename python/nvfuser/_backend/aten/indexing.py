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


def product(sizes: list[Term | int]) -> Term | int:
    return functools.reduce(lambda a, b: a * b, sizes) if sizes else 1


def wrapped(index: Operand, size: Term | int) -> Term:
    """Negative indices count from the end."""
    return ops.where(ops.lt(index, 0), index.to(torch.int64) + size, index)


def _flat_index(indices: list[Operand], sizes: list[Term | int]) -> Term:
    """The result is out of range if any index is."""
    places = [wrapped(index, size) for index, size in zip(indices, sizes, strict=True)]
    flat = places[0]
    for place, size in zip(places[1:], sizes[1:], strict=True):
        flat = ops.where(ops.ge(flat, 0) & ops.ge(place, 0) & ops.lt(place, size), flat * size + place, -1)
    return flat


class IndexedAxes:
    """The axes that `x[indices]` picks from, seen as one axis with one index."""

    def __init__(self, x: Operand, indices: list[Operand | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        are_integers = all(each.example.dtype in (torch.int64, torch.int32) for each in given.values())
        require(given and are_integers, "it takes a mask")
        axes, others = list(given), [axis for axis in range(x.ndim) if axis not in given]
        # Indexed axes stay where they are if they are neighbours, and otherwise go first.
        self.place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        parts = others[: self.place], axes, others[self.place :]
        self.order = [axis for part in parts for axis in part]
        self.before, self.sizes, self.after = ([x.size(axis) for axis in part] for part in parts)
        self.flat = _flat_index(list(given.values()), self.sizes)
        rank = max(index.ndim for index in given.values())
        self.index_sizes: list[Term | int] = [ops.size(self.flat, axis) for axis in range(rank)]

    def table(self, x: Term) -> Term:
        return ops.reshape(ops.permute(x, self.order), [*self.before, product(self.sizes), *self.after])


@once("index.Tensor _unsafe_index.Tensor")
def _index(_result: Tensor, x: Operand, indices: list[Operand | None]) -> Term:
    axes = IndexedAxes(x, indices)
    picked = ops.index_select(axes.table(x), ops.reshape(axes.flat, [-1]), axes.place)
    return ops.reshape(picked, [*axes.before, *axes.index_sizes, *axes.after])
