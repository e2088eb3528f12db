"""The settings of torch on which a trace depends, for torch.compile and for `fuse` alike.

Two kinds are left out. Torch's cache key has the config of AOTAutograd and the hooks on saved tensors that it inlines,
and neither changes a result. Flags that a torch call reads as it runs, such as `cudnn.benchmark`, leave no mark.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import torch
import torch._functorch.config
from torch.utils import _device

_AUTOCAST_DEVICES = "cuda", "cpu"

# They choose which ops autograd records for attention, batch norm, recurrent layers and the like. Some are newer than
# torch 2.10.
_FLAGS = """
    flash_sdp_enabled mem_efficient_sdp_enabled math_sdp_enabled cudnn_sdp_enabled overrideable_sdp_enabled
    fa3_sdp_enabled fa4_sdp_enabled math_sdp_allow_fp16_bf16_reduction
    cudnn_enabled cudnn_deterministic mkldnn_enabled
    deterministic_algorithms deterministic_algorithms_warn_only deterministic_fill_uninitialized_memory
"""


def autocast() -> Hashable:
    return tuple([torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in _AUTOCAST_DEVICES])


def _default_device() -> torch.device | None:
    return _device.CURRENT_DEVICE


def current_gpu() -> int:
    """The GPU that "cuda" means. Asking must not start CUDA, and until that starts it is the first."""
    cuda: Any = torch.cuda
    return torch._C._cuda_getDevice() if cuda._initialized else 0


MATMUL_PRECISION = partial(torch._C._get_fp32_precision_getter, "cuda", "matmul")
_TF32 = MATMUL_PRECISION, partial(torch._C._get_fp32_precision_getter, "cuda", "conv")

_SET_BY_USERS: list[Callable[[], Any]] = [
    torch.is_grad_enabled,
    torch.is_inference_mode_enabled,
    torch.get_default_dtype,
    _default_device,
    current_gpu,
    torch.is_autocast_cache_enabled,
    *(partial(torch.is_autocast_enabled, each) for each in _AUTOCAST_DEVICES),
    # Even while it is off, since an autocast block that names no dtype takes this one.
    *(partial(torch.get_autocast_dtype, each) for each in _AUTOCAST_DEVICES),
    *(getattr(torch._C, f"_get_{flag}") for flag in _FLAGS.split() if hasattr(torch._C, f"_get_{flag}")),
    *_TF32,  # for our padding of matrices and our layout of images
]
#: A function for each setting, which returns its value.
GETTERS = [*_SET_BY_USERS, torch._C._get_sdp_priority_order]

#: Only a trace with a backward graph depends on this. `getattr` would first fail to find it, which takes microseconds.
MEMORY_BUDGET = partial(torch._functorch.config.__getattr__, "activation_memory_budget")


def settings() -> list[Any]:
    return [getter() for getter in GETTERS]


def users_settings() -> list[Any]:
    """The settings, except for the order of attention's backends.

    Torch itself changes that at its first attention on some GPUs.
    """
    return [getter() for getter in _SET_BY_USERS]


def precision() -> list[Any]:
    """What matrix products and convolutions read as they run."""
    return [
        *(getter() for getter in _TF32),
        torch._C._get_cublas_allow_fp16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_bf16_reduced_precision_reduction(),
        torch._C._get_cublas_allow_fp16_accumulation(),
    ]
