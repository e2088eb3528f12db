"""Turning writes back into writes in place, where tracing has made each of them a new tensor.

A traced graph computes an input's new value out of place, and copies it into the input at the very end. Here that copy
moves up to each write, and what follows reads the input. A fusion then writes only the elements that change.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.fx import Graph, Node

from ..aten import Translation, translate
from ..common.overwriting import Lifetimes, move_into
from ..common.rewriting import IS_INLINED, WRITES_IN_PLACE
from ..common.tensors import example, is_laid_out_as, written_by

aten = torch.ops.aten

# Each puts its second operand in the place of a view of its first.
_PUTTING_BACK = {aten.slice_scatter.default, aten.diagonal_scatter.default, aten.as_strided_scatter.default}
_WRITES = {
    *_PUTTING_BACK,
    *(aten.index_copy.default, aten.index_add.default, aten.index_put.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default),
    *(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor),
}
# For a slice with gaps, torch would run these by cloning all of its base.
_FILLS = {aten.copy.default, aten.fill.Tensor}
# A few slices of a new tensor are quicker as one kernel that makes it all. A loop of them would pass over it often.
_LONG_CHAIN = 8


def _only_moves(node: Node) -> bool:
    """Tracing takes views to reach what is written, and clones to give the result its old strides."""
    return getattr(node.target, "is_view", False) or node.target in (aten._unsafe_view.default, aten.clone.default)


def _is_fused(node: Node) -> bool:
    return isinstance(translate(node), Translation)


def _chain(node: Node) -> list[Node]:
    """The node, and then each that it is made from by a write or a view."""
    chain = [node]
    while chain[-1].target in _WRITES or _only_moves(chain[-1]):
        chain.append(chain[-1].all_input_nodes[0])
    return chain


def _nested(write: Node) -> Iterator[Node]:
    """If this puts back a view that was assigned to or written in part, the nodes that did so, outermost first."""
    if write.target not in _PUTTING_BACK:
        return
    inner, node = [], write.args[1]
    assert isinstance(node, Node)
    while _only_moves(node):
        inner.append(node)
        node = node.all_input_nodes[0]
    if node.target in _FILLS:
        yield from (*inner, node)
    elif node.target in _WRITES:
        base = node.all_input_nodes[0]
        while base is not write.args[0] and _only_moves(base):
            base = base.all_input_nodes[0]
        if base is write.args[0]:
            yield from (*inner, node, *_nested(node))


def _mark(chain: list[Node]) -> bool:
    """Have the writes of a chain translated as scatters, unless torch has to run any of it."""
    nodes = [each for node in chain for each in (node, *_nested(node))]
    fresh = [node for node in nodes if WRITES_IN_PLACE not in node.meta]
    for node in fresh:
        node.meta |= {WRITES_IN_PLACE: True, IS_INLINED: True}
    is_fused = all(map(_is_fused, fresh))
    for node in fresh:
        del node.meta[IS_INLINED]
        if not is_fused:
            del node.meta[WRITES_IN_PLACE]
    return is_fused


def _stages(chain: list[Node], target: Node) -> Iterator[Node]:
    """After each write, the first node that could stand for the target. They come in the graph's order."""
    is_due = False
    for node in reversed(chain):
        is_due |= node.target in _WRITES
        if is_due and is_laid_out_as(example(node), example(target)):
            is_due = False
            yield node


def _move_up(update: Node, lifetimes: Lifetimes) -> None:
    target, value = update.args[:2]
    assert isinstance(target, Node)
    assert isinstance(value, Node)
    *chain, root = _chain(value)
    if (
        root is not target
        or not any(node.target in _WRITES for node in chain)
        or not _is_fused(update)
        or not _mark(chain)
    ):
        return
    for user in (user for node in (*chain, root) for user in node.users if user.target is aten.as_strided.default):
        _mark([user])
    last_read = lifetimes.last_read(target, but=[update])
    for stage in list(_stages(chain, target)):
        stage_read = lifetimes.last_read_through(stage, but=[update])
        if last_read > lifetimes.position[stage] or stage_read > lifetimes.position[update]:
            continue
        with update.graph.inserting_after(stage):
            early = update.graph.call_function(aten.copy_.default, (target, stage))
        early.meta = {"val": example(target), WRITES_IN_PLACE: True}
        lifetimes.position[early] = lifetimes.position[stage]
        move_into(stage, early)
        last_read = stage_read
    if (last := update.all_input_nodes[-1]).target is aten.copy_.default:
        update.replace_all_uses_with(last)
        update.graph.erase_node(update)


def _inline_into_updates(graph: Graph) -> None:
    """Keep the nodes of each write in one fusion with its update or its outermost slice, if nothing else needs them."""
    pending: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in pending and WRITES_IN_PLACE in node.meta and len(node.users) == 1 and not written_by(node):
            node.meta[IS_INLINED] = True
            pending.update(node.all_input_nodes)
        elif written_by(node):
            # An inlined node reads its operands later than it stands, so no other write may come between.
            pending = set(node.all_input_nodes) if node.target is aten.copy_.default and _is_fused(node) else set()
        elif WRITES_IN_PLACE in node.meta and node.target in _WRITES and _is_fused(node):
            pending.update(_nested(node))


def write_in_place(graph: Graph) -> None:
    if not any(graph.find_nodes(op="call_function", target=each) for each in _WRITES):
        return
    lifetimes = Lifetimes(graph)
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        if update.args[0].op == "placeholder" and isinstance(update.args[1], Node):
            _move_up(update, lifetimes)
    seen: set[Node] = set()
    for last in reversed(graph.find_nodes(op="call_function", target=aten.slice_scatter.default)):
        if last not in seen:
            chain = _chain(last)[:-1]
            seen.update(chain)
            if sum(node.target in _WRITES for node in chain) >= _LONG_CHAIN:
                _mark(chain)
    _inline_into_updates(graph)
