"""Attention: torch's flash or memory-efficient kernels where they apply, and the formulas everywhere else."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _random
from .._support import philox
from . import efficient_attention
from .efficient_attention import for_kernel

_Number = float | Tensor | None


@dataclass(frozen=True)
class _Attention:
    query: Tensor
    key: Tensor
    value: Tensor
    bias: Tensor | None
    dropout_p: float
    is_causal: bool
    scale: float

    @staticmethod
    def of(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        bias: Tensor | None = None,
        dropout_p: _Number = None,
        is_causal: _Number = None,
        scale: _Number = None,
    ) -> _Attention:
        dropout_p = 0.0 if dropout_p is None else float(dropout_p)
        if not 0 <= dropout_p <= 1:
            raise RuntimeError(f"attention: dropout_p must be between 0 and 1, but got {dropout_p}")
        if (
            query.shape[-1] != key.shape[-1]
            or key.shape[-2] != value.shape[-2]
            or any(query.shape[-3] % max(each.shape[-3], 1) for each in (key, value))
        ):
            shapes = ", ".join(str(list(each.shape)) for each in (query, key, value))
            raise RuntimeError(f"attention: the shapes of query, key and value do not fit together: {shapes}")
        scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else float(scale)
        return _Attention(query, key, value, bias, dropout_p, bool(is_causal), scale)

    def suits_flash(self) -> bool:
        """Whether flash attention can run this call.

        Forward and backward must agree on that to drop the same weights, so strides play no part.
        """
        query, key = self.query, self.key
        if not query.is_cuda or query.dtype not in (torch.float16, torch.bfloat16) or self.bias is not None:
            return False
        capability = torch.cuda.get_device_capability(query.device)
        return (
            capability >= (8, 0)
            and query.shape[-1] % 8 == 0
            and query.shape[-1] <= (256 if capability in ((8, 0), (9, 0)) else 192)
            and key.shape == self.value.shape
            and key.shape[:-3] == query.shape[:-3]
            and query.numel() * key.numel() > 0
            and self.dropout_p < 1
            and self.scale > 0
            # Flash aligns the diagonal with the last key, and torch with the first.
            and (not self.is_causal or query.shape[-2] == key.shape[-2])
        )

    def as_efficient(self) -> efficient_attention.Problem | None:
        """The call for the memory-efficient kernel, if that can run it. Strides play no part here either."""
        operands = self.query, self.key, self.value
        if self.dropout_p == 1 or self.scale <= 0 or not efficient_attention.takes(*operands):
            return None
        return efficient_attention.Problem(operands, self.bias, self.is_causal)

    def operands(self) -> list[Tensor]:
        """Query, key and value in float32 or float64, with one head of key and value for each of the query's."""
        dtype = torch.float64 if self.query.dtype == torch.float64 else torch.float32
        heads = self.query.shape[-3]
        return [
            x.to(dtype) if x.shape[-3] == heads else x.to(dtype).repeat_interleave(heads // x.shape[-3], -3)
            for x in (self.query, self.key, self.value)
        ]

    def weights(self, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The softmax of the scores, which is 0 in a row that is all hidden, and their logsumexp."""
        scores = (query @ key.mT).mul_(self.scale)
        if self.bias is not None:
            scores += self.bias.to(scores.dtype)
        if self.is_causal:
            scores.masked_fill_(scores.new_ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
        logsumexp = scores.logsumexp(-1)
        return scores.softmax(-1).masked_fill_(logsumexp.isneginf().unsqueeze(-1), 0), logsumexp

    def dropout(self, weights: Tensor, state: Tensor) -> Tensor | float:
        """The factor for each weight."""
        if self.dropout_p in (0, 1):
            return 1 - self.dropout_p
        seed, offset = state.view(torch.int64)
        is_kept = philox.uniform(seed, offset, weights.shape, torch.float32) >= self.dropout_p
        return is_kept.to(weights.dtype) / (1 - self.dropout_p)


def _fresh_state(device: torch.device) -> Tensor:
    words = _random.next_state(-1 if device.type == "cpu" else device.index, 1)
    return torch.stack([torch.as_tensor(word, device=device) for word in words])


def _by_formula(problem: _Attention) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value = problem.operands()
    weights, logsumexp = problem.weights(query, key)
    state = query.new_zeros(2, dtype=torch.int64)
    if problem.dropout_p:
        state = _fresh_state(query.device)
        weights *= problem.dropout(weights, state)
    return weights @ value, logsumexp, state


def forward(*arguments: Any) -> Sequence[Tensor]:
    problem = _Attention.of(*arguments)
    query = problem.query
    if problem.suits_flash():
        output, logsumexp, *_, state, unused, _ = torch.ops.aten._scaled_dot_product_flash_attention(
            *map(for_kernel, (query, problem.key, problem.value)),
            problem.dropout_p,
            problem.is_causal,
            scale=problem.scale,
        )
        # Torch leaves these uninitialised, and equal inputs should give equal outputs.
        for unset in (unused,) if problem.dropout_p else (unused, state):
            unset.view(torch.int64).zero_()
        return output.unflatten(0, query.shape[:-3]), logsumexp.unflatten(0, query.shape[:-3]), state, unused
    if efficient := problem.as_efficient():
        output, logsumexp, state = efficient.forward(problem.dropout_p, problem.scale)
    else:
        output, logsumexp, state = _by_formula(problem)
    return output, logsumexp, state.view(torch.uint64), state.new_zeros(()).view(torch.uint64)


def _gathered_like(gradient: Tensor, operand: Tensor) -> Tensor:
    """Add up the gradient over the heads and batches that shared the operand."""
    if gradient.shape[-3] != operand.shape[-3]:
        gradient = torch.unflatten(gradient, -3, (operand.shape[-3], -1)).sum(-3)
    return gradient.sum_to_size(operand.shape)


def backward(*arguments: Any) -> Sequence[Tensor]:
    problem = _Attention.of(*arguments[:-5])
    grad_output, output, logsumexp, state, unused = arguments[-5:]
    operands = problem.query, problem.key, problem.value
    if problem.suits_flash():
        gradients = torch.ops.aten._scaled_dot_product_flash_attention_backward(
            *map(for_kernel, (grad_output, *operands, output)),
            logsumexp.flatten(0, -3).contiguous(),
            None,
            None,
            problem.query.shape[-2],
            problem.key.shape[-2],
            problem.dropout_p,
            problem.is_causal,
            state,
            unused,
            scale=problem.scale,
        )
        return [gradient.unflatten(0, problem.query.shape[:-3]) for gradient in gradients]
    if efficient := problem.as_efficient():
        words = state.view(torch.int64)
        gradients = efficient.backward(grad_output, output, logsumexp, words, problem.dropout_p, problem.scale)
        return [_gathered_like(gradient, operand) for gradient, operand in zip(gradients, operands, strict=True)]
    # The saved output and logsumexp are rounded, so the weights are computed afresh.
    query, key, value = problem.operands()
    grad_output = grad_output.to(query.dtype)
    weights, _ = problem.weights(query, key)
    dropped = weights * problem.dropout(weights, state)
    weighted = (grad_output @ value.mT).mul_(dropped)
    grad_scores = (weighted - weights * weighted.sum(-1, keepdim=True)).mul_(problem.scale)
    gradients = grad_scores @ key, grad_scores.mT @ query, dropped.mT @ grad_output
    return [_gathered_like(gradient, operand) for gradient, operand in zip(gradients, operands, strict=True)]
