"""Gives `Val` and `TensorView` an `==` and a truth. Python's defaults would make plain bools, which ops take."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from nvfuser._C import IterDomain, Val
from nvfuser._define.comparisons import Comparison, is_data, truth_of
from nvfuser._define.fusion import active_fusion
from nvfuser._define.record import Named


def _build(op: str, operands: tuple[Any, Any]) -> Named:
    named: Named = active_fusion(op)._apply(op, operands, {})
    return named


def _comparing(op: Literal["eq", "ne"]) -> Callable[[object, object], Any]:
    def compare(self: object, other: object) -> Any:
        if isinstance(other, Val | Named):
            return _Comparison(op, (self, other), self is other, _build)
        return _Comparison(op, (self, other), None, _build) if is_data(other) else NotImplemented

    return compare


class _Comparison(Comparison):
    __array_ufunc__ = None  # so that numpy's numbers defer to these
    __eq__, __ne__, __hash__ = _comparing("eq"), _comparing("ne"), object.__hash__


def install() -> None:
    for name in "__array_ufunc__", "__eq__", "__ne__":
        setattr(Val, name, getattr(_Comparison, name))
    Val.__bool__ = truth_of  # type: ignore[attr-defined]
    # No op takes an axis, so there is only one thing that these can mean.
    for name, method in {"__eq__": object.__eq__, "__ne__": object.__ne__, "__bool__": lambda _: True}.items():
        setattr(IterDomain, name, method)
