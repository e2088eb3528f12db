"""Matrix products of few rows. The rest are calls, with the reason, unless `lowering.absorbing` moves them."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

from ... import _C
from ..common.tensors import estimate, example, is_always
from .table import TABLE, Kind, name_of, require, translates
from .terms import Operand, Term, ops

PRODUCTS = "aten::mm", "aten::addmm", "aten::mv"
_NO_GPU = -1


def _kind_of(node: Node) -> Kind | None:
    entry = TABLE.get(name_of(node.target)) if node.op == "call_function" else None
    return entry[0] if entry else None


def _views_of(node: Node) -> list[Node]:
    """The node, and what it views in turn."""
    return [node, *_views_of(node.all_input_nodes[0])] if _kind_of(node) == Kind.VIEW else [node]


def _has_one_step(x: Operand) -> bool:
    """Whether its rows are a batch of single tokens. Then they stay few, where a sequence's length may be anything."""
    shapes = (example(node).shape for node in _views_of(x.node))
    return any(is_always(size, 1) for shape in shapes for size in shape[1:-1])


def _linear(result: Tensor, x: Operand, weight: Operand, depth_axis: int, bias: Operand | None = None) -> Term:
    """`x` times a matrix whose summed axis is `depth_axis`."""
    require(result.dtype in (torch.float16, torch.bfloat16), "its operands are not 16-bit floats")
    sizes = x.example.shape[0] if x.ndim == 2 else 1, weight.example.shape[1 - depth_axis], x.example.shape[-1]
    rows, features, depth = (estimate(size) for size in sizes)
    fixed = sizes[1:] if _has_one_step(x) and not has_free_unbacked_symbols(sizes) else sizes
    require(all(isinstance(size, int) for size in fixed), "its sizes may vary")
    require(0 not in (rows, features, depth), "an operand has no elements")
    computes_weight = _kind_of(_views_of(weight.node)[-1]) is not None
    has_gpu = result.device.type == "cuda" and torch.cuda.is_available()
    reason = _C.why_library_product(rows, features, depth, computes_weight, result.device.index if has_gpu else _NO_GPU)
    require(not reason, reason)
    is_along_depth = is_always(weight.example.stride(depth_axis), 1)
    require(is_along_depth, "its weight is not stored with the summed axis innermost")
    narrow = [each and ops.cast(each, result.dtype) for each in (x, weight, bias)]
    matrix = narrow[1] if depth_axis == 1 else ops.permute(narrow[1], [1, 0])
    return ops.linear(narrow[0], matrix, narrow[2]).to(result.dtype)


@translates(Kind.ONCE, "mm")
def _mm(result: Tensor, x: Operand, weight: Operand) -> Term:
    return _linear(result, x, weight, 0)


@translates(Kind.ONCE, "addmm")
def _addmm(result: Tensor, bias: Operand, x: Operand, weight: Operand, beta: float = 1, alpha: float = 1) -> Term:
    require(beta == alpha == 1, "it scales its product or its bias")
    return _linear(result, x, weight, 0, bias)


@translates(Kind.ONCE, "mv")
def _mv(result: Tensor, weight: Operand, x: Operand) -> Term:
    return _linear(result, x, weight, 1)
