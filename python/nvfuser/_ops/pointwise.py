"""Elementwise ops that are made of the table's."""

from __future__ import annotations

import math

from .. import _C
from .._C import Val
from .building import apply, as_type, require, require_floating, value_of, widened
from .signatures import Operand, op


@op
def addcmul(a: Operand, b: Operand, c: Operand, s: Operand) -> Val:
    """a + b * c * s."""
    return _C.ops.addcmul(a, b, c, s)


@op
def add_alpha(a: Operand, b: Operand, s: Operand) -> Val:
    """a + b * s."""
    return _C.ops.add_alpha(a, b, s)


@op
def sub_alpha(a: Operand, b: Operand, s: Operand) -> Val:
    """a - b * s."""
    return _C.ops.sub_alpha(a, b, s)


@op
def clamp(arg: Operand, min_val: Operand | None = None, max_val: Operand | None = None) -> Val:
    """min(max(arg, min_val), max_val), in the dtype of `arg`. Either bound may be None; NaN propagates."""
    return _C.ops.clamp(arg, min_val, max_val)


@op
def threshold(arg: Operand, threshold: Operand, value: Operand) -> Val:
    """`value` where `arg <= threshold`, and `arg` elsewhere, in the dtype of `arg`."""
    return _C.ops.threshold(arg, threshold, value)


@op
def gelu(arg: Operand, approximate: str = "none") -> Val:
    """x times the normal distribution function of x, or with `approximate="tanh"` its usual estimate."""
    require(approximate in ("none", "tanh"), f"gelu: approximate must be 'none' or 'tanh', but got {approximate!r}")
    given = value_of(arg)
    require_floating("gelu", given.dtype())
    x = widened(given)

    def number(value: float) -> Val:
        return as_type(value_of(value), x.dtype())

    if approximate == "tanh":
        slope = math.sqrt(2 / math.pi)
        factor = apply("add", apply("mul", apply("mul", x, x), number(0.044715 * slope)), number(slope))
        step = apply("tanh", apply("mul", x, factor))
    else:
        step = apply("erf", apply("mul", x, number(math.sqrt(0.5))))
    return as_type(apply("mul", apply("mul", x, number(0.5)), apply("add", step, 1)), given.dtype())
