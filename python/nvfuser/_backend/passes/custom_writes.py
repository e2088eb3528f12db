"""Giving a custom op that writes a tensor the tensor itself, where tracing has arranged for a clone."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch._higher_order_ops import auto_functionalize
from torch.fx import Graph, Node

from ..common.overwriting import Lifetimes, move_into, shares_storage
from ..common.rewriting import replace
from ..common.tensors import example, is_laid_out_as

aten = torch.ops.aten


def _plain_arguments(call: Node, op: Any) -> dict[str, Any] | None:
    """The op's own arguments, unless it writes only a part of some tensor."""
    given: dict[str, Any] = dict(call.kwargs)
    bases = given.pop("_all_bases", [])
    if not bases:
        return None
    names, types = auto_functionalize.get_mutable_args(op)
    views = auto_functionalize.read_view_information_from_args(names, types, given, bases)
    for name, each in views.items():
        listed = each if isinstance(each, list) else [each]
        if not all(
            isinstance(view, auto_functionalize.NotView | auto_functionalize.AliasViewInfo | None) for view in listed
        ):
            return None
        tensors = [None if view is None else bases[view.base_index] for view in listed]
        given[name] = tensors if isinstance(each, list) else tensors[0]
    return given


def _may_overwrite(call: Node, base: Node, result: Node | None, lifetimes: Lifetimes) -> bool:
    """`result` is the base's new value, if anything uses that."""
    updates = [user for user in base.users if user.target is aten.copy_.default and user.args[0] is base]
    update = updates[0] if updates else None
    # The old value of an input may go only if the graph overwrites it anyway.
    if lifetimes.is_given(base) and (base.op != "placeholder" or update is None):
        return False
    others = [each for each in call.all_input_nodes if each is not base and shares_storage(each, base)]
    if others or lifetimes.last_read(base, but=update) > lifetimes.position[call]:
        return False
    if result is None:
        return True
    end = lifetimes.position[update or call.graph.output_node()]
    return is_laid_out_as(example(result), example(base)) and lifetimes.last_read_through(result, but=update) <= end


def _call_directly(call: Node, lifetimes: Lifetimes) -> None:
    op: Any = call.args[0]
    if not isinstance(op, torch._ops.OpOverload) or any(user.target is not operator.getitem for user in call.users):
        return
    arguments = _plain_arguments(call, op)
    items: dict[Any, Node] = {user.args[1]: user for user in call.users}
    if arguments is None or len(items) != len(call.users):
        return
    bases: Any = call.kwargs["_all_bases"]
    first = max(len(op._schema.returns), 1)
    results = [items.pop(first + number, None) for number in range(len(bases))]
    if not all(_may_overwrite(call, *pair, lifetimes) for pair in zip(bases, results, strict=True)):
        return
    for base, result in zip(bases, results, strict=True):
        if result is not None:
            lifetimes.join(result, base)
            move_into(result, base)
            call.graph.erase_node(result)
    call.target, call.args, call.kwargs = op, (), arguments
    call.meta["val"] = example(call)[:first] if first > 1 else example(call)[0]
    if first == 1 and items:
        replace(items[0], call)


def write_through_custom_ops(graph: Graph) -> None:
    calls = graph.find_nodes(op="call_function", target=auto_functionalize.auto_functionalized_v2)
    if not calls:
        return
    lifetimes = Lifetimes(graph)
    for call in calls:
        _call_directly(call, lifetimes)
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if update.args[0] is update.args[1]:
            replace(update, update.all_input_nodes[0])
