"""Instance normalisation, with the parameters and results of torch's modules."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch.nn.modules.instancenorm import _InstanceNorm

from ... import DataType, FusionDefinition, Tensor, compute_tensor_descriptor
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


class _Builder:
    """Tensors are [batch, channel, ...], and are computed in Float or Double."""

    def __init__(self, fd: FusionDefinition, x: _Declared) -> None:
        self.fd = fd
        self.rank = len(x.shape)
        self.space = list(range(2, self.rank))
        self.wide = DataType.Double if x.dtype == DataType.Double else DataType.Float

    def widened(self, declared: _Declared) -> Any:
        return self.fd.ops.cast(self.fd.define_tensor(*declared), self.wide)

    def per_channel(self, vector: Any) -> Tensor:
        return self.fd.ops.broadcast(vector, [axis != 1 for axis in range(self.rank)])

    def count(self, x: Tensor) -> Any:
        return math.prod((x.size(axis) for axis in self.space[1:]), start=x.size(2))


@functools.lru_cache(maxsize=256)
def _forward(
    x: _Declared,
    weight: _Declared | None,
    bias: _Declared | None,
    running_mean: _Declared | None,
    running_var: _Declared | None,
    uses_input: bool,
) -> FusionDefinition:
    """(momentum, eps, the tensors that are present) -> (output, mean, inverse standard deviation)"""
    with FusionDefinition() as fd:
        build, ops = _Builder(fd, x), fd.ops
        momentum, eps = fd.define_scalar(), fd.define_scalar()
        values = build.widened(x)
        scale, shift = (each and build.per_channel(build.widened(each)) for each in (weight, bias))
        running = [(fd.define_tensor(*each), each.dtype) for each in (running_mean, running_var) if each]
        if uses_input:
            var, mean = ops.var_mean(values, build.space, 0, keepdim=True)
            unbiased = var * build.count(values) / (build.count(values) - 1)
            for (old, dtype), new in zip(running, (mean, unbiased), strict=False):
                average = ops.sum(new, [0, *build.space]) / values.size(0)
                fd.add_output(ops.cast(old * (1 - momentum) + average * momentum, dtype), alias_input=old)
        else:
            mean, var = (build.per_channel(ops.cast(old, build.wide)) for old, _ in running)
        inverse_std = ops.rsqrt(var + eps)
        result = (values - mean) * inverse_std
        result = result if scale is None else result * scale
        fd.add_output(ops.cast(result if shift is None else result + shift, x.dtype))
        fd.add_output(mean)
        fd.add_output(inverse_std)
    return fd


@functools.lru_cache(maxsize=256)
def _backward(
    grad: _Declared,
    x: _Declared,
    mean: _Declared,
    inverse_std: _Declared,
    weight: _Declared | None,
    used_input: bool,
) -> FusionDefinition:
    """(the tensors that are present) -> the gradients of x and, if there is a weight, of weight and bias"""
    with FusionDefinition() as fd:
        build, ops = _Builder(fd, x), fd.ops
        dy, values, centre, inverse = map(build.widened, (grad, x, mean, inverse_std))
        normalized = (values - centre) * inverse
        dy_sum = ops.sum(dy, build.space, keepdim=True)
        dot = ops.sum(dy * normalized, build.space, keepdim=True)
        dx = (dy - (dy_sum + normalized * dot) / build.count(values) if used_input else dy) * inverse
        fd.add_output(ops.cast(dx * build.per_channel(build.widened(weight)) if weight else dx, x.dtype))
        if weight:
            for partial in (dot, dy_sum):
                fd.add_output(ops.cast(ops.sum(partial, [0, *build.space]), weight.dtype))
    return fd


def _present(tensors: tuple[torch.Tensor | None, ...]) -> list[torch.Tensor]:
    return [tensor for tensor in tensors if tensor is not None]


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, uses_input: bool, momentum: float, eps: float, *tensors: torch.Tensor | None) -> torch.Tensor:
        definition = _forward(*map(_declared, tensors), uses_input)
        output, mean, inverse_std = definition.execute([momentum, eps, *_present(tensors)])
        ctx.used_input = uses_input
        ctx.save_for_backward(tensors[0], mean, inverse_std, tensors[1])
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        tensors = (grad, *ctx.saved_tensors)
        gradients = _backward(*map(_declared, tensors), ctx.used_input).execute(_present(tensors))
        return None, None, None, *gradients, *[None] * (5 - len(gradients))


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
        output: torch.Tensor = _Normalize.apply(uses_input, self.momentum or 0.0, self.eps, *tensors)  # type: ignore[no-untyped-call]
        return output


class InstanceNorm1dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm1d):
    """As `torch.nn.InstanceNorm1d`."""


class InstanceNorm2dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm2d):
    """As `torch.nn.InstanceNorm2d`."""


class InstanceNorm3dNVFuser(_FusedInstanceNorm, torch.nn.InstanceNorm3d):
    """As `torch.nn.InstanceNorm3d`."""
