"""What several stages know of torch's fused attention kernels."""

from __future__ import annotations

import torch
from torch.fx import Node

from ..._support.biases import ALIGNMENT
from .tensors import base_of, example, is_always

aten = torch.ops.aten

FLASH = aten._scaled_dot_product_flash_attention.default
CUDNN = aten._scaled_dot_product_cudnn_attention.default
EFFICIENT = aten._scaled_dot_product_efficient_attention.default
CPU_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default

#: In the `meta` of the last op of an attention that runs as the formula.
FORMULA_REASON = "nvfuser_formula_reason"


def suits_kernels(operand: Node) -> bool:
    """Whether the rows of a query, key or value are dense and aligned. No guard says where an input starts."""
    x = example(operand)
    steps = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if not is_always(size, 1)]
    is_aligned = all(is_always(each % ALIGNMENT, 0) for each in (x.storage_offset(), *steps))
    has_repeats = any(is_always(each, 0) for each in steps)
    return base_of(operand).op == "call_function" and is_always(x.stride(-1), 1) and is_aligned and not has_repeats
