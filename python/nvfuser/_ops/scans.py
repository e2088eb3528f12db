"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable

from .. import _C
from .._C import TensorView
from .._support.op_tables import SCANS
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


for _row in SCANS.values():
    _scan(_row.scan_name, _row.combiner_name, _row.noun)
