"""The values that a definition hands out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import _C

if TYPE_CHECKING:
    from ._definition import FusionDefinition


class _Handle:
    def __init__(self, definition: FusionDefinition, index: int, value: Any) -> None:
        self._definition = definition
        self._value = value
        self.index = index


class Scalar(_Handle):
    """A number in a definition: a constant, an input, or computed from those and from sizes."""

    def __repr__(self) -> str:
        return f"Scalar(index={self.index})"


class Vector(_Handle):
    """A list of integer scalars, such as a shape."""

    @property
    def size(self) -> int:
        return len(self._value)

    def at(self, index: int) -> Scalar:
        scalar: Scalar = self._definition._wrap(self._value[index])
        return scalar

    __getitem__ = at

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Scalar]:
        return map(self.at, range(self.size))

    def __repr__(self) -> str:
        return f"Vector(index={self.index}, size={self.size})"


class Tensor(_Handle):
    """A tensor in a definition."""

    @property
    def ndim(self) -> int:
        return int(self._value.ndim)

    def size(self, dim: int) -> Scalar:
        scalar: Scalar = self._definition.ops.size(self, dim)
        return scalar

    def shape(self) -> Vector:
        vector: Vector = self._definition.ops.shape(self)
        return vector

    def __repr__(self) -> str:
        return f"Tensor(index={self.index}, ndim={self.ndim})"


def handle_class(value: _C.Val | Sequence[_C.Val]) -> type[_Handle]:
    return Tensor if isinstance(value, _C.TensorView) else Scalar if isinstance(value, _C.Val) else Vector


def unwrapped(argument: object) -> Any:
    if isinstance(argument, _Handle):
        return argument._value
    return [unwrapped(item) for item in argument] if isinstance(argument, list | tuple) else argument
