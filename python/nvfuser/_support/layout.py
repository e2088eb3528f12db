"""From strides to the way that `define_tensor` takes them, and back."""

from __future__ import annotations

from collections.abc import Sequence


def _check(sizes: Sequence[int], strides: Sequence[int]) -> None:
    if len(sizes) != len(strides):
        raise RuntimeError(
            f"expected one stride for each size, but got sizes {list(sizes)} and strides {list(strides)}"
        )
    if any(stride < 0 for stride in strides):
        raise RuntimeError(f"strides must not be negative, but got {list(strides)}")


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """Return the `contiguity` and `stride_order` that declare a tensor with these sizes and strides.

    Contiguity is in memory order, outermost first, with None for axes of size 1 or stride 0.
    """
    _check(sizes, strides)
    rank = len(sizes)
    by_stride = iter(sorted((axis for axis in range(rank) if strides[axis]), key=lambda axis: -strides[axis]))
    outermost_first = [next(by_stride) if strides[axis] else axis for axis in range(rank)]
    contiguity = compute_contiguity([sizes[a] for a in outermost_first], [strides[a] for a in outermost_first])
    return contiguity, [rank - 1 - outermost_first.index(axis) for axis in range(rank)]


def compute_contiguity(sizes: Sequence[int], strides: Sequence[int]) -> list[bool | None]:
    """Return the `contiguity` that declares these sizes and strides, taking the axes in the order given."""
    _check(sizes, strides)
    flags: list[bool | None] = []
    dense_stride = 1
    for size, stride in zip(reversed(sizes), reversed(strides), strict=True):
        if size == 1 or stride == 0:
            flags.append(None)
        else:
            flags.append(stride == dense_stride)
            dense_stride = size * stride
    return flags[::-1]
