"""The oracle's arithmetic: float64 values, each with a bound on how far a correct kernel can be from it.

Integers and bools are held as float64 too, and are always exact. So is any infinity or NaN.
"""

import itertools
import math
from typing import NamedTuple

import torch

NARROW = (torch.float16, torch.bfloat16)
LARGEST = 2.0**31
UNDERFLOW = 1e-30


class Unsuitable(Exception):
    """The op does not apply to these operands, or two correct kernels could disagree widely on it."""


def require(condition):
    if not condition:
        raise Unsuitable


class Bounded(NamedTuple):
    value: torch.Tensor
    error: torch.Tensor

    @property
    def is_exact(self):
        return not self.error.any()


def exact(value):
    value = torch.as_tensor(value, dtype=torch.float64)
    return Bounded(value, torch.zeros_like(value))


def roundoff(dtype):
    # At float64 the oracle rounds as much as the kernel does, in its values and in its bounds.
    return 2.0**-50 if dtype == torch.float64 else 2.0**-24


def distance(a, b):
    """|a - b|, but 0 between equal infinities or two NaNs, and infinite between a NaN and a number."""
    return (a - b).abs().nan_to_num(math.inf, math.inf).masked_fill((a == b) | (a.isnan() & b.isnan()), 0)


def size_of(value):
    return value.abs().nan_to_num(0, 0)


def monotone(function, *operands):
    """Apply a function that strays furthest at a corner of its operands' ranges."""
    value = function(*(each.value for each in operands)).double()
    error = torch.zeros_like(value)
    ends = [[each.value] if each.is_exact else [each.value - each.error, each.value + each.error] for each in operands]
    if any(len(each) > 1 for each in ends):
        for corner in itertools.product(*ends):
            error = error.maximum(distance(function(*corner).double(), value))
    return Bounded(value, error)


def approximated(x, dtype, roundoffs):
    slack = roundoffs * roundoff(dtype) * (size_of(x.value) + x.error) + UNDERFLOW
    return Bounded(x.value, x.error + slack.masked_fill(~x.value.isfinite(), 0))


def rounded(x, dtype):
    """After a correctly rounded op. The value itself is left unrounded, since an fma may skip the rounding."""
    if not dtype.is_floating_point:
        return x
    fits = (x.error == 0) & (x.value.float() == x.value)
    return x if fits.all() else Bounded(x.value, approximated(x, dtype, 1).error.masked_fill(fits, 0))


def limits(dtype):
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (0, 1) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def checked(x, dtype):
    """Rule out overflow, and bounds too loose to tell anything."""
    size = size_of(x.value)
    if x.value.numel() == 0:
        return x
    require(size.max() <= LARGEST)
    if dtype.is_floating_point:
        require(x.error.max() <= 0.03 * size.max() + 1e-3)
    else:
        lowest, highest = limits(dtype)
        require(x.is_exact and lowest <= x.value.min() and x.value.max() <= highest)
    return x


def converted(x, dtype):
    if dtype == torch.float64:
        return x
    if dtype == torch.bool:
        require(((x.error == 0) | (x.value.abs() > x.error)).all())
        return exact(x.value != 0)
    if not dtype.is_floating_point:
        return checked(monotone(torch.trunc, x), dtype)
    if dtype in NARROW:
        x = rounded(x, torch.float32)  # a double may be rounded once or twice
    return monotone(lambda value: value.to(dtype), x)


def _added_up(value, error, magnitude, count, terms, dtype):
    """Any order of adding is exact if all terms are multiples of a grain that the largest total still resolves."""
    if not dtype.is_floating_point or value.numel() == 0:
        return Bounded(value, error)
    grain = 2.0 ** (math.frexp(magnitude.max())[1] - 24)
    if error.any() or terms is None or (size_of(terms) / grain).frac().any():
        error = error + count * roundoff(dtype) * (magnitude + error)
    return Bounded(value, error.masked_fill(~value.isfinite(), 0))


def summed(x, add_up, count, dtype):
    """`add_up` is a sum or a running sum, of at most `count` terms."""
    return _added_up(add_up(x.value), add_up(x.error), add_up(size_of(x.value)), count, x.value, dtype)


def multiplied(x, multiply, count, dtype):
    size = x.value.abs()
    require((multiply((size + x.error).clamp(min=1)) < 1e6).all())  # in no order can it overflow
    value = multiply(x.value)
    if x.is_exact and not x.value.frac().any():
        return exact(value)
    return approximated(Bounded(value, multiply(size + x.error) - multiply(size)), dtype, count)


def matrix_product(a, b, dtype):
    require(a.value.isfinite().all() and b.value.isfinite().all())
    magnitude = a.value.abs() @ b.value.abs()
    error = a.error @ (b.value.abs() + b.error) + a.value.abs() @ b.error
    # Products of sixteenths are multiples of 1/256.
    is_coarse = not (a.value * 16).frac().any() and not (b.value * 16).frac().any()
    grain = torch.tensor(1 / 256) if is_coarse else None
    return _added_up(a.value @ b.value, error, magnitude, a.value.shape[-1] + 1, grain, dtype)


def variance_and_mean(x, axes, correction, dtype):
    """Both keep the reduced axes."""
    count = math.prod(x.value.shape[axis] for axis in axes)

    def average(terms, divisor):
        total = summed(terms, lambda each: each.sum(axes, keepdim=True), count, dtype)
        quotient = monotone(lambda each: each / divisor, total)
        return quotient if divisor == 1 else approximated(quotient, dtype, 4)

    mean = average(x, count)
    if count > 1:  # Welford's algorithm rounds the means of parts, which are of the elements' size
        mean = Bounded(mean.value, mean.error + 2 * torch.finfo(dtype).eps * size_of(x.value).mean(axes, keepdim=True))
    deviation = rounded(monotone(torch.sub, x, mean), dtype)
    return average(rounded(monotone(torch.square, deviation), dtype), max(count - correction, 0)), mean
