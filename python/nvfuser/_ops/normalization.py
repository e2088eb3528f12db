"""Means, softmax and the norms, which csrc/ops/normalization.cpp builds."""

from __future__ import annotations

from collections.abc import Sequence

from .. import _C
from .._C import DataType, TensorView, Val
from .arithmetic import reduction_arguments
from .signatures import Axes, ScalarLike, Sizes, op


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
    return _C.ops.mean(arg, axes, keepdim, dtype)


@op
def welford(arg: TensorView, dims: Sequence[int]) -> tuple[TensorView, TensorView, TensorView]:
    """The mean along axes, the sum of squared deviations from it, and the Int count. Integers give Float."""
    return _C.ops.welford(arg, dims)


@op
def softmax(arg: TensorView, dim: int = -1) -> TensorView:
    """exp(x) over its sum along an axis, without overflow."""
    return _C.ops.softmax(arg, dim)


@op
def log_softmax(arg: TensorView, dim: int = -1) -> TensorView:
    """The logarithm of `softmax`, without underflow."""
    return _C.ops.log_softmax(arg, dim)


@op
def layer_norm(
    arg: TensorView,
    normalized_shape: Sizes,
    weight: TensorView | None = None,
    bias: TensorView | None = None,
    eps: ScalarLike = 1e-5,
) -> TensorView:
    """As `torch.nn.functional.layer_norm`. A size of -1 in `normalized_shape` matches any."""
    # `@op` makes a scalar of any `eps` that is given. The default is the builder's own.
    return _C.ops.layer_norm(arg, normalized_shape, weight, bias, eps if isinstance(eps, Val) else None)


@op
def rms_norm(
    arg: TensorView, normalized_shape: Sizes, weight: TensorView | None = None, eps: ScalarLike | None = None
) -> TensorView:
    """As `torch.nn.functional.rms_norm`; `eps` is by default that of Float, or of Double for a Double operand."""
    return _C.ops.rms_norm(arg, normalized_shape, weight, eps)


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
    return _C.ops.batch_norm(arg, weight, bias, running_mean, running_var, training, momentum, eps, channels_last)
