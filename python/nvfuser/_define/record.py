"""The calls that made a fusion, as plain data. Printing, cloning, segmenting and saving all read them."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from .. import _C
from .._C import DataType
from .._support.values import leaves, mapped


# These two never change. They are not frozen only because that makes each slow to build.
@dataclass(unsafe_hash=True, slots=True)
class Ref:
    """Names a Tensor, Scalar or Vector that a call returned."""

    kind: Literal["T", "S", "V"]
    index: int


#: `("axis", position)`, `("input", position)` or `("definition", the name of the op that it is)`.
Hop: TypeAlias = tuple[str, Any]


@dataclass(frozen=True, slots=True)
class Place:
    """Names an axis, an expression or a tensor that no call returned, by the methods that lead to it."""

    start: Ref
    hops: tuple[Hop, ...]


@dataclass(slots=True)
class Call:
    """A call of an op or of a method of the definition. Its arguments are Refs, literals and lists of those."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    result: Any = None

    @property
    def is_step(self) -> bool:
        """Whether it shards or schedules the fusion; see `steps`."""
        return "." in self.name

    def operands(self) -> Iterator[Ref]:
        return leaves([*self.args, *self.kwargs.values()], Ref)

    def results(self) -> Iterator[Ref]:
        return leaves(self.result, Ref)


def without_steps(calls: list[Call]) -> list[Call]:
    made_by_steps = {ref for call in calls if call.is_step for ref in call.results()}
    others = [call for call in calls if not call.is_step]
    if made_by_steps and any(made_by_steps.intersection(call.operands()) for call in others):
        raise RuntimeError("this fusion's ops use a tensor that its schedule made, so they cannot be given without it")
    return others


class Named:
    """An IR value, or for a vector a list of them, with its name in the record."""

    def __init__(self, ref: Ref, value: Any) -> None:
        self._ref = ref
        self._value = value


def _value_of(item: Any) -> Any:
    return item._value if isinstance(item, Named) else item


def unwrapped(nested: Any) -> Any:
    return mapped(_value_of, nested)


def literal(given: Any) -> Any:
    """An argument that an op accepted, as a built-in value: numpy's numbers and subclasses do not print as source."""
    if given is None or isinstance(given, bool | DataType):
        return given
    if isinstance(given, str):
        return str(given)
    if isinstance(given, int | float | complex):
        return int(given) if isinstance(given, int) else float(given) if isinstance(given, float) else complex(given)
    return literal(given.item()) if hasattr(given, "item") else operator.index(given)


def declaration(tensor: _C.TensorView) -> dict[str, Any]:
    """The arguments of `define_tensor` that declare this input."""
    extents = [axis.extent().value() for axis in tensor.dims()]
    order = tensor.memory_order()
    return {
        "shape": [-1 if extent is None else extent for extent in extents],
        "contiguity": tensor.contiguity(),
        "dtype": tensor.dtype(),
        "is_cpu": tensor.is_cpu_scalar(),
        "stride_order": [tensor.ndim - 1 - order.index(axis) for axis in range(tensor.ndim)],
    }
