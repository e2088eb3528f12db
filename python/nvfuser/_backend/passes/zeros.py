"""The part of a backward graph that depends only on gradients which are absent, and which eager would not run."""

from __future__ import annotations

import operator
import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..common.rewriting import insert_traced
from ..common.tensors import bytes_of, example, laid_out_like

aten = torch.ops.aten

_SUMS = {aten.add.Tensor, aten.sub.Tensor}
_PRODUCTS = {aten.mul.Tensor, aten.mul.Scalar, aten.mm.default, aten.bmm.default}
_LINEAR_IN_FIRST = {aten.div.Tensor, aten.div.Scalar, aten.sum.default, aten.sum.dim_IntList, aten.mean.dim}
_COPIES = {aten.clone.default, aten._to_copy.default, aten._unsafe_view.default, aten.neg.default, operator.getitem}
_MAKE_ZEROS = {aten.zeros_like.default, aten.new_zeros.default}
_READ_ONLY_SIZES = "sym_", "new_", "empty_like", "ones_like", "full_like"

#: An absent gradient of this size is one zero, repeated. A smaller one is not worth another kernel.
LEAST_REPEATED_BYTES = 16 << 20


def is_tangent(node: Node) -> bool:
    return re.fullmatch(r"tangents_\d+", node.name) is not None


def tangents_that_may_repeat(graph: Graph) -> set[Node]:
    """The large gradients among several, such as that of the logits which a model returns beside its loss."""
    tangents = [*filter(is_tangent, graph.find_nodes(op="placeholder"))]
    return {node for node in tangents if len(tangents) > 1 and bytes_of(node) >= LEAST_REPEATED_BYTES}


def _has_effect(node: Node) -> bool:
    target: Any = node.target
    is_mutable = isinstance(target, torch._ops.OpOverload) and target._schema.is_mutable
    return is_mutable or target is torch.ops.higher_order.with_effects


def find_zeros(graph: Graph, is_absent: Mapping[int, bool]) -> set[Node]:
    """`is_absent` has the place of each gradient among the inputs. The graph is linear in those."""
    inputs = graph.find_nodes(op="placeholder")
    zeros = {inputs[place] for place, flag in is_absent.items() if flag}
    live = {inputs[place] for place, flag in is_absent.items() if not flag}
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        if node.op != "call_function" or (name.startswith(_READ_ONLY_SIZES) and node.target not in _MAKE_ZEROS):
            continue
        operands = node.all_input_nodes
        if live.intersection(operands):
            live.add(node)
        elif zeros.intersection(operands) and not _has_effect(node):
            # A custom backward function may add something of its own.
            is_offset = node.target in _SUMS and not all(each in zeros for each in node.args[:2])
            (live if is_offset else zeros).add(node)
    return zeros


def _is_copy(node: Node) -> bool:
    return node.target in _COPIES or getattr(node.target, "is_view", False)


def _is_filled_with_zeros(node: Node) -> bool:
    if node.target is aten.full.default or node.target is aten.scalar_tensor.default:
        return bool(node.args[-1] == 0)
    return node.target is aten.zeros.default or node.target in _MAKE_ZEROS


def _is_gradient(op: Any) -> bool:
    """Whether it is an op such as `threshold_backward`, whose first operand is the only gradient that it takes."""
    is_backward = getattr(op, "namespace", None) == "aten" and "_backward" in op.name()
    return is_backward and op._schema.arguments[0].name in ("grad", "grad_out", "grad_output")


def _gives_zeros(node: Node, zeros: set[Node]) -> bool:
    """Whether it must, given these, as long as its other operands are finite."""
    are_zeros = [isinstance(each, Node) and each in zeros for each in node.args]
    if node.target in _PRODUCTS:
        return any(are_zeros)
    if node.target in _SUMS or node.target is aten.where.self:
        return all(are_zeros[-2:])
    return any(are_zeros[:1]) and (node.target in _LINEAR_IN_FIRST or _is_copy(node) or _is_gradient(node.target))


def _products_of_constant_zeros(graph: Graph) -> set[Node]:
    """The gradient of `round` and the like is a constant, so nothing tells to which result these belong."""
    found: set[Node] = set()
    for node in graph.nodes:
        if _is_filled_with_zeros(node) or (not found.isdisjoint(node.all_input_nodes) and _gives_zeros(node, found)):
            found.add(node)
    return {node for node in found if not _is_exact(node)}


def keep_constant_gradients_in_backward(joint: Graph) -> None:
    """They need no tangent, so the partitioner might save them, and nothing would then show them to be zeros."""
    for node in _products_of_constant_zeros(joint):
        if node.meta.get("partitioner_tag") == "is_backward":
            node.meta["partitioner_tag"] = "must_be_in_backward"


def _is_exact(node: Node) -> bool:
    """Whether a value that should be zeros is so when the whole graph runs, whatever the saved values."""
    while _is_copy(node):
        node = node.all_input_nodes[0]
    return node.op == "placeholder" or _is_filled_with_zeros(node)


def can_spoil(graph: Graph, zeros: set[Node]) -> bool:
    """Whether a NaN among them could reach a gradient that is wanted."""
    used = (node for node in zeros if any(user not in zeros and user.op != "output" for user in node.users))
    return not all(map(_is_exact, used)) or bool(_products_of_constant_zeros(graph) - zeros)


def _is_like(node: Any, model: Node) -> bool:
    ours, theirs = example(node), example(model)
    return ours.dtype == theirs.dtype and str((ours.shape, ours.stride())) == str((theirs.shape, theirs.stride()))


def _zeros_like(user: Node, node: Node, sizes: Mapping[str, Node]) -> Node:
    """Zeros that do not keep `node` alive, unless its sizes can be had in no other way."""
    value = example(node)
    shape = [size if isinstance(size, int) else sizes.get(str(size)) for size in value.shape]
    if any(size is None for size in shape):
        return insert_traced(user, torch.zeros_like, node)  # type: ignore[no-any-return]
    symbols = [size for size in shape if isinstance(size, Node)]

    def make(*given: Any) -> Any:
        rest = iter(given)
        full: Any = [next(rest) if isinstance(size, Node) else size for size in shape]
        return laid_out_like(value, torch.full(full, 0, dtype=value.dtype, device=value.device))

    with value.fake_mode:
        return insert_traced(user, make, *symbols)  # type: ignore[no-any-return]


def without_zeros(module: GraphModule, is_absent: Mapping[int, bool], may_return_none: bool) -> GraphModule:
    graph = Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    absent = find_zeros(graph, is_absent)
    zeros = absent | _products_of_constant_zeros(graph)
    sizes = {
        str(example(each)): each for each in graph.find_nodes(op="placeholder") if type(example(each)) is torch.SymInt
    }
    for node in [each for each in graph.nodes if each not in zeros]:
        for zero in [each for each in node.all_input_nodes if each in zeros]:
            others = [each for each in node.all_input_nodes if each not in zeros]
            if node.op == "output" and may_return_none and zero in absent:
                node.replace_input_with(zero, None)
            elif node.target is aten.add.Tensor and not node.kwargs and others and _is_like(others[0], node):
                node.replace_all_uses_with(others[0])
            elif zero.op != "placeholder":
                node.replace_input_with(zero, _zeros_like(node, zero, sizes))
    pruned = GraphModule(module, graph)
    graph.eliminate_dead_code(lambda node: (node.is_impure() and node not in zeros) or node.op == "placeholder")
    return pruned


def with_exact_zeros(backward: Graph, is_absent: Mapping[int, bool]) -> Graph:
    """A copy in which no NaN gets out of that part. Unlike `without_zeros`, it needs no examples."""
    graph = Graph()
    graph.output(graph.graph_copy(backward, {}))
    zeros = find_zeros(graph, is_absent) | _products_of_constant_zeros(graph)
    for node in [each for each in graph.nodes if each not in zeros]:
        for zero in [each for each in node.all_input_nodes if each in zeros and not _is_exact(each)]:
            with graph.inserting_before(node):
                node.replace_input_with(zero, graph.call_function(aten.zeros_like.default, (zero,)))
    return graph
