"""Writes at the places that a mask picks, as a choice for each element, which needs no list of those places."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import _disable_current_modes

from ..common.tensors import is_always

aten = torch.ops.aten


def _index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Any:
    """Only for one mask, and values that are the same at each place. What is malformed is left for torch to refuse."""
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) != 1 or given[0][1].dtype != torch.bool or values.dtype != x.dtype:
        return NotImplemented
    ((first, mask),) = given
    end = first + mask.ndim
    if not mask.ndim or len(indices) - 1 + mask.ndim > x.ndim:
        return NotImplemented
    picked = [*x.shape[:first], 1, *x.shape[end:]]
    if values.ndim > len(picked):
        return NotImplemented
    sizes = [1] * (len(picked) - values.ndim) + list(values.shape)
    pairs = [(a, b) for a, b in zip(sizes, picked, strict=True) if not is_always(a, 1)]
    if not is_always(sizes[first], 1) or not all(
        guard_or_false(a == b) for a, b in (*pairs, *zip(mask.shape, x.shape[first:end], strict=True))
    ):
        return NotImplemented
    for _ in range(x.ndim - end):
        mask = mask.unsqueeze(-1)
    # Indexing has made a number into a tensor on the CPU, which torch would copy at every call.
    literal = getattr(values, "constant", None)
    if literal is not None and not values.ndim and not accumulate:
        with _disable_current_modes():
            number = literal.item()
        return x.masked_fill(mask, number)
    if values.ndim:
        values = values.view([*sizes[:first], *[1] * (end - first), *sizes[first + 1 :]])
    return torch.where(mask, x + values if accumulate else values, x)


def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    """A source that is too short stops the kernel with an index out of range, as eager's device assertion does."""
    if mask.dtype != torch.bool or source.dtype != x.dtype or not guard_or_false(source.numel() > 0):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)  # type: ignore[no-untyped-call]
    is_short = isinstance(x.numel(), int) and x.numel() < 2**31
    flags = mask.reshape(-1)
    places = torch.where(flags, flags.cumsum(0, dtype=torch.int32 if is_short else torch.int64) - 1, 0)
    return torch.where(mask, source.reshape(-1).index_select(0, places).view(x.shape), x)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.index_put.default: _index_put,
    aten.masked_scatter.default: _masked_scatter,
}
