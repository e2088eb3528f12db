"""Changing a traced graph by writing plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx import Node, map_arg
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot, make_fx
from torch.utils.checkpoint import CheckpointPolicy

from .tensors import base_of, example, is_view

ENDS_KERNEL = "nvfuser_ends_kernel"
# Marks a reduction of a product that should join the product's kernel even where that is slower.
SAVES_MEMORY = "nvfuser_saves_memory"
# What the partitioner reads of a node, such as whether it is checkpointed.
_MARKS = "recompute", "ac_graph_id", "partitioner_tag"
# `passes/in_place.py` marks the nodes of each write with the first, and those that only its update needs with both.
WRITES_IN_PLACE = "nvfuser_writes_in_place"
IS_INLINED = "nvfuser_is_inlined"
# Marks the copy of a view that tracing makes for a custom op to write.
STANDS_FOR_VIEW = "nvfuser_stands_for_view"


def traced_node(x: Tensor) -> Node | None:
    """While tracing: the node that makes this tensor, unless this run records no graph."""
    mode = get_proxy_mode()
    if mode is None or not isinstance(x, FunctionalTensor):  # a subclass, or a tensor under `torch.func`
        return None
    with disable_functional_mode():
        slot: Any = get_proxy_slot(x.from_functional(), mode.tracer, None)
    return None if slot is None else slot.proxy.node


def insert_traced(before: Node, function: Callable[..., Any], *operands: Node) -> Any:
    """Add the ops of `function(*operands)` to the graph, and return the node or nodes of its result."""
    examples = [example(each) for each in operands]
    with detect_fake_mode(examples), enable_python_dispatcher():  # type: ignore[union-attr]
        traced = make_fx(lambda *given: function(*given))(*examples).graph
    traced.eliminate_dead_code()
    placeholders = traced.find_nodes(op="placeholder")
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(traced, dict(zip(placeholders, operands, strict=True)))


def _marks(node: Node) -> dict[str, Any]:
    return {mark: node.meta[mark] for mark in _MARKS if mark in node.meta}


def insert_like(model: Node, function: Callable[..., Any], *operands: Node) -> Node:
    """As `insert_traced`. The partitioner treats the new ops as it does `model`, which they precede."""
    node = model.prev
    result: Node = insert_traced(model, function, *operands)
    while (node := node.next) is not model:
        node.meta |= _marks(model)
    return result


def call_like(model: Node, op: Any, *args: Any, before: Node | None = None, **kwargs: Any) -> Node:
    """As `insert_like` for one ATen op, in a small part of the time that tracing takes."""
    with model.graph.inserting_before(before or model):
        node = model.graph.call_function(op, args, kwargs)
    node.meta |= _marks(model) | {"val": example(model)}
    renew_example(node)
    return node


def renew_example(node: Node) -> None:
    """Work out the node's example again, after its operands have changed."""
    args, kwargs = map_arg((node.args, node.kwargs), example)
    with detect_fake_mode([example(node)]), enable_python_dispatcher():  # type: ignore[union-attr]
        node.meta["val"] = node.target(*args, **kwargs)  # type: ignore[operator]


def forbid_recomputing(node: Node) -> None:
    """Have the forward graph save this value, if the backward graph needs it."""
    base_of(node).meta["recompute"] = CheckpointPolicy.MUST_SAVE


def forbid_fusing_onward(node: Node) -> None:
    """Have this value's users read it from memory, because it is too expensive to compute in each of their passes."""
    base_of(node).meta[ENDS_KERNEL] = True


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def replace_storage(old: Node, new: Node) -> None:
    """Replace a node, and tell the views of it that they have another base."""
    views = list(filter(is_view, old.users))
    replace(old, new)
    for view in views:
        renew_example(view)
        views += filter(is_view, view.users)


def erase_unused(node: Node) -> None:
    """Erase the node if nothing uses it, and then whatever only it used. Draws, writes and other effects stay."""
    waiting = [node]
    while waiting:
        node = waiting.pop()
        is_aten = isinstance(node.target, torch._ops.OpOverload) and node.target.namespace == "aten"
        if is_aten and node.all_input_nodes and not node.users and not node.is_impure():
            waiting += node.all_input_nodes
            node.graph.erase_node(node)
