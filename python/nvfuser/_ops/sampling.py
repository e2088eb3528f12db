"""Random numbers."""

from __future__ import annotations

from .. import _C
from .._C import DataType, TensorView
from .signatures import ScalarLike, Sizes, op


@op
def uniform(
    minval: ScalarLike,
    maxval: ScalarLike,
    shape: Sizes,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    """Uniform on [minval, maxval), from Philox. Without a seed and offset, torch's default generator gives them."""
    return _C.ops.uniform(shape, minval, maxval, dtype, rng_seed, rng_offset)


@op
def normal(
    mean: ScalarLike,
    std: ScalarLike,
    shape: Sizes,
    *,
    rng_seed: ScalarLike | None = None,
    rng_offset: ScalarLike | None = None,
    dtype: DataType = DataType.Float,
) -> TensorView:
    """Normally distributed, from Philox. Without a seed and offset, torch's default generator gives them."""
    return _C.ops.normal(shape, mean, std, dtype, rng_seed, rng_offset)


@op
def rand_like(
    arg: TensorView, *, rng_seed: ScalarLike | None = None, rng_offset: ScalarLike | None = None
) -> TensorView:
    """`uniform` on [0, 1), with the shape and dtype of `arg`."""
    return _C.ops.rand_like(arg, rng_seed, rng_offset)


@op
def randn_like(
    arg: TensorView, *, rng_seed: ScalarLike | None = None, rng_offset: ScalarLike | None = None
) -> TensorView:
    """`normal` with mean 0 and deviation 1, with the shape and dtype of `arg`."""
    return _C.ops.randn_like(arg, rng_seed, rng_offset)
