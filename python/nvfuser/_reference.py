"""The reference evaluator: a fusion run with torch ops, one IR node at a time.

The IR has made every cast explicit, so no op here promotes. Scalars are tensors of rank 0.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _C
from ._dtypes import TO_TORCH


def _is_exact(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex())


def _unless_exact(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: x if _is_exact(x) else function(x)


def _dividing(function: Callable[[Tensor, Tensor], Tensor], by_minus_one: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Integer division by 0 gives 0, and by -1 cannot overflow; torch would raise or crash."""

    def divide(a: Tensor, b: Tensor) -> Tensor:
        if not _is_exact(a):
            return function(a, b)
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
    return (-torch.special.ndtri(x.double() / 2) * 0.5**0.5).to(x.dtype)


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
    return x[tuple(slice(*numbers[axis :: x.ndim]) for axis in range(x.ndim))]


def _pad(_: list[int], x: Tensor, fill: Tensor, *widths: Tensor) -> Tensor:
    """Pads before it trims, so one side may trim into what the other added."""
    numbers = _ints(widths)
    for axis, before, after in zip(reversed(range(x.ndim)), numbers[::2], numbers[1::2], strict=False):
        length = x.shape[axis] + before + after
        sides = [fill.expand(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after)]
        x = torch.cat([sides[0], x, sides[1]], axis).narrow(axis, max(-before, 0), length)
    return x


def _gather(attributes: list[int], x: Tensor, index: Tensor) -> Tensor:
    if x.element_size() == 1:  # torch cannot gather float8
        return x.view(torch.uint8).gather(attributes[0], index).view(x.dtype)
    return x.gather(attributes[0], index)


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
    "iota": lambda _, length: torch.arange(int(length), device=length.device),
}

_VIEWS = {"broadcast", "broadcast_in_dim", "expand", "permute", "reshape", "slice", "squeeze"}


def _apply(expr: _C.Expr, operands: list[Tensor]) -> Tensor:
    name = expr.op_name()
    if name == "cast":
        dtype = TO_TORCH[expr.outputs()[0].dtype()]
        drops_imaginary = operands[0].is_complex() and not dtype.is_complex and dtype != torch.bool
        return (operands[0].real if drops_imaginary else operands[0]).to(dtype)
    if name in _STRUCTURAL:
        return _STRUCTURAL[name](expr.attributes(), *operands)
    return (_ELEMENTWISE.get(name) or getattr(torch, name))(*operands)


def _only_views_input(value: _C.Val) -> bool:
    while (definition := value.definition()) is not None and definition.op_name() in _VIEWS:
        value = definition.inputs()[0]
    return definition is None and value.is_tensor()


def _as_output(value: _C.Val, result: Tensor) -> Tensor:
    if _only_views_input(value):
        return result
    if isinstance(value, _C.TensorView) and value.has_allocation():
        laid_out = torch.empty_permuted(result.shape, value.memory_order(), dtype=result.dtype, device=result.device)
        return laid_out.copy_(result)
    return result.clone()


def _scalar(number: complex, dtype: _C.DataType, device: torch.device) -> Tensor:
    widest = {bool: torch.bool, int: torch.int64, float: torch.float64}.get(type(number))
    return torch.tensor(
        number, dtype=widest or (torch.complex128 if type(number) is complex else None), device=device
    ).to(TO_TORCH[dtype])


@torch.no_grad()
def evaluate(fusion: _C.Fusion, inputs: Sequence[Any]) -> list[Tensor]:
    """Run a fusion on inputs that the core has checked, on whatever device they are."""
    arguments = [item for each in inputs for item in (each if isinstance(each, list | tuple) else [each])]
    device = next(
        (each.device for each in arguments if isinstance(each, Tensor) and not each.is_cpu), torch.device("cpu")
    )
    known = {
        value: given.to(device) if isinstance(given, Tensor) else _scalar(given, value.dtype(), device)
        for value, given in zip(fusion.inputs(), arguments, strict=True)
    }

    def result_of(value: _C.Val) -> Tensor:
        constant = value.value()
        return known[value] if constant is None else _scalar(constant, value.dtype(), device)

    exprs = fusion.exprs()
    uses_left = Counter([*fusion.outputs(), *(value for expr in exprs for value in expr.inputs())])
    for expr in exprs:
        known[expr.outputs()[0]] = _apply(expr, [result_of(value) for value in expr.inputs()])
        for value in expr.inputs():
            uses_left[value] -= 1
            if not uses_left[value]:
                known.pop(value, None)
    outputs = {value: _as_output(value, result_of(value)) for value in fusion.outputs()}
    return [outputs[value] for value in fusion.outputs()]
