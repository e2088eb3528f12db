"""Splitting a joint graph into forward and backward, with torch's min-cut choice of what to save."""

from __future__ import annotations

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule

from ..common.rewriting import forbid_recomputing, insert_traced, replace
from ..common.tensors import SYMBOLS, example, is_always, storage_of
from .channels_last import keep_images_channels_last
from .draws import save_draws
from .pooling import expand_max_pools
from .views import axis_order, save_bases_of_views

aten = torch.ops.aten


def _respell_views(graph: Graph) -> None:
    """The partitioner recomputes nothing through a view that it does not know."""
    for node in graph.nodes:
        if node.target is aten.detach.default:
            node.target = aten.alias.default
        elif node.target is aten.transpose.int:
            node.target, node.args = aten.permute.default, (node.args[0], axis_order(node))


def _save_what_is_matched(graph: Graph) -> None:
    """The gradient of a maximum finds it by equality, which a value that is rounded another way would fail."""
    for node in graph.find_nodes(op="call_function", target=aten.eq.Tensor):
        for operand in node.all_input_nodes:
            if example(operand).is_floating_point():
                forbid_recomputing(operand)


def _save_copies_of_inputs(graph: Graph) -> None:
    """AOTAutograd copies an input that it will update after the graph, by when the original has other values."""
    for node in graph.find_nodes(op="call_function", target=aten.clone.default):
        if node.all_input_nodes[0].op == "placeholder" and not node.kwargs:
            forbid_recomputing(node)


def _skip_sums_of_one_hots(graph: Graph) -> None:
    """The gradient of log_softmax sums that of nll_loss along each row, where `decompositions` has put one value."""
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        summed: Any = node.args[0]
        while summed.target is aten._to_copy.default and example(summed).is_floating_point():
            summed = summed.args[0]
        if summed.target is not aten.where.self or not _is_one_hot(summed, node.args[1]):
            continue
        value = summed.args[1]
        if example(value).device != example(node).device:
            continue
        if example(value).ndim == example(node).ndim and all(map(is_always, example(value).shape, example(node).shape)):
            with graph.inserting_before(node):
                cast = graph.call_function(aten._to_copy.default, (value,), {"dtype": example(node).dtype})
            cast.meta = dict(node.meta)
            replace(node, cast)


def _is_one_hot(where: Any, axes: Any) -> bool:
    """Whether the condition holds at one place of each row: it compares all places with a label clamped to them."""
    condition, _, zero = where.args
    if zero.target is not aten.scalar_tensor.default or zero.args[0] != 0 or condition.target is not aten.eq.Tensor:
        return False
    places, label = condition.args
    if places.target is not aten.view.default or places.args[0].target is not aten.arange.default:
        return False
    shape, whole = example(places).shape, example(condition).shape
    if len(axes or ()) != 1 or len(shape) != len(whole) or not is_always(shape[axes[0]], example(places).numel()):
        return False
    if label.target is not aten.clamp.default or len(label.args) != 3 or label.args[1] != 0:
        return False
    last = example(label.args[2]) if isinstance(label.args[2], torch.fx.Node) else label.args[2]
    is_one_label = example(label).dtype == torch.int64 and example(label).ndim == len(whole)
    return is_one_label and is_always(example(label).shape[axes[0]], 1) and is_always(last + 1, shape[axes[0]])


def _save_before_overwriting(forward: GraphModule, result_count: int) -> None:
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


def _save_random_states_among_tensors(forward: GraphModule, backward: GraphModule) -> None:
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


def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    _respell_views(joint.graph)
    keep_images_channels_last(joint.graph)
    _skip_sums_of_one_hots(joint.graph)
    _save_what_is_matched(joint.graph)
    _save_copies_of_inputs(joint.graph)
    save_draws(joint.graph)
    expand_max_pools(joint.graph)
    forward, backward = min_cut_rematerialization_partition(joint, inputs, **options)
    save_bases_of_views(forward, backward, options["num_fwd_outputs"])
    _save_random_states_among_tensors(forward, backward)
    _save_before_overwriting(forward, options["num_fwd_outputs"])
    return forward, backward
