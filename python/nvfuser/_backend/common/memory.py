"""What a trace assumes about where its inputs lie, beyond their sizes and strides."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor


def addresses_storage(function: Any) -> bool:
    """Whether a trace of this call holds the storage offset of its operand.

    A custom op that writes to a view is traced as one that writes to the base, at the view's place in the storage.
    """
    if str(getattr(function, "__name__", function)).startswith(("as_strided", "storage_offset")):
        return True
    return any(op.namespace != "aten" and op._schema.is_mutable for op in overloads(function))


def overloads(function: Any) -> list[torch._ops.OpOverload]:
    function = getattr(function, "_opoverload", function) if callable(function) else None
    if isinstance(function, torch._ops.OpOverloadPacket):
        return [getattr(function, name) for name in function.overloads()]  # type: ignore[no-untyped-call]
    return [function] if isinstance(function, torch._ops.OpOverload) else []


def offsets(tensors: Sequence[Tensor]) -> tuple[int, ...]:
    return tuple([int(tensor.storage_offset()) for tensor in tensors])


def span(tensor: Tensor) -> tuple[int, int]:
    """The offsets in its storage of a tensor's first byte, and of the one after its last."""
    start = int(tensor.storage_offset())
    last = sum([(size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)])
    return start * tensor.itemsize, (start + last + 1) * tensor.itemsize


def _place(tensor: Tensor) -> Hashable:
    base = tensor._base
    whole = tensor.untyped_storage().nbytes() if base is None else (base.shape, base.stride(), base.storage_offset())
    return tensor.storage_offset(), whole


def overlaps(tensors: Sequence[Tensor], written: Collection[int] | None = None) -> Hashable:
    """Where the tensors lie in each storage in which some overlap, if one of `written` is there.

    A trace takes those as views of their common base, at the offsets that it saw.
    """
    storages = list(map(torch._C._storage_id, tensors))  # type: ignore[attr-defined]
    if len(set(storages)) == len(storages):
        return ()
    groups = defaultdict(list)
    for place, storage in enumerate(storages):
        groups[storage].append(place)
    found = []
    for group in groups.values():
        if len(group) > 1 and (written is None or any(place in written for place in group)):
            spans = sorted([span(tensors[place]) for place in group])
            if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
                found.append(tuple([(place, _place(tensors[place])) for place in group]))
    return tuple(found)
