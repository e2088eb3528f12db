"""Removing the copies around torch's fused attention kernels."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.backends import cuda
from torch.fx import Graph, Node

from ..common.attention import CPU_FLASH, CUDNN, EFFICIENT, FLASH, suits_kernels
from ..common.rewriting import erase_unused, insert_like, renew_example, replace_storage
from ..common.tensors import example, is_always, laid_out_like, storage_of
from .views import PERMUTES, RESHAPES, axis_order

aten = torch.ops.aten

# For the kernels that may take fewer heads of key and value than of query, how torch is asked.
_ACCEPTS: dict[Any, Callable[[Any], bool] | None] = {
    FLASH: cuda.can_use_flash_attention,
    aten._scaled_dot_product_flash_attention_backward.default: cuda.can_use_flash_attention,
    CUDNN: cuda.can_use_cudnn_attention,
    aten._scaled_dot_product_cudnn_attention_backward.default: cuda.can_use_cudnn_attention,
    CPU_FLASH: None,
    aten._scaled_dot_product_flash_attention_for_cpu_backward.default: None,
}
_ANY_LAYOUT = EFFICIENT, aten._scaled_dot_product_efficient_attention_backward.default
"""The layouts of their results do not follow those of their operands."""
_CAST, _CLONE = aten._to_copy.default, aten.clone.default
_REPEATS = 2
"""The axis of the repeats, in [batch, heads, repeats, length, width]."""


def _arguments(kernel: Node) -> dict[str, Any]:
    """In the order of its schema."""
    names = [each.name for each in kernel.target._schema.arguments]  # type: ignore[union-attr]
    return dict(zip(names, kernel.args, strict=False)) | dict(kernel.kwargs)


def _has_strides(x: Tensor, strides: Any) -> bool:
    axes = zip(x.shape, x.stride(), strides, strict=True)
    return all(is_always(size, 1) or is_always(own, other) for size, own, other in axes)


def _has_shape(x: Tensor, shape: Any) -> bool:
    return x.ndim == len(shape) and all(map(is_always, x.shape, shape))


def _is_cast(node: Node) -> bool:
    return node.target is _CAST and example(node).device == example(node.all_input_nodes[0]).device


def _before_repeating(node: Node) -> Node | None:
    """The heads that `node` repeats, each in turn, with an axis of size 1 for the repeats."""
    repeated = example(node)
    node = node.all_input_nodes[0] if _is_cast(node) else node
    for targets in (RESHAPES, [_CLONE], [aten.expand.default]):
        if node.target not in targets:
            return None
        expanded, node = example(node), node.all_input_nodes[0]
    if expanded.ndim != 5:
        return None
    batch, heads, repeats, *rest = expanded.shape
    fits = _has_shape(repeated, [batch, heads * repeats, *rest]) and _has_shape(example(node), [batch, heads, 1, *rest])
    return node if fits else None


def _sum_over_repeats(gradient: Node, heads: Node) -> Node | None:
    """The gradient of `heads`, if nothing else is made of that of their repeats."""
    users = list(gradient.users)
    users = list(users[0].users) if len(users) == 1 and _is_cast(users[0]) else users
    if len(users) != 1 or users[0].target not in RESHAPES or len(users[0].users) != 1:
        return None
    (total,) = users[0].users
    is_sum = total.target is aten.sum.dim_IntList and total.args[1:] == ([_REPEATS], True) and not total.kwargs
    return total if is_sum and _has_shape(example(total), example(heads).shape) else None


def _takes_groups(given: dict[str, Any], accepts: Callable[[Any], bool], heads: list[Node]) -> bool:
    query, bias = example(given["query"]), given.get("attn_bias")
    with query.fake_mode, enable_python_dispatcher():
        key, value = (query.new_empty(example(each).squeeze(_REPEATS).shape) for each in heads)
        settings = given.get("dropout_p", 0.0), given.get("is_causal", False), True
        return accepts(cuda.SDPAParams(query, key, value, bias and example(bias), *settings))


def _unrepeated(repeated: Node, heads: Node) -> Node:
    dtype = example(repeated).dtype

    def take(x: Tensor) -> Tensor:
        return x.squeeze(_REPEATS).to(dtype)

    grouped = insert_like(repeated, take, heads)
    if suits_kernels(grouped):
        return grouped
    return insert_like(repeated, lambda x: x.clone(memory_format=torch.contiguous_format), grouped)


def _group_heads(node: Node, made: dict[Node, Node]) -> None:
    given = _arguments(node)
    names = list(given)
    heads = [found for name in ("key", "value") if (found := _before_repeating(given[name]))]
    if len(heads) < 2 or not is_always(*(example(each).shape[1] for each in heads)):
        return
    # The results of a backward kernel are the gradients of query, key and value.
    results: Any = node.users if names[0] != "query" else ()
    sums = {x: _sum_over_repeats(x, heads[x.args[1] - 1]) for x in results if x.args[1] in (1, 2) and x.users}
    accepts = _ACCEPTS[node.target]
    if not all(sums.values()) or (accepts and not _takes_groups(given, accepts, heads)):
        return
    for name, each in zip(("key", "value"), heads, strict=True):
        if given[name] not in made:
            made[given[name]] = _unrepeated(given[name], each)
        node.update_arg(names.index(name), made[given[name]])
    if results:
        renew_example(node)
    for result in results:
        result.meta["val"] = example(node)[result.args[1]]
    for gradient, total in sums.items():
        _take_place_of_sum(gradient, total)  # type: ignore[arg-type]


def _take_place_of_sum(gradient: Node, total: Node) -> None:
    dtype, regrouped = example(total).dtype, total.all_input_nodes[0]
    # Later views were traced for the strides of the sum.
    copy = insert_like(total, lambda x: laid_out_like(example(total), x.unsqueeze(_REPEATS).to(dtype)), gradient)
    replace_storage(total, copy)
    erase_unused(regrouped)


def _attention_behind(copy: Node) -> tuple[Node, list[int]] | None:
    """The result of attention that `copy` holds, and in what order of its axes."""
    node, order = copy, list(range(example(copy).ndim))
    while node.target in (_CLONE, *PERMUTES, *RESHAPES):
        operand = node.all_input_nodes[0]
        if node.target in PERMUTES:
            order = [axis_order(node)[axis] for axis in order]
        elif not _has_shape(example(node), example(operand).shape):
            return None
        node = operand
    kernels = FLASH, CUDNN, EFFICIENT, CPU_FLASH
    is_result = node.target is operator.getitem and node.args[1] == 0 and node.all_input_nodes[0].target in kernels
    return (node, order) if is_result else None


def _skip_copies_of_results(graph: Graph) -> None:
    """A steered call copies its result into eager's layout, and most models then copy it back into the kernel's."""
    returned = set(map(storage_of, graph.output_node().all_input_nodes))
    for copy in [node for node in graph.nodes if node.target is _CLONE]:
        if (found := _attention_behind(copy)) is None or storage_of(copy) in returned:
            continue
        result, order = found
        if _has_strides(example(copy), [example(result).stride(axis) for axis in order]):
            source = copy.all_input_nodes[0]
            replace_storage(copy, insert_like(copy, operator.methodcaller("permute", order), result))
            erase_unused(source)


def _skip_copies_of_operands(kernel: Node) -> None:
    for place, (name, copy) in enumerate(_arguments(kernel).items()):
        if name not in ("query", "key", "value") or copy.target is not _CLONE:
            continue
        source = copy.args[0]
        is_alike = kernel.target in _ANY_LAYOUT or _has_strides(example(copy), example(source).stride())
        if is_alike and suits_kernels(source):
            kernel.update_arg(place, source)
            erase_unused(copy)


def skip_copies_around_attention(graph: Graph) -> None:
    """That includes keys and values that were repeated for several heads of the query, if the kernel can share them."""
    kernels = [node for node in graph.nodes if node.target in _ACCEPTS or node.target in _ANY_LAYOUT]
    grouped: dict[Node, Node] = {}
    for kernel in kernels:
        _skip_copies_of_operands(kernel)
        if kernel.target in _ACCEPTS:
            _group_heads(kernel, grouped)
    for repeated in grouped:
        erase_unused(repeated)
    if kernels:
        _skip_copies_of_results(graph)
