"""For the reference evaluator: the operand of a partial reduction that `rfactor` made, cut up as its axes are."""

from __future__ import annotations

import torch
from torch import Tensor

from . import _C


def _identity(op: str, dtype: torch.dtype) -> float:
    if op in ("sum", "prod"):
        return op == "prod"
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return torch.inf if op == "min" else -torch.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


def _transformed(x: Tensor, step: _C.Expr, op: str) -> Tensor:
    """`step` takes the last axes of `x`."""
    if step.op_name() == "merge":
        return x.flatten(-2)
    if step.op_name() == "swizzle":
        rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
        return x.gather(-1, (rows[:, None] % len(columns) ^ columns).expand(x.shape))
    factor, is_inner = step.attributes()
    other = -(-x.shape[-1] // factor)
    padding = x.new_full((*x.shape[:-1], factor * other - x.shape[-1]), _identity(op, x.dtype))
    return torch.unflatten(torch.cat([x, padding], -1), -1, (other, factor) if is_inner else (factor, other))


def with_logical_axes(x: Tensor, partial: _C.TensorView, op: str) -> Tensor:
    axes: list[_C.Val] = [*partial.get_root_domain()]

    def make(axis: _C.Val) -> None:
        nonlocal x, axes
        if axis in axes or (step := axis.definition()) is None:
            return
        for each in step.inputs():
            make(each)
        others = [each for each in axes if each not in step.inputs()]
        x = _transformed(x.permute([axes.index(each) for each in others + step.inputs()]), step, op)
        axes = others + step.outputs()

    for axis in partial.get_logical_domain():
        make(axis)
    return x.permute([axes.index(axis) for axis in partial.get_logical_domain()])
