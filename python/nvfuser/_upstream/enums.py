"""The enums that are Python's own, with the members that pybind11 gives all of upstream's."""

from enum import Enum

from .._C import (
    CacheOp,
    LoadStoreOpType,
    MatmulBufferingLoopLevel,
    MatmulCircularBufferingStrategy,
    MatmulTileRasterizationOrder,
    MatmulTilingStrategy,
    MemoryType,
    MmaMacroArch,
    SchedulerType,
)

__all__ = [
    "CacheOp",
    "CommunicatorBackend",
    "LoadStoreOpType",
    "MatmulBufferingLoopLevel",
    "MatmulCircularBufferingStrategy",
    "MatmulTileRasterizationOrder",
    "MatmulTilingStrategy",
    "MemoryType",
    "MmaMacroArch",
    "SchedulerType",
]

CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda", start=0)


def _complete(kind: type[Enum]) -> None:
    entries = {name: (member, None) for name, member in kind.__members__.items()}
    for name, attribute in {"__entries": entries, "__int__": lambda member: member.value}.items():
        setattr(kind, name, attribute)


for _name in __all__:
    _complete(globals()[_name])
