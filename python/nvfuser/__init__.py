"""A fusion compiler for NVIDIA GPUs: describe tensor maths, and run it as generated CUDA kernels."""

from . import _nvrtc
from ._C import DataType, stats
from ._definition import FusionDefinition
from ._handles import Scalar, Tensor, Vector
from ._layout import compute_tensor_descriptor

__all__ = ["DataType", "FusionDefinition", "Scalar", "Tensor", "Vector", "compute_tensor_descriptor", "stats"]

_nvrtc.register_candidates()
