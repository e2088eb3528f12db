"""Block quantisation, and the layouts of its scales."""

from __future__ import annotations

from .. import _C
from .._C import DataType, TensorView
from .signatures import op


@op
def nv_block_quantize(
    input: TensorView,
    global_scale: TensorView | None = None,
    swizzle_block_scales: bool = False,
    block_size: int = 16,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[TensorView, TensorView]:
    """The values, and a scale for each block of the last axis: Float8_e4m3fn for 16 of Float4, or Float8_e8m0fnu for 32
    of Float8_e4m3fn.

    Float4 may have a `global_scale`, and with `swizzle_block_scales` the scales of a matrix are stored in tiles.
    """
    return _C.ops.block_quantize(input, global_scale, block_size, swizzle_block_scales, dtype)


@op
def nv_grouped_block_quantize(
    input: TensorView,
    input_offsets: TensorView,
    output_offsets: TensorView,
    global_scale: TensorView | None = None,
    block_size: int = 16,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[TensorView, TensorView]:
    """A matrix as Float4, and its scales as `preprocess_grouped_matmul_input_sf` stores them."""
    return _C.ops.grouped_block_quantize(input, input_offsets, output_offsets, global_scale, block_size, dtype)


@op
def preprocess_grouped_matmul_input_sf(
    input: TensorView, input_offsets: TensorView, output_offsets: TensorView
) -> TensorView:
    """Stores each group of rows of scales in tiles. The offsets hold each group's first row, before and after padding.

    The result has the sizes of `input`, and its storage goes on beyond those.
    """
    return _C.ops.tile_scales_by_group(input, input_offsets, output_offsets)
