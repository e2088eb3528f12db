"""Handing attention with a few queries to one fusion, whose core makes a single kernel of it.

Its two batched products become sums of broadcast products. Those are far too large to store, so they and the softmax
between them are computed by the fusion that owns the last sum.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Graph, Node

from ..aten import Kind, Translation, translate
from ..common.attention import suits_generated_kernel
from ..common.rewriting import IS_INLINED, call_like
from ..common.sizes import take_sizes_from_inputs
from ..common.tensors import example, written_by

aten = torch.ops.aten

_PRODUCT, _SUM = aten.bmm.default, aten.sum.dim_IntList
_OF_SOFTMAX = aten.amax.default, _SUM
_ON_WEIGHTS = (
    aten.sum,
    aten.clamp_min,
    aten.reciprocal,
    aten.mul,
    aten.div,
    aten._to_copy,
    aten.clone,
    aten._unsafe_view,
)


def _has_few_queries(product: Node) -> bool:
    """A query stands in for the values until they are found, which spares most products the search."""
    query = example(product.all_input_nodes[0])
    return suits_generated_kernel(query, query, query.dtype)


def _is_on_scores(node: Node) -> bool:
    translation = translate(node)
    return isinstance(translation, Translation) and (translation.kind != Kind.ONCE or node.target in _OF_SOFTMAX)


def _is_one_softmax(nodes: Collection[Node]) -> bool:
    """Whether they hold a softmax over the keys, whose weights are then only scaled, as the core's kernel needs."""
    powers = [node for node in nodes if node.target is aten.exp.default]
    reductions = [node for node in nodes if node.target in _OF_SOFTMAX]
    if len(powers) != 1 or tuple(node.target for node in reductions) != _OF_SOFTMAX:
        return False
    weights = {*powers}
    for node in nodes:
        target: Any = node.target
        if not weights.isdisjoint(node.all_input_nodes):
            weights.add(node)
            if not target.is_view and target.overloadpacket not in _ON_WEIGHTS:
                return False
    return all(node.args[1:2] in (([-1],), ([example(node.all_input_nodes[0]).ndim - 1],)) for node in reductions)


def _from_scores_to_result(scores: Node) -> list[Node] | None:
    """This product and all that is made of it, in the graph's order, if that all ends in the weights of one more."""
    found, awaited, node = {scores: None}, set(scores.users), scores
    while awaited:
        node = node.next
        if written_by(node):  # the scores will be computed after it
            return None
        if node not in awaited:
            continue
        awaited.remove(node)
        if node.target is _PRODUCT:
            is_last = not awaited and node.args[1] not in found
            return [*found, node] if is_last and _is_one_softmax(found) else None
        if not _is_on_scores(node):
            return None
        found[node] = None
        awaited.update(node.users)
    return None


def _round_query(scores: Node) -> None:
    """A fusion that computes the query would keep it in float32, which tensor cores cannot take."""
    query = scores.all_input_nodes[0]
    if (narrow := example(query).dtype) == torch.float32:
        return
    for dtype in torch.float32, narrow:
        query = call_like(scores, aten._to_copy.default, query, dtype=dtype)
        query.meta[IS_INLINED] = True
    scores.update_arg(0, query)


def _spell_as_sum(product: Node) -> None:
    left, right = product.args
    rows, columns = (call_like(product, aten.unsqueeze.default, *each) for each in ((left, 3), (right, 1)))
    terms = call_like(product, aten.mul.Tensor, rows, columns)
    terms.meta[IS_INLINED] = True
    product.target, product.args = _SUM, (terms, [2])


def fuse_attention_of_few_queries(graph: Graph) -> None:
    products = list(filter(_has_few_queries, graph.find_nodes(op="call_function", target=_PRODUCT)))
    if products:
        take_sizes_from_inputs(graph)
    for scores in products:
        if scores.target is not _PRODUCT:  # it has ended an earlier attention
            continue
        query = example(scores.all_input_nodes[0])
        *within, result = _from_scores_to_result(scores) or [scores]
        if not within or not suits_generated_kernel(query, example(result.all_input_nodes[-1]), example(result).dtype):
            continue
        # An inlined node reads its operands where its user stands, so it moves there before any write moves up.
        for node in within:
            result.prepend(node)
            node.meta[IS_INLINED] = True
        _round_query(scores)
        _spell_as_sum(scores)
        _spell_as_sum(result)
