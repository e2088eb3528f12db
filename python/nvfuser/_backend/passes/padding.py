"""Padding the matrices of a large product, which cuBLAS runs several times slower unless rows start on 16 bytes."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from ..common.rewriting import forbid_fusing_onward, insert_traced, replace
from ..common.tensors import estimate, example, is_always, objection

aten = torch.ops.aten

_ALIGNMENT_BYTES = 16
# With a shorter side than this, the copies cost more than the product gains.
LEAST_SIDE = 256


def _uses_tensor_cores(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")
    return dtype in (torch.float16, torch.bfloat16)


def is_transposed(matrix: Tensor) -> bool:
    return is_always(matrix.stride(-2), 1)


def extra_sizes(a: Tensor, b: Tensor, least_side: int = LEAST_SIDE) -> tuple[int, int, int]:
    """What to add to m, k and n: to those that have fixed sizes, and that some matrix is stored along."""
    sides = *a.shape[-2:], b.shape[-1]
    if objection(a, [b]) or not _uses_tensor_cores(a.dtype) or min(map(estimate, sides)) < least_side:
        return 0, 0, 0
    matters = is_transposed(a), not is_transposed(a) or is_transposed(b), True
    grain = _ALIGNMENT_BYTES // a.dtype.itemsize
    m, k, n = (
        -side % grain if isinstance(side, int) and does else 0 for side, does in zip(sides, matters, strict=True)
    )
    return m, k, n


def _swaps_axes(node: Node) -> bool:
    return node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0])


def _pad(rows: int, columns: int, matrix: Tensor) -> Any:
    if is_transposed(matrix):
        return aten.constant_pad_nd(matrix.t(), [0, rows, 0, columns]).t()
    return aten.constant_pad_nd(matrix, [0, columns, 0, rows])


def _cut_product(m: Any, n: Any, a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.mm(a, b)
    product = product if m is None else product[:m]
    product = product if n is None else product[:, :n]
    return (product if bias is None else product + bias).contiguous()


def _sum_the_padded_copy(matrix: Node, padded: Node, extra_columns: int) -> None:
    """Sum a bias's gradient from the padded copy, since nothing else needs the matrix to be stored as well."""
    for user in list(matrix.users):
        if user.target is aten.sum.dim_IntList and user.args[1:] == ([0], True) and not user.kwargs and padded < user:
            replace(user, insert_traced(user, lambda x: x.sum([0], True)[:, : -extra_columns or None].clone(), padded))
            forbid_fusing_onward(padded)  # a sum down columns has no registers to spare for a padded loss


def pad_products(graph: Graph) -> None:
    # By the matrix under any transposes, so that a gradient which two products read is padded once.
    made: dict[tuple[Node, int, int], Node] = {}

    def padded(before: Node, matrix: Node, rows: int, columns: int) -> Node:
        if rows == columns == 0:
            return matrix
        if (matrix, rows, columns) not in made:
            if _swaps_axes(matrix):
                new = insert_traced(before, torch.t, padded(before, matrix.all_input_nodes[0], columns, rows))
            else:
                new = insert_traced(before, functools.partial(_pad, rows, columns), matrix)
            made[matrix, rows, columns] = new
        return made[matrix, rows, columns]

    for node in list(graph.nodes):
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs:
            continue
        *bias, a, b = node.args
        m, k, n = extra_sizes(example(a), example(b))
        if m or k or n:
            cut = functools.partial(_cut_product, -m or None, -n or None)
            replace(node, insert_traced(node, cut, padded(node, a, m, k), padded(node, b, k, n), *bias))
    for (matrix, _, columns), copy in made.items():
        _sum_the_padded_copy(matrix, copy, columns)
    for node in reversed(graph.nodes) if made else ():
        if _swaps_axes(node) and not node.users:
            graph.erase_node(node)
