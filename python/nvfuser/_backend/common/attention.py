"""What several stages know of the kernels for attention: torch's fused ones, and the one that we generate."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from ..._support.biases import ALIGNMENT
from .tensors import base_of, estimate, example, is_always, runs_kernels

aten = torch.ops.aten

FLASH = aten._scaled_dot_product_flash_attention.default
CUDNN = aten._scaled_dot_product_cudnn_attention.default
EFFICIENT = aten._scaled_dot_product_efficient_attention.default
CPU_FLASH = aten._scaled_dot_product_flash_attention_for_cpu.default

#: In the `meta` of the last op of an attention that runs as the formula.
FORMULA_REASON = "nvfuser_formula_reason"

# With more, tensor cores repay the tiles that torch's kernels pad the queries to.
_MOST_QUERIES = 8
_WIDEST_HEAD = 256


def suits_generated_kernel(query: Tensor, value: Tensor, dtype: torch.dtype) -> bool:
    """The queries must be few at every size that the trace serves."""
    if not statically_known_true(query.shape[-2] <= _MOST_QUERIES) or not runs_kernels(query.device):
        return False
    if dtype not in (torch.float16, torch.bfloat16, torch.float32) or free_unbacked_symbols((query, value)):
        return False
    if not all(0 < estimate(each.shape[-1]) <= _WIDEST_HEAD for each in (query, value)):
        return False
    return not query.is_cuda or torch.cuda.get_device_capability(query.device) >= (8, 0)


def suits_kernels(operand: Node) -> bool:
    """Whether the rows of a query, key or value are dense and aligned. No guard says where an input starts."""
    x = example(operand)
    steps = [stride for size, stride in zip(x.shape[:-1], x.stride(), strict=False) if not is_always(size, 1)]
    is_aligned = all(is_always(each % ALIGNMENT, 0) for each in (x.storage_offset(), *steps))
    has_repeats = any(is_always(each, 0) for each in steps)
    return base_of(operand).op == "call_function" and is_always(x.stride(-1), 1) and is_aligned and not has_repeats
