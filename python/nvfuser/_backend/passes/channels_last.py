"""Keeping images channels-last between convolutions, around each of which cuDNN would otherwise transpose them.

Only convolutions and fused ops see the new strides. Other torch calls and the graph's results get the traced ones.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from ..aten.table import TABLE, name_of
from ..common.tensors import base_of, estimate, example, inverse, is_always, is_laid_out, memory_order, objection

aten = torch.ops.aten

#: For each convolution, how many of its first arguments are images and then a filter.
_CONVOLUTIONS: dict[Any, int] = {aten.convolution.default: 2, aten.convolution_backward.default: 3}
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_REWRITTEN_LATER = {
    operator.getitem,
    aten.var_mean.correction,
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
}
_READING_STRIDES = {aten.as_strided.default, aten.as_strided_scatter.default}
_INDIFFERENT = {aten.sym_size.int, aten.sym_numel.default, aten.copy_.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default}
_DRAWS = {aten.rand.default, aten.randn.default}
_PARTITIONERS_TAGS = "recompute", "ac_graph_id", "partitioner_tag"


def convolutions_use_tf32() -> bool:
    cudnn: Any = torch.backends.cudnn
    return bool(cudnn.conv.fp32_precision == "tf32")


def _runs_on_tensor_cores(node: Node) -> bool:
    x = example(node.all_input_nodes[0]) if node.target in _CONVOLUTIONS else None
    if x is None or x.ndim not in _FORMATS or objection(x, ()) or free_unbacked_symbols(x):
        return False
    return x.dtype in (torch.float16, torch.bfloat16) or (x.dtype == torch.float32 and convolutions_use_tf32())


def _operands_to_lay_out(convolution: Node) -> list[Node]:
    """The operands of a convolution to make channels-last.

    A stored filter is left out: torch copies it for each call, where our copy would be saved beside it.
    """
    operands: Any = convolution.args[: _CONVOLUTIONS[convolution.target]]
    return list(operands if base_of(operands[-1]).op == "call_function" else operands[:-1])


def _order(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim), 1]


def _is_channels_last(x: Tensor) -> bool:
    return is_laid_out(x, _order(x))


def _shape(x: Any) -> tuple[int, ...]:
    return tuple(map(estimate, x.shape)) if isinstance(x, Tensor) else ()


def _evaluated(node: Node, target: Any = None) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    function: Any = target or node.target
    return function(*args, **kwargs)


def _has_strides_of(x: Any, model: Any) -> bool:
    pairs = zip(tree_leaves(x), tree_leaves(model), strict=True)
    return all(all(map(is_always, a.stride(), b.stride())) for a, b in pairs if isinstance(a, Tensor))


def _add_after(place: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    with place.graph.inserting_after(place):
        node = place.graph.call_function(target, args, kwargs)
    node.meta = {tag: place.meta[tag] for tag in _PARTITIONERS_TAGS if tag in place.meta} | {"val": _evaluated(node)}
    return node


def _copy_in_order(x: Node, order: list[int]) -> Node:
    if order == sorted(order):
        return _add_after(x, aten.clone.default, x, memory_format=torch.contiguous_format)
    permuted = _add_after(x, aten.permute.default, x, order)
    copy = _copy_in_order(permuted, sorted(order))
    return _add_after(copy, aten.permute.default, copy, inverse(order))


def _follows_its_operands(node: Node) -> bool:
    """Whether it may have other strides, because the traced ones can be made again."""
    is_ours = name_of(node.target) in TABLE and node.target not in _READING_STRIDES
    results = [each for each in tree_leaves(example(node)) if isinstance(each, Tensor)]
    if not (is_ours or node.target in _REWRITTEN_LATER) or not results or free_unbacked_symbols(results):
        return False
    return getattr(node.target, "is_view", False) or all(memory_order(each) is not None for each in results)


class _Relayout:
    def __init__(self, convolutions: list[Node]) -> None:
        self._convolutions = set(convolutions)
        examples = [each for node in convolutions for each in (example(node), example(node.all_input_nodes[0]))]
        self._image_shapes = set(map(_shape, examples)) - {()}
        self._traced: dict[Node, Any] = {}
        """The former example of each node that has another now."""
        self._restored: dict[Node, Node] = {}
        self._copies: dict[Node, Node] = {}
        self._originals: dict[Node, Node] = {}

    def visit(self, node: Node) -> None:
        if node in self._convolutions:
            for place, image in enumerate(_operands_to_lay_out(node)):
                node.update_arg(place, self._channels_last(image, node))
            self._renew(node, _evaluated(node))
        elif node.target not in _INDIFFERENT and any(each in self._traced for each in node.all_input_nodes):
            self._follow_or_restore(node)
        if not self._is_image_in_another_order(node):
            return
        if node.target in _DRAWS:
            self._redraw(node)
        else:
            self._replace_with_copy(node)

    def _follow_or_restore(self, node: Node) -> None:
        is_reshape = node.target in _RESHAPES
        if node.target is operator.getitem or _follows_its_operands(node):
            value = _evaluated(node, aten.reshape.default if is_reshape else None)
            if not is_reshape or value.untyped_storage() is example(node.all_input_nodes[0]).untyped_storage():
                self._renew(node, value)
                return
        node.args, node.kwargs = map_arg((node.args, node.kwargs), self._as_traced)

    def _renew(self, node: Node, value: Any) -> None:
        # A view of a changed tensor has changed too, whatever its strides: it must share the restored one's memory.
        if getattr(node.target, "is_view", False) or not _has_strides_of(value, example(node)):
            self._traced[node], node.meta["val"] = example(node), value

    def _is_image_in_another_order(self, node: Node) -> bool:
        x = example(node)
        if _shape(x) not in self._image_shapes or _is_channels_last(x) or memory_order(x) is None:
            return False
        base = base_of(node)
        return base.target not in {*_INDIFFERENT, *_REWRITTEN_LATER} and _follows_its_operands(base)

    def _channels_last(self, x: Node, user: Node | None = None) -> Node:
        if _is_channels_last(example(x)):
            return x
        if x not in self._copies:
            copy = self._copies[x] = _add_after(x, aten.clone.default, x, memory_format=_FORMATS[example(x).ndim])
            if user and x.op != "call_function":
                user.prepend(copy)
                copy.meta |= {tag: user.meta[tag] for tag in _PARTITIONERS_TAGS if tag in user.meta}
        return self._copies[x]

    def _replace_with_copy(self, node: Node) -> None:
        """Within a fusion the copy is free, and what is stored of it or made from it is channels-last."""
        copy = self._channels_last(node)
        node.replace_all_uses_with(copy, lambda user: user is not copy)
        self._traced[copy], self._originals[copy] = example(node), node
        if not getattr(node.target, "is_view", False) and node.target not in _RESHAPES:
            # The partitioner may save either. A fusion stores whatever layout the example has.
            self._traced.setdefault(node, example(node))
            node.meta["val"] = torch.empty_like(example(copy))

    def _redraw(self, node: Node) -> None:
        """Neighbours along a draw's last axis share a call of the generator, so that axis must be the innermost."""
        sizes: Any = node.args[0]
        traced, order = example(node), _order(example(node))
        node.update_arg(0, [sizes[axis] for axis in order])
        node.meta["val"] = _evaluated(node)
        permuted = _add_after(node, aten.permute.default, node, inverse(order))
        copy = _add_after(permuted, aten.clone.default, permuted)
        node.replace_all_uses_with(copy, lambda user: user is not permuted)
        self._traced[copy] = traced

    def _as_traced(self, node: Node) -> Node:
        if node in self._originals:
            return self._as_traced(self._originals[node])
        if node in self._traced and node not in self._restored:
            self._restored[node] = self._restore(node)
        return self._restored.get(node, node)

    def _restore(self, node: Node) -> Node:
        if getattr(node.target, "is_view", False):
            args, kwargs = map_arg((node.args, node.kwargs), self._as_traced)
            return _add_after(node, node.target, *args, **kwargs)
        traced = self._traced[node]
        order = memory_order(traced) or []
        if is_laid_out(example(node), order) and all(type(size) is int for size in traced.shape):
            # Only the strides of axes of size 1 differ, but DDP compares those too.
            return _add_after(node, aten.as_strided.default, node, list(traced.shape), list(traced.stride()))
        return _copy_in_order(node, order)


def keep_images_channels_last(graph: Graph) -> None:
    convolutions = list(filter(_runs_on_tensor_cores, graph.nodes))
    images = [example(image) for node in convolutions for image in _operands_to_lay_out(node)]
    if all(map(_is_channels_last, images)):
        return
    relayout = _Relayout(convolutions)
    with detect_fake_mode(images), enable_python_dispatcher():  # type: ignore[union-attr]
        for node in list(graph.nodes):
            relayout.visit(node)
    for node in reversed(graph.nodes):
        if not node.users and name_of(node.target) in TABLE and not node.is_impure():
            graph.erase_node(node)
