"""The bytes that one torch call has to read and write, for real tensors and for the examples of a trace."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .tensors import estimate

Moved: TypeAlias = list[tuple[Tensor, int]]

# These read only as much of their first operand as they return.
_GATHERS = {"embedding", "index", "_unsafe_index", "index_select", "gather", "take", "nll_loss_forward"}
# In place, these write only as much of their first operand as their last one holds.
_SCATTERS = {"index_put", "_index_put_impl", "index_copy", "index_add", "scatter", "scatter_add", "scatter_reduce"}
# These need only the shape of their first operand.
_OVERWRITES = {"copy", "fill", "zero", "normal", "uniform", "random", "exponential", "_foreach_zero", "_foreach_copy"}
# These need only the shape of `self`, which is their second operand.
_SPREADS = {"nll_loss_backward", "nll_loss2d_backward", "max_pool2d_with_indices_backward", "avg_pool2d_backward"}


def distinct_bytes(tensor: Tensor) -> int:
    """An expanded axis counts once."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    sizes = (estimate(size) if estimate(stride) else min(estimate(size), 1) for size, stride in axes)
    return int(math.prod(sizes) * tensor.dtype.itemsize)


def _whole(values: Any) -> Moved:
    tensors = {id(each): each for each in tree_leaves(values) if isinstance(each, Tensor)}
    return [(each, distinct_bytes(each)) for each in tensors.values()]


def arguments_of(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that were given, by name."""
    return dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | dict(kwargs)


def traffic_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> tuple[Moved, Moved]:
    """Each tensor that the call reads, with how many bytes of it, and the same for those that it writes."""
    if not isinstance(op, torch._ops.OpOverload):
        return _whole([args, kwargs]), _whole(result)
    name, given = op._opname.removesuffix("_"), arguments_of(op, args, kwargs)
    changed = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    written = _whole([result, [given.get(each) for each in changed]])
    first, others = _whole(args[:1]), _whole([args[1:], [each for key, each in kwargs.items() if key != "out"]])
    if name in _OVERWRITES or name.endswith("_like") or name.startswith("new_"):
        return others, written
    if name in _SPREADS:
        return first + others[1:], written
    if name in _GATHERS:
        return [(each, min(size, sum(size for _, size in written))) for each, size in first] + others, written
    if name in _SCATTERS and changed and others:
        return others, [(each, min(size, others[-1][1])) for each, size in written]
    return first + [each for each in others if not any(each[0] is tensor for tensor, _ in first[:1])], written
