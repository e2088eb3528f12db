"""Calling torch's memory-efficient attention, the fused kernel that takes a bias and gives its random state back."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from .._support.biases import ALIGNMENT, LEVEL, MOST_BLOCKS, AbsorbedRows, can_absorb, with_aligned_rows

# The kernel's logsumexp has a multiple of this many rows. The spare ones are infinite.
_ROW_GROUP = 32


def is_available(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def takes(query: Tensor, key: Tensor, value: Tensor) -> bool:
    return (
        query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and query.shape[-1] % ALIGNMENT == value.shape[-1] % ALIGNMENT == 0
        and query.shape[:-3] == key.shape[:-3] == value.shape[:-3]
        and query.numel() * key.numel() * value.numel() > 0
        and max(query.shape[:-3].numel(), query.shape[-3]) <= MOST_BLOCKS
        and is_available(query.device)
    )


def _is_aligned(x: Tensor) -> bool:
    return x.stride(-1) == 1 and x.data_ptr() % 16 == 0 and all(stride % ALIGNMENT == 0 for stride in x.stride()[:-1])


def for_kernel(x: Tensor) -> Tensor:
    """`x` as the fused kernels take it: with one batch axis, and rows that are dense and aligned."""
    x = x.flatten(0, -4)
    return x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def _heads_inside_rows(x: Tensor) -> Tensor:
    """The backward kernel assumes this layout for the output, whatever its strides say."""
    return for_kernel(x.flatten(0, -4).transpose(1, 2).contiguous()).transpose(1, 2)


def _without_repeats(bias: Tensor, scores: Sequence[int]) -> Tensor:
    """The bias with one batch axis, and size 1 along each axis but the last that it only repeats."""
    bias = bias.expand(scores)
    is_shared = all(stride == 0 or size == 1 for size, stride in zip(scores[:-3], bias.stride(), strict=False))
    for axis in range(0 if is_shared else bias.ndim - 3, bias.ndim - 1):
        if bias.stride(axis) == 0:
            bias = bias.narrow(axis, 0, 1)
    return bias.flatten(0, -4)


class Problem:
    """One call's operands, in the form that the kernel takes."""

    def __init__(self, operands: Sequence[Tensor], bias: Tensor | None, is_causal: bool) -> None:
        scores = *operands[0].shape[:-1], operands[1].shape[-2]
        self._batch, heads = scores[:-3], scores[-3]
        repeated = (x if x.shape[-3] == heads else x.repeat_interleave(heads // x.shape[-3], -3) for x in operands)
        query, key, value = map(for_kernel, repeated)
        self._is_causal = is_causal and bias is None
        self._peaks: Tensor | None = None
        self._absorbed: AbsorbedRows | None = None
        if bias is not None:
            bias = _without_repeats(bias, scores)
            if is_causal:  # a row's peak must be among the keys that it sees
                bias = bias.where(bias.new_ones(scores[-2:], dtype=torch.bool).tril_(), -math.inf)
            self._peaks = bias.amax(-1, keepdim=True)
            if can_absorb(bias.dtype):
                self._absorbed = AbsorbedRows(bias, self._peaks)
                bias = self._absorbed.bias
            bias = (bias if _is_aligned(bias) else with_aligned_rows(bias)).expand(*query.shape[:-1], scores[-1])
        self._operands = query, key, value, bias

    def forward(self, dropout_p: float, scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """The output, the logsumexp, and the seed and offset in one tensor."""
        query = self._operands[0]
        output, logsumexp, *words = torch.ops.aten._scaled_dot_product_efficient_attention(
            *self._operands, True, dropout_p, self._is_causal, scale=scale
        )
        logsumexp = logsumexp[..., : query.shape[-2], None]
        if self._peaks is not None:  # the kernel gives 0 for a row that is all -inf
            is_peak = self._peaks.isneginf() if self._absorbed is None else self._peaks.isneginf() | self._absorbed.rows
            logsumexp = torch.where(is_peak, self._peaks, logsumexp)
        state = (
            torch.stack(words).to(query.device, non_blocking=True)
            if dropout_p
            else query.new_zeros(2, dtype=torch.int64)
        )
        return output.unflatten(0, self._batch), logsumexp.squeeze(-1).unflatten(0, self._batch), state

    def _own_logsumexp(self, logsumexp: Tensor) -> Tensor:
        logsumexp = logsumexp.flatten(0, -3)
        if self._peaks is not None:
            logsumexp = logsumexp.masked_fill(self._peaks.squeeze(-1).isneginf(), 0)
        if self._absorbed is not None:
            logsumexp = logsumexp.masked_fill(self._absorbed.rows.squeeze(-1), LEVEL)
        padded = functional.pad(logsumexp, (0, -logsumexp.shape[-1] % _ROW_GROUP), value=math.inf)
        return padded.contiguous()

    def backward(
        self, grad_output: Tensor, output: Tensor, logsumexp: Tensor, state: Tensor, dropout_p: float, scale: float
    ) -> list[Tensor]:
        """The gradients of query, key and value, each with the query's heads."""
        # Torch reads the seed and offset on the host, except while a CUDA graph is captured.
        if not (state.is_cuda and torch.cuda.is_current_stream_capturing()):
            state = state.cpu() if dropout_p else torch.zeros(2, dtype=torch.int64, device="cpu")
        if self._absorbed is not None:
            grad_output = (grad_output.flatten(0, -4) * self._absorbed.gradient_factors()).to(grad_output.dtype)
        gradients = torch.ops.aten._scaled_dot_product_efficient_attention_backward(
            _heads_inside_rows(grad_output),
            *self._operands,
            _heads_inside_rows(output),
            self._own_logsumexp(logsumexp),
            *state.unbind(),
            dropout_p,
            [True, True, True, False],
            self._is_causal,
            scale=scale,
        )
        return [each.unflatten(0, self._batch) for each in gradients[:3]]
