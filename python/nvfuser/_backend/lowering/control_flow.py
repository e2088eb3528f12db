"""The steps that run compiled bodies: branches, loops and nested regions. Each takes the arguments of torch's op.

Torch's own loops would do, but its dispatch costs tens of microseconds a call, and its scan launches three kernels for
each result of each iteration.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from ..common.tensors import inverse, memory_order
from .listing import Listing

Order: TypeAlias = list[int] | None
"""A dense tensor's axes, outermost first, or None for any other value."""


def order_of(value: Any) -> Order:
    return memory_order(value) if isinstance(value, Tensor) and value.layout == torch.strided else None


class Body:
    """A compiled graph that is called as the traced one was."""

    def __init__(self, listing: Listing, input_orders: list[Order], returns_sequence: bool) -> None:
        self.listing = listing
        self.input_orders = input_orders
        self._returns_sequence = returns_sequence
        self._run: Callable[[list[Any]], Sequence[Any]] | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._run is None:
            self._run = self.listing.load(may_plan=False)  # torch's CUDA graphs may be recording the caller
        results = self._run(list(inputs))
        return tuple(results) if self._returns_sequence else results[0]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}


def _in_order(value: Any, order: Order) -> Any:
    """The views in a graph hold only for the layouts that it was traced with, and an iteration may leave others."""
    if order is None:
        return value
    if order == sorted(order):
        return value.contiguous()
    return value.permute(order).contiguous().permute(inverse(order))


def in_orders(values: Sequence[Any], orders: Sequence[Order]) -> list[Any]:
    """The values, with a copy for each that is laid out otherwise. Orders beyond the last value are ignored."""
    return list(map(_in_order, values, orders))


def _stacked(rows: list[Sequence[Any]]) -> list[Tensor | None]:
    """Stack each column. It empties `rows`, so that only one column at a time is in memory twice."""
    columns = list(zip(*rows, strict=True))[::-1]
    rows.clear()
    return [_stack(columns.pop()) for _ in range(len(columns))]


def _stack(column: Sequence[Any]) -> Tensor | None:
    return torch.stack(list(column)) if isinstance(column[0], Tensor) else None


def invoke_subgraph(body: Body, _name: str | None, *operands: Any) -> Any:
    return body(*operands)


def cond(condition: Any, if_true: Body, if_false: Body, operands: Sequence[Any]) -> Any:
    return (if_true if condition else if_false)(*operands)


def while_loop(
    goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any], *, orders: list[Order]
) -> list[Any]:
    """`orders` has the layouts that the rest of the graph expects of the results."""
    values, has_run = in_orders(carried, body.input_orders), False
    while goes_on(*values, *others):
        values, has_run = in_orders(body(*values, *others), body.input_orders), True
    if not has_run:  # the results of an op never alias its operands
        values = [each.clone() if isinstance(each, Tensor) else each for each in values]
    return in_orders(values, orders)


def while_loop_stack_output(
    goes_on: Body, body: Body, carried: Sequence[Any], others: Sequence[Any], *, orders: list[Order]
) -> list[Any]:
    """The values after each iteration, for the backward pass. With no iteration, those before it."""
    values = in_orders(carried, body.input_orders)
    rows: list[Sequence[Any]] = []
    while goes_on(*values, *others):
        values = in_orders(body(*values, *others), body.input_orders)
        rows.append(values)
    return in_orders(_stacked(rows or [values]), orders)


def scan(
    body: Body, carried: Sequence[Any], scanned: Sequence[Tensor], others: Sequence[Any], *, orders: list[Order]
) -> list[Any]:
    count, is_empty = len(carried), len(scanned[0]) == 0
    # Without an iteration, only the body can tell the shapes of the empty results.
    scanned = [x.new_zeros(1, *x.shape[1:]) for x in scanned] if is_empty else scanned
    row_orders = [[0, *(axis + 1 for axis in order)] if order else None for order in body.input_orders[count:]]
    values = in_orders(carried, body.input_orders)
    rows: list[Sequence[Any]] = []
    for slices in zip(*(x.unbind() for x in in_orders(scanned, row_orders)), strict=True):
        results = body(*values, *slices, *others)
        values = in_orders(results[:count], body.input_orders)
        rows.append(results[count:])
    stacked = _stacked(rows)
    if is_empty:
        values, stacked = [x.clone() for x in carried], [None if x is None else x[:0] for x in stacked]
    return in_orders([*values, *stacked], orders)


def map_impl(body: Body, mapped: Sequence[Tensor], others: Sequence[Any], *, orders: list[Order]) -> list[Any]:
    return scan(body, (), mapped, others, orders=orders)
