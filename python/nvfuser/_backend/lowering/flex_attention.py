"""Handing `flex_attention` to Inductor, which has torch's only fused kernel for it.

Torch's op by itself stores every score.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..common.tensors import SYMBOLS, example, runs_kernels
from .bodies import bodies_of, higher_order_name
from .control_flow import in_orders, order_of

_NAMES = "flex_attention", "flex_attention_backward"


def flex_attention_calls(module: GraphModule) -> list[Node]:
    """The calls in a graph of Dynamo or of ATen ops, and in its bodies."""
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    return [node for graph in graphs for node in graph.nodes if higher_order_name(node) in _NAMES]


def warn_of_unfused(name: str, cause: str) -> str:
    """Warn that an op runs unfused, and return the reason for the report."""
    warnings.warn(f"nvfuser: {name} runs unfused and stores every score, because {cause}", stacklevel=2)
    return f"it runs unfused and stores every score, as {cause}"


def _operands(call: Node, module: GraphModule) -> list[Node]:
    """Its inputs, after the sizes that theirs are made of: Inductor cannot solve a size of `2 * n` for `n`."""
    bodies = bodies_of(call, module)
    inputs = [each for each in call.all_input_nodes if each not in bodies]
    symbols = free_symbols([value for value in map(example, inputs) if isinstance(value, (Tensor, *SYMBOLS))])
    sizes: dict[Any, Node] = {}
    for node in call.graph.nodes:
        if node is call:
            break
        if isinstance(value := example(node), torch.SymInt) and value.node.expr in symbols:
            sizes.setdefault(value.node.expr, node)
    return list(dict.fromkeys([*sizes.values(), *inputs]))


def _example_for_inductor(node: Node) -> Any:
    """Inductor binds a size under the symbol that it first had, though tensors use the one that has replaced that."""
    value = example(node)
    if not isinstance(value, torch.SymInt) or value.node.expr == value.node._expr:
        return value
    return value.node.shape_env.create_symintnode(value.node.expr, hint=value.node.hint)


def _taken_from(node: Node) -> list[Node]:
    """The nodes that take a call's nested results apart, each before those that take from it."""
    return [each for user in node.users for each in (user, *(_taken_from(user) if _is_nested(user) else ()))]


def _is_nested(node: Node) -> bool:
    return isinstance(example(node), list | tuple)


def _compiled(call: Node, module: GraphModule, operands: list[Node], results: list[Node]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    bodies, examples = bodies_of(call, module), [_example_for_inductor(each) for each in operands]
    graph = Graph()
    copies = {each: graph.placeholder(f"input_{place}") for place, each in enumerate(operands)}
    copies |= {each: graph.get_attr(each.name) for each in bodies}
    for node in call, *_taken_from(call):
        args, kwargs = map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = graph.create_node(node.op, node.target, args, kwargs)
    graph.output(tuple(copies[each] for each in results))
    alone = GraphModule({each.name: body for each, body in bodies.items()}, graph)
    with (
        # Inductor would overwrite what the context holds for our graph. Its guards still reach the same shapes.
        tracing(TracingContext(detect_fake_mode(examples))),
        torch._functorch.config.patch(bundled_autograd_cache=False),  # or it would not use its own cache
        torch.no_grad(),
        torch._C._DisableAutocast(),
    ):
        kernel: Any = compile_fx(alone, examples, config_patches={"triton.cudagraphs": False})
    # The kernel is built for the traced strides, which some of torch's ops do not keep.
    orders = [order_of(each) for each in examples]

    def flex_attention(*inputs: Any) -> Any:
        return kernel(*in_orders(inputs, orders))

    return flex_attention


def _hand_over(call: Node, module: GraphModule) -> None:
    # Inductor makes only some of the results that the op promises, so it is asked for those in use.
    operands, taken = _operands(call, module), _taken_from(call)
    results = [each for each in taken if each.users and not _is_nested(each)]
    call.target = _compiled(call, module, operands, results)
    call.args, call.kwargs, call.meta["val"] = tuple(operands), {}, tuple(map(example, results))
    for place, result in enumerate(results):
        result.args = call, place
    for node in reversed(taken):
        if node not in results:
            call.graph.erase_node(node)


def hand_over_flex_attention(module: GraphModule, graph: Graph) -> dict[Node, tuple[str, str]]:
    """Have each call run Inductor's kernel if it can, and return each one's name and reason for the report."""
    outcomes = {}
    for call in [node for node in graph.nodes if higher_order_name(node) in _NAMES]:
        name = str(higher_order_name(call))
        device = example(call.all_input_nodes[0]).device
        if not runs_kernels(device):
            outcomes[call] = name, warn_of_unfused(name, f"it is on the {device.type} device")
            continue
        try:
            _hand_over(call, module)
        except Exception as error:  # Inductor has no one type for a missing Triton, a small head or a failed build
            cause = str(error).strip().partition("\n")[0] or type(error).__name__
            outcomes[call] = name, warn_of_unfused(name, f"Inductor cannot compile it ({cause})")
        else:
            outcomes[call] = name, "Inductor's fused kernel for it is used"
    return outcomes
