"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable

from .. import _C
from .._C import TensorView
from .building import apply_to_tensor, as_type, value_of, widened
from .signatures import ScalarLike, op


def _scan(name: str, combiner: str, description: str) -> Callable[..., TensorView]:
    def scan(arg: TensorView, dim: int, init: ScalarLike | None = None) -> TensorView:
        if init is None:
            return _C.ops.scan(name, arg, dim)
        running = _C.ops.scan(name, widened(arg), dim)
        return as_type(apply_to_tensor(combiner, running, as_type(value_of(init), running.dtype())), arg.dtype())

    scan.__name__ = scan.__qualname__ = name
    scan.__doc__ = f"{description} up to and including each element of an axis, starting from `init`. Keeps the dtype."
    return op(scan)


_scan("cumsum", "add", "The sum")
_scan("cumprod", "mul", "The product")
_scan("cummax", "maximum", "The largest value")
_scan("cummin", "minimum", "The smallest value")
