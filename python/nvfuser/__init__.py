"""A fusion compiler for NVIDIA GPUs: describe tensor maths, and run it as generated CUDA kernels."""

import os as _os
import sys as _sys

# Torch comes first: conda's needs its own libstdc++, and _C would load the system's.
import torch as _torch  # noqa: F401

from . import _C, nvfuser_version, pytorch_utils, utils
from ._backend.common.report import report
from ._backend.fuse.decorator import fuse
from ._C import (
    CircularBufferOptions,
    ClusterDims,
    CompileParams,
    DataType,
    GemmTile,
    HeuristicParams,
    LaunchParams,
    MatmulParams,
    MatMulTileOptions,
    MissingKernelError,
    MmaMacro,
    MmaMacroEncode,
    ParallelType,
    PointwiseParams,
    ReductionParams,
    SupportedVectorization,
    stats,
)
from ._define import steps as _steps
from ._frontend.caches import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    serialize,
)
from ._frontend.fusion_definition import FusionDefinition, clone
from ._frontend.handles import Scalar, Tensor, Vector
from ._frontend.sched import SchedulerHyperParameters
from ._messages import logger
from ._profile.entry import profile
from ._profile.result import StepProfile
from ._runtime import kernel_packs as _kernel_packs
from ._runtime import profiling as _profiling
from ._runtime import torch_artifacts as _torch_artifacts
from ._runtime.kernel_packs import load_kernels, save_kernels
from ._runtime.profiles import FusionProfile, KernelProfile
from ._runtime.profiling import PythonProfiler
from ._support.layout import compute_contiguity, compute_tensor_descriptor
from ._support.meshes import Communicator, DeviceMesh, DistributedTensor
from ._upstream import native_names as _native_names
from ._upstream import numbering as _numbering
from ._upstream import options as _options
from ._upstream.enums import (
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
from .nvfuser_version import __version__, version

__all__ = [
    "CacheOp",
    "CircularBufferOptions",
    "ClusterDims",
    "Communicator",
    "CompileParams",
    "DataType",
    "DeviceMesh",
    "DistributedTensor",
    "FusionCache",
    "FusionDefinition",
    "FusionProfile",
    "GemmTile",
    "HeuristicParams",
    "KernelProfile",
    "LaunchParams",
    "LoadStoreOpType",
    "MatMulTileOptions",
    "MatmulBufferingLoopLevel",
    "MatmulCircularBufferingStrategy",
    "MatmulParams",
    "MatmulTileRasterizationOrder",
    "MatmulTilingStrategy",
    "MemoryType",
    "MissingKernelError",
    "MmaMacro",
    "MmaMacroArch",
    "MmaMacroEncode",
    "ParallelType",
    "PointwiseParams",
    "PythonProfiler",
    "ReductionParams",
    "Scalar",
    "SchedulerHyperParameters",
    "SchedulerType",
    "StepProfile",
    "SupportedVectorization",
    "Tensor",
    "Vector",
    "__version__",
    "clone",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "fuse",
    "load_kernels",
    "logger",
    "nvfuser_version",
    "profile",
    "pytorch_utils",
    "report",
    "save_kernels",
    "serialize",
    "stats",
    "utils",
    "version",
]

_C.set_package_folders([_os.fsencode(folder) for folder in _sys.path if isinstance(folder, str | _os.PathLike)])
_native_names.install({name: globals()[name] for name in __all__})
_numbering.install()
_steps.install()
_options.warn_of_unknown_names()
_torch_artifacts.install()
_kernel_packs.load_as_the_environment_asks()
_profiling.watch_as_the_environment_asks()
