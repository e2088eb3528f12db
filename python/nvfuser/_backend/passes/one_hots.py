"""Rows that have one value and zeros elsewhere: making them without a scatter, and taking that value as their sum."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from ..common.rewriting import erase_unused, insert_like, replace
from ..common.tensors import example, is_always, is_laid_out_as

aten = torch.ops.aten


def _one_hot(axis: int, count: int, index: Tensor, value: Tensor) -> Tensor:
    places = torch.arange(count, device=index.device).view([count if each == axis else 1 for each in range(index.ndim)])
    return torch.where(places == index.long().clamp(0, count - 1), value, 0)


def compare_for_one_hots(graph: Graph) -> None:
    """The gradient of gathering one element from each row is a scatter into zeros, which must be stored whole."""
    for node in graph.find_nodes(op="call_function", target=aten.scatter_add.default):
        zeros, axis, index, value = node.args
        shape = list(example(node).shape)
        is_gradient = node.meta.get("partitioner_tag") == "is_backward"  # so a gather has checked the index
        if not is_gradient or zeros.target is not aten.zeros.default or not shape or not isinstance(shape[axis], int):
            continue
        count, shape[axis] = shape[axis], 1
        has_one_a_row = all(all(map(is_always, example(each).shape, shape)) for each in (index, value))
        if count and has_one_a_row and example(index).ndim == len(shape) and example(node).is_floating_point():
            one_hot = insert_like(node, partial(_one_hot, axis % len(shape), count), index, value)
            if is_laid_out_as(example(one_hot), example(node)):
                node.replace_all_uses_with(one_hot)
            erase_unused(one_hot if node.users else node)


def skip_sums_of_one_hots(graph: Graph) -> None:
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
