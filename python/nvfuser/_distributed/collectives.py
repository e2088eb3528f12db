"""Torch's collectives, on flat buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._support.op_tables import REDUCTIONS
from .layouts import Shape


def _bytes(x: Tensor) -> Tensor:
    """A dense tensor as bytes, since backends move only some dtypes."""
    return x.as_strided((x.numel(),), (1,)).view(torch.uint8)


def _reals(x: Tensor) -> Tensor:
    return (torch.view_as_real(x) if x.is_complex() else x).view(-1)


def _named(name: str) -> Any:
    """Torch 2.13 renamed these two."""
    before = {"all_gather": "all_gather_into_tensor", "reduce_scatter": "reduce_scatter_tensor"}[name]
    return getattr(dist, f"{name}_single", None) or getattr(dist, before)


@dataclass(frozen=True)
class Collective:
    name: str
    """all_reduce, which works in place, reduce_scatter, all_gather or all_to_all."""
    dim: int
    shape: Shape
    """The shape of the result."""
    op: str = "sum"
    splits: tuple[Sequence[int], Sequence[int]] | None = None
    """For an uneven all_to_all, the elements that come from each rank and those that go to it."""

    def start(self, operand: Tensor, is_spare: bool, group: Any) -> tuple[Tensor, Any]:
        """The result, and the work to wait for if there is any. A spare operand may be overwritten."""
        operand = operand.detach()
        if self.name == "all_reduce" and not is_spare:
            operand = operand.clone(memory_format=torch.contiguous_format)
        operand = operand.resolve_conj().resolve_neg().contiguous()
        result = operand if self.name == "all_reduce" else operand.new_empty(self.shape)
        if self.splits is None and not math.prod(self.shape):
            return result, None
        options = {"group": group, "async_op": True}
        reduction = getattr(dist.ReduceOp, REDUCTIONS[self.op].collective)
        if self.name == "all_reduce":
            return result, dist.all_reduce(_reals(result), reduction, **options)
        if self.name == "reduce_scatter":
            return result, _named(self.name)(_reals(result), _reals(operand), reduction, **options)
        if self.name == "all_gather":
            return result, _named(self.name)(_bytes(result), _bytes(operand), **options)
        splits: Any = [[count * operand.itemsize for count in each] for each in self.splits or ()]
        return result, dist.all_to_all_single(_bytes(result), _bytes(operand), *splits, **options)


def gather_numbers(numbers: Sequence[int], device: torch.device, group: Any) -> list[list[int]]:
    """The numbers of each rank of the group. The host waits for them."""
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a CUDA graph cannot capture ranks that exchange sizes; declare the sizes of sharded axes")
    own = torch.tensor(numbers, dtype=torch.int64, device=device)
    gathered = own.new_empty(dist.get_world_size(group) * len(numbers))
    _named("all_gather")(gathered, own, group=group)
    return gathered.view(-1, len(numbers)).tolist()
