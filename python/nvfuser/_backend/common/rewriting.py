"""Changing a traced graph by writing plain PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy

from .tensors import base_of, example

ENDS_KERNEL = "nvfuser_ends_kernel"


def insert_traced(before: Node, function: Callable[..., Any], *operands: Node) -> Any:
    """Add the ops of `function(*operands)` to the graph, and return the node or nodes of its result."""
    examples = [example(each) for each in operands]
    with detect_fake_mode(examples), enable_python_dispatcher():  # type: ignore[union-attr]
        traced = make_fx(lambda *given: function(*given))(*examples).graph
    traced.eliminate_dead_code()
    placeholders = traced.find_nodes(op="placeholder")
    with before.graph.inserting_before(before):
        return before.graph.graph_copy(traced, dict(zip(placeholders, operands, strict=True)))


def forbid_recomputing(node: Node) -> None:
    """Have the forward graph save this value, if the backward graph needs it."""
    base_of(node).meta["recompute"] = CheckpointPolicy.MUST_SAVE


def forbid_fusing_onward(node: Node) -> None:
    """Have this value's users read it from memory, because it is too expensive to compute in each of their passes."""
    base_of(node).meta[ENDS_KERNEL] = True


def replace(old: Node, new: Node) -> None:
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)
