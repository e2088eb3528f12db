"""`scaled_dot_product_attention` on the absent GPU.

Torch's C++ asks the driver before it chooses a kernel, so its rules are repeated here, as they are in torch 2.11. The
choice decides how the result is laid out and how a mask is prepared, and so which kernels of ours surround it.
"""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional

from ... import _C
from .operators import lasting_library

aten = torch.ops.aten

_MATH, _FLASH, _EFFICIENT, _CUDNN, _OVERRIDEABLE = range(5)
_NARROW = torch.float16, torch.bfloat16
_ALIGNMENT = 8
# What a boolean mask's False becomes for cuDNN.
_LEAST_HALF = -65504.0


@dataclass
class _Params:
    """It stands for `torch.backends.cuda.SDPAParams`, which a torch without CUDA lacks."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool

    @property
    def operands(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def trains(self) -> bool:
        return torch.is_grad_enabled() and any(x.requires_grad for x in self.operands)

    def suit_any_kernel(self, dtypes: Any, takes_groups: bool, ignores_unit_width: bool) -> bool:
        query, key, value = self.operands
        if any(x.ndim != 4 or x.dtype != query.dtype for x in self.operands) or query.dtype not in dtypes:
            return False
        if query.shape[2] == 0 or key.shape[2] == 0 or not query.shape[0] == key.shape[0] == value.shape[0]:
            return False
        is_dense = all(x.stride(-1) == 1 for x in self.operands) or (ignores_unit_width and query.shape[-1] == 1)
        if not is_dense or (self.attn_mask is not None and self.attn_mask.stride(-1) != 1):
            return False
        if self.enable_gqa and takes_groups:
            return bool(query.shape[1] % key.shape[1] == 0 and query.shape[1] % value.shape[1] == 0)
        return bool(query.shape[1] == key.shape[1] == value.shape[1])


def _can_use_flash(architecture: int, params: _Params, debug: bool = False) -> bool:
    query, key, value = params.operands
    if not cuda.flash_sdp_enabled() or architecture < 80 or params.attn_mask is not None:  # type: ignore[no-untyped-call]
        return False
    if not params.suit_any_kernel(_NARROW, takes_groups=True, ignores_unit_width=True):
        return False
    width = query.shape[-1]
    if not width == key.shape[-1] == value.shape[-1] or width > 256 or key.shape[1] != value.shape[1]:
        return False
    has_little_shared_memory = architecture in (86, 87, 89, 120, 121)
    if params.trains and has_little_shared_memory and (192 < width <= 224 or (width > 224 and params.dropout > 0)):
        return False
    return not params.is_causal or bool(query.shape[2] == key.shape[2])


def _can_use_efficient(architecture: int, params: _Params, debug: bool = False) -> bool:
    query, key, value = params.operands
    dtypes = (*_NARROW, torch.float32) if architecture >= 80 else (torch.float16, torch.float32)
    if not cuda.mem_efficient_sdp_enabled() or not params.suit_any_kernel(dtypes, False, False):  # type: ignore[no-untyped-call]
        return False
    step = _ALIGNMENT if query.dtype in _NARROW else 4 if architecture >= 80 else 1
    return bool(query.shape[-1] == key.shape[-1]) and all(x.shape[-1] % step == 0 for x in (query, value))


def _suits_cudnn(mask: Tensor, query: Tensor, key: Tensor) -> bool:
    whole = (*query.shape[:3], key.shape[2])
    if mask.requires_grad or mask.ndim not in (2, 4):
        return False
    return all(size == full or size == 1 for size, full in zip(mask.shape, whole[-mask.ndim :], strict=True))


def _can_use_cudnn(architecture: int, params: _Params, debug: bool = False) -> bool:
    query, key, value = params.operands
    if not cuda.cudnn_sdp_enabled() or architecture < 80 or not params.suit_any_kernel(_NARROW, True, True):  # type: ignore[no-untyped-call]
        return False
    if torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled():
        return False
    if params.attn_mask is not None and not _suits_cudnn(params.attn_mask, query, key):
        return False
    is_latent = architecture // 10 == 10 and (query.shape[-1], value.shape[-1]) == (192, 128)
    widest = 256 if architecture == 90 or is_latent else 128
    if any(x.shape[-1] > widest or x.shape[-1] % _ALIGNMENT != 0 for x in (query, value)):
        return False
    return bool(key.shape[2] != 1) and not (params.dropout and query.shape[2] == 1)


@functools.cache
def _prefer_cudnn(architecture: int) -> None:
    """Torch does this at its first attention."""
    if architecture // 10 in (9, 10) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        torch._C._set_sdp_priority_order([_CUDNN, _FLASH, _EFFICIENT, _MATH, _OVERRIDEABLE])


def _choose(architecture: int, params: _Params) -> int:
    _prefer_cudnn(architecture)
    tests = {_FLASH: _can_use_flash, _EFFICIENT: _can_use_efficient, _CUDNN: _can_use_cudnn}
    for kernel in torch._C._get_sdp_priority_order():
        if tests[kernel](architecture, params) if kernel in tests else kernel == _MATH and cuda.math_sdp_enabled():  # type: ignore[no-untyped-call]
            return kernel
    raise RuntimeError("No available kernel. Aborting execution.")


def _as_bias(mask: Tensor | None, dtype: torch.dtype, hidden: float) -> Tensor | None:
    if mask is None or mask.dtype != torch.bool:
        return mask
    return torch.where(mask, 0.0, torch.scalar_tensor(hidden, dtype=dtype, device=mask.device))


def _with_aligned_rows(bias: Tensor) -> Tensor:
    if all(stride % _ALIGNMENT == 0 for stride in bias.stride()[:-1]) and bias.stride(-1) == 1:
        return bias
    width = bias.shape[-1]
    return functional.pad(bias, [0, _ALIGNMENT - width % _ALIGNMENT]).narrow(-1, 0, width)


def _attend(
    architecture: int,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    params = _Params(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    kernel, operands = _choose(architecture, params), params.operands
    bias = _as_bias(attn_mask, query.dtype, _LEAST_HALF if kernel == _CUDNN else -math.inf)
    if kernel == _CUDNN:
        return aten._scaled_dot_product_cudnn_attention(
            *operands, bias, params.trains, dropout_p, is_causal, scale=scale
        )[0]
    if kernel == _EFFICIENT:
        bias = None if bias is None else _with_aligned_rows(bias).expand(*query.shape[:3], key.shape[2])
        return aten._scaled_dot_product_efficient_attention(
            *operands, bias, params.trains, dropout_p, is_causal, scale=scale
        )[0]
    if kernel == _FLASH:
        width = int(query.shape[-1])
        padded = [functional.pad(x, [0, -width % _ALIGNMENT]) if width % _ALIGNMENT else x for x in operands]
        scale = 1 / math.sqrt(width) if scale is None else scale
        result = aten._scaled_dot_product_flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return result.narrow(-1, 0, width) if width % _ALIGNMENT else result
    return aten._scaled_dot_product_attention_math(
        *operands, bias, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def install(target: _C.Target) -> None:
    architecture = target.architecture
    attend = torch.compiler.disable(functools.partial(_attend, architecture))  # type: ignore[no-untyped-call]
    library = lasting_library("aten")
    for key in "AutogradCUDA", "CUDA":
        library.impl("scaled_dot_product_attention", attend, key)
    vars(cuda).update(
        SDPAParams=_Params,
        can_use_flash_attention=functools.partial(_can_use_flash, architecture),
        can_use_efficient_attention=functools.partial(_can_use_efficient, architecture),
        can_use_cudnn_attention=functools.partial(_can_use_cudnn, architecture),
    )
