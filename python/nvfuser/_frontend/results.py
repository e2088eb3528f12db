"""The sizes and layouts of a fusion's results, for inputs whose sizes may be torch's symbols.

Each comparison of symbols here becomes a guard of the graph that is being traced.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from .. import _C, _library
from .._support.op_tables import ALL_ELEMENTWISE, INDEXED, RANDOM, REDUCTIONS, SCANS, SCATTERS

_SYMBOLS = torch.SymInt, torch.SymFloat, torch.SymBool
EXPANDS = "broadcast_in_dim", "expand", "expand_as", "full"
_WIDE_INTEGERS = _C.DataType.Int, _C.DataType.Index


class _NeedsNumbers(Exception):
    """Only the core can compute some size."""


def _quotient(a: Any, b: Any) -> Any:
    if a < 0 or b <= 0:
        raise _NeedsNumbers
    return a // b


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs")},
    **dict.fromkeys(("set", "cast"), lambda a: a),
    **dict.fromkeys(("mod", "fmod", "remainder"), lambda a, b: a - b * _quotient(a, b)),
    "div": _quotient,
    "maximum": torch.sym_max,
    "minimum": torch.sym_min,
}


def _without(items: Sequence[Any], axes: Sequence[int]) -> list[Any]:
    return [each for axis, each in enumerate(items) if axis not in axes]


def _with_new_axes(items: Sequence[Any], is_new: Sequence[int], new: int) -> list[Any]:
    rest = iter(items)
    return [new if flag else next(rest) for flag in is_new]


def _sliced(size: Any, start: Any, end: Any, step: Any) -> Any:
    def inside(bound: Any) -> Any:
        bound = bound + size if bound < 0 else bound
        return 0 if bound < 0 else size if bound >= size else bound

    length = inside(end) - inside(start)
    return (length + step - 1) // step if length > 0 else 0


class _Sizes:
    """It follows `csrc/graph/bind.cpp`, which has checked the inputs."""

    def __init__(self, fusion: _C.Fusion, inputs: Sequence[Any]) -> None:
        self._given = dict(zip(fusion.inputs(), inputs, strict=True))
        self.shapes = {value: list(each.shape) for value, each in self._given.items() if value.is_tensor()}
        if any(value.dtype() == _C.DataType.Float4_e2m1fn for value in self.shapes):
            raise _NeedsNumbers
        for expr in fusion.exprs():
            if expr.op_name() in _library.FUNCTIONS:
                sizes = iter(self._numbers(expr, expr.attributes()[0]))
                results: list[Any] = expr.outputs()
                self.shapes |= {each: [next(sizes) for _ in range(each.ndim)] for each in results}
            elif expr.output(0).is_tensor():
                self.shapes[expr.output(0)] = self._shape(expr)

    def _numbers(self, expr: _C.Expr, first: int) -> list[Any]:
        return [self.number(each) for each in expr.inputs()[first:]]

    def number(self, value: _C.Val) -> Any:
        expr = value.definition()
        if value.dtype() not in _WIDE_INTEGERS:
            raise _NeedsNumbers
        if expr is None:
            return self._given.get(value, value.value())
        if expr.op_name() == "size":
            return self.shapes[expr.input(0)][expr.attributes()[0]]
        if expr.op_name() not in _ARITHMETIC:
            raise _NeedsNumbers
        return _ARITHMETIC[expr.op_name()](*self._numbers(expr, 0))

    def _shape(self, expr: _C.Expr) -> list[Any]:
        name, attributes = expr.op_name(), expr.attributes()
        shapes = [self.shapes.get(each, []) for each in expr.inputs()]
        own, result = shapes[0], expr.output(0)
        if name in ALL_ELEMENTWISE or name == "cast":
            columns = (
                [each[axis] for each in shapes if len(each) >= -axis] for axis in range(-max(map(len, shapes)), 0)
            )
            return [next((size for size in sizes if size != 1), 1) for sizes in columns]
        if name in REDUCTIONS and isinstance(result, _C.TensorView) and not result.has_root():
            return _without(own, attributes)
        if name in SCANS or name in SCATTERS:
            return own
        if name in INDEXED:
            return shapes[1]
        if name in RANDOM or name == "iota":
            return self._numbers(expr, 2 if name in RANDOM else 0)
        if name in EXPANDS:
            sizes = self._numbers(expr, 1)
            olds = [1] * (len(sizes) - len(own)) + own
            return [old if new == -1 else new for old, new in zip(olds, sizes, strict=True)]
        match name:
            case "broadcast":
                return _with_new_axes(own, attributes, 1)
            case "permute":
                return [own[axis] for axis in attributes]
            case "squeeze" | "select":
                return _without(own, attributes if name == "squeeze" else attributes[:1])
            case "reshape":
                sizes = self._numbers(expr, 1)
                return [math.prod(own) // -math.prod(sizes) if size == -1 else size for size in sizes]
            case "slice":
                bounds = self._numbers(expr, 1)
                return [_sliced(size, *bounds[axis :: len(own)]) for axis, size in enumerate(own)]
            case "pad":
                widths = self._numbers(expr, 2)
                return [size + sum(widths[2 * back : 2 * back + 2]) for back, size in enumerate(own[::-1])][::-1]
            case "cat":
                axis = attributes[0]
                return [*own[:axis], sum(each[axis] for each in shapes), *own[axis + 1 :]]
        raise _NeedsNumbers


def as_it_is_now(value: Any) -> Any:
    """Without a guard."""
    if isinstance(value, Tensor):
        sizes, strides = ([*map(as_it_is_now, each)] for each in (value.shape, value.stride()))
        offset = as_it_is_now(value.storage_offset())
        with torch._C._DisableTorchDispatch():
            blank = torch.empty(0, dtype=value.dtype, device="meta")
            return blank.set_(blank.untyped_storage(), offset, sizes, strides)
    if isinstance(value, _SYMBOLS) and value.node.hint is None:
        raise RuntimeError("execute: under torch.compile, a size or a number must not depend on a tensor's elements")
    return value.node.hint if isinstance(value, _SYMBOLS) else value


def _in_symbols(
    fusion: _C.Fusion, inputs: Sequence[Any], now: list[list[int]], find: Callable[[_Sizes], list[list[Any]]]
) -> list[list[Any]]:
    """What `find` makes of the inputs' symbols, if that comes to the numbers that the core has `now`."""
    deciding = [each for each, decides in zip(inputs, _C.decides_shapes(fusion, []), strict=True) if decides]
    numbers = [*deciding, *(size for each in inputs if isinstance(each, Tensor) for size in each.shape)]
    if symbols := [each for each in numbers if isinstance(each, _SYMBOLS)]:
        with suppress(_NeedsNumbers):
            general = find(_Sizes(fusion, inputs))
            if [[*map(as_it_is_now, each)] for each in general] == now:
                return general
        for symbol in symbols:
            bool(symbol == symbol.node.hint)  # so the graph serves these sizes alone
    return now


def numbers_of(fusion: _C.Fusion, inputs: Sequence[Any], values: Sequence[_C.Val]) -> list[Any]:
    """The values of scalars that decide sizes."""
    bound = _C.bind(fusion, [as_it_is_now(each) for each in inputs]).numbers
    now = [int(bound[each.name()].real) for each in values]
    return _in_symbols(fusion, inputs, [now], lambda sizes: [[*map(sizes.number, values)]])[0]


def shapes_of_outputs(fusion: _C.Fusion, inputs: Sequence[Any]) -> list[list[Any]]:
    """It raises whatever `execute` would for inputs of these sizes."""
    bound = _C.bind(fusion, [as_it_is_now(each) for each in inputs]).sizes
    outputs = fusion.outputs()
    now = [bound[each.name()] if each.is_tensor() else [] for each in outputs]
    shapes = _in_symbols(fusion, inputs, now, lambda sizes: [list(sizes.shapes.get(each, [])) for each in outputs])
    for value, shape in zip(outputs, shapes, strict=True):
        if isinstance(value, _C.TensorView) and value.dtype() == _C.DataType.Float4_e2m1fn:
            shape[value._packed_axis()] //= 2
    return shapes


def _paces_of(x: Tensor) -> list[int]:
    """For each axis its rank in memory, from 1 for the fastest, or 0 if it only repeats."""
    strides: Any = x.stride()
    axes = [axis for axis in reversed(range(x.ndim)) if x.shape[axis] != 1 and strides[axis] != 0]
    if not x.is_contiguous():
        axes.sort(key=functools.cmp_to_key(lambda a, b: -1 if strides[a] < strides[b] else 1))
    return [axes.index(axis) + 1 if axis in axes else 0 for axis in range(x.ndim)]


def _inherited(expr: _C.Expr, place: int, rank: int, paces: list[list[int]]) -> list[int]:
    name, attributes, own = expr.op_name(), expr.attributes(), paces[0]
    if name in ALL_ELEMENTWISE or name == "cast":
        own = min(([0] * (rank - len(each)) + each for each in paces), key=lambda each: each.count(0))
    elif name in EXPANDS:
        own = [0] * (rank - len(own)) + own
    elif name in REDUCTIONS or name in ("squeeze", "select"):
        own = _without(own, attributes[:1] if name == "select" else attributes)
    elif name == "broadcast":
        own = _with_new_axes(own, attributes, 0)
    elif name == "permute":
        own = [own[axis] for axis in attributes]
    elif name in _library.FUNCTIONS:
        own = paces[like] if (like := attributes[1 + place]) >= 0 else []
    elif not (name in SCANS or name in SCATTERS or name == "slice"):
        own = []
    return own if len(own) == rank else list(range(rank, 0, -1))


def _order_of(value: _C.Val, paces: list[int]) -> list[int]:
    if not isinstance(value, _C.TensorView) or value.has_allocation():
        return value.memory_order() if isinstance(value, _C.TensorView) else []
    if value.dtype() == _C.DataType.Float4_e2m1fn:
        return [*_without(range(value.ndim), [value._packed_axis()]), value._packed_axis()]
    moving = iter(sorted((axis for axis, pace in enumerate(paces) if pace), key=lambda axis: -paces[axis]))
    return [next(moving) if pace else axis for axis, pace in enumerate(paces)]


def memory_orders(fusion: _C.Fusion, inputs: Sequence[Any]) -> list[list[int]]:
    """Each output's axes, outermost first. It follows `csrc/graph/layouts.cpp`; where it errs, a result is copied."""
    paces = {value: _paces_of(each) for value, each in zip(fusion.inputs(), inputs, strict=True) if value.is_tensor()}
    for expr in fusion.exprs():
        operands = [paces.get(each, []) for each in expr.inputs()]
        for place, result in enumerate(expr.outputs()):
            if isinstance(result, _C.TensorView):
                paces[result] = _inherited(expr, place, result.ndim, operands)
    return [_order_of(each, paces.get(each, [])) for each in fusion.outputs()]
