"""Elementwise ops and casts. Operands are converted first, so the promotion that applies is torch's."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes

from ..._support.devices import is_cpu_scalar
from ..common.tensors import base_of, computed_in, example
from .table import Kind, name_of, require, translates
from .terms import Operand, Term, ops

cheap = functools.partial(translates, Kind.CHEAP)

_CASTS = "aten::_to_copy", "prims::convert_element_type"


def widened(dtype: torch.dtype, value: Any) -> Any:
    if isinstance(value, Term):
        return value.to(dtype)
    require(not isinstance(value, complex), "it uses a complex number")
    if dtype.is_floating_point:
        return float(value)
    require(-(2**63) <= value < 2**63, "a number does not fit in 64 bits")
    return bool(value) if dtype == torch.bool else int(value)


def converted(dtype: torch.dtype, value: Any) -> Term:
    """`value` as a term that holds just what eager PyTorch would have after `.to(dtype)`."""
    if not isinstance(value, Operand):
        return ops.cast(widened(dtype, value), dtype).to(dtype)
    return value.exact() if value.is_tensor and value.example.dtype == dtype else value.exact().rounded_to(dtype)


def _as_stored(value: Any) -> Any:
    """Rounds a narrow float that has been widened since, as decompositions do before they compare."""
    if not isinstance(value, Operand) or name_of((cast := base_of(value.node)).target) not in _CASTS:
        return value
    narrow, wide = example(cast.all_input_nodes[0]).dtype, example(cast).dtype
    is_widened = computed_in(narrow) != narrow and wide == value.example.dtype in (torch.float32, torch.float64)
    return value.rounded_to(narrow).to(wide) if is_widened else value


def _common_dtype(*values: Any) -> torch.dtype:
    examples = (each.example if isinstance(each, Operand) else each for each in values)
    dtype = elementwise_dtypes(*examples, type_promotion_kind=ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT)[1]
    require(not dtype.is_complex, "it uses a complex number")
    return dtype


def _smooth(op: str, result: Tensor, *operands: Any) -> Term:
    return Term(op, tuple(widened(result.dtype, each) for each in operands))


def _stepped(op: str, result: Tensor, *operands: Any) -> Term:
    return Term(op, tuple(converted(result.dtype, _as_stored(each)) for each in operands))


def _test(op: str, _result: Tensor, *operands: Any) -> Term:
    dtype = _common_dtype(*operands)
    # Rounding moves nothing across 0. Another tensor may be the maximum of values that were not rounded.
    if isinstance(operands[-1], int | float) and operands[-1] != 0:
        operands = tuple(map(_as_stored, operands))
    return Term(op, tuple(converted(dtype, each) for each in operands))


def _register(family: Any, names: str, overloads: tuple[str, ...] = ("",)) -> None:
    for name in names.split():
        theirs, _, ours = name.partition("=")
        cheap(" ".join(theirs + overload for overload in overloads))(functools.partial(family, ours or theirs))


_EITHER = ".Tensor", ".Scalar", ".Scalar_Tensor"
_register(_smooth, "abs acos acosh asin asinh atan atanh bitwise_not cos cosh erf erfc erfinv exp exp2 expm1 lgamma")
_register(_smooth, "log log10 log1p log2 neg reciprocal relu rsqrt sigmoid silu sin sinh sqrt tan tanh")
_register(_smooth, "atan2 maximum minimum gcd pow.Tensor_Tensor=pow pow.Scalar=pow lerp.Scalar=lerp lerp.Tensor=lerp")
_register(_smooth, "mul bitwise_and bitwise_or bitwise_xor", _EITHER)
_register(_smooth, "__lshift__=bitwise_left_shift __rshift__=bitwise_right_shift", _EITHER)
_register(_smooth, "bitwise_left_shift bitwise_right_shift", (".Tensor", ".Tensor_Scalar", ".Scalar_Tensor"))
_register(_smooth, "clamp_min=maximum clamp_max=minimum", ("", ".Tensor"))
_register(_stepped, "ceil floor frac round sign sgn=sign trunc")
_register(_stepped, "fmod remainder", _EITHER)
_register(_test, "eq ne lt le gt ge", _EITHER)
_register(_test, "isinf isnan isneginf isposinf signbit logical_not logical_and logical_or")


@cheap("logical_xor")
def _logical_xor(_result: Tensor, a: Operand, b: Operand) -> Term:
    return ops.ne(converted(torch.bool, a), converted(torch.bool, b))


def _scaled(dtype: torch.dtype, value: Any, factor: Any) -> Any:
    is_one = not isinstance(factor, Term) and factor == 1
    return widened(dtype, value) if is_one else ops.mul(widened(dtype, value), widened(dtype, factor)).to(dtype)


@cheap("add.Tensor add.Scalar")
def _add(result: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return ops.add(widened(result.dtype, a), _scaled(result.dtype, b, alpha))


@cheap("sub.Tensor sub.Scalar")
def _sub(result: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return ops.sub(widened(result.dtype, a), _scaled(result.dtype, b, alpha))


@cheap("rsub.Tensor rsub.Scalar")
def _rsub(result: Tensor, a: Any, b: Any, alpha: Any = 1) -> Term:
    return _sub(result, b, a, alpha)


@cheap("addcmul")
def _addcmul(result: Tensor, a: Any, b: Any, c: Any, value: Any = 1) -> Term:
    return _add(result, a, _smooth("mul", result, b, c), value)


@cheap("prims::fma")
def _fma(result: Tensor, a: Any, b: Any, c: Any) -> Term:
    return _addcmul(result, c, a, b)


@cheap("addcdiv")
def _addcdiv(result: Tensor, a: Any, b: Any, c: Any, value: Any = 1) -> Term:
    return _add(result, a, _smooth("div", result, b, c), value)


@cheap("true_divide.Tensor true_divide.Scalar div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def _div(result: Tensor, a: Any, b: Any, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return _floor_divide(result, a, b)
    if rounding_mode == "trunc":
        return _trunc_divide(result, a, b)
    if isinstance(b, int | float) and 1e-30 < abs(b) < 1e30:  # as torch does on a GPU
        return _smooth("mul", result, a, 1 / b)
    return _smooth("div", result, a, b)


def _is_host_divisor(result: Tensor, b: Any) -> bool:
    """Eager's floating divisions take a number or a CPU scalar as an argument, and do not round it to 16 bits."""
    is_on_host = not (isinstance(b, Operand) and b.is_tensor) or is_cpu_scalar(b.example)
    return result.dtype.is_floating_point and is_on_host


def _host_divisor(dtype: torch.dtype, b: Any) -> Term:
    return converted(computed_in(dtype), b)


def _trunc_divide(result: Tensor, a: Any, b: Any) -> Term:
    if not _is_host_divisor(result, b):
        return ops.trunc(_stepped("div", result, a, b).rounded_to(result.dtype))
    a, b = converted(result.dtype, a), _host_divisor(result.dtype, b)
    return ops.trunc(a * ops.reciprocal(b) if result.is_cuda else a / b)


@cheap("floor_divide floor_divide.Scalar")
def _floor_divide(result: Tensor, a: Any, b: Any) -> Term:
    a, b = converted(result.dtype, a), (_host_divisor if _is_host_divisor(result, b) else converted)(result.dtype, b)
    left = ops.fmod(a, b)
    overshoots = (ops.ne(left, 0) & ops.ne(ops.lt(left, 0), ops.lt(b, 0))).to(result.dtype)
    if not result.dtype.is_floating_point:
        return ops.sub(a / b, overshoots)
    whole = ops.round((a - left) / b) - overshoots
    # A zero takes the sign of the true quotient, which is then below 1.
    return ops.where(ops.eq(b, 0), a / b, ops.where(ops.eq(whole, 0), a / b * 0, whole))


@cheap("pow.Tensor_Scalar")
def _pow(result: Tensor, base: Operand, exponent: Any) -> Term:
    x = base.to(result.dtype)
    if isinstance(exponent, int | float):
        if exponent in (1, 2, 3, 4):
            return x if exponent == 1 else ops.mul(_pow(result, base, exponent - 1), x)
        if result.dtype.is_floating_point and exponent in (0.5, -0.5):
            return ops.sqrt(x) if exponent > 0 else ops.rsqrt(x)
        if result.dtype.is_floating_point and exponent in (-1, -2):
            return ops.reciprocal(_pow(result, base, -exponent))
    return _smooth("pow", result, base, exponent)


@cheap("clamp clamp.Tensor")
def _clamp(result: Tensor, x: Operand, min: Any = None, max: Any = None) -> Term:
    # Whether eager then gives NaN depends on the overload, and on whether there is a second bound.
    require(not any(isinstance(each, float) and math.isnan(each) for each in (min, max)), "a bound is NaN")
    clamped = x.to(result.dtype)
    for op, bound in ("maximum", min), ("minimum", max):
        clamped = clamped if bound is None else Term(op, (clamped, widened(result.dtype, bound)))
    return clamped


@cheap("hardtanh")
def _hardtanh(result: Tensor, x: Operand, min_val: Any = -1, max_val: Any = 1) -> Term:
    return _clamp(result, x, min_val, max_val)


@cheap("gelu")
def _gelu(_result: Tensor, x: Operand, approximate: str = "none") -> Term:
    return ops.gelu(x, approximate)


@cheap("where.self")
def _where(result: Tensor, condition: Operand, a: Operand, b: Operand) -> Term:
    return ops.where(condition.to(torch.bool), a.to(result.dtype), b.to(result.dtype))


@cheap("masked_fill.Scalar masked_fill.Tensor")
def _masked_fill(result: Tensor, x: Operand, mask: Operand, value: Any) -> Term:
    return ops.where(mask, converted(result.dtype, value), x)


@cheap("clone lift_fresh_copy _to_copy prims::convert_element_type")
def _copy_as(result: Tensor, x: Operand, *_: Any, **__: Any) -> Term:
    if x.example.dtype == result.dtype or (result.dtype.is_floating_point and result.dtype.itemsize >= 4):
        return x.to(result.dtype)
    return converted(result.dtype, x if result.dtype.is_floating_point else _as_stored(x))


@cheap("copy fill.Tensor")
def _copy(result: Tensor, target: Operand, source: Any, non_blocking: bool = False) -> Term:
    require(isinstance(source, Operand) and source.is_tensor, "its source is not a tensor")
    require(source.ndim <= target.ndim, "its source has more axes than its target")
    return ops.expand(_copy_as(result, source), target.sizes())


translates(Kind.ONCE, "copy_")(_copy)
