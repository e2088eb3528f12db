"""Activations whose decompositions in torch put the edge elsewhere than its kernels do, or lose a NaN.

A comparison rounds a Python number to the tensor's dtype, and 0.1 in bfloat16 is above 0.1. Some of eager's kernels
round their bound likewise, and others compare in float32.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common.tensors import computed_in

aten = torch.ops.aten


def _threshold_backward(passed: Tensor, x: Tensor, threshold: Any, value: Any = 0) -> Tensor:
    """Eager has one kernel for both directions. It rounds the threshold on CUDA, but not on the CPU."""
    if not x.is_floating_point():
        threshold, value = int(threshold), int(value)
    is_rounded = x.is_cuda or (isinstance(threshold, int) and threshold == 0)
    return torch.where((x if is_rounded else x.to(computed_in(x.dtype))) <= threshold, value, passed)


def _threshold(x: Tensor, threshold: Any, value: Any) -> Tensor:
    return _threshold_backward(x, x, threshold, value)


def _hardtanh_backward(grad: Tensor, x: Tensor, lowest: Any, highest: Any) -> Tensor:
    wide = x.to(computed_in(x.dtype))
    return torch.where((wide <= lowest) | (wide >= highest), 0, grad)


def softshrink(x: Tensor, width: Any = 0.5) -> Any:
    """Its derivative is eager's too, so it can stand in for the op where autograd sees it."""
    if not x.is_floating_point() or not 0 <= width <= torch.finfo(x.dtype).max:
        return NotImplemented
    bound = torch.scalar_tensor(width, dtype=x.dtype, device=x.device)
    return torch.where(x.abs() <= bound, 0, x - x.detach().clamp(-bound, bound))


def _logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    wide = x.to(computed_in(x.dtype))
    lowest, outside = (0.0, math.nan) if eps is None or eps < 0 else (eps, 0.0)
    return torch.where((wide < lowest) | (wide > 1 - lowest), outside, grad / (wide * (1 - wide)))


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.hardtanh_backward.default: _hardtanh_backward,
    aten.logit_backward.default: _logit_backward,
    aten.softshrink.default: softshrink,
    aten.threshold.default: _threshold,
    aten.threshold_backward.default: _threshold_backward,
}
