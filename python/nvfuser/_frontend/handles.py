"""The values that a definition of `nvfuser` hands out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from numbers import Number
from typing import Any, Literal, Protocol, cast

from .._C import Options
from .._define.comparisons import Comparison, is_data, truth_of
from .._define.fusion import Fusion
from .._define.record import Named
from .._support.values import mapped


class Owner(Protocol):
    """What handles, `ops` and `sched` need of the definition that they belong to."""

    _fusion: Fusion
    _options: Options

    def _apply(self, op: str, /, *args: Any, **kwargs: Any) -> Any: ...


class _Handle(Named):
    def __init__(self, definition: Owner, named: Named) -> None:
        super().__init__(named._ref, named._value)
        self._definition = definition

    @property
    def index(self) -> int:
        """Its number in the definition, as `repr` of that shows it."""
        return self._ref.index

    def __eq__(self, other: object) -> Any:
        return self._compared("eq", other)

    def __ne__(self, other: object) -> Any:
        return self._compared("ne", other)

    def __hash__(self) -> int:
        return hash(self._ref)

    def _compared(self, op: Literal["eq", "ne"], other: object) -> Any:
        if isinstance(other, _Handle):
            are_same = self._is(other)
        elif is_data(other) or (isinstance(self, Vector) and isinstance(other, list | tuple)):
            are_same = None
        else:
            return NotImplemented
        kind = _TensorComparison if isinstance(self, Tensor) or isinstance(other, Tensor) else _ScalarComparison
        comparison = kind(op, (self, other), are_same, lambda op, operands: self._definition._apply(op, *operands))
        comparison._definition = self._definition
        return comparison

    def _is(self, other: _Handle) -> bool:
        if any(isinstance(each, Comparison) and each._built is None for each in (self, other)):
            return self is other
        return self._definition is other._definition and self._ref == other._ref


def _operator(op: str, is_reflected: bool = False) -> Callable[[_Operand, _Operand | complex], Any]:
    def apply(self: _Operand, other: _Operand | complex) -> Any:
        if not isinstance(other, _Operand | Number):
            return NotImplemented
        return self._definition._apply(op, *((other, self) if is_reflected else (self, other)))

    return apply


class _Operand(_Handle):
    """Operators are ops: `/` is `div`, which truncates integers, and `%` is `mod`."""

    __array_ufunc__ = None  # so that numpy's numbers defer to the reflected operators

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", True)
    __lshift__, __rlshift__ = _operator("bitwise_left_shift"), _operator("bitwise_left_shift", True)
    __rshift__, __rrshift__ = _operator("bitwise_right_shift"), _operator("bitwise_right_shift", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")

    def __neg__(self) -> Any:
        return self._definition._apply("neg", self)

    def __abs__(self) -> Any:
        return self._definition._apply("abs", self)

    def __invert__(self) -> Any:
        return self._definition._apply("bitwise_not", self)

    def __bool__(self) -> bool:
        return truth_of(self)


class Scalar(_Operand):
    """A number in a definition: a constant, an input, or computed from those and from sizes."""

    def __repr__(self) -> str:
        return f"Scalar(index={self.index})"


class Vector(_Handle):
    """A list of integer scalars, such as a shape."""

    @property
    def size(self) -> int:
        return len(self._value)

    def at(self, index: int) -> Scalar:
        return cast(Scalar, self._definition._apply("at", self, index))

    __getitem__ = at

    def __len__(self) -> int:
        return self.size

    def __iter__(self) -> Iterator[Scalar]:
        return map(self.at, range(self.size))

    def __repr__(self) -> str:
        return f"Vector(index={self.index}, size={self.size})"


class Tensor(_Operand):
    """A tensor in a definition."""

    @property
    def ndim(self) -> int:
        return int(self._value.ndim)

    def size(self, dim: int) -> Scalar:
        return cast(Scalar, self._definition._apply("size", self, dim))

    def shape(self) -> Vector:
        return cast(Vector, self._definition._apply("shape", self))

    def __repr__(self) -> str:
        return f"Tensor(index={self.index}, ndim={self.ndim})"


class _ScalarComparison(Comparison, Scalar):
    pass


class _TensorComparison(Comparison, Tensor):
    pass


_CLASSES = {"T": Tensor, "S": Scalar, "V": Vector}


def handles(definition: Owner, results: Any) -> Any:
    return mapped(lambda named: named and _CLASSES[named._ref.kind](definition, named), results)
