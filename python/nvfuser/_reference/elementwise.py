"""The elementwise ops in torch: the formulas of `csrc/ops/elementwise.def`, and the helpers that they name."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._support.op_tables import ALL_ELEMENTWISE


def is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _strided(x: Tensor) -> Tensor:
    """Keeps torch off its vectorised CPU loops, whose remainders are NaN where the quotient overflows."""
    return torch.stack([x, x], -1)[..., 0]


def _divided(function: Callable[[Tensor, Tensor], Tensor], a: Tensor, b: Tensor, by_minus_one: int) -> Tensor:
    """Integer division by 0 gives 0, and by -1 cannot overflow; torch would raise or crash."""
    if not is_exact(a):
        return function(_strided(a), _strided(b))
    dtype, a, b = a.dtype, a.long(), b.long()
    result = function(a, b.where((b != 0) & (b != -1), 1))
    return torch.where(b == 0, 0, torch.where(b == -1, a * by_minus_one, result)).to(dtype)


def quotient(a: Tensor, b: Tensor) -> Tensor:
    return _divided(functools.partial(torch.div, rounding_mode="trunc" if is_exact(a) else None), a, b, -1)


def truncated_remainder(a: Tensor, b: Tensor) -> Tensor:
    return _divided(torch.fmod, a, b, 0)


def floored_remainder(a: Tensor, b: Tensor) -> Tensor:
    return _divided(torch.remainder, a, b, 0)


def shift_right_logical(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_signed:
        return a >> b
    without_sign = (a >> 1) & torch.iinfo(a.dtype).max
    return torch.where(b == 0, a, without_sign >> (b - 1))


def whole_size(x: Tensor) -> Tensor:
    if not float(x).is_integer():
        raise RuntimeError(f"a size must be a whole number, but got {float(x)}")
    return x


def power_of_two_above(x: Tensor) -> Tensor:
    fraction, exponent = torch.frexp(x.double().clamp(2.0**-127, 2.0**127))
    return torch.ldexp(torch.ones_like(fraction), exponent - (fraction == 0.5).int()).to(x.dtype)


def erfcinv(x: Tensor) -> Tensor:
    quantile: Tensor = torch.special.ndtri(x.double() / 2)
    return (quantile * -math.sqrt(0.5)).to(x.dtype)


@functools.cache
def elementwise(name: str) -> Callable[..., Tensor]:
    formula = ALL_ELEMENTWISE[name].torch_formula
    function: Callable[..., Tensor] = eval(f"lambda a, b=None, c=None: {formula}") if formula else getattr(torch, name)
    return function
