"""How tracing breaks ops into those that `aten` translates."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import get_decompositions
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..aten.table import TABLE, name_of
from ..common.tensors import computed_in, inverse, is_always, memory_order
from . import activations, losses, masked_writes, resampling
from .promises import faithful

aten = torch.ops.aten

# Only ops whose pieces all fuse. One that would leave a scatter behind is quicker whole.
_FROM_TORCH = """
    _batch_norm_no_update _batch_norm_with_update_functional _fused_rms_norm _fused_rms_norm_backward _log_softmax
    _log_softmax_backward_data _native_batch_norm_legit _native_batch_norm_legit_functional
    _native_batch_norm_legit_no_training _prelu_kernel _prelu_kernel_backward _safe_softmax _softmax_backward_data
    _weight_norm_interface aminmax binary_cross_entropy_backward binary_cross_entropy_with_logits celu count_nonzero
    cudnn_batch_norm cudnn_batch_norm_backward deg2rad elu elu_backward gelu_backward glu glu_backward hardshrink
    hardsigmoid hardsigmoid_backward hardswish hardswish_backward heaviside huber_loss huber_loss_backward leaky_relu
    leaky_relu_backward linalg_vector_norm log_sigmoid_backward log_sigmoid_forward logaddexp logit logsumexp mish
    mish_backward mse_loss mse_loss_backward nan_to_num nansum native_batch_norm native_batch_norm_backward
    native_dropout_backward native_group_norm_backward native_layer_norm native_layer_norm_backward norm pixel_shuffle
    pixel_unshuffle rad2deg roll select_backward sigmoid_backward silu_backward sinc slice_backward smooth_l1_loss
    softplus softplus_backward stack tanh_backward tril triu xlogy
"""

_OURS = activations.DECOMPOSITIONS | losses.DECOMPOSITIONS | masked_writes.DECOMPOSITIONS | resampling.DECOMPOSITIONS


def _decomposes(*ops: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        _OURS.update(dict.fromkeys(ops, function))
        return function

    return register


def _in_order_of(x: Tensor, make: Callable[[list[int]], Tensor]) -> Tensor:
    with disable_proxy_modes_tracing():
        order = memory_order(x) or list(range(x.ndim))
    made = make([x.shape[axis] for axis in order])
    return made if order == sorted(order) else made.permute(inverse(order))


def _like(
    make: Callable[..., Tensor], x: Tensor, *args: Any, dtype: Any = None, device: Any = None, **_: Any
) -> Tensor:
    """An op such as `zeros_like`. Only the sizes of `x` are used, so nothing waits for its elements."""
    return _in_order_of(x, lambda sizes: make(sizes, *args, dtype=dtype or x.dtype, device=device or x.device))


def _new(make: Callable[..., Tensor], x: Tensor, *args: Any, dtype: Any = None, device: Any = None, **_: Any) -> Tensor:
    return make(*args, dtype=dtype or x.dtype, device=device or x.device)


for _name in "zeros", "ones", "full", "rand", "randn":
    _OURS[getattr(aten, f"{_name}_like").default] = functools.partial(_like, getattr(torch, _name))
for _name in "zeros", "ones", "full":
    _OURS[getattr(aten, f"new_{_name}").default] = functools.partial(_new, getattr(torch, _name))
_OURS[aten.zero.default] = _OURS[aten.zeros_like.default]
_OURS[aten.fill.Scalar] = _OURS[aten.full_like.default]


@_decomposes(aten.bernoulli.p)
def _bernoulli(x: Tensor, p: float, *, generator: Any = None) -> Any:
    return NotImplemented if generator else (_like(torch.rand, x, dtype=torch.float32) < p).to(x.dtype)


@_decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not x.is_floating_point():
        return NotImplemented
    is_kept = _like(torch.rand, x, dtype=torch.float32) >= p
    return x * is_kept * (0.0 if p == 1 else 1 / (1 - p)), is_kept


@_decomposes(aten.split_with_sizes.default)
def _split_with_sizes(x: Tensor, sizes: list[int], dim: int = 0) -> list[Tensor]:
    return [aten.slice(x, dim, *bounds) for bounds in itertools.pairwise([0, *itertools.accumulate(sizes)])]


@_decomposes(aten.split.Tensor)
def _split(x: Tensor, size: int, dim: int = 0) -> Any:
    if is_always(x.shape[dim], 0):
        return NotImplemented
    return [aten.slice(x, dim, i * size, (i + 1) * size) for i in range((x.shape[dim] + size - 1) // size)]


@_decomposes(aten.unbind.int)
def _unbind(x: Tensor, dim: int = 0) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@_decomposes(aten.select_scatter.default)
def _select_scatter(x: Tensor, src: Tensor, dim: int, index: int) -> Any:
    if free_unbacked_symbols(index):  # only torch's op can check it, when the data is there
        return NotImplemented
    index = index + x.shape[dim] if index < 0 else index
    return aten.slice_scatter(x, src.unsqueeze(dim), dim, index, index + 1)


@_decomposes(aten.mm.default, aten.bmm.default)
def _outer_product(a: Tensor, b: Tensor) -> Any:
    """A product over an axis of one element sums nothing. Adding zero gives its zeros the sign that a sum would."""
    is_outer = is_always(a.shape[-1], 1) and a.dtype == b.dtype and a.is_floating_point()
    return a * b + 0.0 if is_outer else NotImplemented


@_decomposes(aten.max.dim)
def _max(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return NotImplemented if x.dtype == torch.bool or x.ndim == 0 else (x.amax(dim, keepdim), x.argmax(dim, keepdim))


@_decomposes(aten.min.dim)
def _min(x: Tensor, dim: int, keepdim: bool = False) -> Any:
    return NotImplemented if x.dtype == torch.bool or x.ndim == 0 else (x.amin(dim, keepdim), x.argmin(dim, keepdim))


@_decomposes(aten.std.correction)
def _std(x: Tensor, dim: Any = None, **options: Any) -> Any:
    return aten.var.correction(x.to(computed_in(x.dtype)), dim, **options).sqrt().to(x.dtype)


@_decomposes(aten._foreach_norm.Scalar)
def _foreach_norm(tensors: list[Tensor], order: Any = 2, dtype: torch.dtype | None = None) -> Any:
    if any(is_always(x.numel(), 0) for x in tensors):
        return NotImplemented
    return [torch.linalg.vector_norm(x, order, dtype=dtype) for x in tensors]


@_decomposes(aten._softmax.default)
def _softmax(x: Tensor, dim: int, half_to_float: bool) -> Any:
    if x.ndim and is_always(x.shape[dim], 0):
        return NotImplemented
    wide = x.to(computed_in(x.dtype))
    raised = (wide - wide.amax(dim, keepdim=True)).exp()
    # The sum is at least 1, so one reciprocal can stand in for a division of each element.
    return (raised * raised.sum(dim, keepdim=True).reciprocal()).to(wide.dtype if half_to_float else x.dtype)


@_decomposes(aten.native_group_norm.default)
def _group_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, batch: int, channels: int, area: int, groups: int, eps: float
) -> Any:
    """Torch's decomposition takes another way on the CPU, through ops that do not fuse."""
    grouped = x.to(computed_in(x.dtype)).reshape(batch, groups, channels // groups, area)
    variance, mean = torch.var_mean(grouped, [2, 3], correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    y = ((grouped - mean) * scale).reshape(batch, channels, area)
    y = y if weight is None else y * weight[:, None]
    y = y if bias is None else y + bias[:, None]
    return y.reshape(x.shape).to(x.dtype), *(each.reshape(batch, groups).to(x.dtype) for each in (mean, scale))


@_decomposes(aten.convolution.default)
def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *settings: Any) -> Any:
    """Torch would add the bias with a kernel of its own."""
    if bias is None or is_always(x.shape[1], 0):  # of no channels torch makes none
        return NotImplemented
    return aten.convolution(x, weight, None, *settings) + bias.view(-1, *[1] * (x.ndim - 2))


@_decomposes(aten.convolution_backward.default)
def _convolution_backward(grad: Tensor, *arguments: Any) -> Any:
    *others, (of_input, of_weight, of_bias) = arguments
    if not of_bias or is_always(grad.shape[1], 0):
        return NotImplemented
    gradients = aten.convolution_backward(grad, *others, [of_input, of_weight, False])
    return *gradients[:2], grad.sum([0, *range(2, grad.ndim)])


def _unless_empty(op: Any, decomposition: Callable[..., Any]) -> Callable[..., Any]:
    """Leave an op on no elements whole, since it has nothing to fuse.

    Many of torch's decompositions would divide by a count of 0, or take a maximum of nothing.
    """
    places = [place for place, each in enumerate(op._schema.arguments) if each.name in ("self", "input", "v")]

    def decompose(*args: Any, **kwargs: Any) -> Any:
        is_empty = any(isinstance(args[place], Tensor) and is_always(args[place].numel(), 0) for place in places)
        return NotImplemented if is_empty else decomposition(*args, **kwargs)

    return decompose


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    theirs = get_decompositions([getattr(aten, name) for name in _FROM_TORCH.split() if hasattr(aten, name)])
    chosen = {op: _unless_empty(op, each) for op, each in theirs.items() if name_of(op) not in TABLE}
    return {op: faithful(op, each) for op, each in (chosen | _OURS).items()}
