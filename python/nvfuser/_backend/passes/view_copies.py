"""Respelling ops such as `select_copy`, which torch writes for every view in the body of a scan, so that they fuse."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from ..aten.table import TABLE, name_of
from ..common.rewriting import insert_traced, replace
from ..common.tensors import example, laid_out_like, objection

aten = torch.ops.aten

_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}


def _view_for(node: Node) -> Any:
    """The view that a node copies, if that does not depend on its operand's strides."""
    op: Any = node.target
    if torch.Tag.view_copy not in getattr(op, "tags", ()) or not isinstance(example(node), Tensor):
        return None
    view = getattr(getattr(aten, op.overloadpacket.__name__.removesuffix("_copy"), None), op._overloadname, None)
    if name_of(view) not in TABLE or view in (op, aten.as_strided.default) or objection(example(node), ()):
        return None
    return aten.reshape.default if view is aten.view.default else view


def _respelled(node: Node, view: Any, needs_copy: bool, *operands: Any) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), dict(zip(node.all_input_nodes, operands, strict=True)).__getitem__)
    taken = view(*args, **kwargs)
    return laid_out_like(example(node), taken.clone(memory_format=torch.contiguous_format)) if needs_copy else taken


def respell_view_copies(graph: Graph) -> None:
    """Each becomes a view and a copy, which costs a fusion nothing. A matrix product reads the view itself."""
    views = {node: view for node in graph.nodes if (view := _view_for(node))}
    for node, view in views.items():
        needs_copy = not all(user.target in _PRODUCTS or user in views for user in node.users)
        replace(node, insert_traced(node, partial(_respelled, node, view, needs_copy), *node.all_input_nodes))
