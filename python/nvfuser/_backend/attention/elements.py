"""Working out one element of a traced tensor, at symbolic indices, from the ATen ops that make it.

A comparison of indices splits the answer into cases. Whatever is not understood is `Unknown`, which is always true.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]
import torch
from torch import Tensor
from torch.fx import Node

from ..common.tensors import example, is_always
from ..passes.views import axis_order
from .inequalities import Facts, is_within, split


@dataclass(frozen=True)
class Unknown:
    symbols: frozenset[sympy.Symbol] = frozenset()
    """The indices that it may depend on."""


#: An integer is an expression, and is linear in the indices.
Value: TypeAlias = bool | float | sympy.Expr | Unknown
Cases: TypeAlias = list[tuple[Facts, Value]]
Index: TypeAlias = Sequence[sympy.Expr]

_ZERO = sympy.S.Zero
_MOST_STEPS = 2000
_MOST_DEPTH = 64

_PRIMS = torch.ops.prims.iota.default, torch.ops.prims.convert_element_type.default
_COPIES = {"alias", "detach", "clone", "_to_copy", "lift_fresh_copy", "expand", "convert_element_type"}
_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
_FILLS = {"zeros": 0, "ones": 1}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "rsub": lambda a, b, alpha=1: b - alpha * a,
    "mul": lambda a, b: a * b if a.is_Integer or b.is_Integer else None,
    "neg": lambda a: -a,
}
# Each is true where all of these are at least 0, except that `ne` is then false.
_COMPARISONS: dict[str, Callable[..., list[Any]]] = {
    "lt": lambda a, b: [b - a - 1],
    "le": lambda a, b: [b - a],
    "gt": lambda a, b: [a - b - 1],
    "ge": lambda a, b: [a - b],
    **dict.fromkeys(("eq", "ne"), lambda a, b: [a - b, b - a]),
}
# The operand that decides the result alone.
_CONNECTIVES = {"logical_and": False, "bitwise_and": False, "mul": False, "logical_or": True, "bitwise_or": True}
_FOLDED = {*_ARITHMETIC, *_COMPARISONS, *_CONNECTIVES, "logical_not", "bitwise_not", "maximum", "minimum", "log"}


def expression(size: Any) -> sympy.Expr:
    size = example(size) if isinstance(size, Node) else size
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def symbols_of(value: Value) -> frozenset[sympy.Symbol]:
    return value.symbols if isinstance(value, Unknown) else frozenset(getattr(value, "free_symbols", ()))


def any_index(facts: Facts, sizes: Sequence[Any]) -> tuple[Facts, list[sympy.Expr]]:
    """A new symbol for each long axis, and the facts with those that keep them in range."""
    index = [_ZERO if is_always(size, 1) else sympy.Dummy() for size in sizes]
    bounds = ((i, expression(size) - 1 - i) for i, size in zip(index, sizes, strict=True) if i is not _ZERO)
    return (*facts, *(fact for pair in bounds for fact in pair)), index


def _unknown(*values: Value) -> Unknown:
    return Unknown(frozenset().union(*map(symbols_of, values)))


def _is_constant(value: Value) -> bool:
    return isinstance(value, bool | float | sympy.Integer)


def _number(value: Value) -> Any:
    return int(value) if isinstance(value, sympy.Integer) else value


def _scalar(given: Any) -> Value:
    given = example(given) if isinstance(given, Node) else given
    if isinstance(given, bool | float):
        return given
    return expression(given) if isinstance(given, int | torch.SymInt) else Unknown()


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(example(argument), Tensor)


def _is_plain(node: Node) -> bool:
    value = example(node)
    return value.layout == torch.strided if isinstance(value, Tensor) else value is not None


def _holding(value: Value, like: Node) -> Tensor:
    """A tensor of one element, which promotes as the node's would."""
    return torch.full([1] * min(example(like).ndim, 1), _number(value), dtype=example(like).dtype, device="cpu")


def _fits(facts: Facts, value: sympy.Expr, dtype: torch.dtype) -> bool:
    if dtype not in (torch.int32, torch.int64):
        return False
    return is_within(facts, value, torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _converted(facts: Facts, value: Value, dtype: torch.dtype) -> Value:
    if isinstance(value, Unknown) or not _is_constant(value):
        return value if not isinstance(value, Unknown) and _fits(facts, value, dtype) else _unknown(value)
    if dtype.is_complex or (isinstance(value, float) and not dtype.is_floating_point and dtype != torch.bool):
        return Unknown()
    exact = torch.float64 if isinstance(value, float) else torch.int64
    return _scalar(torch.tensor(_number(value), dtype=exact, device="cpu").to(dtype).item())


def _all_hold(facts: Facts, margins: Sequence[sympy.Expr]) -> list[tuple[Facts, bool]]:
    cases = [(facts, True)]
    for margin in margins:
        cases = [case for known, holds in cases for case in (split(known, margin) if holds else [(known, False)])]
    return cases


def _on_integers(name: str, node: Node, facts: Facts, values: list[Value]) -> Cases | None:
    if any(isinstance(each, float | Unknown) for each in values):
        return None
    integers = [sympy.Integer(each) if isinstance(each, bool) else each for each in values]
    dtypes = {example(each).dtype for each in node.args if _is_tensor(each)} - {torch.bool}  # type: ignore[arg-type]
    if not all(_fits(facts, each, dtype) for each in integers for dtype in dtypes):
        return None
    if name in _COMPARISONS:
        return [(known, holds != (name == "ne")) for known, holds in _all_hold(facts, _COMPARISONS[name](*integers))]
    alpha = [_scalar(node.kwargs["alpha"])] if "alpha" in node.kwargs else []
    if name not in _ARITHMETIC or not all(isinstance(each, sympy.Integer) for each in (*integers[2:], *alpha)):
        return None
    result = _ARITHMETIC[name](*integers, *alpha)
    return None if result is None else [(facts, _converted(facts, result, example(node).dtype))]


def _pointwise(name: str, node: Node, facts: Facts, values: list[Value]) -> Cases:
    dtype = example(node).dtype
    if name == "masked_fill":
        name, values = "where", [values[1], values[2], values[0]]
    if name == "where" and isinstance(values[0], bool):
        return [(facts, _converted(facts, values[1 if values[0] else 2], dtype))]
    if name in _CONNECTIVES and dtype == torch.bool and any(each is _CONNECTIVES[name] for each in values):
        return [(facts, _CONNECTIVES[name])]
    if (
        name in _FOLDED
        and all(map(_is_constant, values))
        and not any(isinstance(x, Node) for x in node.kwargs.values())
    ):
        given: Any = zip(node.args, values, strict=True)
        operands = [_holding(value, each) if _is_tensor(each) else _number(value) for each, value in given]
        return [(facts, _scalar(node.target(*operands, **node.kwargs).item()))]  # type: ignore[operator]
    return _on_integers(name, node, facts, values) or [(facts, _unknown(*values))]


def _from_the_front(facts: Facts, place: sympy.Expr, size: Any) -> list[tuple[Facts, sympy.Expr]]:
    return [(known, place if is_plain else place + expression(size)) for known, is_plain in split(facts, place)]


def _replaced(index: Index, axis: int, place: sympy.Expr) -> Index:
    changed = list(index)
    changed[axis] = place
    return changed


class Reader:
    """It must be used with no mode of torch active, since it folds constants with torch's own ops."""

    def __init__(self, constants: torch.nn.Module) -> None:
        self._constants = constants
        self._steps = self._depth = 0
        self._rules: dict[str, Callable[..., Cases | None]] = {
            **dict.fromkeys(_RESHAPES, self._reshape),
            **dict.fromkeys(("permute", "transpose", "t"), self._permute),
            "slice": self._slice,
            "select": self._select,
            "cat": self._cat,
            "index": self._gather,
            "cumsum": self._cumsum,
            "arange": self._arange,
            "iota": self._iota,
        }

    def read(self, node: Node, index: Index, facts: Facts) -> Cases:
        """The element at `index`, which is broadcast if it has more axes. The cases cover all that `facts` allow."""
        tensor = example(node)
        index = index[len(index) - tensor.ndim :]
        index = [_ZERO if is_always(size, 1) else i for i, size in zip(index, tensor.shape, strict=True)]
        self._steps += 1
        self._depth += 1
        cases = self._derive(node, index, facts) if self._steps < _MOST_STEPS and self._depth < _MOST_DEPTH else None
        self._depth -= 1
        if cases is not None:
            return cases
        moving = (i for i, stride in zip(index, tensor.stride(), strict=True) if not is_always(stride, 0))
        return [(facts, _unknown(*moving))]

    def _derive(self, node: Node, index: Index, facts: Facts) -> Cases | None:
        op: Any = node.target
        args: Any = node.args
        dtype = example(node).dtype
        is_known = isinstance(op, torch._ops.OpOverload) and (op.namespace == "aten" or op in _PRIMS)
        if not is_known or dtype.is_complex or not all(map(_is_plain, node.all_input_nodes)):
            return None
        name = op.overloadpacket.__name__
        if name == "lift_fresh_copy" and args[0].op == "get_attr":  # a literal, such as `torch.tensor(0.0)`
            literal = getattr(self._constants, args[0].target)
            is_number = type(literal) is Tensor and literal.numel() == 1 and literal.is_cpu
            return [(facts, _scalar(literal.item()))] if is_number else None
        if name in self._rules:
            return self._rules[name](node, index, facts, *args)
        if name in _COPIES or name == "copy":
            return self._converting(self.read(args[name == "copy"], index, facts), dtype)
        if name in (*_FILLS, "full", "scalar_tensor"):
            return self._converting([(facts, _scalar(_FILLS.get(name, args[-1])))], dtype)
        is_pointwise = torch.Tag.pointwise in op.tags and torch.Tag.nondeterministic_seeded not in op.tags
        if (is_pointwise or name == "masked_fill") and not any(map(_is_tensor, node.kwargs.values())):
            combinations = self._read_all(args, index, facts)
            return [case for known, values in combinations for case in _pointwise(name, node, known, values)]
        return None

    def _converting(self, cases: Cases, dtype: torch.dtype) -> Cases:
        return [(facts, _converted(facts, value, dtype)) for facts, value in cases]

    def _read_all(self, operands: Sequence[Any], index: Index, facts: Facts) -> list[tuple[Facts, list[Value]]]:
        combinations: list[tuple[Facts, list[Value]]] = [(facts, [])]
        for each in operands:
            combinations = [
                (more, [*values, value])
                for known, values in combinations
                for more, value in (self.read(each, index, known) if _is_tensor(each) else [(known, _scalar(each))])
            ]
        return combinations

    def _arange(self, node: Node, index: Index, facts: Facts, *bounds: Any) -> Cases | None:
        start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
        return self._counted(node, index[0], facts, start, step)

    def _iota(self, node: Node, index: Index, facts: Facts, _length: Any) -> Cases | None:
        return self._counted(node, index[0], facts, node.kwargs["start"], node.kwargs["step"])

    def _counted(self, node: Node, place: sympy.Expr, facts: Facts, start: Any, step: Any) -> Cases | None:
        start, step, dtype = _scalar(start), _scalar(step), example(node).dtype
        if not isinstance(start, sympy.Expr) or not isinstance(step, sympy.Integer) or dtype.is_floating_point:
            return None
        return self._converting([(facts, start + step * place)], dtype)

    def _reshape(self, node: Node, index: Index, facts: Facts, x: Node, *_: Any) -> Cases | None:
        """Only one that adds or removes axes of size 1."""
        old, new = example(x), example(node)
        before, after = ([axis for axis, size in enumerate(t.shape) if not is_always(size, 1)] for t in (old, new))
        pairs = dict(zip(before, after, strict=False))
        is_same = len(before) == len(after) and all(is_always(old.shape[a], new.shape[b]) for a, b in pairs.items())
        if not is_same or old.dtype != new.dtype:
            return None
        return self.read(x, [index[pairs[axis]] if axis in pairs else _ZERO for axis in range(old.ndim)], facts)

    def _permute(self, node: Node, index: Index, facts: Facts, x: Node, *_: Any) -> Cases:
        order = axis_order(node)
        return self.read(x, [index[order.index(axis)] for axis in range(len(order))], facts)

    def _slice(
        self, _: Node, index: Index, facts: Facts, x: Node, axis: int = 0, start: Any = None, *rest: Any
    ) -> Cases | None:
        step = expression(rest[1] if len(rest) > 1 else 1)
        if not step.is_Integer:
            return None
        cases = []
        for known, first in _from_the_front(facts, expression(start or 0), example(x).shape[axis]):
            for more, is_inside in split(known, first):
                cases += self.read(x, _replaced(index, axis, (first if is_inside else 0) + step * index[axis]), more)
        return cases

    def _select(self, _: Node, index: Index, facts: Facts, x: Node, axis: int, place: Any) -> Cases:
        axis %= example(x).ndim
        places = _from_the_front(facts, expression(place), example(x).shape[axis])
        return [case for known, i in places for case in self.read(x, [*index[:axis], i, *index[axis:]], known)]

    def _cat(self, node: Node, index: Index, facts: Facts, parts: Sequence[Node], axis: int = 0) -> Cases:
        cases, place, remaining = [], index[axis], [facts]
        for part in (each for each in parts if not is_always(example(each).numel(), 0)):
            size = expression(example(part).shape[axis])
            outcomes = [outcome for known in remaining for outcome in split(known, place - size)]
            for known in (known for known, is_beyond in outcomes if not is_beyond):
                cases += self.read(part, _replaced(index, axis, place), known)
            place, remaining = place - size, [known for known, is_beyond in outcomes if is_beyond]
        # The sizes of the parts may not be seen to add up.
        return self._converting(cases, example(node).dtype) + [(known, _unknown(*index)) for known in remaining]

    def _gather(self, _: Node, index: Index, facts: Facts, x: Node, indices: Sequence[Node | None]) -> Cases | None:
        """Only where integers index the leading axes."""
        if not all(each and example(each).dtype in (torch.int32, torch.int64) for each in indices):
            return None
        count = len(index) - (example(x).ndim - len(indices))
        cases = []
        for known, places in self._read_all(indices, index[:count], facts):
            is_inside = functools.partial(is_within, known)
            lasts = (expression(size) - 1 for size in example(x).shape)
            if all(isinstance(i, sympy.Expr) and is_inside(i, 0, last) for i, last in zip(places, lasts, strict=False)):
                cases += self.read(x, [*places, *index[count:]], known)
            else:
                cases.append((known, _unknown(*places, *index[count:])))
        return cases

    def _cumsum(self, node: Node, index: Index, facts: Facts, x: Node, axis: int) -> Cases | None:
        """Only one of zeros, as where positions are searched for the starts of packed sequences."""
        if not index:
            return None
        known, (place,) = any_index(facts, [example(x).shape[axis]])
        if not all(_is_constant(v) and _number(v) == 0 for _, v in self.read(x, _replaced(index, axis, place), known)):
            return None
        return self._converting([(facts, _ZERO)], example(node).dtype)
