"""Attention with a few queries, spelt as the products and the softmax that `passes.few_queries` hands to a fusion."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import guard_int

from ..common.attention import suits_generated_kernel
from ..common.tensors import estimate, is_always
from .calls import Call, autocast_dtype, hazard

# Our blocks read the keys again for every eight heads of a group, where torch's flash kernel reads them once.
_LARGEST_GROUP = 16


def _suits_flash_better(call: Call) -> bool:
    if call.attn_mask is not None or not call.enable_gqa or autocast_dtype(call.query) == torch.float32:
        return False
    return bool(estimate(call.query.shape[-3]) > _LARGEST_GROUP * estimate(call.key.shape[-3]))


def _leaves_choice_open() -> bool:
    """A program that allows only torch's formula, or only its fused kernels, is asking for those."""
    is_on = cuda.math_sdp_enabled, cuda.flash_sdp_enabled, cuda.mem_efficient_sdp_enabled, cuda.cudnn_sdp_enabled
    formula, *kernels = (each() for each in is_on)  # type: ignore[no-untyped-call]
    return bool(formula) and any(kernels)


def is_generated(call: Call) -> bool:
    """Whether a kernel of ours runs the call."""
    needs_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in call.tensors().values())
    if needs_gradient or not is_always(call.dropout_p, 0) or not _leaves_choice_open():  # type: ignore[arg-type]
        return False
    suits = suits_generated_kernel(call.query, call.value, autocast_dtype(call.query))
    return suits and not hazard(call) and not _suits_flash_better(call)


def _widened(x: Tensor) -> Tensor:
    return x.to(autocast_dtype(x)).float()


def _for_each_head(x: Tensor, heads: int) -> Tensor:
    *batch, own, length, width = x.shape
    return x.unsqueeze(-3).expand(*batch, own, heads // own, length, width).flatten(-4, -3)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """It is always a `bmm`, where `matmul` would make an `mm` of some shapes."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    a, b = (x.expand(*batch, -1, -1).reshape(math.prod(batch), *x.shape[-2:]) for x in (a, b))
    return torch.bmm(a, b).view(*batch, a.shape[-2], b.shape[-1])


def attend_by_formula(call: Call) -> Tensor:
    dtype, mask = autocast_dtype(call.query), call.attn_mask
    query, key, value = map(_widened, (call.query, call.key, call.value))
    # A fusion that computes the query would keep it in float32, which tensor cores cannot take.
    query = query.to(dtype).float()
    if call.enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    if call.is_causal:
        rows, columns = (torch.arange(each.shape[-2], device=query.device) for each in (query, key))
        mask = columns <= rows.unsqueeze(-1)
    elif mask is not None and mask.dtype != torch.bool:
        mask = _widened(mask)
    # A model has one width of heads. From a symbolic one, torch would compute the scale on the host at every call.
    scale = 1 / math.sqrt(guard_int(query.shape[-1])) if call.scale is None else call.scale
    with torch.autocast(query.device.type, enabled=False):
        scores = _product(query, key.mT) * scale
        if mask is not None:
            scores = torch.where(mask, scores, -math.inf) if mask.dtype == torch.bool else scores + mask
        # The two bounds matter only where every key is hidden. Torch gives zeros there.
        raised = (scores - scores.amax(-1, keepdim=True).clamp_min(torch.finfo(torch.float32).min)).exp()
        weights = raised * raised.sum(-1, keepdim=True).clamp_min(1).reciprocal()
        return _product(weights, value).to(dtype)
