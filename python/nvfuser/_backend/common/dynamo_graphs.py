"""Questions about a graph of Dynamo, whose calls are the program's own and have been run on fake tensors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from .memory import overloads
from .tensors import storage_id

_ARITHMETIC = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNING = {"setitem", "__setitem__", *(form.format(op) for op in _ARITHMETIC.split() for form in ("i{}", "__i{}__"))}


def example_value(node: Node) -> Any:
    return node.meta.get("example_value")


def is_plain(value: Any) -> bool:
    return isinstance(value, FakeTensor) and value.layout == torch.strided


def name_of_call(node: Node) -> str:
    target = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(target, "__name__", target)) if node.op in ("call_function", "call_method") else ""


def aten_ops(name: str) -> list[Any]:
    """The ATen overloads that have the name of a function or method."""
    packet = getattr(torch.ops.aten, name, None)
    is_op = isinstance(packet, torch._ops.OpOverloadPacket)
    return [getattr(packet, name) for name in packet.overloads()] if is_op else []  # type: ignore[union-attr]


def works_in_place(name: str) -> bool:
    """Whether a function or method of this name writes its first argument."""
    return name in _ASSIGNING or (name.endswith("_") and not name.endswith("__") and name not in ("and_", "or_"))


def reshapes_in_place(name: str) -> bool:
    return works_in_place(name) and any(torch.Tag.inplace_view in op.tags for op in aten_ops(name))


def is_custom_write(function: Any) -> bool:
    return any(op._schema.is_mutable for op in overloads(function) if op.namespace != "aten")


def _targets(node: Node) -> list[Tensor]:
    """What a call writes, as far as its spelling tells."""
    written = [node.kwargs.get("out"), node.all_input_nodes if is_custom_write(node.target) else ()]
    is_given_inplace = any(each is True for each in (*node.args, node.kwargs.get("inplace")))
    returns_operand = any(example_value(each) is example_value(node) for each in node.all_input_nodes[:1])
    if works_in_place(name_of_call(node)) or (is_given_inplace and returns_operand):
        written += node.args[:1]
    return list(filter(is_plain, tree_leaves(map_arg(written, example_value))))


def written_storages(graph: Graph) -> set[int]:
    """The storages that the graph writes.

    The examples' versions would not do: making a fake tensor may count as a write, and a foreach op does not.
    """
    return {storage_id(x) for node in graph.nodes for x in _targets(node)}


def reshaped_tensors(graph: Graph) -> list[Tensor]:
    """The examples whose sizes or strides it changes in place."""
    return [x for node in graph.nodes if reshapes_in_place(name_of_call(node)) for x in _targets(node)]


def reshapes_of_written_inputs(graph: Graph) -> list[Node]:
    """The calls, such as `t_`, that change the shape of a written input in place.

    Dynamo cuts the graph there, unless the input is reached as the result of another op.
    """
    inputs = {id(example_value(node)) for node in graph.find_nodes(op="placeholder")}
    reshapes = [node for node in graph.nodes if reshapes_in_place(name_of_call(node))]
    written = {storage_id(x) for node in graph.nodes if reshapes and node not in reshapes for x in _targets(node)}
    views = (node for node in reshapes if not name_of_call(node).startswith(("set_", "resize", "detach")))
    return [node for node in views if any(id(x) in inputs and storage_id(x) in written for x in _targets(node))]


def copy_of(module: GraphModule) -> GraphModule:
    """A copy to edit, since Dynamo reads the inputs of its own graph again once that is compiled."""
    graph = Graph()
    copies: dict[Node, Node] = {}
    graph.output(graph.graph_copy(module.graph, copies))
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node]._dynamo_source = getattr(node, "_dynamo_source", None)
    copy: Any = GraphModule(module, graph)
    copy.meta = dict(module.meta)
    copy._param_name_to_source = getattr(module, "_param_name_to_source", {})
    return copy  # type: ignore[no-any-return]
