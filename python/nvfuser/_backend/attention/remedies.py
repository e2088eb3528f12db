"""Spelling a call of attention another way, with the same result, so that a quicker kernel takes it."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..._support.biases import ALIGNMENT, AbsorbedRows, can_absorb, with_aligned_rows
from ..common.attention import EFFICIENT
from .calls import Call, autocast_dtype
from .masks import Proved


def _dense(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _cast(x: Tensor) -> Tensor:
    """Autocast would do this later, and write out the repeats of an expanded bias."""
    return x.to(autocast_dtype(x))


class _InPlaceOf(torch.autograd.Function):
    """Has the values of `stand_in`, and hands its gradient to `bias`, element by element."""

    @staticmethod
    def forward(_context: Any, bias: Tensor, stand_in: Tensor) -> Tensor:
        return stand_in.expand(bias.shape)

    @staticmethod
    def backward(_context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, factors: Tensor) -> Tensor:
        context.save_for_backward(factors)
        return x.view_as(x)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return (gradient * context.saved_tensors[0]).to(gradient.dtype), None


def _standing_for(mask: Tensor, compact: Tensor) -> Tensor:
    aligned = compact if guard_or_false(compact.shape[-1] % ALIGNMENT == 0) else with_aligned_rows(compact)
    return _InPlaceOf.apply(mask, aligned) if mask.requires_grad else aligned  # type: ignore[no-untyped-call]


def suits_efficient_kernel(call: Call) -> bool:
    operands = call.query, call.key, call.value, call.attn_mask
    return call.query.is_cuda and cuda.can_use_efficient_attention(
        cuda.SDPAParams(*operands, float(call.dropout_p), call.is_causal, False)
    )


def _like_the_formula(call: Call, mask: Tensor, bias: Tensor) -> Tensor:
    """Attention by a kernel, with the formula's results and gradients even in rows that are all hidden.

    The memory-efficient kernel and the CPU's give 0 for a row of -inf, which cuDNN's does not promise.
    """
    absorbed = None
    if bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf).to(call.query.dtype)
    elif can_absorb(bias.dtype):
        absorbed = AbsorbedRows(bias, bias.amax(-1, keepdim=True))
        bias = absorbed.bias
    bias = _standing_for(mask, bias)
    call = replace(call, attn_mask=bias)
    if suits_efficient_kernel(call):
        operands = call.query, call.key, call.value, bias.expand(*call.query.shape[:-1], -1)
        keeps_logsumexp = torch.is_grad_enabled() and any(each.requires_grad for each in operands)
        scale = None if call.scale is None else float(call.scale)
        result: Tensor = EFFICIENT(*operands, keeps_logsumexp, float(call.dropout_p), False, scale=scale)[0]
    else:
        result = call.run()
    if absorbed is None or not result.requires_grad:
        return result
    return _ScaledGradient.apply(result, absorbed.gradient_factors())  # type: ignore[no-untyped-call,no-any-return]


@dataclass(frozen=True)
class Remedy:
    proved: Proved
    leaves_formula: bool = False
    """Whether eager would run the formula, and we aim for a kernel."""
    misplaced: Collection[str] = ()
    """Which of query, key and value a kernel could not read where they lie."""
    repeats_heads: bool = False

    @property
    def drops_mask(self) -> bool:
        return self.proved.changes_nothing or self.proved.is_causal

    def __call__(self, call: Call) -> Tensor:
        if call.query.ndim == call.key.ndim == call.value.ndim == 3:
            batched = replace(call, query=call.query[None], key=call.key[None], value=call.value[None])
            return self(batched).squeeze(0)
        operands: dict[str, Any] = {name: _cast(getattr(call, name)) for name in ("query", "key", "value")}
        if not self.leaves_formula:
            return self._attend(replace(call, **operands))
        # A kernel saves its operands and its result, to which the formula lets a program write later. So they are
        # copied here, and once the graph is free of writes, `passes.attention` skips the copies that change nothing.
        copies: dict[str, Any] = {
            name: _dense(x) if name in self.misplaced else x.clone() for name, x in operands.items()
        }
        return self._attend(replace(call, **copies)).clone()

    def _attend(self, call: Call) -> Tensor:
        if self.repeats_heads:
            key, value = (x.repeat_interleave(call.query.shape[-3] // x.shape[-3], -3) for x in (call.key, call.value))
            call = replace(call, key=key, value=value, enable_gqa=False)
        if call.attn_mask is None:
            return call.run()
        if self.drops_mask:
            return replace(call, attn_mask=None, is_causal=self.proved.is_causal).run()
        mask = call.attn_mask
        if self.leaves_formula:  # the kernels broadcast any axis but the last, and some want all four
            mask = mask.expand(*[*[1] * call.query.ndim, *mask.shape][-call.query.ndim : -1], call.key.shape[-2])
            return _like_the_formula(call, mask, self._compact(mask.detach()))
        compact = self._compact(mask.detach())
        return replace(call, attn_mask=_standing_for(mask, compact) if mask.requires_grad else compact).run()

    def _compact(self, mask: Tensor) -> Tensor:
        """It is a copy, since a view of a larger mask would have all of that computed and stored."""
        for axis in self.proved.repeated_axes:
            mask = mask.narrow(axis, 0, 1)
        return _cast(_dense(mask))
