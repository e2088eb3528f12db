"""Max pooling as shifted views, which fuse with their neighbours. It saves a byte where torch saves an int64."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..common.rewriting import forbid_fusing_onward, forbid_recomputing, insert_traced, replace
from ..common.tensors import example, laid_out_like, objection

aten = torch.ops.aten

_MOST_TAPS = 9


@dataclass(frozen=True)
class _Axis:
    size: int
    pooled_size: int
    window: int
    stride: int
    padding: int

    @property
    def cells(self) -> int:
        """How many stretches of `stride` elements cover the axis."""
        return -(-self.size // self.stride)

    @property
    def shifts(self) -> range:
        """The windows that can hold an element of cell n are those from n + shifts[0] to n + shifts[-1]."""
        return range(
            -((self.window - 1 - self.padding) // self.stride), (self.stride - 1 + self.padding) // self.stride + 1
        )


def _taps(x: Tensor, fill: float, rows: _Axis, columns: _Axis) -> Iterator[Tensor]:
    """For each place in a window, what every window has there."""
    spans = [(axis.pooled_size - 1) * axis.stride + 1 for axis in (rows, columns)]
    after = [
        span + axis.window - 1 - axis.size - axis.padding for span, axis in zip(spans, (rows, columns), strict=True)
    ]
    padded = aten.constant_pad_nd(x, [columns.padding, after[1], rows.padding, after[0]], fill)
    for i, j in itertools.product(range(rows.window), range(columns.window)):
        yield padded[..., i : i + spans[0] : rows.stride, j : j + spans[1] : columns.stride]


def _maxima(rows: _Axis, columns: _Axis, like: Tensor, x: Tensor) -> Tensor:
    """Without the places, a tap takes one instruction where it would take three."""
    maxima: Tensor = laid_out_like(like, functools.reduce(torch.maximum, _taps(x, -math.inf, rows, columns)).clone())
    return maxima


def _pool(rows: _Axis, columns: _Axis, like: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """The maxima, and their places in their windows. As in torch, the first maximum wins, or else the last NaN."""
    taps = _taps(x, -math.inf, rows, columns)
    first_row, first_column = (
        (axis.padding - axis.stride * torch.arange(axis.pooled_size, device=x.device)).clamp(min=0).to(torch.int8)
        for axis in (rows, columns)
    )
    best, place = next(taps), first_row[:, None] * columns.window + first_column
    for number, tap in enumerate(taps, 1):
        wins = torch.logical_or(tap > best, tap.isnan())
        best, place = torch.where(wins, tap, best), torch.where(wins, number, place)
    place = laid_out_like(like, place.expand(best.shape).clone())
    # No place is negative, but the partitioner saves only what the forward graph needs anyway.
    return laid_out_like(like, torch.where(place < 0, 0, best)), place


def _unpool(rows: _Axis, columns: _Axis, like: Tensor, grad: Tensor, place: Tensor) -> Tensor:
    """Works on axes (cell, element of the cell) for rows and for columns, so that no index needs a division."""

    def shifted(pooled: Tensor, down: int, across: int) -> Tensor:
        widths = [-across, columns.cells + across - columns.pooled_size, -down, rows.cells + down - rows.pooled_size]
        padded: Tensor = aten.constant_pad_nd(pooled, widths)
        return padded[..., None, :, None]

    def within(axis: _Axis, shift: int) -> Tensor:
        offset = torch.arange(axis.stride, dtype=torch.int32, device=grad.device) + (axis.padding - shift * axis.stride)
        return torch.where((offset >= 0) & (offset < axis.window), offset, _MOST_TAPS)  # a place that no window has

    place = torch.where(grad.isnan(), place, place)  # so that the partitioner saves nothing that is made from it
    shares = []
    for i, j in itertools.product(rows.shifts, columns.shifts):
        own = within(rows, i)[:, None, None] * columns.window + within(columns, j)
        shares.append(torch.where(shifted(place, i, j) == own, shifted(grad, i, j), 0))
    total = functools.reduce(torch.add, shares).flatten(-2).flatten(-3, -2)[..., : rows.size, : columns.size]
    result: Tensor = laid_out_like(like, total.clone())
    return result


def _axes_of(node: Node) -> tuple[_Axis, _Axis] | None:
    defaults: list[list[int]] = [[], [0], [1]]
    arguments: tuple[Any, ...] = (*node.args, *defaults[len(node.args) - 2 :])
    x, window, stride, padding, dilation = arguments[:5]
    given, pooled = example(x), example(node)[0]
    settings: list[Any] = [each * (2 // len(each)) for each in (window, stride or window, padding, dilation)]
    numbers = [*given.shape[-2:], *pooled.shape[-2:], *itertools.chain(*settings)]
    if node.kwargs or objection(pooled, [given]) or not given.is_floating_point():
        return None
    if (
        not all(isinstance(each, int) for each in numbers)
        or settings[3] != [1, 1]
        or math.prod(settings[0]) > _MOST_TAPS
    ):
        return None
    rows, columns = map(_Axis, given.shape[-2:], pooled.shape[-2:], *settings[:3])
    return rows, columns


def expand_max_pools(graph: Graph) -> None:
    for node in graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        axes = _axes_of(node) if all(user.target is operator.getitem for user in node.users) else None
        backward = [each for user in node.users if user.args[1:] == (1,) for each in user.users]
        if axes is None or any(each.target is not aten.max_pool2d_with_indices_backward.default for each in backward):
            continue
        arguments, x = (*axes, example(node)[0]), node.all_input_nodes[0]
        if backward:
            best, place = insert_traced(node, functools.partial(_pool, *arguments), x)
            forbid_recomputing(place)
        else:
            best = insert_traced(node, functools.partial(_maxima, *arguments), x)
        for each in backward:
            unpool = functools.partial(_unpool, *axes, example(each))
            grad = insert_traced(each, unpool, each.all_input_nodes[0], place)
            forbid_fusing_onward(grad)
            replace(each, grad)
        for user in list(node.users):
            replace(user, best)
        graph.erase_node(node)
