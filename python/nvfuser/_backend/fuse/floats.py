"""Tracing a function with a float left open, so that its kernels take the float as an argument."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .guards import Guard, Read

# These treat a float64 tensor of rank 0 as they treat a number, if another operand decides the dtype.
_TAKE_A_TENSOR = {"add", "sub", "mul", "div", "truediv", "pow", "lerp", "where", "masked_fill"}
_TAKE_A_TENSOR |= {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"}
_TAKE_A_TENSOR |= {f"{side}{name}" for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class NeedsValue(BaseException):
    """The function used the float, or an open size, in a way that depends on which it is.

    Its `except Exception` must not hide that.
    """


def _arithmetic(op: Callable[[Any, Any], Any], is_reflected: bool = False) -> Callable[[OpenFloat, Any], Any]:
    def apply(self: OpenFloat, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        if type(other) not in (int, float, OpenFloat):
            raise NeedsValue
        return self._after(op, *((other, self) if is_reflected else (self, other)))

    return apply


def open_float(place: int, tensor: Tensor, value: float, guards: list[Guard]) -> OpenFloat:
    """For the argument at this place, where guards find a tensor."""
    return OpenFloat(tensor, value, Read("call", (float, Read("argument", (place,)))), guards)


class OpenFloat:
    """Passes for a float in arithmetic and some torch ops. Any other use raises; `supervision` sees to `type()`."""

    def __init__(self, tensor: Tensor, value: float, read: Read, guards: list[Guard]) -> None:
        """It has `value` in this call, and guards get it by `read`. Arithmetic that can fail adds to `guards`."""
        self.tensor, self._value, self._read, self._guards = tensor, value, read, guards

    def _after(self, op: Callable[..., Any], *operands: Any) -> OpenFloat:
        """Where a tensor would become infinite or NaN, Python may raise an error or give a complex number."""
        parts = [(x.tensor, x._value, x._read) if type(x) is OpenFloat else (x, x, x) for x in operands]
        tensors, values, reads = zip(*parts, strict=True)
        try:
            value = op(*values)
        except ArithmeticError:
            raise NeedsValue from None
        if type(value) is not float:
            raise NeedsValue
        read = Read("call", (op, *reads))
        if op is operator.pow or (op is operator.truediv and type(operands[1]) is OpenFloat):
            self._guards.append(Guard("type_is", (read, float), "a float argument"))
        return OpenFloat(op(*tensors), value, read, self._guards)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, is_reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, is_reflected=True)

    def __neg__(self) -> OpenFloat:
        return self._after(operator.neg, self)

    def _refuse(self, *_: object) -> NoReturn:
        raise NeedsValue

    __bool__ = __eq__ = __ne__ = __hash__ = __str__ = __repr__ = __format__ = _refuse
    __float__ = __int__ = __abs__ = __round__ = __pos__ = __trunc__ = __reduce_ex__ = _refuse
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __divmod__ = __rdivmod__ = _refuse

    def __getattr__(self, name: str) -> NoReturn:
        raise NeedsValue if hasattr(float, name) else AttributeError(name)

    def _compare(self, other: object) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self._refuse()

    __lt__ = __le__ = __gt__ = __ge__ = _compare

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = (each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor))
        if function.__name__.strip("_") not in _TAKE_A_TENSOR or not any(
            x.ndim and x.is_floating_point() for x in tensors
        ):
            raise NeedsValue
        args, kwargs = tree_map_only(OpenFloat, lambda each: each.tensor, (args, kwargs or {}))
        return function(*args, **kwargs)
