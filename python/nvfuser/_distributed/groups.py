"""The process groups along each dimension of a mesh."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import torch.distributed as dist

from .._support.meshes import Communicator, DeviceMesh

_Place: TypeAlias = tuple[tuple[int, ...] | None, Callable[[int], Any]]

# For each default group, so that one which is made anew starts afresh. They live as long as torch keeps the groups.
_groups: weakref.WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = weakref.WeakKeyDictionary()
_places: weakref.WeakKeyDictionary[Any, dict[DeviceMesh, _Place]] = weakref.WeakKeyDictionary()


def require_ascending(mesh: DeviceMesh) -> None:
    """A process group numbers its members in that order, whatever their places in the mesh."""
    if any(row != sorted(row) for dim in range(len(mesh.shape)) for row in mesh._rows(dim)):
        raise RuntimeError(f"the ranks must ascend along each dimension of a mesh, but got {mesh}")


def _join(mesh: DeviceMesh, rank: int, size: int, groups: dict[tuple[int, ...], Any]) -> _Place:
    if max(mesh._ranks) >= size:
        raise RuntimeError(f"{mesh} has rank {max(mesh._ranks)}, but torch.distributed's last is {size - 1}")
    own = {}
    for dim in range(len(mesh.shape)):
        for row in map(tuple, mesh._rows(dim)):
            if 1 < len(row) < size and row not in groups:
                groups[row] = dist.new_group(list(row))
            if rank in row:
                own[dim] = groups.get(row)
    return mesh._coordinate(rank), own.__getitem__


def place_in(mesh: DeviceMesh) -> _Place:
    """This rank's coordinate, if it is in the mesh, and its group on each dimension, where None is the default one.

    Every rank must call it, since all take part in making a group.
    """
    world = Communicator.instance()
    if world.size() == 1:
        return _join(mesh, 0, 1, {})
    places = _places.setdefault(dist.group.WORLD, {})
    if mesh not in places:
        places[mesh] = _join(mesh, world.rank(), world.size(), _groups.setdefault(dist.group.WORLD, {}))
    return places[mesh]
