"""Each workload as a PyTorch user writes it: what eager runs, Inductor compiles, and results are checked against."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from .fusions import DROP_RATE, EPSILON, GROUPS


def bias_gelu(x: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(x + bias, approximate="tanh")


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def adamw(weight: Tensor, grad: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, ...]:
    first = first * 0.9 + grad * 0.1
    second = second * 0.999 + grad * grad * 0.001
    return weight * 0.9999 - first * 1e-3 / (second.sqrt() + 1e-8), first, second


def transpose_add(a: Tensor, b: Tensor) -> Tensor:
    return (a + b.t()).relu()


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return x * cos + torch.cat([-x[..., half:], x[..., :half]], -1) * sin


def sum_rows(x: Tensor) -> Tensor:
    return x.sum(1)


def sum_columns(x: Tensor) -> Tensor:
    return x.sum(0)


def bias_relu_backward(grad: Tensor, x: Tensor, bias: Tensor) -> tuple[Tensor, ...]:
    passed = torch.where(x + bias > 0, grad, 0)
    return passed, passed.sum(0)


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight, EPSILON)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + residual
    return rms_norm(total, weight), total


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.layer_norm(x, weight.shape, weight, bias, EPSILON)


def dropout_add_layer_norm(x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return layer_norm(functional.dropout(x, DROP_RATE) + residual, weight, bias)


def softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return torch.where(mask, scores * 0.125, -1e4).softmax(-1)


def softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad, y, 1, y.dtype)


def layer_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, mean: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    if x.device.type == "cpu":  # where torch wants the statistics in the dtype of the weight
        mean, scale = mean.to(weight.dtype), scale.to(weight.dtype)
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, scale, weight, weight, [True] * 3)


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, scale: Tensor) -> tuple[Tensor, ...]:
    unit = x.float() * scale
    weighted = grad.float() * weight
    projection = unit * (weighted * unit).mean(1, keepdim=True)
    return ((weighted - projection) * scale).to(x.dtype), (grad * unit).sum(0).to(x.dtype)


def batch_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.batch_norm(x, None, None, weight, bias, training=True, eps=EPSILON).relu()


def group_norm_silu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.silu(functional.group_norm(x, GROUPS, weight, bias, EPSILON))


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels, reduction="none")


def cross_entropy_gradient(logits: Tensor, labels: Tensor) -> Tensor:
    one_hot = torch.arange(logits.shape[1], device=logits.device) == labels[:, None]
    return (logits.float().softmax(1) - one_hot.float()).to(logits.dtype)


def embedding_rms_norm(table: Tensor, tokens: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(table[tokens], weight)


def sinkhorn(x: Tensor) -> Tensor:
    for step in range(8):
        x = x / x.sum(step % 2, keepdim=True)
    return x
