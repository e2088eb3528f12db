"""Attention on the meta device, for estimates. Torch would trace its formula there, where a GPU has fused kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch import Tensor

from .calls import Call, hazard

aten: Any = torch.ops.aten


def has_stand_in(call: Call) -> bool:
    operands = call.query, call.key, call.value
    is_plain = all(each.ndim == 4 for each in operands) and call.query.dtype != torch.float64
    return call.query.is_meta and is_plain and not hazard(call)


def attend_as_on_a_gpu(call: Call) -> Tensor:
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    settings = {"dropout_p": call.dropout_p, "is_causal": call.is_causal, "scale": call.scale}
    if mask is None and query.dtype.itemsize == 2:
        return cast(Tensor, aten._scaled_dot_product_flash_attention(query, key, value, **settings)[0])
    if call.enable_gqa:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], 1) for each in (key, value))
    if mask is not None:
        mask = torch.where(mask, 0, -torch.inf).to(query.dtype) if mask.dtype == torch.bool else mask
        mask = mask.expand(*query.shape[:-1], key.shape[-2])
    keeps_sums = torch.is_grad_enabled()
    results = aten._scaled_dot_product_efficient_attention(query, key, value, mask, keeps_sums, **settings)
    return cast(Tensor, results[0])


def _attend(*args: Any, **kwargs: Any) -> Any:
    if has_stand_in(call := Call(*args, **kwargs)):
        return attend_as_on_a_gpu(call)
    return aten.scaled_dot_product_attention.default.decompose(*args, **kwargs)


@contextlib.contextmanager
def eager_attention_as_on_a_gpu() -> Iterator[None]:
    """This goes through the dispatcher, because a function mode would make Dynamo compile again."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("scaled_dot_product_attention", _attend, "AutogradMeta")
        yield
