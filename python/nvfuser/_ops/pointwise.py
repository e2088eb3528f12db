"""Elementwise ops that are made of the table's."""

from __future__ import annotations

import math

from .._C import DataType, Val
from .building import apply, as_type, is_complex, is_floating, promoted, require, require_floating, value_of, widened
from .signatures import Operand, op


@op
def addcmul(a: Operand, b: Operand, c: Operand, s: Operand) -> Val:
    """a + b * c * s."""
    a, b, c, s = promoted(a, b, c, s)
    return apply("add", a, apply("mul", apply("mul", s, b), c))


@op
def add_alpha(a: Operand, b: Operand, s: Operand) -> Val:
    """a + b * s."""
    a, b, s = promoted(a, b, s)
    return apply("add", a, apply("mul", b, s))


@op
def sub_alpha(a: Operand, b: Operand, s: Operand) -> Val:
    """a - b * s."""
    a, b, s = promoted(a, b, s)
    return apply("sub", a, apply("mul", b, s))


def _ordered(op_name: str, arg: Operand) -> Val:
    x = value_of(arg)
    require(not is_complex(x.dtype()), f"{op_name}: complex numbers have no order, but got {x.dtype().name}")
    return x


def _replaced_where(comparison: str, x: Val, bound: Operand, replacement: Operand) -> Val:
    # A bound need not fit in a narrow integer.
    compared = x if is_floating(x.dtype()) or x.dtype() == DataType.UInt64 else as_type(x, DataType.Int)
    return apply("where", apply(comparison, compared, bound), as_type(value_of(replacement), x.dtype()), x)


@op
def clamp(arg: Operand, min_val: Operand | None = None, max_val: Operand | None = None) -> Val:
    """min(max(arg, min_val), max_val), in the dtype of `arg`. Either bound may be None; NaN propagates."""
    x = result = _ordered("clamp", arg)
    for extremum, beyond, bound in (("maximum", "lt", min_val), ("minimum", "gt", max_val)):
        if bound is not None and is_floating(x.dtype()):
            result = apply(extremum, result, bound)
        elif bound is not None:
            result = _replaced_where(beyond, result, bound, bound)
    return apply("set", x) if result is x else as_type(result, x.dtype())


@op
def threshold(arg: Operand, threshold: Operand, value: Operand) -> Val:
    """`value` where `arg <= threshold`, and `arg` elsewhere, in the dtype of `arg`."""
    return _replaced_where("le", _ordered("threshold", arg), threshold, value)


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
