"""Following the columns of a wide product through a graph, to learn whether they could be made a few at a time."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.checkpoint import CheckpointPolicy

from ..common.tensors import estimate, example, is_always, objection
from .views import PERMUTES, RESHAPES, axis_order

aten = torch.ops.aten

PRODUCTS = aten.mm.default, aten.addmm.default
#: For each op that is told the sizes of its result, which argument has them.
SIZES_AT = {**dict.fromkeys((*RESHAPES, aten.expand.default), 1), aten.full.default: 0, aten.zeros.default: 0}
_BROADCASTING = {aten._to_copy.default, aten.alias.default, aten.clone.default, aten.copy.default, aten.expand.default}
_SLICING = {aten.slice.Tensor, aten.slice_scatter.default}
_REDUCING = {aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin, aten.gather}
# A result is small beside a tensor that has this many times its elements.
_SMALL = 64


def _elements(node: Node) -> int:
    value = example(node)
    return math.prod(map(estimate, (value if isinstance(value, Tensor) else value[0]).shape))


def _is_pointwise(node: Node) -> bool:
    is_tagged = torch.Tag.pointwise in getattr(node.target, "tags", ()) and not node.is_impure()
    return is_tagged or node.target in _BROADCASTING


def carriers(node: Node, axis: int) -> dict[Node, int] | None:
    """The operands that this axis of the result comes from, with their own axes. All axes count from the end.

    It is None unless a range of the axis can be computed from the same range of those.
    """
    result = example(node)
    tensors = {each: value for each in node.all_input_nodes if isinstance(value := example(each), Tensor)}
    if node.op != "call_function" or not isinstance(result, Tensor) or objection(result, tensors.values()):
        return None

    def has_axis(value: Tensor, own: int = axis) -> bool:
        return value.ndim >= -own and is_always(value.shape[own], result.shape[axis])

    if node.target in PRODUCTS:
        operands: Any = node.args
        *bias, _, b = operands
        is_plain = axis == -1 and not node.kwargs and len(tensors) == len(operands)
        return {each: -1 for each in (*bias, b) if has_axis(tensors[each])} if is_plain else None
    if node.target in PERMUTES:
        return dict.fromkeys(tensors, axis_order(node)[axis] - result.ndim)
    if node.target in RESHAPES:
        [(operand, value)] = tensors.items()
        inner = math.prod(result.shape[axis:])
        found = (own for own in range(-value.ndim, 0) if is_always(math.prod(value.shape[own:]), inner))
        return next(({operand: own} for own in found if has_axis(value, own)), None)
    if node.target in _SLICING:
        return dict.fromkeys(tensors, axis) if all(map(has_axis, tensors.values())) else None
    if _is_pointwise(node) or node.target in SIZES_AT:
        long = {
            each: axis for each, value in tensors.items() if value.ndim >= -axis and estimate(value.shape[axis]) != 1
        }
        return long if all(has_axis(tensors[each]) for each in long) else None
    return None


def axis_after_sum(node: Node, axis: int) -> int | None:
    """Where an axis of the operand is in the result, if this is a sum over other axes."""
    if node.target is not aten.sum.dim_IntList or not node.args[1]:
        return None
    given: Any = node.args[1]
    ndim = example(node.all_input_nodes[0]).ndim
    summed = {each % ndim - ndim for each in given}
    if axis in summed:
        return None
    return axis if example(node).ndim == ndim else axis + sum(each > axis for each in summed)


@dataclass
class Columns:
    """All that is computed column by column from a product, or for use with it."""

    count: int
    axes: dict[Node, int] = field(default_factory=dict)
    """Those values, each with the axis on which it has the columns."""
    ends: dict[Node, Node] = field(default_factory=dict)
    """The products and the sums down rows that read them, each with the value that it reads."""
    totals: set[Node] = field(default_factory=set)
    """The reductions along rows. They need all columns, but a fusion can compute them without storing any."""

    def _axis_in(self, user: Node, node: Node) -> int | None:
        shape = example(user).shape if isinstance(example(user), Tensor) else ()
        axes = (axis for axis in range(-len(shape), 0) if is_always(shape[axis], self.count))
        return next((axis for axis in axes if (carriers(user, axis) or {}).get(node) == self.axes[node]), None)

    def _neighbours(self, node: Node) -> list[tuple[Node, int]] | None:
        operands = carriers(node, self.axes[node])
        # A value that must be saved may come out otherwise from another kernel; see `recomputing`.
        if operands is None or node.meta.get("recompute") == CheckpointPolicy.MUST_SAVE:
            return None
        found = [
            (each, axis)
            for each, axis in operands.items()
            if node.target not in PRODUCTS and each.op != "placeholder" and _elements(each) > self.count
        ]
        for user in node.users:
            if user.target is aten.mm.default or axis_after_sum(user, self.axes[node]) is not None:
                if self.ends.setdefault(user, node) is not node or user.args[:2] == (node, node):
                    return None
            elif user.target not in PRODUCTS and (axis := self._axis_in(user, node)) is not None:
                found.append((user, axis))
            elif getattr(user.target, "overloadpacket", 0) in _REDUCING and _SMALL * _elements(user) <= _elements(node):
                self.totals.add(user)
            else:
                return None
        return found

    @classmethod
    def of(cls, product: Node) -> Columns | None:
        """It is None if anything else reads one of the values, and so would need it whole."""
        columns = cls(example(product).shape[1], {product: -1})
        waiting = [product]
        while waiting:
            if (neighbours := columns._neighbours(waiting.pop())) is None:
                return None
            for node, axis in neighbours:
                if node not in columns.axes:
                    waiting.append(node)
                if columns.axes.setdefault(node, axis) != axis:
                    return None
        return columns if columns.ends and columns.ends.keys().isdisjoint(columns.axes) else None
