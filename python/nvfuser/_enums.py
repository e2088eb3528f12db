"""The enums of scheduling and of several devices that the core has no use for yet."""

from enum import Enum

# Made by call, since `global` is a keyword.
MemoryType = Enum("MemoryType", "local shared global tensor symmetric")
CacheOp = Enum("CacheOp", "unspecified all_levels streaming global")
LoadStoreOpType = Enum("LoadStoreOpType", "set load_matrix cp_async tma")
SchedulerType = Enum(
    "SchedulerType",
    [
        "none",
        "no_op",
        "pointwise",
        "matmul",
        "reduction",
        "inner_persistent",
        "outer_persistent",
        "inner_outer_persistent",
        "transpose",
        "expr_eval",
        "resize",
    ],
)
CommunicatorBackend = Enum("CommunicatorBackend", "nccl ucc cuda")
