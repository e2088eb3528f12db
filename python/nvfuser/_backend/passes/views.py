"""Making fewer and plainer views. In a fusion they are free, but each that torch makes costs the host microseconds."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..common.tensors import example, transposed

aten = torch.ops.aten

RESHAPES = {aten.view.default, aten._unsafe_view.default}
_KEEPING_ORDER = {*RESHAPES, aten.alias.default, aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims}
PERMUTES = {aten.t.default, aten.transpose.int, aten.permute.default}


def axis_order(permutation: Node) -> list[int]:
    given: Any = permutation.args[1:]
    ndim = example(permutation).ndim
    if permutation.target is aten.permute.default:
        return [axis % ndim for axis in given[0]]
    return transposed(ndim, *given)


def respell_views(graph: Graph) -> None:
    """The partitioner recomputes nothing through a view that it does not know."""
    for node in graph.nodes:
        if node.target is aten.detach.default:
            node.target = aten.alias.default
        elif node.target is aten.transpose.int:
            node.target, node.args = aten.permute.default, (node.args[0], axis_order(node))


def _bypass(alias: Node) -> None:
    """Have an alias's users take its operand, except that each result of the graph stays an object of its own."""
    alias.replace_all_uses_with(alias.all_input_nodes[0], lambda user: user.op != "output")


def shorten_chains_of_views(graph: Graph) -> None:
    for node in graph.nodes:
        if node.op != "call_function" or not node.args or not isinstance(inner := node.args[0], Node):
            continue
        if node.target in RESHAPES:
            while inner.target in _KEEPING_ORDER:
                inner = inner.all_input_nodes[0]
            node.update_arg(0, inner)
        elif node.target in PERMUTES and inner.target in PERMUTES and not node.kwargs and not inner.kwargs:
            base, first = inner.all_input_nodes[0], axis_order(inner)
            order = [first[axis] for axis in axis_order(node)]
            node.target, node.args = aten.permute.default, (base, order)
            if order == sorted(order):
                _bypass(node)
        elif node.target is aten.alias.default:
            _bypass(node)


def _can_move(view: Node, kept: list[Node]) -> bool:
    is_plain = view.target in _KEEPING_ORDER or view.target in PERMUTES
    if not is_plain or len(view.all_input_nodes) != 1 or len(view.users) != 1 or view in kept:
        return False
    # Torch counts these marks to tell which saved tensors may change before the backward pass.
    return not any(each.meta.get("saved_tensor_with_no_vc_check") for each in (view, *view.all_input_nodes))


def save_bases_of_views(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """Views that the forward graph makes only to save them move to the backward graph, where most are fused."""
    output = forward.graph.output_node()
    returned: Any = output.args[0]
    placeholders = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = list(returned)
    for place in range(result_count, len(saved)):
        placeholder = placeholders.get(saved[place].name)
        chain = []
        while placeholder and _can_move(saved[place], returned[:result_count]):
            chain.append(saved[place])
            saved[place] = chain[-1].all_input_nodes[0]
        if placeholder is None or not chain:
            continue
        users, remade = list(placeholder.users), placeholder
        placeholder.meta["val"] = example(saved[place])
        with backward.graph.inserting_before(next(node for node in backward.graph.nodes if node.op != "placeholder")):
            for view in reversed(chain):
                remade = backward.graph.node_copy(view, {view.all_input_nodes[0]: remade}.__getitem__)
        for user in users:
            user.replace_input_with(placeholder, remade)
    output.args = (tuple(saved),)
    for node in reversed(forward.graph.nodes):
        if not node.users and (node.target in _KEEPING_ORDER or node.target in PERMUTES):
            forward.graph.erase_node(node)
    forward.recompile()
    backward.recompile()
