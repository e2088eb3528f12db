"""The ways in which each op's work can be divided, told as in an einsum.

Axes with one label can be sharded together. Operands without that label are replicated, and results without it are
partial. An axis with no label must be whole, so an op that has no rule here gathers its operands.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from .._C import DataType
from .._ops.building import is_integer
from .._support.op_tables import ALL_ELEMENTWISE, RANDOM, REDUCTIONS, SCANS, SCATTERS
from .graph import ATTENTION, GATHERS, Op, Value
from .layouts import Shape

Labels: TypeAlias = Sequence[Hashable]

INNER = "inner"
"""The label of an axis that is summed over or picked from."""
ELEMENTWISE = {*ALL_ELEMENTWISE, "cast"}

_EVERY_PARTIAL = ("avg", *REDUCTIONS)
_LINEAR = ("sum", "avg")
# Parts that cancel give +0 whatever their signs, so only integers are negated before they are summed.
_PASSED_BY_FLOATS = {"add": _LINEAR, "sum": _LINEAR}
# An average of integers is truncated, so it is not linear.
_PASSED_BY_INTEGERS = dict.fromkeys(("add", "sub", "neg", "sum"), ("sum",))
# A pick from a sharded axis is a sum to which one rank contributes.
_PICKED_BY_SUM = (DataType.Double, DataType.Float, DataType.Half, DataType.BFloat16, DataType.Int, DataType.Int32)


@dataclass
class Rule:
    labels: dict[tuple[bool, int], Labels] = field(default_factory=dict)
    """By whether it is a result, and by its position. What has no entry is replicated."""
    combiner: str = "sum"
    passes: Sequence[str] = ()
    """The kinds of partial operand that it can take as they are."""
    shifted: set[Hashable] = field(default_factory=set)
    """Elements move along these axes, so some change ranks."""


def _rule(
    operands: Sequence[Labels], results: Sequence[Labels], combiner: str = "sum", passes: Sequence[str] = ()
) -> Rule:
    labels = {(False, position): each for position, each in enumerate(operands)}
    return Rule(labels | {(True, position): each for position, each in enumerate(results)}, combiner, passes)


def _axes(value: Value, *, but: int = -1) -> list[Hashable]:
    return [None if axis == but else axis for axis in range(len(value.shape))]


def _broadcast(shape: Shape, to: Shape, labels: Labels | None = None) -> list[Hashable]:
    """The labels of an operand that is aligned with the last axes of `to`, and stretches where it must."""
    labels, skipped = range(len(to)) if labels is None else labels, len(to) - len(shape)
    return [labels[skipped + axis] if size == to[skipped + axis] else None for axis, size in enumerate(shape)]


def _passed_by(op: Op) -> Sequence[str]:
    """The kinds of partial operand that an elementwise op or a reduction commutes with."""
    if op.name == "set":
        return _EVERY_PARTIAL
    passed = _PASSED_BY_INTEGERS if is_integer(op.results[0].dtype) else _PASSED_BY_FLOATS
    return passed.get(op.name, (op.name,) if op.name in REDUCTIONS else ())


def _pointwise(op: Op) -> Rule:
    (result,) = op.results
    is_plain = all(each.is_tensor and each.shape == result.shape for each in op.operands)
    operands = [_broadcast(each.shape, result.shape) for each in op.operands]
    return _rule(operands, [_axes(result)], passes=_passed_by(op) if is_plain else ())


def _reduction(op: Op) -> Rule:
    axes = _axes(op.operands[0])
    kept = [axis for axis in axes if axis not in op.attributes]
    if not REDUCTIONS[op.name].collective:
        axes = [axis if axis in kept else None for axis in axes]
    return _rule([axes], [kept], op.name, _passed_by(op))


def _along_one_axis(op: Op) -> Rule:
    axis = op.attributes[0] if op.name in SCANS else op.operands[1 + (op.name == "topk")].number
    return _rule([_axes(op.operands[0], but=axis)], [_axes(each, but=axis) for each in op.results])


def _rearranging(op: Op) -> Rule:
    axes = _axes(op.operands[0])
    if op.name == "broadcast":
        old = iter(axes)
        result = [None if is_new else next(old) for is_new in op.attributes]
    elif op.name == "squeeze":
        result = [axis for axis in axes if axis not in op.attributes]
        axes = [None if axis in op.attributes else axis for axis in axes]
    else:
        result = list(op.attributes)
    return _rule([axes], [result], passes=_EVERY_PARTIAL)


def _reshape(op: Op) -> Rule:
    """Two axes go together if as many elements lie outside each."""

    def places(shape: Shape) -> list[Hashable]:
        outside = list(itertools.accumulate(shape, operator.mul, initial=1))
        return [
            (outside[axis], outside[:axis].count(outside[axis]) if size == 1 else -1) for axis, size in enumerate(shape)
        ]

    old, new = places(op.operands[0].shape), places(op.results[0].shape)
    shared = set(old) & set(new) if math.prod(op.results[0].shape) else set()
    before, after = ([place if place in shared else None for place in each] for each in (old, new))
    return _rule([before], [after], passes=_EVERY_PARTIAL)


def _shifting(op: Op) -> Rule:
    (result,) = op.results
    rule = _rule([_axes(each) for each in op.operands], [_axes(result)])
    if op.name == "cat":
        rule.shifted = {op.attributes[0]}
    elif op.name == "pad":
        rule.shifted = {len(result.shape) - 1 - position // 2 for position, width in enumerate(op.sizes) if width}
    else:
        rule.shifted = {axis for axis, size in enumerate(result.shape) if size != op.operands[0].shape[axis]}
        rule.passes = _EVERY_PARTIAL
    return rule


def _picked_from(source: Value, labels: list[Hashable], axis: int) -> list[Hashable]:
    return [*labels[:axis], INNER if source.dtype in _PICKED_BY_SUM else None, *labels[axis + 1 :]]


def _select(op: Op) -> Rule:
    (source,), (axis,) = op.operands, op.attributes
    kept = [each for each in _axes(source) if each != axis]
    return _rule([_picked_from(source, _axes(source), axis)], [kept], passes=_LINEAR)


def _gather(op: Op) -> Rule:
    (source, index), (axis,) = op.operands, op.attributes
    shared = _broadcast(index.shape, source.shape)
    placed = [*shared[:axis], axis, *shared[axis + 1 :]]
    return _rule([_picked_from(source, shared, axis), placed], [placed])


def _scatter(op: Op) -> Rule:
    sizes = zip(*(each.shape for each in op.operands if each.is_tensor), strict=True)
    shared = [axis if axis != op.attributes[0] and len(set(each)) == 1 else None for axis, each in enumerate(sizes)]
    return _rule([shared if each.is_tensor else [] for each in op.operands], [shared])


def _matmul(op: Op) -> Rule:
    a, b, result = (each.shape for each in (*op.operands[:2], *op.results))
    rows, columns = ["rows"] * (len(a) > 1), ["columns"] * (len(b) > 1)
    batch = result[: len(result) - len(rows) - len(columns)]
    left, right = [*_broadcast(a[:-2], batch), *rows, INNER], [*_broadcast(b[:-2], batch), INNER, *columns]
    return _rule([left, right], [[*range(len(batch)), *rows, *columns]])


def _linear(op: Op) -> Rule:
    x, weight, *bias = op.arguments()
    rows, columns = list(range(len(x.shape) - 1)), ["columns"] * (len(weight.shape) - 1)
    result = op.results[0].shape
    if any(len(each.shape) > len(result) for each in bias):
        return Rule()
    added = [_broadcast(each.shape, result, [*rows, *columns]) for each in bias]
    return _rule([[*rows, INNER], [*columns, INNER], *added], [[*rows, *columns]])


def _grouped_mm(op: Op) -> Rule:
    """The offsets cut one axis, which stays whole."""
    a, b, _, *scales = op.arguments()
    if scales:
        return Rule()
    if len(b.shape) == 3:
        return _rule([[None, INNER], [None, INNER, "columns"]], [[None, "columns"]])
    if len(a.shape) == 3:
        return _rule([[None, "rows", INNER], [INNER, None]], [["rows", None]])
    return _rule([["rows", None], [None, "columns"]], [[None, "rows", "columns"]])


def has_dropout(op: Op) -> bool:
    return op.name in ATTENTION and any(each is not None and each.number != 0 for each in op.arguments()[4:5])


def _attention(op: Op) -> Rule:
    query, key, value, bias, _, is_causal, *_ = (*op.arguments(), None, None, None)
    # The weights that torch drops depend on the shard, which may differ between the forward and the backward pass.
    if has_dropout(op) or 0 in query.shape:
        return Rule()
    outer = query.shape[:-2]
    may_be_causal = is_causal is not None and is_causal.number != 0  # None if only a kernel can compute it
    rows = [*range(len(outer)), None if may_be_causal else "rows"]

    def of_keys(operand: Value) -> list[Hashable]:
        heads = len(outer) - 1 if operand.shape[-3] > 1 or outer[-1] == 1 else None  # several queries may share one
        return [*_broadcast(operand.shape[:-3], outer[:-1]), heads, None, None]

    inputs: list[Labels] = [[*rows, None], of_keys(key), of_keys(value)]
    biases = [] if bias is None else [_broadcast(bias.shape, (*query.shape[:-1], -1), [*rows, None])]
    if op.name == "sdpfa_fwd":
        return _rule([*inputs, *biases], [inputs[0], rows])
    scalars: list[Labels] = [[]] * (len(op.operands) - len(inputs) - len(biases) - 6)
    return _rule([*inputs, *biases, *scalars, inputs[0], inputs[0], rows], inputs)


_RULES: dict[str, Callable[[Op], Rule]] = {
    **dict.fromkeys((*ELEMENTWISE, *RANDOM, "expand", "broadcast_in_dim", "full", "iota"), _pointwise),
    **dict.fromkeys(REDUCTIONS, _reduction),
    **dict.fromkeys((*SCANS, "argsort", "topk"), _along_one_axis),
    **dict.fromkeys(("broadcast", "squeeze", "permute"), _rearranging),
    **dict.fromkeys(("slice", "pad", "cat"), _shifting),
    **dict.fromkeys(GATHERS, _gather),
    **dict.fromkeys(ATTENTION, _attention),
    "reshape": _reshape,
    "select": _select,
    **dict.fromkeys(SCATTERS, _scatter),
    "matmul": _matmul,
    "linear": _linear,
    "grouped_mm": _grouped_mm,
}


def rule_for(op: Op) -> Rule:
    return _RULES[op.name](op) if op.name in _RULES else Rule()
