"""Correcting the list of values that the partitioner has made the forward graph save."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule

from ..common.rewriting import insert_traced
from ..common.tensors import SYMBOLS, example, storage_of

aten = torch.ops.aten


def save_before_overwriting(forward: GraphModule, result_count: int) -> None:
    """The partitioner may save an input that the forward graph then updates, to recompute from its old value."""
    graph = forward.graph
    updates = graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {storage_of(update.all_input_nodes[0]) for update in updates}
    outputs: Any = graph.output_node().args[0]
    stale = [node for node in outputs[result_count:] if storage_of(node) in written and node not in updates]
    if stale:
        copies = {}
        for node in stale:
            after = updates[0] if node.op == "placeholder" else node.next
            copies[node] = insert_traced(after, torch.clone, node)
        graph.output_node().args = ((*outputs[:result_count], *(copies.get(x, x) for x in outputs[result_count:])),)
        forward.recompile()


def save_random_states_among_tensors(forward: GraphModule, backward: GraphModule) -> None:
    """Move saved generator states ahead of objects such as a DeviceMesh.

    Checkpointing saves them after those, but torch reads all tensors back first.
    """
    inputs = backward.graph.find_nodes(op="placeholder")
    states = [node for node in inputs if node.name.startswith("rng_state_output")]
    earlier = inputs[: inputs.index(states[0])] if states else []
    objects = [node for node in earlier if not isinstance(example(node), (torch.Tensor, *SYMBOLS))]
    if not objects:
        return
    for state in states:
        objects[0].prepend(state)
    outputs: Any = forward.graph.output_node().args[0]
    end = len(outputs) - sum(isinstance(example(node), SYMBOLS) for node in earlier)
    middle, start = end - len(states), end - len(states) - len(objects)
    forward.graph.output_node().args = (
        (*outputs[:start], *outputs[middle:end], *outputs[start:middle], *outputs[end:]),
    )
    forward.recompile()
    backward.recompile()
