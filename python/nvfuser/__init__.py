"""A fusion compiler for NVIDIA GPUs: describe tensor maths, and run it as generated CUDA kernels."""

from . import _C, _nvrtc, nvfuser_version, pytorch_utils
from ._C import DataType, ParallelType, stats
from ._caches import (
    FusionCache,
    disable_automatic_serialization,
    enable_automatic_serialization,
    logger,
    serialize,
)
from ._handles import Scalar, Tensor, Vector
from ._layout import compute_contiguity, compute_tensor_descriptor
from ._legacy import FusionDefinition, clone
from .nvfuser_version import __version__, version

__all__ = [
    "DataType",
    "FusionCache",
    "FusionDefinition",
    "ParallelType",
    "Scalar",
    "Tensor",
    "Vector",
    "__version__",
    "clone",
    "compute_contiguity",
    "compute_tensor_descriptor",
    "disable_automatic_serialization",
    "enable_automatic_serialization",
    "logger",
    "nvfuser_version",
    "pytorch_utils",
    "serialize",
    "stats",
    "version",
]

# Upstream implements these natively, and programs import them from there.
vars(_C).update(
    {
        each.__name__: each
        for each in (FusionCache, Scalar, Tensor, Vector, compute_contiguity, compute_tensor_descriptor)
    }
)
_nvrtc.register_candidates()
