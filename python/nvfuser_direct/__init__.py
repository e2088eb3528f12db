"""nvFuser's newer Python interface, whose values are the IR's own. It shares its compiler and caches with `nvfuser`."""

from nvfuser import DataType, ParallelType, __version__, compute_tensor_descriptor, stats, version
from nvfuser._C import (
    BroadcastOp,
    CacheOp,
    CircularBufferOptions,
    ClusterDims,
    CompileParams,
    Expr,
    GemmTile,
    HeuristicParams,
    IdMappingMode,
    IterDomain,
    LaunchParams,
    LoadStoreOpType,
    MatmulParams,
    MatMulTileOptions,
    MemoryType,
    Merge,
    MmaMacro,
    MmaMacroEncode,
    PointwiseParams,
    ReductionParams,
    ReshapeOp,
    SchedulerType,
    Split,
    SqueezeOp,
    Statement,
    SupportedVectorization,
    TensorDomain,
    TensorView,
    Val,
)
from nvfuser._define.fusion import Fusion, FusionGuard
from nvfuser._frontend.caches import LRUCache
from nvfuser._frontend.executor_cache import FusionExecutorCache
from nvfuser._reference.validation import get_val_tolerances, validate_with_auto_inferred_outputs
from nvfuser._runtime.profiles import FusionProfile, KernelProfile
from nvfuser._runtime.profiling import PythonProfiler, get_fusion_profile, reset_profiler
from nvfuser._upstream.enums import (
    CommunicatorBackend,
    MatmulBufferingLoopLevel,
    MatmulCircularBufferingStrategy,
    MatmulTileRasterizationOrder,
    MatmulTilingStrategy,
    MmaMacroArch,
)

from . import (
    _equality,
    benchmark_utils,
    idm,
    multidevice,
    nvf_cutlass,
    nvfuser_direct_version,
    ops,
    pytorch_utils,
    schedule,
)
from ._definition import FusionDefinition, define_scalar, define_tensor, translate_fusion
from ._kernel_executor import KernelExecutor
from ._lru_fusion_cache import LruFusionCache
from .multidevice import execute_with_dtensors

__all__ = [
    "BroadcastOp",
    "CacheOp",
    "CircularBufferOptions",
    "ClusterDims",
    "CommunicatorBackend",
    "CompileParams",
    "DataType",
    "Expr",
    "Fusion",
    "FusionDefinition",
    "FusionExecutorCache",
    "FusionGuard",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "IdMappingMode",
    "IterDomain",
    "KernelExecutor",
    "KernelProfile",
    "LRUCache",
    "LaunchParams",
    "LoadStoreOpType",
    "LruFusionCache",
    "MatMulTileOptions",
    "MatmulBufferingLoopLevel",
    "MatmulCircularBufferingStrategy",
    "MatmulParams",
    "MatmulTileRasterizationOrder",
    "MatmulTilingStrategy",
    "MemoryType",
    "Merge",
    "MmaMacro",
    "MmaMacroArch",
    "MmaMacroEncode",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "ReshapeOp",
    "SchedulerType",
    "Split",
    "SqueezeOp",
    "Statement",
    "SupportedVectorization",
    "TensorDomain",
    "TensorView",
    "Val",
    "__version__",
    "benchmark_utils",
    "compute_tensor_descriptor",
    "define_scalar",
    "define_tensor",
    "execute_with_dtensors",
    "get_fusion_profile",
    "get_val_tolerances",
    "idm",
    "multidevice",
    "nvf_cutlass",
    "nvfuser_direct_version",
    "ops",
    "pytorch_utils",
    "reset_profiler",
    "schedule",
    "stats",
    "translate_fusion",
    "validate_with_auto_inferred_outputs",
    "version",
]

# Last, since it takes the names above.
from . import _C_DIRECT as _C_DIRECT

_equality.install()
