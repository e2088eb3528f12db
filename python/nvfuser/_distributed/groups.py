"""The process groups along each dimension of a mesh."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from .._meshes import Communicator, DeviceMesh

# For each default group, so that one which is made anew starts afresh.
_made: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()


def require_ascending(mesh: DeviceMesh) -> None:
    """A process group numbers its members in that order, whatever their places in the mesh."""
    if any(row != sorted(row) for dim in range(len(mesh.shape)) for row in mesh._rows(dim)):
        raise RuntimeError(f"the ranks must ascend along each dimension of a mesh, but got {mesh}")


def groups_of(mesh: DeviceMesh) -> tuple[tuple[int, ...] | None, Callable[[int], Any]]:
    """This rank's coordinate, if it is in the mesh, and its group on each dimension. Every rank must call it."""
    world = Communicator.instance()
    rank, size = world.rank(), world.size()
    if max(mesh._ranks) >= size:
        raise RuntimeError(
            f"{mesh} has rank {max(mesh._ranks)}, but torch.distributed has {size} rank{'s' * (size > 1)}"
        )
    if not dist.is_initialized():
        return mesh._coordinate(rank), lambda dim: None
    made = _made.setdefault(dist.group.WORLD, {})
    own = {}
    for dim in range(len(mesh.shape)):
        for row in mesh._rows(dim):
            if len(row) < size and tuple(row) not in made:
                made[tuple(row)] = dist.new_group(row)
            if rank in row:
                own[dim] = made.get(tuple(row), dist.group.WORLD)
    return mesh._coordinate(rank), own.__getitem__
