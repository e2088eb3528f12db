"""Marking the values of a joint graph that the backward graph must not compute again."""

from __future__ import annotations

import operator

import torch
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from ..common.rewriting import forbid_recomputing
from ..common.tensors import example

aten = torch.ops.aten

_REPLAYED = CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE


def _draws(node: Node) -> bool:
    """Attention is tagged as random even where it drops nothing."""
    if not isinstance(node.target, torch._ops.OpOverload) or torch.Tag.nondeterministic_seeded not in node.target.tags:
        return False
    for place, each in enumerate(node.target._schema.arguments):
        if each.name == "dropout_p":
            return bool((node.args[place] if place < len(node.args) else node.kwargs.get(each.name, 0)) != 0)
    return True


def _is_smaller_form(node: Node) -> bool:
    """A result of a draw, a view of it, or the mask that dropout makes of it."""
    is_mask = isinstance(example(node), torch.Tensor) and example(node).dtype == torch.bool
    return is_mask or node.target is operator.getitem or getattr(node.target, "is_view", False)


def _let_save(node: Node) -> None:
    for user in filter(_is_smaller_form, node.users):
        if user.meta.get("recompute") in _REPLAYED:
            del user.meta["recompute"]
            _let_save(user)


def save_draws(graph: Graph) -> None:
    """Only checkpointing restores the generator before it draws again; a memory budget would draw other numbers.

    A CUDA graph cannot restore it. Torch would then use a generator of its own, which later seeding does not reach.
    """
    can_replay = not torch._functorch.config.graphsafe_rng_functionalization
    for node in filter(_draws, graph.nodes):
        if not (can_replay and node.meta.get("recompute") in _REPLAYED):
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
            _let_save(node)


def save_what_is_matched(graph: Graph) -> None:
    """The gradient of a maximum finds it by equality, which a value that is rounded another way would fail."""
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for operand in node.all_input_nodes:
            if example(operand).is_floating_point():
                forbid_recomputing(operand)


def save_copies_of_inputs(graph: Graph) -> None:
    """AOTAutograd copies an input that it will update after the graph, by when the original has other values."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if node.all_input_nodes[0].op == "placeholder" and not node.kwargs:
            forbid_recomputing(node)
