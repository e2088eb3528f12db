"""Ops that move, pick or make elements."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _C
from .._C import DataType, TensorView, Val
from .building import apply, sizes_of, value_of, wrapped_axis
from .signatures import Axes, ScalarLike, Sizes, converted, op


@op
def size(arg: TensorView, dim: int) -> Val:
    """The size of one axis, as a scalar."""
    return _C.ops.size(arg, dim)


@op
def shape(arg: TensorView) -> list[Val]:
    """The size of every axis."""
    return sizes_of(arg)


@op
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    """Insert an axis of size 1 for each True; there is one flag for each axis of the result."""
    return _C.ops.broadcast(arg, is_broadcast_dim)


@op
def broadcast_in_dim(arg: TensorView, shape: Sizes, broadcast_dims: Sequence[int]) -> TensorView:
    """Put the axes, in order, at `broadcast_dims` of a tensor of this shape, repeating along the rest."""
    return _C.ops.broadcast_in_dim(arg, shape, broadcast_dims)


@op
def expand(arg: TensorView, shape: Sizes) -> TensorView:
    """Repeat axes of size 1 up to `shape`, where -1 keeps an axis and extra sizes add axes in front."""
    return _C.ops.expand(arg, shape)


@op
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    """Reorder axes: axis i of the result is axis `dims[i]`."""
    return _C.ops.permute(arg, dims)


@op
def squeeze(arg: TensorView, dims: Axes, squeeze_expanded: bool = False) -> TensorView:
    """Drop axes of size 1, and with the flag expanded axes too."""
    return _C.ops.squeeze(arg, dims, squeeze_expanded)


@op
def reshape(arg: TensorView, new_shape: Sizes) -> TensorView:
    """The same elements, in row-major order, in a new shape. One size may be -1."""
    return _C.ops.reshape(arg, new_shape)


@op
def slice(
    arg: TensorView,
    start_indices: Sizes,
    end_indices: Sizes,
    strides: Sizes | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    """Keep `start:end:stride` of every axis. Bounds are clamped, unless `manual_normalization` vouches for them."""
    steps = converted("slice", "strides", "Sizes", [1] * arg.ndim) if strides is None else strides
    if not arg.ndim == len(start_indices) == len(end_indices) == len(steps):
        raise RuntimeError(
            f"slice: expected {arg.ndim} starts, ends and strides, one for each axis, "
            f"but got {len(start_indices)}, {len(end_indices)} and {len(steps)}"
        )
    return _C.ops.slice(arg, list(zip(start_indices, end_indices, steps, strict=True)), manual_normalization)


@op
def pad(arg: TensorView, pad_widths: Sizes, value: ScalarLike | None = None) -> TensorView:
    """Add `value`, by default 0, in (before, after) widths, last axis first. Negative widths trim."""
    return _C.ops.pad(arg, pad_widths, value)


def _unpadded(padded: TensorView, dim: int) -> TensorView:
    """Take back what `pad` added along one axis, and keep what it trimmed or did to the others."""
    definition = padded.definition()
    if definition is None or definition.op_name() != "pad":
        raise RuntimeError("cat: with manual_padding, every operand must be the result of pad")
    piece, fill, *widths = definition.inputs()
    assert isinstance(piece, TensorView)
    pair = padded.ndim - 1 - wrapped_axis("cat", dim, padded.ndim)
    for position in range(2 * pair, min(2 * pair + 2, len(widths))):
        width = widths[position].value()
        widths[position] = value_of(min(width, 0)) if isinstance(width, int) else apply("minimum", widths[position], 0)
    return piece if all(width.value() == 0 for width in widths) else _C.ops.pad(piece, widths, fill)


@op
def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """Join tensors of one dtype and rank along an axis. With the flag, `pad` has brought each to the joint size."""
    return _C.ops.cat([_unpadded(each, dim) for each in tensors] if manual_padding else tensors, dim)


@op
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    """The same values, laid out densely in this order if they are an output; 0 marks the fastest axis."""
    return _C.ops.stride_order(arg, stride_order)


@op
def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `torch.gather`."""
    return _C.ops.gather(arg, dim, index)


@op
def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `torch.take_along_dim`: the other axes match or broadcast. A Float or Double index is cast to Int."""
    # Thunder's cross-entropy masks its labels with a Float zero, which promotes them.
    if index.dtype() in (DataType.Float, DataType.Double):
        index = _C.ops.cast(DataType.Int, index)
    return _C.ops.take_along_axis(arg, index, dim)


@op
def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """As `torch.index_select`, with an index of rank 0 or 1."""
    return _C.ops.index_select(arg, dim, index)


@op
def full(shape: Sizes, fill_value: ScalarLike, dtype: DataType) -> TensorView:
    """A tensor that holds one value."""
    return _C.ops.full(shape, fill_value, dtype)


@op
def iota(
    length: ScalarLike,
    start: ScalarLike | None = None,
    step: ScalarLike | None = None,
    dtype: DataType = DataType.Int,
) -> TensorView:
    """`start + i * step` for i below `length`; by default 0, 1, 2 and so on."""
    return _C.ops.iota(length, start, step, dtype)
