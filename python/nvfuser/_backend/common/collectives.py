"""Functional collectives, which run from their call until their wait."""

from __future__ import annotations

import operator

from torch.fx import Node


def is_wait(node: Node) -> bool:
    return str(node.target) == "_c10d_functional.wait_tensor.default"


def started_by(wait: Node) -> Node | None:
    """The call that this waits for, unless an earlier graph made it."""
    (node,) = wait.all_input_nodes
    while node.target is operator.getitem or getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node if node.op == "call_function" and getattr(node.target, "namespace", None) != "aten" else None
