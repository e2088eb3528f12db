"""Tracing a function with a float left open, so that its kernels take the float as an argument."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# These treat a float64 tensor of rank 0 as they treat a number, if another operand decides the dtype.
_TAKE_A_TENSOR = {"add", "sub", "mul", "div", "truediv", "pow", "lerp", "where", "masked_fill"}
_TAKE_A_TENSOR |= {"eq", "ne", "lt", "le", "gt", "ge", "clamp", "clamp_min", "clamp_max"}
_TAKE_A_TENSOR |= {f"{side}{name}" for side in "ri" for name in ("add", "sub", "mul", "div", "truediv", "pow")}


class NeedsValue(BaseException):
    """The function used the float, or an open size, in a way that depends on which it is.

    Its `except Exception` must not hide that.
    """


def _arithmetic(op: Callable[[Any, Any], Tensor], is_reflected: bool = False) -> Callable[[OpenFloat, Any], Any]:
    def apply(self: OpenFloat, other: Any) -> Any:
        if isinstance(other, Tensor):
            return NotImplemented
        if type(other) not in (int, float, OpenFloat):
            raise NeedsValue
        operands = self.tensor, other.tensor if type(other) is OpenFloat else other
        return OpenFloat(op(*(operands[::-1] if is_reflected else operands)))

    return apply


class OpenFloat:
    """Passes for a float in arithmetic and some torch ops. Any other use raises; `supervision` sees to `type()`."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return float

    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, is_reflected=True)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv), _arithmetic(operator.truediv, is_reflected=True)
    __pow__, __rpow__ = _arithmetic(operator.pow), _arithmetic(operator.pow, is_reflected=True)

    def __neg__(self) -> OpenFloat:
        return OpenFloat(-self.tensor)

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
