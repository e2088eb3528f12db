"""Checks that the ranks of a mesh have the same signature, before any of them sends data for it.

They meet in the process group's store, and not in a collective: a rank whose plan is cached does not come, and a
collective of ours would then pair with its first one. So a rank that comes alone sends nothing, and gives up.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch.distributed as dist

from .._support.bounded import remember
from .._support.meshes import Communicator, DeviceMesh

_SIGNATURES_KEPT = 65536


@dataclass
class _Meetings:
    """The same on every rank of a mesh, whatever each one's cache of plans has forgotten."""

    count: int = 0
    agreed: dict[bytes, bool] = field(default_factory=dict)


# For each default group, so that one which is made anew starts afresh.
_meetings: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, _Meetings]] = weakref.WeakKeyDictionary()


def _exchanged(text: str, mesh: DeviceMesh, number: int) -> list[str]:
    """That of each rank. The keys are deleted, since a later process group may have the same store."""
    store, own = dist.group.WORLD.get_group_store(), dist.get_rank()  # type: ignore[union-attr]
    prefix = f"nvfuser/{hashlib.sha256(repr(mesh).encode()).hexdigest()[:16]}/{number}"
    keys = [f"{prefix}/{rank}" for rank in mesh._ranks]
    store.set(f"{prefix}/{own}", text)
    try:
        store.wait(keys)
    except RuntimeError as error:
        absent = [rank for rank, key in zip(mesh._ranks, keys, strict=True) if not store.check([key])]
        store.delete_key(f"{prefix}/{own}")
        raise RuntimeError(
            f"this rank's inputs are new to the fusion, but ranks {absent} did not bring new ones within the process "
            "group's timeout. Every rank must call it, and with the same sizes, dtypes and scalars that decide shapes"
        ) from error
    texts = [each.decode() for each in store.multi_get(keys)]
    # The first rank may host the store, so it is the last to leave.
    receipts = [f"{key}/read" for key in keys]
    store.set(f"{prefix}/{own}/read", "")
    if own == min(mesh._ranks):
        store.wait(receipts)
        for key in keys + receipts:
            store.delete_key(key)
    return texts


def require_agreement(mesh: DeviceMesh, outline: str, inputs: Sequence[str]) -> None:
    """`inputs` describes each one. The ranks meet the first time that a fusion of this outline gets such inputs."""
    world = Communicator.instance()
    # Torch's fake group stands in for ranks that do not exist.
    if mesh.size == 1 or world.size() == 1 or world.rank() not in mesh._ranks or dist.get_backend() == "fake":
        return
    meetings = _meetings.setdefault(dist.group.WORLD, {}).setdefault(mesh, _Meetings())
    text = "\n".join(inputs)
    key = hashlib.sha256((outline + text).encode()).digest()
    if key in meetings.agreed:
        return
    first, *others = (each.splitlines() for each in _exchanged(text, mesh, meetings.count))
    meetings.count += 1
    for rank, other in zip(mesh._ranks[1:], others, strict=True):
        for position, (ours, theirs) in enumerate(zip([*first, "nothing"], [*other, "nothing"], strict=False)):
            if ours != theirs:
                raise RuntimeError(
                    f"the ranks disagree on input {position}: rank {mesh._ranks[0]} has {ours}, but rank {rank} has "
                    f"{theirs}"
                )
    remember(meetings.agreed, key, True, _SIGNATURES_KEPT)
