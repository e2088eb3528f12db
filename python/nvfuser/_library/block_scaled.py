"""Products of operands that have a scale for each block: torch's kernels where it has any, or else dequantised."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._support import float4, scale_tiles
from . import products

#: How many elements along the summed axis share a tiled scale of each type.
_BLOCKS = {torch.float8_e4m3fn: 16, torch.float8_e8m0fnu: 32}
#: Scales of a wider type are not tiled, and their blocks have this side.
_LARGE_BLOCK = 128
_BLACKWELL = 10, 0


def _depth(matrix: Tensor, axis: int) -> int:
    return matrix.shape[axis] * (2 if matrix.dtype == float4.PACKED else 1)


def _elements(matrix: Tensor, axis: int, dtype: torch.dtype) -> Tensor:
    return float4.unpacked(matrix, axis, dtype) if matrix.dtype == float4.PACKED else matrix.to(dtype)


def _by_torch(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, dtype: torch.dtype) -> Tensor | None:
    """Which types and sizes have a kernel depends on torch's build and on cuBLAS, so torch is asked."""
    if 0 in (*a.shape, *b.shape):
        return None
    a, b = (products.row_major(float4.copyable(x)).view(x.dtype) for x in (a, b.t()))
    try:
        return torch._scaled_mm(a, b.t(), scale_a, scale_b, out_dtype=dtype)
    except (RuntimeError, ValueError) as error:
        if type(error) not in (RuntimeError, NotImplementedError, ValueError):  # out of memory, or a fault on the GPU
            raise
    return None


def _dequantized(matrix: Tensor, tiles: Tensor) -> Tensor:
    """Of [rows, depth]. BFloat16 holds a product of an element and its scale exactly, unless that underflows."""
    depth, block = _depth(matrix, 1), _BLOCKS[tiles.dtype]
    scales = scale_tiles.untiled(tiles, len(matrix), depth // block).to(torch.bfloat16)
    blocks = _elements(matrix, 1, torch.bfloat16).reshape(*scales.shape, block)
    return (blocks * scales[..., None]).flatten(1)


def _count_in_tiles(rows: int, depth: int, dtype: torch.dtype) -> int:
    return math.prod(scale_tiles.padded(rows, depth // _BLOCKS[dtype]))


def _with_tiled_scales(a: Tensor, b: Tensor, tiles_a: Tensor, tiles_b: Tensor, dtype: torch.dtype) -> Tensor:
    """The scales are vectors."""
    depth = _depth(a, 1)
    for name, rows, tiles in (("scale1", len(a), tiles_a), ("scale2", b.shape[1], tiles_b)):
        if depth % (block := _BLOCKS[tiles.dtype]):
            raise RuntimeError(f"the inner size {depth} is no multiple of {block}, the block of {tiles.dtype} scales")
        if len(tiles) != (count := _count_in_tiles(rows, depth, tiles.dtype)):
            raise RuntimeError(
                f"{name} must hold {rows} x {depth // block} scales in whole tiles of {scale_tiles.ROWS} x "
                f"{scale_tiles.COLUMNS}, which is {count} elements, but it has {len(tiles)}"
            )
    # Tensor cores would multiply by the padding of a short tile, which is not written. Torch also takes e4m3 scales to
    # mean Float4.
    is_usual = a.dtype == b.dtype and tiles_a.dtype == tiles_b.dtype
    is_usual &= (a.dtype == float4.PACKED) == (tiles_a.dtype == torch.float8_e4m3fn)
    if products.capability(a) >= _BLACKWELL and is_usual and depth // block % scale_tiles.COLUMNS == 0:
        product = _by_torch(a, b, products.row_major(tiles_a), products.row_major(tiles_b), dtype)
        if product is not None:
            return product
    return products.matmul(_dequantized(a, tiles_a), _dequantized(b.t(), tiles_b).t(), dtype=dtype)


def _spread(name: str, scales: Tensor, shape: Sequence[int]) -> Tensor:
    """A scale for each element, from a matrix that along each axis has one for all, for each, or for each block."""
    counts = [sorted({1, size, -(-size // _LARGE_BLOCK)}) for size in shape]
    if scales.ndim != 2 or any(own not in allowed for own, allowed in zip(scales.shape, counts, strict=True)):
        raise RuntimeError(
            f"for a matrix of sizes {list(shape)}, {name} must have one of {counts[0]} rows and one of {counts[1]} "
            f"columns, or be an 8-bit float in tiles, but got {scales.dtype} of sizes {list(scales.shape)}"
        )
    for axis, size in enumerate(shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(_LARGE_BLOCK, axis).narrow(axis, 0, size)
    return scales.float()


def scaled_mm(a: Tensor, b: Tensor, scale_a: Tensor, scale_b: Tensor, *, dtype: torch.dtype) -> Tensor:
    """With any kind of scales. Float4 is packed along the summed axis."""
    rows, depth, columns = len(a), _depth(a, 1), b.shape[1]
    if depth != _depth(b, 0):
        raise RuntimeError(f"the inner sizes must be equal, but got {depth} and {_depth(b, 0)}")
    if 0 in (rows, depth, columns):
        return a.new_zeros((rows, columns), dtype=dtype)
    if scale_a.numel() in (1, rows) and scale_b.numel() in (1, columns):
        a, b = (float4.unpacked(x, axis) if x.dtype == float4.PACKED else x for x, axis in ((a, 1), (b, 0)))
        return products.scaled_mm(a, b, scale_a, scale_b, dtype=dtype)
    if scale_a.dtype in _BLOCKS and scale_b.dtype in _BLOCKS:
        return _with_tiled_scales(a, b, scale_a.contiguous().view(-1), scale_b.contiguous().view(-1), dtype)
    if (
        a.is_cuda
        and float4.PACKED not in (a.dtype, b.dtype)
        and (product := _by_torch(a, b, scale_a, scale_b, dtype)) is not None
    ):
        return product
    left = _elements(a, 1, torch.float32) * _spread("scale1", scale_a, (rows, depth))
    return left @ (_elements(b, 0, torch.float32) * _spread("scale2", scale_b, (depth, columns)))


def groups_of_rows(
    problem_sizes: Tensor, expert_offsets: Tensor, groups: int, sizes: tuple[int, int, int]
) -> list[range]:
    """The rows of each group, for operands of these (m, n, k). It waits for the GPU."""
    if problem_sizes.shape != (groups, 3) or expert_offsets.shape != (groups,):
        raise RuntimeError(
            f"for {groups} groups, problem_sizes must have sizes [{groups}, 3] and expert_offsets [{groups}], but got "
            f"{list(problem_sizes.shape)} and {list(expert_offsets.shape)}"
        )
    spans = []
    for group, ((rows, *others), first) in enumerate(zip(problem_sizes.tolist(), expert_offsets.tolist(), strict=True)):
        if rows and (tuple(others) != sizes[1:] or not 0 <= first < first + rows <= sizes[0]):
            raise RuntimeError(
                f"group {group} starts at row {first} and has the problem sizes {[rows, *others]}, which do not fit "
                f"operands with (m, n, k) of {sizes}"
            )
        spans.append(range(first, first + rows))
    return spans


def nvfp4_grouped_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    alpha: Tensor,
    problem_sizes: Tensor,
    expert_offsets: Tensor,
    sf_offsets: Tensor,
    *,
    dtype: torch.dtype,
) -> Tensor:
    """One product for each group. Rows that are in no group are zero."""
    groups, depth, columns = len(b), _depth(a, 1), b.shape[2]
    if depth != _depth(b, 1) or any(len(each) != groups for each in (scale_b, alpha, sf_offsets)):
        raise RuntimeError(
            f"the inner sizes {depth} and {_depth(b, 1)} must be equal, and scale2, alpha and sf_offsets must each "
            f"have an entry for each of {groups} groups"
        )
    spans = groups_of_rows(problem_sizes, expert_offsets, groups, (len(a), columns, depth))
    pitch = scale_tiles.padded(0, depth // _BLOCKS[scale_a.dtype])[1]
    # The quantiser's scales go on beyond the rows that they report.
    is_as_stored = (len(scale_a) == 1 or scale_a.stride(0) == pitch) and 1 in (scale_a.shape[1], scale_a.stride(1))
    stored = scale_tiles.storage_from(scale_a) if is_as_stored else scale_a.contiguous().view(-1)
    result = a.new_zeros((len(a), columns), dtype=dtype)
    for group, (span, first) in enumerate(zip(spans, sf_offsets.tolist(), strict=True)):
        if not span:
            continue
        start, count = first * pitch, _count_in_tiles(len(span), depth, scale_a.dtype)
        if not 0 <= start <= len(stored) - count:
            raise RuntimeError(
                f"the scales of group {group} are elements {start} to {start + count} of scale1, which stores "
                f"{len(stored)}; a copy of the quantiser's scales loses those beyond its sizes"
            )
        rows, tiles = (
            slice(span.start, span.stop),
            (stored[start : start + count], scale_b[group].contiguous().view(-1)),
        )
        result[rows] = _with_tiled_scales(a[rows], b[group], *tiles, torch.float32) * alpha[group]
    return result
