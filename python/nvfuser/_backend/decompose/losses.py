"""Losses whose decompositions in torch scatter, overflow or lose a NaN."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common.tensors import computed_in, is_always

aten = torch.ops.aten

_NONE, _MEAN = 0, 1


def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> Any:
    """Torch's decomposition divides by a count in the dtype of `x`, which in float16 is infinite above 65,504."""
    axis, wide = min(x.ndim - 1, 1), computed_in(x.dtype)
    if target.ndim != x.ndim - 1 or is_always(x.numel(), 0):
        return NotImplemented
    counts = target.long() != ignored
    label = torch.where(counts, target.long(), 0)
    losses = -x.gather(axis, label.unsqueeze(axis)).squeeze(axis).to(wide)
    shares = counts
    if weight is not None:
        shares = torch.where(counts, weight[label.unsqueeze(axis)].squeeze(axis).to(wide), 0)
        losses = losses * shares
    losses = torch.where(counts, losses, 0)
    if reduction == _NONE and x.ndim > 1:
        return losses, x.new_zeros(())
    total, total_weight = losses.sum(), shares.sum().to(wide)
    return total / total_weight if reduction == _MEAN else total, total_weight


def _nll_loss_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int, total_weight: Tensor
) -> Any:
    """Compare where torch's decomposition scatters, so that no one-hot matrix is stored.

    `partition` looks for this form.
    """
    axis = min(x.ndim - 1, 1)
    if target.ndim != x.ndim - 1 or is_always(x.numel(), 0):
        return NotImplemented
    count = x.shape[axis]
    target = target.unsqueeze(axis).long()
    label = target.clamp(0, count - 1)
    grad = grad / total_weight if reduction == _MEAN else grad.unsqueeze(axis) if grad.ndim else grad
    grad = torch.where(target != ignored, -grad if weight is None else -grad * weight[label], 0)
    places = torch.arange(count, device=x.device).view([count if each == axis else 1 for each in range(x.ndim)])
    return torch.where(places == label, grad, 0)


def _smooth_l1_loss_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Any:
    """Torch's decomposition takes the sign of the error, which is 0 for NaN."""
    if is_always(x.numel(), 0):
        return NotImplemented
    wide = computed_in(torch.result_type(x, target))
    error = x.to(wide) - target.to(wide)
    slope = torch.where(error <= -beta, -1, torch.where(error >= beta, 1, error / beta))
    return slope * (grad.to(wide) / x.numel() if reduction == _MEAN else grad)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.nll_loss_forward.default: _nll_loss,
    aten.nll_loss2d_forward.default: _nll_loss,
    aten.nll_loss_backward.default: _nll_loss_backward,
    aten.nll_loss2d_backward.default: _nll_loss_backward,
    aten.smooth_l1_loss_backward.default: _smooth_l1_loss_backward,
}
