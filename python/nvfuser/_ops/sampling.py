"""Random numbers."""

from __future__ import annotations

from .. import _C
from .._C import DataType, TensorView, Val
from .building import apply, apply_to_tensor, as_type, compute_type, require, require_floating, sizes_of, value_of
from .signatures import ScalarLike, Sizes, op

_State = tuple[ScalarLike | None, ScalarLike | None]


def _draw(op_name: str, kind: str, shape: Sizes, dtype: DataType, state: _State) -> TensorView:
    require_floating(op_name, dtype)
    seed, offset = (None if each is None else value_of(each) for each in state)
    require((seed is None) == (offset is None), f"{op_name}: expected both rng_seed and rng_offset, or neither")
    return _C.ops.random(kind, [value_of(size) for size in shape], compute_type(dtype), seed, offset)


def _stretched(x: TensorView, scale: Val, shift: Val) -> TensorView:
    return apply_to_tensor("add", apply("mul", x, scale), shift)


def _rounded_below(x: TensorView, low: Val, high: Val, dtype: DataType) -> TensorView:
    """What rounds up to the excluded bound wraps around to the other, as in torch."""
    x, low, high = as_type(x, dtype), as_type(low, dtype), as_type(high, dtype)
    return apply_to_tensor("where", apply("logical_and", apply("ge", x, high), apply("lt", low, high)), low, x)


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
    unit = _draw("uniform", "random_uniform", shape, dtype, (rng_seed, rng_offset))
    low, high = value_of(minval), value_of(maxval)
    if (low.value(), high.value()) != (0, 1):
        low, high = as_type(low, unit.dtype()), as_type(high, unit.dtype())
        return _rounded_below(_stretched(unit, apply("sub", high, low), low), low, high, dtype)
    return unit if unit.dtype() == dtype else _rounded_below(unit, low, high, dtype)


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
    unit = _draw("normal", "random_normal", shape, dtype, (rng_seed, rng_offset))
    shift, scale = value_of(mean), value_of(std)
    return as_type(unit if (shift.value(), scale.value()) == (0, 1) else _stretched(unit, scale, shift), dtype)


@op
def rand_like(
    arg: TensorView, *, rng_seed: ScalarLike | None = None, rng_offset: ScalarLike | None = None
) -> TensorView:
    """`uniform` on [0, 1), with the shape and dtype of `arg`."""
    require_floating("rand_like", arg.dtype())
    return uniform(0.0, 1.0, sizes_of(arg), rng_seed=rng_seed, rng_offset=rng_offset, dtype=arg.dtype())


@op
def randn_like(
    arg: TensorView, *, rng_seed: ScalarLike | None = None, rng_offset: ScalarLike | None = None
) -> TensorView:
    """`normal` with mean 0 and deviation 1, with the shape and dtype of `arg`."""
    require_floating("randn_like", arg.dtype())
    return normal(0.0, 1.0, sizes_of(arg), rng_seed=rng_seed, rng_offset=rng_offset, dtype=arg.dtype())
