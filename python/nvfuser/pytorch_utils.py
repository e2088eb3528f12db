"""Data types and device properties, from torch's terms to ours."""

from __future__ import annotations

import functools
import gc
import unittest
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ._C import DataType
from ._support import dtypes as _dtypes

__all__ = [
    "DEVICE_PROPERTIES",
    "get_device_properties",
    "python_scalar_to_nvfuser_dtype",
    "retry_on_oom_or_skip_test",
    "torch_dtype_to_nvfuser_dtype",
]

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

#: `get_device_properties()`, or None without a GPU. It is read at first use, so that importing does not start CUDA.
DEVICE_PROPERTIES: dict[str, Any] | None


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    """The DataType of a torch dtype, or of bool, int, float or complex. KeyError if there is none."""
    return _dtypes.FROM_TORCH[dtype] if isinstance(dtype, torch.dtype) else _dtypes.NUMBER_TYPES[dtype]


def python_scalar_to_nvfuser_dtype(a: complex) -> DataType:
    """The DataType of a Python number."""
    return _dtypes.NUMBER_TYPES[type(a)]


def get_device_properties() -> dict[str, Any]:
    """The limits of the current GPU."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return {
        "gpu_name": gpu.name,
        "gpu_compute_capability_major": gpu.major,
        "gpu_compute_capability_minor": gpu.minor,
        "gpu_gmem_bytes": gpu.total_memory,
        "gpu_sm_count": gpu.multi_processor_count,
        # Every CUDA GPU has these two limits, and torch does not report them in every version.
        "gpu_max_threads_per_block": 1024,
        "gpu_regs_per_block": 65536,
        "gpu_smem_bytes_per_block": gpu.shared_memory_per_block,
        "gpu_clock_rate_khz": gpu.clock_rate,
        "gpu_l2_bytes": gpu.L2_cache_size,
        "gpu_mem_clock_khz": gpu.memory_clock_rate,
        "gpu_mem_bus_width": gpu.memory_bus_width,
        "gpu_max_threads_per_sm": gpu.max_threads_per_multi_processor,
        # Two transfers in each clock cycle.
        "gpu_peak_bandwidth_gbps": 2 * gpu.memory_clock_rate * 1e3 * gpu.memory_bus_width / 8 / 1e9,
    }


def retry_on_oom_or_skip_test(test: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a test again with torch's cache emptied if it runs out of GPU memory, and skip it if it does so twice."""

    @functools.wraps(test)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        for _ in range(2):
            try:
                return test(*args, **kwargs)
            except torch.OutOfMemoryError as error:
                reason = str(error)
            gc.collect()
            torch.cuda.empty_cache()
        raise unittest.SkipTest(f"out of GPU memory: {reason}")

    return run


def __getattr__(name: str) -> Any:
    if name != "DEVICE_PROPERTIES":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, get_device_properties() if torch.cuda.is_available() else None)
