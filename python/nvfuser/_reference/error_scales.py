"""How large the numbers are that a value's absolute error comes from.

That is not the value's own size: what is left when large numbers cancel still has their errors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _C
from .._support.op_tables import MAKING_ERROR_RELATIVE, PASSING_ERROR
from .._support.values import identity


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _magnitudes(x: Tensor) -> Tensor:
    return (x.float() if x.element_size() < 4 else x).abs()


def _largest(x: Tensor) -> float:
    """Of its finite elements; but no less than the size below which its type stops getting finer."""
    largest = float(_magnitudes(x).nan_to_num(0, 0).max()) if x.numel() else 0
    return max(largest, torch.finfo(x.dtype).tiny)


def _least(x: Tensor) -> float:
    return float(_magnitudes(x).nan_to_num(0).min()) if x.numel() else 0


class ErrorScales:
    """Follows a run of the reference evaluator."""

    def __init__(self) -> None:
        self._scales: dict[tuple[bool, int], float] = {}

    def of(self, value: _C.Val) -> float:
        """At most 1, which is also the answer where nothing better is known."""
        return min(self._scales.get(identity(value), 1), 1)

    def observe(self, expr: _C.Expr, operands: Sequence[Tensor], results: Sequence[Tensor]) -> None:
        scales = [
            self._scales.get(identity(value)) or _largest(operand)
            for value, operand in zip(expr.inputs(), operands, strict=True)
            if _is_inexact(operand)
        ]
        name, inherited = expr.op_name(), 1.0
        if name in PASSING_ERROR:
            inherited = max(scales, default=0)
        elif name in MAKING_ERROR_RELATIVE:
            inherited = 0
        elif name == "mul":
            inherited = math.prod(scales)
        elif name in ("div", "truediv", "reciprocal") and scales:
            least = _least(operands[-1])
            inherited = math.prod(scales) / least / least if least else math.inf
        for value, result in zip(expr.outputs(), results, strict=True):
            if _is_inexact(result):
                self._scales[identity(value)] = max(inherited, _largest(result))
