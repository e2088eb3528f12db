"""Turning ops with several results into an op for each, which is all that translation handles."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch.fx import Graph, Node

from ..aten.table import TABLE, name_of
from ..common.tensors import example, objection

aten = torch.ops.aten

_Call: TypeAlias = tuple[Any, tuple[Any, ...], dict[str, Any]]

# For each foreach op whose namesake has several overloads: the one for tensors, and the one for numbers.
_OVERLOADS = {
    **dict.fromkeys(("add", "sub", "mul", "div", "lerp"), ("Tensor", "Scalar")),
    **dict.fromkeys(("clamp_min", "clamp_max"), ("Tensor", "default")),
    "pow": ("Tensor_Tensor", "Tensor_Scalar"),
}


def _part_of_var_mean(node: Node, index: int) -> _Call | None:
    if index == 0:
        return aten.var.correction, node.args, dict(node.kwargs)
    x, dim = (*node.args, node.kwargs.get("dim"))[:2]
    return aten.mean.dim, (x, dim, node.kwargs.get("keepdim", False)), {}


def _is_tensor(argument: Any) -> bool:
    return isinstance(argument, Node) and isinstance(example(argument), torch.Tensor)


def _part_of_foreach(node: Node, index: int) -> _Call | None:
    name = str(node.target).split(".")[1].removeprefix("_foreach_")
    args = [each[index] if isinstance(each, list | tuple) else each for each in node.args]
    kwargs = dict(node.kwargs)
    if name in ("addcmul", "addcdiv") and len(args) == 4:
        if _is_tensor(args[3]):
            return None
        args, kwargs = args[:3], {"value": args[3]}
    if name in ("maximum", "minimum") and not _is_tensor(args[1]):
        name = "clamp_min" if name == "maximum" else "clamp_max"
    if name == "copy":
        args = args[:2]
    overload = _OVERLOADS.get(name, ("default", "default"))[not _is_tensor(args[-1])]
    overload = "Scalar" if name == "pow" and not _is_tensor(args[0]) else overload
    op = getattr(getattr(aten, name, None), overload, None)
    return (op, tuple(args), kwargs) if op is not None and name_of(op) in TABLE else None


def _splitter(node: Node) -> Callable[[Node, int], _Call | None] | None:
    if node.target is aten.var_mean.correction:
        return _part_of_var_mean
    is_foreach = re.fullmatch(r"aten::_foreach_\w*[^_](\.\w+)?", name_of(node.target))  # not in place
    return _part_of_foreach if is_foreach else None


def split_tuples(graph: Graph) -> None:
    for node in list(graph.nodes):
        split = _splitter(node)
        if split is None or any(user.target is not operator.getitem for user in node.users):
            continue
        places: dict[Node, Any] = {user: user.args[1] for user in node.users}
        parts = {user: split(node, index) for user, index in places.items()}
        if any(call is None or objection(example(user), ()) for user, call in parts.items()):
            continue
        for user, call in parts.items():
            assert call is not None
            user.target, user.args, user.kwargs = call
            node.prepend(user)
        graph.erase_node(node)
