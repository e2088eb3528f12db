"""Matrix products: torch's own kernels where they apply, and plain products everywhere else."""

from __future__ import annotations

import itertools

import torch
from torch import Tensor

ALIGNMENT = 16


def _unrounded_product(a: Tensor, b: Tensor) -> Tensor:
    """The float32 accumulators of a product of narrow operands, for ranks to add up."""
    if not a.is_cuda or a.itemsize != 2 or capability(a) < (8, 0) or 0 in (*a.shape, *b.shape):
        return torch.matmul(a.float(), b.float())
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    batch = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2])  # type: ignore[no-untyped-call]
    shape = (*batch, *a.shape[-2:-1], *b.shape[1:][-1:])
    if right.ndim == 2:
        return torch.mm(left.flatten(0, -2), right, out_dtype=torch.float32).view(shape)
    left, right = (each.expand(*batch, -1, -1).flatten(0, -3) for each in (left, right))
    return torch.bmm(left, right, out_dtype=torch.float32).view(shape)


def matmul(a: Tensor, b: Tensor, *, dtype: torch.dtype | None = None) -> Tensor:
    """`dtype` is that of the operands, or float32 for narrower ones."""
    return torch.matmul(a, b) if dtype in (None, a.dtype) else _unrounded_product(a, b)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, dtype: torch.dtype | None = None) -> Tensor:
    if dtype not in (None, x.dtype):
        product = _unrounded_product(x, weight.t())
        return product if bias is None else product + bias
    if bias is not None and weight.ndim == 1:  # torch takes this only for some ranks of x
        return torch.matmul(x, weight) + bias
    return torch.nn.functional.linear(x, weight, bias)


def _as_matrix(out: Tensor) -> Tensor | None:
    """A view with all but the last axis flattened, if strides allow one."""
    outer = [(size, stride) for size, stride in zip(out.shape[:-1], out.stride(), strict=False) if size > 1]
    is_even = all(stride == size * step for (_, stride), (size, step) in itertools.pairwise(outer))
    return out.view(-1, out.shape[-1]) if is_even else None


def matmul_into(out: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul` resizes its `out` if an operand is a vector, so that never gets one. `out` has elements."""
    if b.ndim == 2 and (matrix := _as_matrix(out)) is not None:
        return torch.mm(a.reshape(len(matrix), a.shape[-1]), b, out=matrix)
    if a.ndim == b.ndim == 3 and len(a) == len(b):
        return torch.bmm(a, b, out=out)
    return out.copy_(torch.matmul(a, b))


def linear_into(out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if bias is None:
        return matmul_into(out, x, weight.t())
    if weight.ndim == 2 and bias.ndim <= 1 and (matrix := _as_matrix(out)) is not None:
        return torch.addmm(bias, x.reshape(len(matrix), x.shape[-1]), weight.t(), out=matrix)
    return out.copy_(linear(x, weight, bias))


def capability(x: Tensor) -> tuple[int, int]:
    return torch.cuda.get_device_capability(x.device) if x.is_cuda else (0, 0)


def _is_aligned(x: Tensor) -> bool:
    """Whether it is row- or column-major, with every row or column starting on a 16-byte boundary."""
    inner, outer = (-1, -2) if x.stride(-1) == 1 else (-2, -1)
    steps = [x.stride(outer), *x.stride()[:-2]]
    return (
        x.numel() > 0
        and x.stride(inner) == 1
        and x.stride(outer) >= x.shape[inner]
        and all(each % ALIGNMENT == 0 for each in (x.data_ptr(), *(step * x.itemsize for step in steps)))
    )


def row_major(x: Tensor) -> Tensor:
    is_ready = x.is_contiguous() and x.data_ptr() % ALIGNMENT == 0
    return x if is_ready else x.clone(memory_format=torch.contiguous_format)


def _suits_float8_kernels(a: Tensor, b: Tensor) -> bool:
    dtypes = {a.dtype, b.dtype}
    return (
        dtypes in ({torch.float8_e4m3fn}, {torch.float8_e4m3fn, torch.float8_e5m2})
        and a.numel() * b.numel() > 0
        and all(size % ALIGNMENT == 0 for size in b.shape[-2:])
    )


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, dtype: torch.dtype) -> Tensor:
    """Each scale is for its whole matrix, or for each of the result's rows or columns."""
    rows, columns = a.shape[0], b.shape[1]
    scale_a, scale_b = row_major(scale_a.float().reshape(-1, 1)), row_major(scale_b.float().reshape(1, -1))
    if capability(a) < (8, 9) or not _suits_float8_kernels(a, b):
        return a.float() @ b.float() * scale_a * scale_b
    a, b = row_major(a), row_major(b.t()).t()
    counts = scale_a.numel(), scale_b.numel()
    if counts == (1, 1) or (counts == (rows, columns) and dtype == torch.bfloat16 and b.dtype == torch.float8_e4m3fn):
        return torch._scaled_mm(a, b, scale_a, scale_b, out_dtype=dtype)
    one = scale_a.new_ones(())
    return torch._scaled_mm(a, b, one, one, out_dtype=torch.float32) * scale_a * scale_b


def _suits_grouped_kernels(a: Tensor, b: Tensor) -> bool:
    """Every group must start aligned, wherever the offsets put it: torch asserts that on the device."""
    if capability(a)[0] != 9 or a.ndim == 3 or not (_is_aligned(a) and _is_aligned(b)):
        return False
    return a.stride(0) != 1 if b.ndim == 3 else a.stride(1) != 1 and b.stride(0) != 1


def _group_by_group(
    a: Tensor, b: Tensor, offsets: Tensor, scales: tuple[Tensor, Tensor] | None, dtype: torch.dtype
) -> Tensor:
    ends, rows, columns = offsets.tolist(), a.shape[-2], b.shape[-1]
    length = columns if a.ndim == 3 else rows if b.ndim == 3 else a.shape[1]
    if any(start > end for start, end in itertools.pairwise([0, *ends, length])):
        raise RuntimeError(f"grouped_mm: offsets must rise from 0 to at most {length}, but got {ends}")
    result = a.new_zeros((len(ends), rows, columns) if a.ndim == b.ndim else (rows, columns), dtype=dtype)
    if scales is not None:
        per_row = scales[0].reshape(1 if b.ndim == 3 else len(ends), rows, 1).expand(len(ends), -1, -1)
        per_column = scales[1].reshape(1 if a.ndim == 3 else len(ends), 1, columns).expand(len(ends), -1, -1)
    whole = slice(None)
    for group, part in enumerate(itertools.starmap(slice, itertools.pairwise([0, *ends]))):
        m, k, n = (whole, whole, part) if a.ndim == 3 else (part, whole, whole) if b.ndim == 3 else (whole, part, whole)
        left, right, target = (each[group] if each.ndim == 3 else each for each in (a, b, result))
        product = matmul(left[m, k], right[k, n], dtype=dtype)
        target[m, n] = product if scales is None else product * per_row[group, m] * per_column[group, :, n]
    return result


def grouped_mm(
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    *,
    dtype: torch.dtype,
) -> Tensor:
    if a.shape[-1] != b.shape[-2] or any(each.ndim == 3 and len(each) != len(offsets) for each in (a, b)):
        raise RuntimeError(f"grouped_mm: cannot multiply {list(a.shape)} by {list(b.shape)} in {len(offsets)} groups")
    is_native = dtype == torch.bfloat16 and 0 < len(offsets) < 1024 and _suits_grouped_kernels(a, b)
    if scale_a is None or scale_b is None:
        if is_native:
            return torch._grouped_mm(a, b, offsets.contiguous())
        return _group_by_group(a, b, offsets, None, dtype)
    if is_native and b.ndim == 3 and a.dtype == b.dtype and _suits_float8_kernels(a, b):
        scale_a, scale_b = row_major(scale_a.float().flatten()), row_major(scale_b.float().reshape(len(b), -1))
        return torch._scaled_grouped_mm(a, row_major(b.mT).mT, scale_a, scale_b, offsets.contiguous(), out_dtype=dtype)
    return _group_by_group(a.float(), b.float(), offsets, (scale_a.float(), scale_b.float()), torch.float32)
