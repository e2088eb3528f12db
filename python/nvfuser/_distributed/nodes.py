"""What one rank does, as a graph over its own shards. Every rank's has the same collectives, at the same depths."""

from __future__ import annotations

import enum
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _C
from .._C import DataType
from .._support.dtypes import TO_TORCH
from .layouts import Shape, with_item

_serial_numbers = itertools.count()


class Kind(enum.Enum):
    INPUT = enum.auto()
    """`detail` is its position among the arguments."""
    NUMBER = enum.auto()
    """`detail` is a number that differs between ranks or sizes, so kernels take it as an argument."""
    SCALAR = enum.auto()
    VIEW = enum.auto()
    CHEAP = enum.auto()
    """It has the same bits wherever it is computed."""
    EXPENSIVE = enum.auto()
    EAGER = enum.auto()
    """A reduction or a library call, which runs as soon as it can."""
    COLLECTIVE = enum.auto()
    """`detail` is a Collective."""


@dataclass(eq=False)
class Node:
    kind: Kind
    dtype: DataType
    shape: Shape
    operands: Sequence[Node]
    detail: Any
    """Unless the kind says otherwise: adds it to the active fusion, given the values of its operands."""
    is_tensor: bool = True
    is_product: bool = False
    serial_number: int = field(default_factory=_serial_numbers.__next__)

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * TO_TORCH[self.dtype].itemsize

    @property
    def base(self) -> Node:
        """What it views, or else itself."""
        node = self
        while node.kind == Kind.VIEW:
            node = node.operands[0]
        return node


def literal(number: object, dtype: DataType = DataType.Int) -> Any:
    return _C.ops.constant(number, dtype)


def literals(numbers: Sequence[int]) -> list[_C.Val]:
    return [literal(each) for each in numbers]


def number(value: object, dtype: DataType = DataType.Int) -> Node:
    return Node(Kind.NUMBER, dtype, (), [], value, is_tensor=False)


def like(x: Node, kind: Kind, make: Callable[..., Any], *others: Node, shape: Shape | None = None) -> Node:
    """A node that is computed from `x` and has its dtype, and by default its shape."""
    return Node(kind, x.dtype, x.shape if shape is None else shape, [x, *others], make, x.is_tensor)


def cast(x: Node, dtype: DataType) -> Node:
    return x if dtype == x.dtype else Node(Kind.CHEAP, dtype, x.shape, [x], lambda x: _C.ops.cast(dtype, x))


def reshape(x: Node, shape: Shape) -> Node:
    return x if shape == x.shape else like(x, Kind.VIEW, lambda x: _C.ops.reshape(x, literals(shape)), shape=shape)


def permute(x: Node, order: Sequence[int]) -> Node:
    return like(x, Kind.VIEW, lambda x: _C.ops.permute(x, order), shape=tuple(x.shape[axis] for axis in order))


def add_slice(x: _C.TensorView, spans: Sequence[range]) -> _C.TensorView:
    return _C.ops.slice(x, [literals([s.start, s[-1] + 1, s.step] if s else [0, 0, 1]) for s in spans], False)


def sliced(x: Node, spans: Sequence[range]) -> Node:
    shape = tuple(map(len, spans))
    return x if shape == x.shape else like(x, Kind.VIEW, lambda x: add_slice(x, spans), shape=shape)


def narrow(x: Node, axis: int, span: range) -> Node:
    return sliced(x, [span if each == axis else range(size) for each, size in enumerate(x.shape)])


def padded(x: Node, axis: int, length: int) -> Node:
    widths = [0, 0] * (len(x.shape) - 1 - axis) + [0, length - x.shape[axis]]
    if not any(widths):
        return x
    return like(x, Kind.CHEAP, lambda x: _C.ops.pad(x, literals(widths), None), shape=with_item(x.shape, axis, length))


def copy(x: Node, memory_order: Sequence[int] | None = None) -> Node:
    """A dense copy with its axes in this order; by default row-major."""
    order = list(range(len(x.shape)) if memory_order is None else memory_order)
    ranks = [len(order) - 1 - order.index(axis) for axis in range(len(order))]
    return like(x, Kind.EXPENSIVE, lambda x: _C.ops.stride_order(x, ranks))


def filled(x: Node, value: float, shape: Shape) -> Node:
    """One value, in place of something that other ranks compute from `x`."""
    return like(
        x, Kind.CHEAP, lambda x: _C.ops.full(literals(shape), literal(value, x.dtype()), x.dtype()), shape=shape
    )
