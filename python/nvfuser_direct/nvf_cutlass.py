"""Upstream's products on torch tensors. Here they go to torch where it has a kernel, and are otherwise dequantised.

Scales are stored in tiles, as `nv_block_quantize` swizzles them. A tensor of uint8 may stand for Float4 or for scales.
"""

from __future__ import annotations

import functools as _functools
import typing as _typing

import torch as _torch

from nvfuser._library import block_scaled as _block_scaled
from nvfuser._support import dtypes as _dtypes
from nvfuser._support import float4 as _float4

from . import _definition, ops

if _typing.TYPE_CHECKING:
    from torch import Tensor

__all__ = ["grouped_mm", "mxfp8_scaled_mm", "nvfp4_scaled_grouped_mm", "nvfp4_scaled_mm", "nvfp4_scaled_mm_blockscale"]


def _typed(name: str, dtype: _torch.dtype, **tensors: Tensor) -> list[Tensor]:
    for argument, tensor in tensors.items():
        if not isinstance(tensor, _torch.Tensor):
            raise TypeError(f"{name}: {argument} must be a torch tensor, but got {type(tensor).__name__}")
        if tensor.dtype != dtype and not (tensor.dtype == _torch.uint8 and dtype.itemsize == 1):
            raise RuntimeError(f"{name}: {argument} must have dtype {dtype}, but got {tensor.dtype}")
    return [tensor if tensor.dtype == dtype else tensor.view(dtype) for tensor in tensors.values()]


def _number(name: str, **given: Tensor) -> Tensor:
    (tensor,) = _typed(name, _torch.float32, **given)
    if tensor.numel() != 1:
        raise RuntimeError(f"{name}: {next(iter(given))} must have one element, but got sizes {list(tensor.shape)}")
    return tensor.reshape(())


@_functools.lru_cache(maxsize=64)
def _defined(
    body: _typing.Callable[..., _typing.Any], declared: tuple[tuple[int, _torch.dtype], ...], dtype: _torch.dtype
) -> _definition.FusionDefinition:
    with _definition.FusionDefinition() as fd:
        inputs = [fd.define_tensor([-1] * rank, dtype=_dtypes.FROM_TORCH[each]) for rank, each in declared]
        for output in body(_dtypes.FROM_TORCH[dtype], *inputs):
            fd.add_output(output)
    return fd


def _run(name: str, body: _typing.Callable[..., _typing.Any], dtype: _torch.dtype, *tensors: Tensor) -> list[Tensor]:
    if dtype not in (_torch.bfloat16, _torch.float16, _torch.float32):
        raise RuntimeError(f"{name}: out_dtype must be bfloat16, float16 or float32, but got {dtype}")
    return _defined(body, tuple((each.ndim, each.dtype) for each in tensors), dtype).execute(tensors)


def _product(dtype: _typing.Any, a: _typing.Any, b: _typing.Any, *scales_and_alpha: _typing.Any) -> list[_typing.Any]:
    if a.ndim != 2 or b.ndim != 2:
        raise RuntimeError(f"a and b must be matrices, but got ranks {a.ndim} and {b.ndim}")
    scale_a, scale_b, alpha = scales_and_alpha
    return [ops.scaled_mm(a, ops.permute(b, [1, 0]), scale_a, scale_b, alpha, dtype=dtype)[0]]


def _quantized_product(dtype: _typing.Any, global_scale: _typing.Any, *operands: _typing.Any) -> _typing.Any:
    return ops.nv_block_quantize(_product(dtype, *operands)[0], global_scale, True)


def _grouped_product(dtype: _typing.Any, a: _typing.Any, b: _typing.Any, *others: _typing.Any) -> list[_typing.Any]:
    return [ops.cutlass_nvfp4_grouped_mm(a, ops.permute(b, [0, 2, 1]), *others, dtype=dtype)]  # type: ignore[misc]


def _nvfp4_operands(name: str, a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor) -> list[Tensor]:
    scales = _typed(name, _torch.float8_e4m3fn, scales_a=scales_a, scales_b=scales_b)
    return [*_typed(name, _float4.PACKED, a=a, b=b), *scales]


def _with_depth_last(name: str, a: Tensor, b: Tensor) -> Tensor:
    """`b` as [g, n, k], whether it is that or [g, k, n]. If its sizes do not tell, k is its fastest axis."""
    if a.ndim != 2 or b.ndim != 3 or a.shape[1] not in b.shape[1:]:
        raise RuntimeError(f"{name}: expected a of [m, k] and b of [g, n, k], but got {list(a.shape)}, {list(b.shape)}")
    is_last = b.shape[2] == a.shape[1] and (b.shape[1] != a.shape[1] or b.stride(2) <= b.stride(1))
    return b if is_last else b.mT


def nvfp4_scaled_mm(
    a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor, alpha: Tensor, out_dtype: _torch.dtype
) -> Tensor:
    """`alpha` times the product of Float4 matrices of [m, k] and [n, k], with an e4m3 scale for every 16 along k."""
    name = "nvfp4_scaled_mm"
    operands = _nvfp4_operands(name, a, b, scales_a, scales_b)
    return _run(name, _product, out_dtype, *operands, _number(name, alpha=alpha))[0]


def mxfp8_scaled_mm(
    a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor, alpha: Tensor, out_dtype: _torch.dtype
) -> Tensor:
    """As `nvfp4_scaled_mm`, for matrices of e4m3 with an e8m0 scale for every 32."""
    name = "mxfp8_scaled_mm"
    matrices = _typed(name, _torch.float8_e4m3fn, a=a, b=b)
    scales = _typed(name, _torch.float8_e8m0fnu, scales_a=scales_a, scales_b=scales_b)
    return _run(name, _product, out_dtype, *matrices, *scales, _number(name, alpha=alpha))[0]


def nvfp4_scaled_mm_blockscale(
    a: Tensor, b: Tensor, scales_a: Tensor, scales_b: Tensor, alpha: Tensor, global_normconst: Tensor
) -> tuple[Tensor, Tensor]:
    """The result of `nvfp4_scaled_mm` as Float4 values and tiled scales, with this global scale."""
    name = "nvfp4_scaled_mm_blockscale"
    operands = [*_nvfp4_operands(name, a, b, scales_a, scales_b), _number(name, alpha=alpha)]
    global_scale = _number(name, global_normconst=global_normconst)
    values, scales = _run(name, _quantized_product, _torch.float32, global_scale, *operands)
    return values, scales


def nvfp4_scaled_grouped_mm(
    a: Tensor,
    b: Tensor,
    a_blockscale: Tensor,
    b_blockscale: Tensor,
    alphas: Tensor,
    ab_strides: Tensor,
    c_strides: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    sf_offsets: Tensor,
    out_dtype: _torch.dtype,
) -> Tensor:
    """As the op `cutlass_nvfp4_grouped_mm`. The strides have no effect, since the tensors have their own."""
    name = "nvfp4_scaled_grouped_mm"
    a, b, *scales = _nvfp4_operands(name, a, b, a_blockscale, b_blockscale)
    groups = _typed(
        name, _torch.int32, problem_sizes=problem_sizes, expert_offsets=expert_offsets, sf_offsets=sf_offsets
    )
    operands = [a, _with_depth_last(name, a, b), *scales, *_typed(name, _torch.float32, alphas=alphas), *groups]
    return _run(name, _grouped_product, out_dtype, *operands)[0]


@_torch.no_grad()
def grouped_mm(
    a: Tensor, b: Tensor, ab_strides: Tensor, c_strides: Tensor, problem_sizes: Tensor, expert_offsets: Tensor
) -> Tensor:
    """The same for matrices of one floating type, without scales. Rows that are in no group are zero."""
    name = "grouped_mm"
    _typed(name, getattr(a, "dtype", _torch.bfloat16), a=a, b=b)
    _typed(name, _torch.int32, problem_sizes=problem_sizes, expert_offsets=expert_offsets)
    b = _with_depth_last(name, a, b)
    groups, columns, depth = b.shape
    spans = _block_scaled.groups_of_rows(problem_sizes, expert_offsets, groups, (len(a), columns, depth))
    result = a.new_zeros((len(a), columns))
    for matrix, span in zip(b, spans, strict=True):
        _torch.mm(a[span.start : span.stop], matrix.t(), out=result[span.start : span.stop])
    return result
