"""Giving a custom op that writes a tensor the tensor itself, where tracing has arranged for a clone."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops import auto_functionalize
from torch.fx import Graph, Node, map_arg

from ..common.overwriting import Lifetimes, can_follow, move_into, shares_storage, views_of
from ..common.rewriting import STANDS_FOR_VIEW, call_like, erase_unused, replace
from ..common.tensors import example, is_always, is_laid_out_as, is_view, storage_id

aten = torch.ops.aten

_VIEW_OF_SCATTER = {
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.select_scatter.default: aten.select.int,
    aten.diagonal_scatter.default: aten.diagonal.default,
}


@dataclass
class _Write:
    """The op is given `operand`, which is `base` or a view of it."""

    operand: Node
    base: Node
    steps: list[Node]
    """The nodes that make the base's new value from the call, ending with that value, if it is used."""


def _is_item(node: Node) -> bool:
    return node.target is operator.getitem


def _is_same_view(first: Tensor, second: Tensor) -> bool:
    is_same_start = storage_id(first) == storage_id(second) and is_always(
        first.storage_offset(), second.storage_offset()
    )
    return is_same_start and is_laid_out_as(first, second)


def _place_after(step: Node, value: Node, place: Tensor) -> Tensor | None:
    """`value` is the new content of the view `place`. Returns the view of which `step` is, if there is one."""
    op: Any = step.target
    examples: Any = map_arg((step.args, step.kwargs), example)
    (_, *args), kwargs = examples
    first: Tensor = example(step.all_input_nodes[0])
    if op is aten.clone.default:
        return place
    if op is aten.copy.default:
        return place if step.args[1] is value and _is_same_view(first, place) else None
    with place.fake_mode, enable_python_dispatcher(), torch.no_grad():  # type: ignore[attr-defined]
        if op in _VIEW_OF_SCATTER and step.args[1] is value:
            return first if _is_same_view(_VIEW_OF_SCATTER[op](first, *args[1:], **kwargs), place) else None
        if can_follow(step) and isinstance(example(step), Tensor) and is_always(example(step).numel(), place.numel()):
            try:
                return op(place, *args, **kwargs)  # type: ignore[no-any-return]
            except (RuntimeError, ValueError):  # no view of these strides has that shape
                return None
    return None


def _write_of_view(copy: Node, result: Node) -> _Write | None:
    """For a view that tracing has copied, which follows the steps that put the copy back."""
    base = view = copy.all_input_nodes[0]
    while can_follow(base):
        base = base.all_input_nodes[0]
    is_alias = is_view(base) or (_is_item(base) and is_view(base.all_input_nodes[0]))
    if is_alias or len(copy.users) != 1:
        return None
    steps, place = [result], example(view)
    while len(steps[-1].users) == 1:
        (step,) = steps[-1].users
        # A slice that takes all of an axis is put back too.
        is_done = len(steps) > 1 and _is_same_view(place, example(base)) and step.target not in _VIEW_OF_SCATTER
        if is_done or (after := _place_after(step, steps[-1], place)) is None:
            break
        steps, place = [*steps, step], after
    return _Write(view, base, steps) if len(steps) > 1 and _is_same_view(place, example(base)) else None


def _may_overwrite(call: Node, write: _Write, others: Collection[Node], lifetimes: Lifetimes) -> bool:
    """`others` are the rest of the call's operands."""
    base = write.base
    updates = [user for user in base.users if user.target is aten.copy_.default and user.args[0] is base][:1]
    # The old value of an input may go only if the graph overwrites it anyway.
    if lifetimes.is_given(base) and (base.op != "placeholder" or not updates):
        return False
    ignored = {*updates, *write.steps, *filter(can_follow, views_of(base))}
    if any(shares_storage(each, base) for each in others):
        return False
    if lifetimes.last_read(base, but=ignored) > lifetimes.position[call]:
        return False
    if not write.steps:
        return True
    result, end = write.steps[-1], lifetimes.position[updates[0] if updates else call.graph.output_node()]
    return is_laid_out_as(example(result), example(base)) and lifetimes.last_read_through(result, but=updates) <= end


def _choose_writes(call: Node, results: list[Node | None], lifetimes: Lifetimes) -> list[_Write] | None:
    """One for each tensor that the call clones, or None if some must keep its old value."""
    clones: Any = call.kwargs["_all_bases"]
    writes: list[_Write] = []
    for cloned, result in zip(clones, results, strict=True):
        rest = [each for each in call.all_input_nodes if each is not cloned]
        others = [*rest, *(each.operand for each in writes)]
        of_view = _write_of_view(cloned, result) if STANDS_FOR_VIEW in cloned.meta and result is not None else None
        choices = filter(None, [of_view, _Write(cloned, cloned, [] if result is None else [result])])
        write = next((each for each in choices if _may_overwrite(call, each, others, lifetimes)), None)
        if write is None:
            return None
        writes.append(write)
    return writes


def _argument(call: Node, view: Any, operands: list[Node], lifetimes: Lifetimes) -> Node | None:
    """The tensor that torch has described by its place in a base."""
    if view is None:
        return None
    base: Node = operands[view.base_index]
    if isinstance(view, auto_functionalize.SliceViewInfo):
        node = call_like(base, aten.slice.Tensor, base, view.dim, view.start, view.end, before=call)
    elif isinstance(view, auto_functionalize.AsStridedViewInfo):
        node = call_like(base, aten.as_strided.default, base, view.size, view.stride, view.storage_offset, before=call)
    else:
        return base
    lifetimes.add(node, at=call)
    return node


def _call_directly(call: Node, lifetimes: Lifetimes) -> None:
    op: Any = call.args[0]
    if not isinstance(op, torch._ops.OpOverload) or not all(map(_is_item, call.users)):
        return
    arguments: dict[str, Any] = dict(call.kwargs)
    clones = arguments.pop("_all_bases", [])
    items: dict[Any, Node] = {user.args[1]: user for user in call.users}
    if not clones or len(items) != len(call.users):
        return
    first = max(len(op._schema.returns), 1)
    writes = _choose_writes(call, [items.pop(first + number, None) for number in range(len(clones))], lifetimes)
    if writes is None:
        return
    names, types = auto_functionalize.get_mutable_args(op)
    operands = [write.operand for write in writes]
    for name, views in auto_functionalize.read_view_information_from_args(names, types, arguments, clones).items():
        tensors = [_argument(call, each, operands, lifetimes) for each in (views if type(views) is list else [views])]
        arguments[name] = tensors if type(views) is list else tensors[0]
    call.target, call.args, call.kwargs = op, (), arguments
    call.meta["val"] = example(call)[:first] if first > 1 else example(call)[0]
    for cloned, write in zip(clones, writes, strict=True):
        if write.steps:
            lifetimes.join(write.steps[-1], write.base)
            move_into(write.steps[-1], write.base)
            erase_unused(write.steps[-1])
            call.graph.erase_node(write.steps[0])
        erase_unused(cloned)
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
