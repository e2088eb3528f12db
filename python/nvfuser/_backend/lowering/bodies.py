"""Compiling the graphs that higher-order ops call: the branches of `cond`, the bodies of loops, and nested regions."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from ..common.report import GraphReport
from ..common.tensors import example
from . import control_flow
from .control_flow import Body, order_of
from .listing import Listing

_LOOPS: dict[str, Callable[..., Any]] = {
    "while_loop": control_flow.while_loop,
    "while_loop_stack_output": control_flow.while_loop_stack_output,
    "scan": control_flow.scan,
    "map_impl": control_flow.map_impl,
}
_STEPS = {"cond": control_flow.cond, "invoke_subgraph": control_flow.invoke_subgraph, **_LOOPS}
# These call their bodies on tensors of the traced shapes. Others, such as `associative_scan`, use other shapes.
_CALL_AS_TRACED = {*_STEPS, "switch", "invoke_quant", "invoke_quant_packed", "hints_wrapper"}
_WRAPPERS = {"auto_functionalized_v2": 0, "with_effects": 1}
"""The ops that call another, and where that is among their arguments."""


def higher_order_name(node: Node) -> str | None:
    """The higher-order op that a node calls, itself or through a wrapper."""
    op: Any = node.target
    if isinstance(op, torch._ops.HigherOrderOperator) and op.__name__ in _WRAPPERS:
        op = node.args[_WRAPPERS[op.__name__]]
    return op.__name__ if isinstance(op, torch._ops.HigherOrderOperator) else None


def bodies_of(node: Node, module: GraphModule) -> dict[Node, GraphModule]:
    held = {each: attrgetter(str(each.target))(module) for each in node.all_input_nodes if each.op == "get_attr"}
    return {each: value for each, value in held.items() if isinstance(value, GraphModule)}


def _compiled(
    traced: GraphModule, compile_body: Callable[[GraphModule], tuple[Listing, GraphReport]]
) -> tuple[Body, GraphReport]:
    graph = Graph()
    results = graph.graph_copy(traced.graph, {})
    returns_sequence = isinstance(results, list | tuple)
    graph.output(results if returns_sequence else [results])
    listing, report = compile_body(GraphModule(traced, graph))
    orders = [order_of(example(node)) for node in graph.find_nodes(op="placeholder")]
    return Body(listing, orders, returns_sequence), report


def compile_bodies(
    module: GraphModule, graph: Graph, compile_body: Callable[[GraphModule], tuple[Listing, GraphReport]]
) -> dict[Node, tuple[str, list[GraphReport]]]:
    """Hand each call its bodies compiled, and return the name of each such call with the reports on its bodies."""
    compiled: dict[GraphModule, tuple[Body, GraphReport]] = {}
    calls = {}
    for node in list(graph.nodes):
        if (name := higher_order_name(node)) not in _CALL_AS_TRACED:
            continue
        bodies = bodies_of(node, module)
        for traced in bodies.values():
            compiled[traced] = compiled.get(traced) or _compiled(traced, compile_body)
        calls[node] = str(name), [compiled[traced][1] for traced in bodies.values()]
        given: dict[Node, Any] = {each: each for each in node.all_input_nodes}
        given |= {each: compiled[traced][0] for each, traced in bodies.items()}
        node.args, node.kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
        for each in bodies:
            if not each.users:
                graph.erase_node(each)
        # A call that writes its operands has a wrapper or keywords, and stays torch's.
        if name in _STEPS and getattr(node.target, "__name__", "") == name and not any(node.kwargs.values()):
            node.target = _STEPS[name]
            node.kwargs = {"orders": [order_of(each) for each in example(node)]} if name in _LOOPS else {}
    return calls


def uncompiled_bodies(module: GraphModule, graph: Graph) -> dict[Node, tuple[str, str]]:
    """The calls that still have a traced body, each with its name and reason for the report."""
    names = {node: name for node in graph.nodes if (name := higher_order_name(node)) and bodies_of(node, module)}
    return {node: (name, "nvfuser cannot compile its body, which torch runs op by op") for node, name in names.items()}
