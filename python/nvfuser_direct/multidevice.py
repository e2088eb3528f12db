"""Running a fusion on the shards of tensors, over the ranks of torch.distributed."""

from __future__ import annotations

import typing as _typing

from nvfuser import _C
from nvfuser._define import fusion as _fusion
from nvfuser._frontend import definition as _definition
from nvfuser._frontend import executor_cache as _executor_cache
from nvfuser._support.meshes import Communicator, DeviceMesh, Sharding
from nvfuser._upstream import enums as _enums

if _typing.TYPE_CHECKING:
    from collections.abc import Sequence

    import torch
    from torch.distributed.tensor import DTensor

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "execute_with_dtensors",
    "shard_tensor",
]


def execute_with_dtensors(fd: _definition.Definition, in_dtensors: Sequence[_typing.Any]) -> list[DTensor]:
    """Run a definition of whole tensors on each rank's shards. Every rank of their mesh must call it.

    The inputs are DTensors on one mesh, numbers and tensors of rank 0. The outputs are sharded or replicated.
    """
    if not isinstance(fd, _definition.Definition):
        raise TypeError(f"execute_with_dtensors: expected a FusionDefinition, but got {type(fd).__name__}")
    if hasattr(fd, "schedule"):
        raise RuntimeError("execute_with_dtensors: a definition with a schedule() cannot run on shards")
    from nvfuser._distributed import dtensors  # late, since it imports much of torch

    executor = fd._runner_for_shards()
    return dtensors.execute(executor, executor._sharded, in_dtensors)


def shard_tensor(tensor: torch.Tensor, tv: _C.TensorView) -> torch.Tensor:
    """A dense copy of what this rank holds of `tensor`, if that is sharded as `tv` has been."""
    from nvfuser._distributed.pins import layout_of

    if not isinstance(tv, _C.TensorView):
        raise TypeError(f"shard_tensor: tv must be a TensorView, but got {type(tv).__name__}")
    mesh = _typing.cast(_fusion.Fusion, tv._fusion())._meshes.get(tv.name())
    if mesh is None:
        raise RuntimeError(f"shard_tensor: {tv} has no mesh; call its set_device_mesh first")
    if (rank := getattr(tensor, "ndim", tv.ndim)) != tv.ndim:
        raise RuntimeError(f"shard_tensor: expected a tensor of rank {tv.ndim}, but got rank {rank}")
    axes = [getattr(each, "axis", None) for each in layout_of(tv, mesh)]
    return mesh._part_of(tensor, axes, Communicator.instance().rank())


class MultiDeviceExecutorParams:
    """`nccl` stands for the backend of torch's process group, and is the only one.

    The other fields tune upstream's overlap of collectives with streams, and have no effect.
    """

    __slots__ = (
        "backend_type",
        "inter_stream_synchronization",
        "number_of_streams",
        "offset_stream_indexing_by_rank",
        "use_allocation_cache",
    )

    def __init__(self) -> None:
        self.backend_type = _enums.CommunicatorBackend.nccl
        self.number_of_streams = 4
        self.use_allocation_cache = False
        self.offset_stream_indexing_by_rank = False
        self.inter_stream_synchronization = False


class MultiDeviceExecutor:
    """Runs a copy of a fusion whose tensors have a mesh, as `FusionDefinition.execute` does."""

    def __init__(self, fusion: _fusion.Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        if not isinstance(params, MultiDeviceExecutorParams | None):
            raise TypeError(f"MultiDeviceExecutor: params must be MultiDeviceExecutorParams, but got {params!r:.80}")
        if params is not None and params.backend_type != _enums.CommunicatorBackend.nccl:
            raise NotImplementedError(
                f"MultiDeviceExecutor: {params.backend_type} is not available; collectives are torch.distributed's"
            )
        self._executor = _executor_cache.FusionExecutorCache(fusion)

    def run(self, args: Sequence[_typing.Any]) -> list[torch.Tensor]:
        """Takes and returns this rank's shards."""
        return self._executor.execute(args)
