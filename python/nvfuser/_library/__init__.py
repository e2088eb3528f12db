"""Runs the ops that are handed to torch. `nvfuser._ops.library` describes each call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .. import _C
from .._support.devices import is_autocasting
from . import attention, block_scaled, products

Layout: TypeAlias = tuple[Sequence[int], Sequence[int] | None, torch.dtype]


def _argsort(x: Tensor, dim: int, descending: bool, stable: bool) -> Tensor:
    return torch.argsort(x, dim=dim, descending=descending, stable=stable)


def _topk(x: Tensor, k: int | Tensor, dim: int, largest: bool, is_sorted: bool) -> Sequence[Tensor]:
    return torch.topk(x, int(k), dim, largest, is_sorted)


FUNCTIONS: dict[str, Callable[..., Tensor | Sequence[Tensor]]] = {
    "argsort": _argsort,
    "cutlass_nvfp4_grouped_mm": block_scaled.nvfp4_grouped_mm,
    "grouped_mm": products.grouped_mm,
    "linear": products.linear,
    "matmul": products.matmul,
    "scaled_mm": block_scaled.scaled_mm,
    "sdpfa_bwd": attention.backward,
    "sdpfa_fwd": attention.forward,
    "topk": _topk,
}
#: These sum products, and take the dtype of their result.
PRODUCTS = ("cutlass_nvfp4_grouped_mm", "grouped_mm", "linear", "matmul", "scaled_mm")


def spread_arguments(operands: Sequence[Any]) -> list[Any]:
    """A library call's arguments, with None where one was absent.

    The last operand has a bit set for each argument that is not None. Trailing ones take their defaults.
    """
    given, present = iter(operands), operands[-1]
    return [next(given) if present >> position & 1 else None for position in range(present.bit_length())]


def _laid_out(name: str, result: Tensor, layout: Layout) -> Tensor:
    sizes, strides, dtype = layout
    if result.shape != tuple(sizes):
        raise RuntimeError(f"{name}: the operands' shapes give {list(result.shape)}, where {list(sizes)} was expected")
    if strides is None:
        return result.to(dtype)
    if result.dtype == dtype and result.data_ptr() % products.ALIGNMENT == 0:
        if result.stride() == tuple(strides):
            return result
        if all(size == 1 or own == wanted for size, own, wanted in zip(sizes, result.stride(), strides, strict=True)):
            return result.as_strided(sizes, strides)
    return torch.empty_strided(sizes, strides, dtype=dtype, device=result.device).copy_(result)


def _without_autocast(place: str) -> AbstractContextManager[object]:
    return torch.autocast(place, enabled=False) if is_autocasting(place) else nullcontext()


def multiply_into(result: Tensor, name: str, operands: Sequence[Tensor]) -> None:
    """Run `matmul` or `linear` as a library call, whose result may have any strides."""
    with torch.no_grad(), _without_autocast(result.device.type):
        (products.matmul_into if name == "matmul" else products.linear_into)(result, *operands)
    _C.count_library_call()


def call(name: str, operands: Sequence[Any], layouts: Sequence[Layout]) -> list[Tensor]:
    """Return fresh tensors with exactly these layouts. Strides of None accept any."""
    options = {"dtype": layouts[0][2]} if name in PRODUCTS else {}
    with torch.no_grad(), _without_autocast(operands[0].device.type):
        try:
            results = FUNCTIONS[name](*spread_arguments(operands), **options)
        except RuntimeError as error:
            if type(error) is not RuntimeError:  # callers catch running out of memory by its class
                raise
            sizes = [list(each.shape) for each in operands if isinstance(each, Tensor)]
            raise RuntimeError(f"{name}, on tensors of sizes {sizes}: {error}") from error
        results = [results] if isinstance(results, Tensor) else results
        return [_laid_out(name, result, layout) for result, layout in zip(results, layouts, strict=True)]
