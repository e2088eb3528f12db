"""Carrying the padding of a product's rows through the ops that follow it.

A kernel cannot both reduce rows of one length and write rows of another. So a softmax between two padded products
works on the padded rows, and leaves the extra columns out of its reductions.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from ..aten import translate
from ..common.rewriting import call_like, renew_example
from ..common.tensors import estimate, example, is_always
from .views import RESHAPES

aten = torch.ops.aten

_RESIZING = {*RESHAPES, aten.expand.default}
_COPIES = {aten._to_copy.default, aten.clone.default, aten.alias.default, aten.detach.default}
_IDENTITIES = {aten.sum.dim_IntList: 0.0, aten.amax.default: -math.inf, aten.amin.default: math.inf}


def row_length(node: Node) -> Any:
    value = example(node)
    return value.shape[-1] if isinstance(value, Tensor) and value.ndim else 1


def _has_rows_like(node: Node, other: Node) -> bool:
    return is_always(row_length(node), row_length(other))


def padding_of(model: Node, length: int, rows: Node) -> Node:
    """Which columns of `rows` are extra."""
    columns = call_like(model, aten.arange.default, estimate(row_length(rows)), device=example(rows).device)
    return call_like(model, aten.ge.Scalar, columns, length)


def _keeps_columns(node: Node) -> bool:
    """Whether each column of the result is made of the same column of the operands."""
    op, result = node.target, example(node)
    if not isinstance(op, torch._ops.OpOverload) or not isinstance(result, Tensor):
        return False
    if any(user.target is aten.eq.Tensor for user in node.users):  # a maximum's gradient needs the very same bits
        return False
    is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
    is_harmless = result.is_floating_point() or result.dtype == torch.bool  # the padding must not divide an integer
    return (is_pointwise or op in _COPIES or op in _RESIZING) and is_harmless and not isinstance(translate(node), str)


class Widening:
    """Makes twins of nodes, with longer rows. What their extra columns hold is undefined."""

    def __init__(self) -> None:
        self._twins: dict[tuple[Node, int], Node] = {}
        self._widths: dict[Node, int] = {}
        """For each node that follows from a padded product column by column, the length of that one's rows."""
        self._visited: set[Node] = set()

    def add(self, node: Node, twin: Node) -> None:
        width, waiting = estimate(row_length(twin)), [node]
        self._twins[node, width] = twin
        while waiting:
            self._widths[current := waiting.pop()] = width
            fresh = (user for user in current.users if user not in self._widths and _keeps_columns(user))
            waiting += (user for user in fresh if _has_rows_like(user, node))

    def width_of(self, node: Node) -> int | None:
        return self._widths.get(node)

    def twin(self, node: Node, width: int) -> Node:
        if (node, width) not in self._twins:
            # The padded copy of an expanded tensor would hold all its repeats.
            is_view = node.target in _RESIZING and _has_rows_like(node.all_input_nodes[0], node)
            if is_view or self.width_of(node) == width:
                self._twins[node, width] = self._repeat(node, width)
            else:
                pad, extra = aten.constant_pad_nd.default, [0, width - estimate(row_length(node))]
                self._twins[node, width] = call_like(node, pad, node, extra, before=_after(node))
        return self._twins[node, width]

    def _repeat(self, node: Node, width: int) -> Node:
        operands = {}
        for each in node.all_input_nodes:
            has_columns = _has_rows_like(each, node)
            operands[each] = self.twin(each, width) if has_columns else each
            if not has_columns:
                self._reduce_twins_for(each, width)
        with node.graph.inserting_before(node):
            twin = node.graph.node_copy(node, operands.__getitem__)
        if node.target in _RESIZING:
            sizes: Any = node.args[1]
            twin.update_arg(1, [*sizes[:-1], width])
        if node.target in RESHAPES and not example(source := twin.all_input_nodes[0]).is_contiguous():
            twin.update_arg(0, call_like(twin, aten.clone.default, source, memory_format=torch.contiguous_format))
        renew_example(twin)
        return twin

    def _reduce_twins_for(self, statistic: Node, width: int) -> None:
        """Have the reductions behind a value with one element for each row read the longer rows."""
        if statistic in self._visited or not isinstance(example(statistic), Tensor):
            return
        self._visited.add(statistic)
        if statistic.target in _IDENTITIES:
            rows, options = statistic.all_input_nodes[0], list(statistic.args[1:])
            is_along_rows = options in ([[-1], True], [[example(rows).ndim - 1], True])
            if is_along_rows and self.width_of(rows) == width and example(rows).is_floating_point():
                twin = self.twin(rows, width)
                padding = padding_of(statistic, estimate(row_length(rows)), twin)
                filled = call_like(statistic, aten.masked_fill.Scalar, twin, padding, _IDENTITIES[statistic.target])
                statistic.update_arg(0, filled)
        elif _keeps_columns(statistic):
            for each in statistic.all_input_nodes:
                self._reduce_twins_for(each, width)


def _after(node: Node) -> Node:
    while node.next.op == "placeholder":
        node = node.next
    return node.next
