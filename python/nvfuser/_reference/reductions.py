"""The reductions and scans in torch: the formulas of `csrc/ops/reductions.def`, and the helpers that they name."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._support.dtypes import FROM_TORCH, NUMBER_TYPES, TO_TORCH
from .._support.op_tables import REDUCTIONS, SCANS


def along_each(reduce: Callable[..., Tensor], x: Tensor, axes: Sequence[int]) -> Tensor:
    """For a function of torch's that takes one axis at a time."""
    return functools.reduce(lambda partial, axis: reduce(partial, axis, dtype=x.dtype), reversed(axes), x)


@functools.cache
def _function(parameters: str, formula: str) -> Callable[..., Tensor]:
    helpers = {"torch": torch, "along_each": along_each}
    function: Callable[..., Tensor] = eval(f"lambda {parameters}: {formula}", helpers)
    return function


def identities(name: str, like: Tensor, shape: Sequence[int]) -> Tensor:
    value = REDUCTIONS[name].identity_in(FROM_TORCH[like.dtype])
    return like.new_full(shape, value, dtype=TO_TORCH[NUMBER_TYPES[type(value)]]).to(like.dtype)


def reduction(name: str, axes: list[int], x: Tensor) -> Tensor:
    if not x.numel():
        return identities(name, x, [size for axis, size in enumerate(x.shape) if axis not in axes])
    return _function("x, axes", REDUCTIONS[name].torch_formula)(x, axes).to(x.dtype)


def scan(name: str, attributes: list[int], x: Tensor) -> Tensor:
    return _function("x, axis", SCANS[name].torch_scan)(x, attributes[0]).to(x.dtype)
