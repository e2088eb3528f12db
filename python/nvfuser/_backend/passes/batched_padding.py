"""Padding the odd sides of batched products, such as those of attention over windows of 7 x 7.

Their matrices are often small, so a copy would cost what the product gains. Those are padded only where fusions write
the operands and read the result anyway. It is done before a training graph is split, so that both halves share them.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from ..aten import translate
from ..common.rewriting import call_like, erase_unused, renew_example
from ..common.tensors import estimate, example, is_view
from .padding import LEAST_SIDE, extra_sizes, is_transposed
from .views import PERMUTES, axis_order
from .widening import Widening, padding_of

aten = torch.ops.aten

# A shorter side would grow by too large a part, and a smaller product takes less time than a launch.
_LEAST_FUSED_SIDE = 24
_LEAST_ELEMENTS = 1 << 20


def _sides(product: Node) -> list[int]:
    a, b = map(example, product.args)  # type: ignore[arg-type]
    return [estimate(side) for side in (*a.shape[1:], b.shape[2])]


def _extra_sizes(product: Node) -> tuple[int, int, int]:
    m, k, n = _sides(product)
    is_small = estimate(example(product).shape[0]) * max(m * k, k * n, m * n) < _LEAST_ELEMENTS
    return (0, 0, 0) if is_small else extra_sizes(*map(example, product.args), _LEAST_FUSED_SIDE)  # type: ignore[arg-type,call-arg]


def _is_fused(node: Node) -> bool:
    return node.op == "call_function" and not isinstance(translate(node), str)


def _readers(node: Node) -> Iterator[Node]:
    for user in node.users:
        yield from _readers(user) if is_view(user) else [user]


def _needs_no_copy(product: Node, padded: dict[Node, tuple[int, int, int]]) -> bool:
    m, k, n = padded[product]
    operands: Any = product.args
    for operand in (each for each, grows in zip(operands, (m or k, k or n), strict=True) if grows):
        while is_view(operand):
            operand = operand.all_input_nodes[0]
        if not _is_fused(operand) or not all(each in padded or _is_fused(each) for each in _readers(operand)):
            return False
    return not (m or n) or all(map(_is_fused, _readers(product)))


def _chosen(graph: Graph) -> dict[Node, tuple[int, int, int]]:
    products = (node for node in graph.nodes if node.target is aten.bmm.default)
    padded = {node: extra for node in products if any(extra := _extra_sizes(node))}
    while costly := [x for x in padded if min(_sides(x)) < LEAST_SIDE and not _needs_no_copy(x, padded)]:
        padded = {node: extra for node, extra in padded.items() if node not in costly}
    return padded


def _transposed(product: Node, matrices: Node) -> Node:
    return call_like(product, aten.permute.default, matrices, [0, 2, 1])


def _with_zeros(product: Node, matrices: Node, rows: int, columns: int) -> Node:
    if is_transposed(example(matrices)):
        turned = _transposed(product, matrices)
        return _transposed(product, call_like(product, aten.constant_pad_nd.default, turned, [0, rows, 0, columns]))
    return call_like(product, aten.constant_pad_nd.default, matrices, [0, columns, 0, rows])


def _zeroed(product: Node, length: int, rows: Node) -> Node:
    padding = padding_of(product, length, rows)
    if not _is_backward(product):
        return call_like(product, aten.masked_fill.Scalar, rows, padding, 0)
    # Spelt otherwise, so that the partitioner does not take it for the forward graph's value and save that.
    # The backward graph computes these values anyway, and not saving them more than pays for the padding's memory.
    zero = call_like(product, aten.scalar_tensor.default, 0, dtype=example(rows).dtype, device=example(rows).device)
    return call_like(product, aten.where.self, padding, zero, rows)


def _swaps_axes(node: Node) -> bool:
    return node.target in PERMUTES and axis_order(node) == [0, 2, 1]


def _is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") == "is_backward"


def _let_pass(product: Node, following: Node) -> None:
    """Move a product and its views behind a later one, if nothing has read them by then."""
    moved, node = {product: None}, product
    while node is not following:
        node = node.next
        if any(each in moved for each in node.all_input_nodes):
            if not is_view(node):
                return
            moved[node] = None
    for each in reversed(moved):
        following.append(each)


class _Padder:
    def __init__(self) -> None:
        self.replaced: list[Node] = []
        """The former operands."""
        self._widening = Widening()
        self._made: dict[tuple[Node, int, int, bool], Node] = {}

    def reads_widened(self, product: Node) -> bool:
        operands = (each.all_input_nodes[0] if _swaps_axes(each) else each for each in product.all_input_nodes)
        return any(map(self._widening.width_of, operands))

    def _padded(self, product: Node, matrices: Node, rows: int, columns: int) -> Node:
        if rows == columns == 0:
            return matrices
        if _swaps_axes(matrices):
            inner = self._padded(product, matrices.all_input_nodes[0], columns, rows)
            return _transposed(product, inner)
        length = estimate(example(matrices).shape[2])
        is_widened = self._widening.width_of(matrices) == length + columns
        key = matrices, rows, columns, is_widened and _is_backward(product)
        if key not in self._made:
            if is_widened:
                matrices, columns = _zeroed(product, length, self._widening.twin(matrices, length + columns)), 0
            if rows or columns:
                matrices = _with_zeros(product, matrices, rows, columns)
            self._made[key] = matrices
        return self._made[key]

    def pad(self, product: Node, m: int, k: int, n: int) -> None:
        operands: Any = product.args
        users, result = list(product.users), example(product)
        self.replaced += operands
        product.args = self._padded(product, operands[0], m, k), self._padded(product, operands[1], k, n)
        renew_example(product)
        if m or n:
            call = functools.partial(call_like, product, before=product.next)
            rows = call(aten.slice.Tensor, product, 1, 0, -m) if m else product
            kept = call(aten.slice.Tensor, rows, 2, 0, -n) if n else rows
            cut = call(aten.clone.default, kept, memory_format=torch.contiguous_format)
            cut.meta["val"] = result  # the examples of its views share this storage
            for user in users:
                user.replace_input_with(product, cut)
            if n:
                self._widening.add(cut, rows)


def pad_batched_products(graph: Graph) -> None:
    padder, chosen = _Padder(), _chosen(graph)
    for product in (each for each in chosen if not _is_backward(each)):
        padder.pad(product, *chosen[product])
    backward = list(filter(_is_backward, chosen))
    for product, following in itertools.pairwise(backward):
        # Its operand can then come from the kernel that reads the other product's result.
        if padder.reads_widened(product):
            _let_pass(product, following)
    for product in sorted(backward):
        padder.pad(product, *chosen[product])
    for node in padder.replaced:
        erase_unused(node)
