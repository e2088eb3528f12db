"""Instance normalisation, with the parameters and results of torch's modules, and the general norm behind it."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.instancenorm import _InstanceNorm

from ... import DataType, FusionDefinition, Scalar, Tensor, compute_tensor_descriptor
from ...pytorch_utils import torch_dtype_to_nvfuser_dtype

__all__ = ["InstanceNorm1dNVFuser", "InstanceNorm2dNVFuser", "InstanceNorm3dNVFuser"]


class _Declared(NamedTuple):
    """The arguments of `define_tensor`; all that a definition depends on."""

    shape: tuple[int, ...]
    contiguity: tuple[bool | None, ...]
    dtype: DataType
    is_cpu: bool
    stride_order: tuple[int, ...]


def _declared(tensor: torch.Tensor | None) -> _Declared | None:
    if tensor is None:
        return None
    contiguity, order = compute_tensor_descriptor(tensor.shape, tensor.stride())
    shape = tuple(1 if size == 1 else -1 for size in tensor.shape)
    return _Declared(shape, tuple(contiguity), torch_dtype_to_nvfuser_dtype(tensor.dtype), False, tuple(order))


class NamedAxis(enum.Enum):
    """The axes along which a norm may keep statistics apart. It reduces all others."""

    BATCH = 0
    CHANNEL = 1


def partially_contig_tensor(fd: FusionDefinition, x: torch.Tensor) -> Tensor:
    """Declare an input with the dtype and the layout of `x`."""
    return fd.from_pytorch(x)


class _Axes:
    """Tensors are [batch, channel, ...] or [batch, ..., channel], and are computed in Float or Double."""

    def __init__(
        self, fd: FusionDefinition, x: Tensor, dtype: DataType, channels_last: bool, stat_axes: Iterable[NamedAxis]
    ) -> None:
        self.fd, self.rank = fd, x.ndim
        self.channel = x.ndim - 1 if channels_last else 1
        self.kept = sorted({0 if NamedAxis(each) == NamedAxis.BATCH else self.channel for each in stat_axes})
        self.reduced = [axis for axis in range(x.ndim) if axis not in self.kept]
        if x.ndim < 2 or not self.reduced:
            raise ValueError(f"expected an input with a batch, channels and an axis to reduce, but got rank {x.ndim}")
        self.wide = DataType.Double if dtype == DataType.Double else DataType.Float
        self.count: Any = math.prod((x.size(axis) for axis in self.reduced[1:]), start=x.size(self.reduced[0]))

    def widened(self, tensor: Tensor, axes: Sequence[int] | None = None) -> Any:
        """With `axes`, the tensor has only those, and gains the others."""
        wide = self.fd.ops.cast(tensor, self.wide)
        return wide if axes is None else self.fd.ops.broadcast(wide, [each not in axes for each in range(self.rank)])

    def of_statistics(self, use_input_stats: bool) -> list[int]:
        return self.kept if use_input_stats else [self.channel]


def norm_fusion_forward(
    fd: FusionDefinition,
    inputs: Sequence[torch.Tensor],
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: Scalar | float,
    use_input_stats: bool,
    momentum: Scalar | float,
    channels_last: bool,
    x_datatype: DataType,
    unbiased: bool = False,
    *,
    stat_axes: Iterable[NamedAxis],
) -> tuple[Tensor, Tensor, Tensor]:
    """Add a norm to `fd`, and return its output, mean and inverse standard deviation, in Float or Double.

    With `use_input_stats` it updates the running statistics in place, and otherwise it normalises by them.
    `inputs` has no effect.
    """
    axes, ops = _Axes(fd, x, x_datatype, channels_last, stat_axes), fd.ops
    running = [each for each in (running_mean, running_var) if each is not None]
    if len(running) != 2 and (running or not use_input_stats):
        raise ValueError("expected both running_mean and running_var, or neither and use_input_stats")
    if running and axes.channel not in axes.kept:
        raise ValueError("running statistics are those of channels, so stat_axes must hold NamedAxis.CHANNEL")
    values = axes.widened(x)
    if use_input_stats:
        var, mean = ops.var_mean(values, axes.reduced, int(unbiased))
        sample_var = var if unbiased else var * axes.count / (axes.count - 1)
        for old, new in zip(running, (mean, sample_var), strict=False):
            average = ops.sum(new, [0]) / x.size(0) if new.ndim > 1 else new
            fd.add_output(old * (1 - momentum) + average * momentum, alias_input=old)
    else:
        mean, var = map(axes.widened, running)
    inverse_std, kept = ops.rsqrt(var + eps), axes.of_statistics(use_input_stats)
    result = (values - axes.widened(mean, kept)) * axes.widened(inverse_std, kept)
    result = result if weight is None else result * axes.widened(weight, [axes.channel])
    return result if bias is None else result + axes.widened(bias, [axes.channel]), mean, inverse_std


def norm_fusion_backward(
    fd: FusionDefinition,
    inputs: Sequence[torch.Tensor],
    x: Tensor,
    grad_output: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    use_input_stats: bool,
    channels_last: bool,
    x_datatype: DataType,
    *,
    stat_axes: Iterable[NamedAxis],
    unbiased: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Add the gradients of `x`, `weight` and `bias` to `fd`, from the statistics that `norm_fusion_forward` returned.

    `inputs` and the running statistics have no effect.
    """
    axes, ops = _Axes(fd, x, x_datatype, channels_last, stat_axes), fd.ops
    kept = axes.of_statistics(use_input_stats)
    dy, inverse = axes.widened(grad_output), axes.widened(invstd, kept)
    normalized = (axes.widened(x) - axes.widened(mean, kept)) * inverse
    scale = None if weight is None else axes.widened(weight, [axes.channel])
    # A weight that is constant along the reduced axes comes after their sums, which then serve its gradient too.
    scales_last = axes.channel in axes.kept
    dx = dy if scale is None or scales_last else dy * scale
    total, dot = (ops.sum(each, axes.reduced, keepdim=True) for each in (dx, dx * normalized))
    if use_input_stats:
        dx = dx - (total / axes.count + normalized * (dot / (axes.count - int(unbiased))))
    dx = dx * inverse * scale if scale is not None and scales_last else dx * inverse
    others = [axis for axis in range(x.ndim) if axis != axes.channel]
    grad_weight = None if weight is None else ops.sum(dot if scales_last else dy * normalized, others)
    return dx, grad_weight, None if bias is None else ops.sum(total if scales_last else dy, others)


class _Settings(NamedTuple):
    use_input_stats: bool
    unbiased: bool
    stat_axes: tuple[NamedAxis, ...]


def _inputs(fd: FusionDefinition, declared: Iterable[_Declared | None]) -> list[Any]:
    return [each and fd.define_tensor(*each) for each in declared]


@functools.lru_cache(maxsize=256)
def _forward(settings: _Settings, x: _Declared, *others: _Declared | None) -> FusionDefinition:
    """(momentum, eps, those present of x, weight, bias and running statistics) -> (output, mean, inverse deviation)"""
    uses_input, unbiased, axes = settings
    with FusionDefinition() as fd:
        momentum, eps = fd.define_scalar(), fd.define_scalar()
        values, weight, bias, mean, var = _inputs(fd, (x, *others))
        output, *statistics = norm_fusion_forward(
            fd, (), values, weight, bias, mean, var, eps, uses_input, momentum, False, x.dtype, unbiased, stat_axes=axes
        )
        for each in (fd.ops.cast(output, x.dtype), *statistics):
            fd.add_output(each)
    return fd


@functools.lru_cache(maxsize=256)
def _backward(settings: _Settings, x: _Declared, *others: _Declared | None) -> FusionDefinition:
    """(those present of x, its output's gradient, mean, inverse deviation, weight and bias) -> their gradients"""
    uses_input, unbiased, axes = settings
    with FusionDefinition() as fd:
        values, grad, mean, inverse, weight, bias = _inputs(fd, (x, *others))
        operands = values, grad, mean, inverse, weight, bias, None, None
        gradients = norm_fusion_backward(
            fd, (), *operands, uses_input, False, x.dtype, stat_axes=axes, unbiased=unbiased
        )
        for gradient, declared in zip(gradients, (x, *others[-2:]), strict=True):
            if gradient is not None and declared is not None:
                fd.add_output(fd.ops.cast(gradient, declared.dtype))
    return fd


def _present(tensors: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class NormNVFuserFunction(torch.autograd.Function):
    """The norm of `norm_fusion_forward` with its gradients, for a tensor of [batch, channel, ...] in any layout."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor | None,
        bias: torch.Tensor | None,
        running_mean: torch.Tensor | None,
        running_var: torch.Tensor | None,
        use_input_stats: bool,
        momentum: float,
        eps: float,
        unbiased: bool,
        stat_axes: Iterable[NamedAxis],
    ) -> torch.Tensor:
        tensors = x, weight, bias, running_mean, running_var
        ctx.settings = _Settings(use_input_stats, unbiased, tuple(stat_axes))
        definition = _forward(ctx.settings, *map(_declared, tensors))
        output, mean, inverse_std = definition.execute([momentum, eps, *_present(tensors)])
        ctx.save_for_backward(x, mean, inverse_std, weight, bias)
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, *others = ctx.saved_tensors
        tensors = (x, grad, *others)
        gradients = iter(_backward(ctx.settings, *map(_declared, tensors)).execute(_present(tensors)))
        return *(None if each is None else next(gradients) for each in (x, *others[-2:])), *[None] * 7


class _FusedInstanceNorm(_InstanceNorm):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        if input.ndim == self._get_no_batch_dim():  # type: ignore[no-untyped-call]
            return self.forward(input.unsqueeze(0)).squeeze(0)
        if (self.affine or self.track_running_stats) and input.shape[1] != self.num_features:
            raise ValueError(f"expected {self.num_features} channels, but got an input of shape {list(input.shape)}")
        uses_input = self.training or not self.track_running_stats
        if uses_input and math.prod(input.shape[2:]) == 1:
            raise ValueError(f"expected more than one element in each channel, but got shape {list(input.shape)}")
        tensors = (input, self.weight, self.bias, self.running_mean, self.running_var)
        settings = uses_input, self.momentum or 0.0, self.eps, False, tuple(NamedAxis)
        output: torch.Tensor = NormNVFuserFunction.apply(*tensors, *settings)  # type: ignore[no-untyped-call]
        return output


class InstanceNorm1dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm1d):
    """As `torch.nn.InstanceNorm1d`."""


class InstanceNorm2dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm2d):
    """As `torch.nn.InstanceNorm2d`."""


class InstanceNorm3dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm3d):
    """As `torch.nn.InstanceNorm3d`."""
