"""The ranks that a fusion runs on, and how its results lie over them. The processes are torch.distributed's."""

from __future__ import annotations

import math
import operator
import os
from collections.abc import Sequence

import torch
import torch.distributed as dist

from .._C import ParallelType

#: The parallel type of each dimension of a mesh, from the last to the first.
MESH_TYPES = (ParallelType.mesh_x, ParallelType.mesh_y, ParallelType.mesh_z)


class Communicator:
    """Torch's default process group. Without one, this process is rank 0 of 1."""

    @staticmethod
    def instance() -> Communicator:
        """Under `torchrun`, it selects this rank's GPU and starts the default group, unless there is one."""
        if not _has_group() and dist.is_available() and "RANK" in os.environ and "WORLD_SIZE" in os.environ:
            if torch.cuda.is_available():
                torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
            dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo")
        if not _has_group() and os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1":
            raise RuntimeError("Communicator: under mpirun, call torch.distributed.init_process_group first")
        return _COMMUNICATOR

    def size(self) -> int:
        return dist.get_world_size() if _has_group() else 1

    def rank(self) -> int:
        return dist.get_rank() if _has_group() else 0

    def local_size(self) -> int:
        """The ranks on this machine, as the launcher says; if it does not, all of them."""
        return int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE") or self.size())

    def local_rank(self) -> int:
        return int(os.environ.get("LOCAL_RANK") or os.environ.get("OMPI_COMM_WORLD_LOCAL_RANK") or self.rank())

    def barrier(self) -> None:
        if _has_group():
            dist.barrier()


_COMMUNICATOR = Communicator()


def _has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


class DeviceMesh:
    """Ranks, as a list, nested lists or a tensor. `mesh_x` is the last dimension, and `mesh_y` the one before."""

    def __init__(self, devices: Sequence[object] | torch.Tensor) -> None:
        try:
            ranks = torch.as_tensor(devices, device="cpu")
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(f"DeviceMesh: expected a list or a tensor of ranks, but got {devices!r:.80}") from error
        self._shape: tuple[int, ...] = tuple(ranks.shape)
        self._ranks: tuple[int, ...] = tuple(ranks.flatten().tolist())
        if not ranks.ndim or not self._ranks or any(type(each) is not int or each < 0 for each in self._ranks):
            raise RuntimeError(f"DeviceMesh: expected one or more ranks, which count from 0, but got {ranks.tolist()}")
        if len(set(self._ranks)) < len(self._ranks):
            raise RuntimeError(f"DeviceMesh: a rank is given twice in {ranks.tolist()}")

    @property
    def size(self) -> int:
        return len(self._ranks)

    @property
    def shape(self) -> list[int]:
        return list(self._shape)

    def shard_tensor(self, tensor: torch.Tensor, axis: int, device_id: int | None = None) -> torch.Tensor:
        """A dense copy of what a rank, by default this one, holds of `tensor` if this axis is bound to `mesh_x`."""
        axes = [None] * (len(self._shape) - 1) + [axis]
        return self._part_of(tensor, axes, Communicator.instance().rank() if device_id is None else device_id)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceMesh):
            return NotImplemented
        return self._shape == other._shape and self._ranks == other._ranks

    def __hash__(self) -> int:
        return hash((self._shape, self._ranks))

    def __repr__(self) -> str:
        return f"DeviceMesh({self._as_tensor().tolist()})"

    def _as_tensor(self) -> torch.Tensor:
        return torch.tensor(self._ranks, device="cpu").view(self._shape)

    def _dim_of(self, parallel_type: ParallelType) -> int:
        if parallel_type not in MESH_TYPES[: len(self._shape)]:
            raise RuntimeError(f"{self} has no dimension for {parallel_type}")
        return len(self._shape) - 1 - MESH_TYPES.index(parallel_type)

    def _coordinate(self, rank: int) -> tuple[int, ...] | None:
        if rank not in self._ranks:
            return None
        position = self._ranks.index(rank)
        return tuple(position // math.prod(self._shape[dim + 1 :]) % size for dim, size in enumerate(self._shape))

    def _rows(self, dim: int) -> list[list[int]]:
        """The sets of ranks that differ only along this dimension."""
        return self._as_tensor().movedim(dim, -1).reshape(-1, self._shape[dim]).tolist()

    def _part_of(self, tensor: torch.Tensor, axes: Sequence[int | None], rank: int) -> torch.Tensor:
        """A rank's shard of `tensor`.

        `axes` has the axis that each dimension of the mesh shards. For a rank outside the mesh, those axes are empty.
        """
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"shard_tensor: expected a torch tensor, but got {type(tensor).__name__}")
        coordinate = self._coordinate(operator.index(rank)) or self._shape
        for axis, size, place in zip(axes, self._shape, coordinate, strict=True):
            if axis is not None:
                if not -tensor.ndim <= axis < tensor.ndim:
                    raise RuntimeError(f"shard_tensor: axis {axis} is out of range for a tensor of rank {tensor.ndim}")
                parts = tensor.chunk(size, axis)
                tensor = parts[place] if place < len(parts) else tensor.narrow(axis, 0, 0)
        return tensor.clone(memory_format=torch.contiguous_format)


class Sharding:
    """How a result lies over a mesh."""

    def __init__(self, mesh: DeviceMesh, axes: Sequence[int]) -> None:
        self.mesh = mesh
        self._axes = axes

    def axis_sharded_on(self, parallel_type: ParallelType) -> int:
        """The axis that this dimension of the mesh shards, or -1 if the tensor is replicated along it."""
        if parallel_type not in MESH_TYPES:
            raise RuntimeError(f"axis_sharded_on: expected mesh_x, mesh_y or mesh_z, but got {parallel_type}")
        return (*self._axes[::-1], -1, -1)[MESH_TYPES.index(parallel_type)]


class DistributedTensor(Sharding):
    """This rank's part of a result, which is `local`, and how the whole lies over a mesh."""

    def __init__(self, local: torch.Tensor, sharding: Sharding) -> None:
        super().__init__(sharding.mesh, sharding._axes)
        self.local = local
