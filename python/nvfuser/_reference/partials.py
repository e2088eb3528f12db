"""For the reference evaluator: the operand of a partial reduction that `rfactor` made, cut up as its axes are."""

from __future__ import annotations

import torch
from torch import Tensor

from .. import _C
from .reductions import identities


def _transformed(x: Tensor, step: _C.Expr, op: str) -> Tensor:
    """`step` takes the last axes of `x`."""
    if step.op_name() == "merge":
        return x.flatten(-2)
    factor, is_inner = step.attributes()
    other = -(-x.shape[-1] // factor)
    padding = identities(op, x, (*x.shape[:-1], factor * other - x.shape[-1]))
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
