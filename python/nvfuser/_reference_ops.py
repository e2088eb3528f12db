"""What each IR op computes, in torch. The IR has made every cast explicit, so no op here promotes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import _philox


def _is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _unless_exact(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x if _is_exact(x) else function(x)


def _strided(x: Tensor) -> Tensor:
    """Keeps torch off its vectorised CPU loops, whose remainders are NaN where the quotient overflows."""
    return torch.stack([x, x], -1)[..., 0]


def _dividing(function: Callable[[Tensor, Tensor], Tensor], by_minus_one: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Integer division by 0 gives 0, and by -1 cannot overflow; torch would raise or crash."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        if not _is_exact(a):
            return function(_strided(a), _strided(b))
        dtype, a, b = a.dtype, a.long(), b.long()
        result = function(a, b.where((b != 0) & (b != -1), 1))
        return torch.where(b == 0, 0, torch.where(b == -1, a * by_minus_one, result)).to(dtype)

    return divide


def _logical_right_shift(a: Tensor, b: Tensor) -> Tensor:
    if not a.dtype.is_signed:
        return a >> b
    without_sign = (a >> 1) & torch.iinfo(a.dtype).max
    return torch.where(b == 0, a, without_sign >> (b - 1))


def _power(a: Tensor, b: Tensor) -> Tensor:
    return a | ~b if a.dtype == torch.bool else torch.pow(a, b)


def _erfcinv(x: Tensor) -> Tensor:
    quantile: Tensor = torch.special.ndtri(x.double() / 2)
    return (quantile * -math.sqrt(0.5)).to(x.dtype)


_ELEMENTWISE: dict[str, Callable[..., Tensor]] = {
    "abs": lambda x: x if x.dtype == torch.bool else x.abs(),
    "ceil": _unless_exact(torch.ceil),
    "div": _dividing(lambda a, b: torch.div(a, b, rounding_mode="trunc" if _is_exact(a) else None), -1),
    "erfcinv": _erfcinv,
    "floor": _unless_exact(torch.floor),
    "fmod": _dividing(torch.fmod, 0),
    "frac": lambda x: torch.zeros_like(x) if _is_exact(x) else x.frac(),
    "logical_right_shift": _logical_right_shift,
    "mod": _dividing(torch.fmod, 0),
    "pow": _power,
    "relu": lambda x: x if x.dtype == torch.bool else x.relu(),
    "remainder": _dividing(torch.remainder, 0),
    "round": _unless_exact(torch.round),
    "segment_set": torch.clone,
    "set": torch.clone,
    "sign": torch.sgn,
    "silu": lambda x: x * x.sigmoid() if x.is_complex() else torch.nn.functional.silu(x),
    "truediv": torch.true_divide,
    "trunc": _unless_exact(torch.trunc),
}


def _ints(scalars: Sequence[Tensor]) -> list[int]:
    return [int(scalar) for scalar in scalars]


def _extremum(largest: bool, axes: list[int], x: Tensor) -> Tensor:
    if x.numel():
        return (torch.amax if largest else torch.amin)(x, axes)
    identity: float = not largest
    if x.is_floating_point():
        identity = -torch.inf if largest else torch.inf
    elif x.dtype != torch.bool:
        identity = torch.iinfo(x.dtype).min if largest else torch.iinfo(x.dtype).max
    return x.new_full([size for axis, size in enumerate(x.shape) if axis not in axes], identity)


def _product(axes: list[int], x: Tensor) -> Tensor:
    return functools.reduce(lambda partial, axis: partial.prod(axis, dtype=x.dtype), reversed(axes), x)


def _broadcast(is_new: list[int], x: Tensor) -> Tensor:
    return x[tuple(None if flag else slice(None) for flag in is_new)]


def _expand(_: list[int], x: Tensor, *sizes: Tensor) -> Tensor:
    return x[(None,) * (len(sizes) - x.ndim)].expand(_ints(sizes))


def _slice(_: list[int], x: Tensor, *bounds: Tensor) -> Tensor:
    numbers = _ints(bounds)
    ranges = [numbers[axis :: x.ndim] for axis in range(x.ndim)]
    # Torch's count of elements overflows with a huge step.
    return x[
        tuple(slice(start, end, min(step, size + 1)) for (start, end, step), size in zip(ranges, x.shape, strict=True))
    ]


def _pad(_: list[int], x: Tensor, fill: Tensor, *widths: Tensor) -> Tensor:
    """Pads before it trims, so one side may trim into what the other added."""
    numbers = _ints(widths)
    for axis, before, after in zip(reversed(range(x.ndim)), numbers[::2], numbers[1::2], strict=False):
        length = x.shape[axis] + before + after
        sides = [fill.expand(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after)]
        x = torch.cat([sides[0], x, sides[1]], axis).narrow(axis, max(-before, 0), length)
    return x


def _gather(attributes: list[int], x: Tensor, index: Tensor) -> Tensor:
    return x.gather(attributes[0], index)


def _scatter(attributes: list[int], x: Tensor, index: Tensor, source: Tensor) -> Tensor:
    return x.contiguous().scatter(attributes[0], index, source if source.ndim else source.expand(index.shape))


# Each takes the expression's attributes, then its operands.
_STRUCTURAL: dict[str, Callable[..., Tensor]] = {
    "sum": lambda axes, x: x.sum(axes, dtype=x.dtype),
    "prod": _product,
    "max": functools.partial(_extremum, True),
    "min": functools.partial(_extremum, False),
    "size": lambda attributes, x: torch.tensor(x.shape[attributes[0]], device=x.device),
    "broadcast": _broadcast,
    "broadcast_in_dim": _expand,
    "expand": _expand,
    "full": _expand,
    "permute": lambda order, x: x.permute(order),
    "squeeze": lambda axes, x: x.squeeze(axes),
    "reshape": lambda _, x, *sizes: x.reshape(_ints(sizes)),
    "slice": _slice,
    "pad": _pad,
    "cat": lambda attributes, *pieces: torch.cat(pieces, attributes[0]),
    "gather": _gather,
    "index_select": _gather,
    "take_along_axis": _gather,
    "select": lambda attributes, x, position: x.select(attributes[0], int(position)),
    "scatter": _scatter,
    "cumsum": lambda attributes, x: x.cumsum(attributes[0]).to(x.dtype),
    "cumprod": lambda attributes, x: x.cumprod(attributes[0]).to(x.dtype),
    "cummax": lambda attributes, x: x.cummax(attributes[0]).values,
    "cummin": lambda attributes, x: x.cummin(attributes[0]).values,
    "iota": lambda _, length: torch.arange(int(length), device=length.device),
}

_MOVING = {"cat", "gather", "index_select", "pad", "scatter", "take_along_axis", "where"}
_SAME_WIDTH = {
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint64: torch.int64,
}
_RANDOM = {"random_uniform": _philox.uniform, "random_normal": _philox.normal}


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.is_complex() and not dtype.is_complex and dtype != torch.bool:
        x = x.real
    if dtype == torch.float8_e4m3fn:  # older versions of torch overflow to NaN
        x = x.float().clamp(-448, 448)
    return x.to(dtype)


def compute(name: str, attributes: list[int], operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The result, of this dtype, of one expression. Scalars are tensors of rank 0."""
    if name == "cast":
        return convert(operands[0], dtype)
    if name in _RANDOM:
        return _RANDOM[name](operands[0], operands[1], _ints(operands[2:]), dtype)
    if name in _MOVING and dtype in _SAME_WIDTH:  # torch has few kernels for these
        bits = _SAME_WIDTH[dtype]
        return compute(name, attributes, [x.view(bits) if x.dtype == dtype else x for x in operands], bits).view(dtype)
    if name in _STRUCTURAL:
        return _STRUCTURAL[name](attributes, *operands)
    return (_ELEMENTWISE.get(name) or getattr(torch, name))(*operands)
