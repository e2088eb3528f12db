"""Means, softmax and norms. Narrow floats are computed as Float and rounded once."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from .. import _C
from .._C import DataType, TensorView, Val
from .._support.dtypes import TO_TORCH
from .arithmetic import reduction_arguments
from .building import (
    apply,
    apply_to_tensor,
    as_type,
    average,
    compute_type,
    element_count,
    is_complex,
    is_floating,
    require,
    require_floating,
    require_same_size,
    sizes_of,
    total,
    value_of,
    widened,
    wrapped_axes,
    wrapped_axis,
)
from .signatures import Axes, ScalarLike, Sizes, op
from .updates import input_behind, latest, write_back


def _inexact(x: TensorView) -> TensorView:
    return x if is_floating(x.dtype()) or is_complex(x.dtype()) else as_type(x, DataType.Float)


def _without(x: TensorView, axes: Sequence[int]) -> TensorView:
    return _C.ops.squeeze(x, axes, False)


def _moments(x: TensorView, axes: Sequence[int]) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the deviations from it and the sum of their squares, all of the rank of `x`."""
    centre = _C.ops.centre_of(x, axes, True)
    deviation = apply_to_tensor("sub", x, centre)
    distance = apply("abs", deviation) if is_complex(x.dtype()) else deviation
    return centre, deviation, total(apply_to_tensor("mul", distance, distance), axes, True)


@op
def mean(
    arg: TensorView,
    dims: Axes | DataType | None = None,
    keepdim: bool = False,
    dtype: DataType = DataType.Null,
    *,
    dim: Axes | None = None,
) -> TensorView:
    """The average along axes, by default all. Bool and integers give Float; `dtype` casts the operand first."""
    axes, dtype = reduction_arguments("mean", arg, dims, dim, dtype)
    require(dtype == DataType.Null or is_floating(dtype) or is_complex(dtype), f"mean: {dtype.name} cannot hold a mean")
    x = _inexact(arg if dtype == DataType.Null else as_type(arg, dtype))
    return as_type(average(widened(x), wrapped_axes("mean", axes, x.ndim), keepdim), x.dtype())


@op
def welford(arg: TensorView, dims: Sequence[int]) -> tuple[TensorView, TensorView, TensorView]:
    """The mean along axes, the sum of squared deviations from it, and the Int count. Integers give Float."""
    x = _inexact(arg)
    axes = wrapped_axes("welford", dims, x.ndim)
    centre, _, squares = _moments(widened(x), axes)
    centre = as_type(_without(centre, axes), x.dtype())
    squares = as_type(_without(squares, axes), squares.dtype() if is_complex(x.dtype()) else x.dtype())
    return centre, squares, _C.ops.full(sizes_of(centre), element_count(x, axes), DataType.Int)


def _below_peak(op_name: str, arg: TensorView, dim: int) -> tuple[TensorView, list[int]]:
    require_floating(op_name, arg.dtype())
    x, axes = widened(arg), [wrapped_axis(op_name, dim, arg.ndim)]
    return apply_to_tensor("sub", x, _C.ops.max(x, axes, True, DataType.Null)), axes


@op
def softmax(arg: TensorView, dim: int = -1) -> TensorView:
    """exp(x) over its sum along an axis, without overflow."""
    shifted, axes = _below_peak("softmax", arg, dim)
    power = apply_to_tensor("exp", shifted)
    return as_type(apply_to_tensor("mul", power, apply("reciprocal", total(power, axes, True))), arg.dtype())


@op
def log_softmax(arg: TensorView, dim: int = -1) -> TensorView:
    """The logarithm of `softmax`, without underflow."""
    shifted, axes = _below_peak("log_softmax", arg, dim)
    mass = total(apply_to_tensor("exp", shifted), axes, True)
    return as_type(apply_to_tensor("sub", shifted, apply("log", mass)), arg.dtype())


def _trailing_axes(
    op_name: str, arg: TensorView, normalized_shape: Sizes, *parameters: TensorView | None
) -> tuple[TensorView, list[int]]:
    require_floating(op_name, arg.dtype())
    count = len(normalized_shape)
    require(0 < count <= arg.ndim, f"{op_name}: normalized_shape must have 1 to {arg.ndim} sizes, but got {count}")
    for parameter in parameters:
        rank = count if parameter is None else parameter.ndim
        require(rank == count, f"{op_name}: expected parameters of rank {count}, but got rank {rank}")
    axes = list(range(arg.ndim - count, arg.ndim))
    for axis, size in zip(axes, normalized_shape, strict=True):
        if value_of(size).value() != -1:
            require_same_size(op_name, f"normalized_shape and axis {axis}", value_of(size), _C.ops.size(arg, axis))
    # Expanding to the sizes that it must have already checks them at run time.
    return widened(_C.ops.expand(arg, [*[value_of(-1)] * axes[0], *map(value_of, normalized_shape)])), axes


def _affine(x: TensorView, weight: TensorView | None, bias: TensorView | None, dtype: DataType) -> TensorView:
    x = x if weight is None else apply_to_tensor("mul", x, weight)
    return as_type(x if bias is None else apply_to_tensor("add", x, bias), dtype)


def _inverse_root(variance: Val, eps: ScalarLike) -> TensorView:
    return apply_to_tensor("rsqrt", apply("add", variance, eps))


@op
def layer_norm(
    arg: TensorView,
    normalized_shape: Sizes,
    weight: TensorView | None = None,
    bias: TensorView | None = None,
    eps: ScalarLike = 1e-5,
) -> TensorView:
    """As `torch.nn.functional.layer_norm`. A size of -1 in `normalized_shape` matches any."""
    x, axes = _trailing_axes("layer_norm", arg, normalized_shape, weight, bias)
    _, deviation, squares = _moments(x, axes)
    scale = _inverse_root(apply("div", squares, element_count(x, axes)), eps)
    return _affine(apply_to_tensor("mul", deviation, scale), weight, bias, arg.dtype())


@op
def rms_norm(
    arg: TensorView, normalized_shape: Sizes, weight: TensorView | None = None, eps: ScalarLike | None = None
) -> TensorView:
    """As `torch.nn.functional.rms_norm`; `eps` is by default that of Float, or of Double for a Double operand."""
    x, axes = _trailing_axes("rms_norm", arg, normalized_shape, weight)
    eps = torch.finfo(TO_TORCH[x.dtype()]).eps if eps is None else eps
    scale = _inverse_root(average(apply_to_tensor("mul", x, x), axes, True), eps)
    return _affine(apply_to_tensor("mul", x, scale), weight, None, arg.dtype())


def _track(name: str, running: TensorView | None, observed: TensorView, count: Val, momentum: ScalarLike) -> None:
    if running is not None:
        target = input_behind(running)
        if target is None:
            raise RuntimeError(f"batch_norm: training updates {name}, so it must be an input of the fusion")
        old = latest(target)
        kept = apply("mul", as_type(old, running.dtype()), apply("sub", 1, momentum))
        new = as_type(apply("add", apply("mul", observed, momentum), kept), target.dtype())
        write_back(apply_to_tensor("where", apply("gt", count, 0), new, old), target)


@op
def batch_norm(
    arg: TensorView,
    weight: TensorView | None,
    bias: TensorView | None,
    running_mean: TensorView | None,
    running_var: TensorView | None,
    momentum: ScalarLike,
    eps: ScalarLike,
    training: bool,
    channels_last: bool = False,
) -> tuple[TensorView, TensorView, TensorView]:
    """Normalise each channel, which is axis 1 or the last. Returns the output, the mean and 1 / std.

    Training uses the batch's statistics and updates the running ones in place, with the unbiased variance; an
    empty batch leaves them. Otherwise the running ones are used, if there are any.
    """
    require_floating("batch_norm", arg.dtype())
    require(arg.ndim >= 2, f"batch_norm: expected a tensor of rank 2 or more, but got rank {arg.ndim}")
    require(
        (running_mean is None) == (running_var is None),
        "batch_norm: expected both running_mean and running_var, or neither",
    )
    channel = arg.ndim - 1 if channels_last else 1
    axes = [axis for axis in range(arg.ndim) if axis != channel]

    def spread(each: TensorView) -> TensorView:
        require(each.ndim == 1, f"batch_norm: expected parameters and statistics of rank 1, but got rank {each.ndim}")
        return _C.ops.broadcast(as_type(each, compute_type(arg.dtype())), [a != channel for a in range(arg.ndim)])

    x = widened(arg)
    weight, bias, old_mean, old_var = (
        None if each is None else spread(each) for each in (weight, bias, running_mean, running_var)
    )
    if training or old_mean is None or old_var is None:
        centre, deviation, squares = _moments(x, axes)
        count = element_count(x, axes)
        scale = _inverse_root(apply("div", squares, count), eps)
        unbiased = apply_to_tensor("div", squares, apply("sub", count, 1))
        _track("running_mean", running_mean, _without(centre, axes), count, momentum)
        _track("running_var", running_var, _without(unbiased, axes), count, momentum)
    else:
        centre = apply_to_tensor("set", old_mean)
        deviation, scale = apply_to_tensor("sub", x, centre), _inverse_root(old_var, eps)
    output = _affine(apply_to_tensor("mul", deviation, scale), weight, bias, arg.dtype())
    return output, _without(centre, axes), _without(scale, axes)
