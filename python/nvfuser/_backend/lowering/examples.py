"""Inputs without data, of the sizes that a graph was traced with, for which the core can plan."""

from __future__ import annotations

from typing import Any

import torch

from ..common.tensors import estimate


def signature_of(value: Any, repeats: bool = False) -> Any:
    if not isinstance(value, torch.Tensor):
        return estimate(value)
    sizes, strides = (tuple(map(estimate, each)) for each in (value.shape, value.stride()))
    return sizes, (0,) * len(sizes) if repeats else strides, estimate(value.storage_offset()), value.dtype


def example_input(signature: Any) -> Any:
    if not isinstance(signature, tuple):
        return signature
    sizes, strides, offset, dtype = signature
    span = 1 + sum(max(size - 1, 0) * stride for size, stride in zip(sizes, strides, strict=True))
    return torch.empty(offset + span, dtype=dtype, device="meta").as_strided(sizes, strides, offset)
