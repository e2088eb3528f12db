"""Runs of the reference evaluator that round differently, to see how far apart right results can be.

A right kernel differs from the reference in last bits. Those can tip a rounding to a narrow type, a comparison or a
`floor`, and products and sums then magnify the step. No tolerance that is fixed in advance allows for that and still
rejects wrong results, so each result that had to be rounded is moved up or down at random.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .. import _C, _library
from .._support import float4
from .._support.dtypes import TO_TORCH
from .._support.op_tables import ALL_ELEMENTWISE, EXACT, INDEXED, REDUCTIONS, SCANS, SUMMING
from .ops import convert

# The relative error that one op may have, by the type that it is computed in.
_FLOAT_ERROR, _DOUBLE_ERROR = 2.0**-20, 2.0**-45
# That of the GPU's approximate tanh, and of the operands of a product in TF32.
_HARDWARE_ERROR = 2.0**-11
_PRODUCTS = ("matmul", "linear")
_ROUNDING = {*ALL_ELEMENTWISE, *REDUCTIONS, *SCANS, *_PRODUCTS} - EXACT
_SUMS = {*SUMMING, *_PRODUCTS}

_Apply = Callable[[list[Tensor]], list[Tensor]]


def _is_inexact(x: Tensor) -> bool:
    return x.is_floating_point() or x.is_complex()


def _is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.complex128 if x.is_complex() else torch.float64) if _is_inexact(x) else x


def _step(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between the numbers of this type that are next to `x`."""
    tiny, eps = (1, 0.5) if dtype == float4.PACKED else (torch.finfo(dtype).tiny, torch.finfo(dtype).eps)
    return x.abs().clamp(min=tiny).log2().floor().exp2() * eps


def _unrounded(expr: _C.Expr, operands: list[Tensor], apply: _Apply) -> tuple[Tensor, Tensor]:
    """The result in double precision, and the size that its error is relative to."""
    name, wide = expr.op_name(), [*map(_widened, operands)]
    if name in _PRODUCTS:
        wide = wide[: expr.attributes()[0] - 1]

    def compute(given: list[Tensor]) -> Tensor:
        result: Tensor = _library.FUNCTIONS[name](*given) if name in _PRODUCTS else apply(given)[0]  # type: ignore[assignment]
        return result

    result = compute(wide)
    if name in _SUMS:  # terms that cancel leave their errors
        return result, result.abs() + compute([each.abs().square().to(each.dtype) for each in wide]).abs().sqrt()
    terms = wide[0].numel() / max(result.numel(), 1) if name in REDUCTIONS else 1
    return result, result.abs() * math.sqrt(wide[0].shape[expr.attributes()[0]] if name in SCANS else terms)


def _looks_exact(result: Tensor, operands: list[Tensor]) -> Tensor:
    """In double precision, where nothing wider tells: it copies an operand, or all its numbers fit in float32."""

    def fits(x: Tensor) -> Tensor:
        return x.to(torch.complex64 if x.is_complex() else torch.float32) == x

    are_short = functools.reduce(torch.logical_and, map(fits, operands), fits(result))
    return functools.reduce(torch.logical_or, (result.abs() == each.abs() for each in operands), are_short)


class RandomRounding:
    """An observer for the reference evaluator. Each run rounds in another way, the same in every process."""

    def __init__(self, fusion: _C.Fusion, device: torch.device) -> None:
        self._generator = torch.Generator(device).manual_seed(0)
        self._has_narrow_input = any(_is_narrow(TO_TORCH[each.dtype()]) for each in fusion.inputs())
        self._has_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"

    def __call__(self, expr: _C.Expr, operands: list[Tensor], apply: _Apply) -> list[Tensor]:
        name = expr.op_name()
        if name in INDEXED:  # an index that was tipped out of range would cost the CUDA context
            operands = [operands[0], operands[1].clamp(0, operands[0].shape[expr.attributes()[0]] - 1), *operands[2:]]
        results = apply(operands)
        if not expr.output(0).is_tensor() or name in ("topk", "random_uniform"):
            return results
        return [self._moved(expr, operands, apply, each) if _is_inexact(each) else each for each in results]

    def _moved(self, expr: _C.Expr, operands: list[Tensor], apply: _Apply, result: Tensor) -> Tensor:
        name, dtype = expr.op_name(), result.dtype
        if expr.output(0).dtype() == _C.DataType.Float4_e2m1fn:
            dtype = float4.PACKED
        is_opaque = name == "random_normal" or (name in _library.FUNCTIONS and name not in _PRODUCTS)
        if name == "cast" or is_opaque:
            precise = convert(result if is_opaque else operands[0], _widened(result.new_empty(0)).dtype)
            size = precise.abs()
        elif name not in _ROUNDING or (_is_narrow(dtype) and name not in _PRODUCTS):  # arithmetic is never narrow
            return result
        else:
            precise, size = _unrounded(expr, operands, apply)
        distance = size * self._relative_error(name, dtype)
        if _is_narrow(dtype):
            distance = distance + _step(precise, dtype) * (1 if is_opaque else 0.5)
        moved = precise + distance.nan_to_num(0, 0) * self._signs(precise)
        if is_opaque:
            return convert(moved, dtype)
        is_exact = precise == _widened(result)
        if dtype == precise.dtype and name != "cast":
            is_exact = _looks_exact(
                result, [_widened(each) for each in operands if each.shape == result.shape and _is_inexact(each)]
            )
        if name in _SUMS:  # terms that cancel exactly in the reference's order may not in another
            magnitude, _ = _unrounded(expr, [each.abs().to(each.dtype) for each in operands], apply)
            is_exact &= _looks_exact(magnitude, [])
        return convert(torch.where(is_exact, precise, moved), dtype)

    def _relative_error(self, name: str, dtype: torch.dtype) -> float:
        if dtype in (torch.float64, torch.complex128):
            return _DOUBLE_ERROR
        is_tf32 = self._has_tf32 and name in _PRODUCTS and not _is_narrow(dtype)
        return _HARDWARE_ERROR if is_tf32 or (name == "tanh" and self._has_narrow_input) else _FLOAT_ERROR

    def _signs(self, like: Tensor) -> Tensor:
        shape = (*like.shape, 2) if like.is_complex() else like.shape
        signs = torch.randint(2, shape, generator=self._generator, device=like.device).double() * 2 - 1
        return torch.view_as_complex(signs) if like.is_complex() else signs
