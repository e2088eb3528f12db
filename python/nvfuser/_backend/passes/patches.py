"""Turning a convolution over patches that do not overlap, as in a vision transformer's first layer, into a product.

With three channels, cuDNN runs it several times slower than cuBLAS runs that product.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from ..common.rewriting import insert_like, replace_storage
from ..common.tensors import example, inverse, is_always, laid_out_like, memory_order, objection

aten = torch.ops.aten

# cuDNN's quick kernels take channels in multiples of this.
_CHANNEL_GRAIN = 8
# A smaller patch is bound by memory either way.
_LEAST_PATCH = 128


def _takes_patches(x: Tensor, weight: Tensor, stride: Any, padding: Any, dilation: Any, *others: Any) -> bool:
    is_transposed, _, groups = others[:3]
    sizes = [*x.shape[1:], *weight.shape, *stride, *padding, *dilation, groups]
    if not all(type(size) is int for size in sizes) or free_unbacked_symbols(x) or is_always(x.shape[0], 0):
        return False
    if objection(x, [weight]) or x.dtype not in (torch.float16, torch.bfloat16) or memory_order(weight) is None:
        return False
    window = list(weight.shape[2:])
    is_plain = not is_transposed and groups == 1 and not any(padding) and set(dilation) == {1}
    tiles = list(stride) == window and not any(map(operator.mod, x.shape[2:], window))
    gains = weight.shape[1] % _CHANNEL_GRAIN != 0 and math.prod(weight.shape[1:]) >= _LEAST_PATCH
    return is_plain and tiles and gains and min(weight.shape) > 1


class _Patches:
    """Within a patch, elements go in the order of the weight's memory, so the weight needs no copy."""

    def __init__(self, x: Tensor, weight: Tensor) -> None:
        self._window = list(weight.shape[2:])
        self._counts = [size // each for size, each in zip(x.shape[2:], self._window, strict=True)]
        self._in_weight = [0, *(axis for axis in memory_order(weight) or () if axis)]
        # Each axis of the image is cut into a count of patches and a place in the patch.
        self._cut = [x.shape[1], *(size for pair in zip(self._counts, self._window, strict=True) for size in pair)]
        self._in_image = [0, *range(2, len(self._cut), 2), *(2 * axis - 1 for axis in self._in_weight[1:])]
        self._depth = math.prod(weight.shape[1:])

    def _of_image(self, x: Tensor) -> Tensor:
        return x.reshape(-1, *self._cut).permute(self._in_image).reshape(-1, self._depth)

    def _of_weight(self, weight: Tensor) -> Tensor:
        return weight.permute(self._in_weight).reshape(-1, self._depth)

    def result(self, x: Tensor, weight: Tensor) -> Tensor:
        product = self._of_image(x) @ self._of_weight(weight).t()
        return product.view(-1, *self._counts, weight.shape[0]).movedim(-1, 1)

    def image_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        product = grad.movedim(1, -1).flatten(0, -2) @ self._of_weight(weight)
        sizes = [[-1, *self._cut][axis] for axis in self._in_image]
        return product.view(sizes).permute(inverse(self._in_image)).reshape(-1, *x.shape[1:])

    def weight_gradient(self, grad: Tensor, x: Tensor, weight: Tensor) -> Tensor:
        product = grad.movedim(1, -1).flatten(0, -2).t() @ self._of_image(x)
        return product.view([weight.shape[axis] for axis in self._in_weight]).permute(inverse(self._in_weight))


def _laid_out(model: Tensor, function: Callable[..., Tensor], *operands: Tensor) -> Any:
    return laid_out_like(model, function(*operands))


def _replace(node: Node, function: Callable[..., Tensor], *operands: Node) -> None:
    replace_storage(node, insert_like(node, partial(_laid_out, example(node), function), *operands))


def multiply_patches(graph: Graph) -> None:
    """It expects `keep_images_channels_last`, after which a result already has the layout of a product's."""
    arguments: Any
    for node in graph.find_nodes(op="call_function", target=aten.convolution.default):
        arguments = node.args
        x, weight, bias, *settings = arguments
        if bias is None and _takes_patches(example(x), example(weight), *settings):
            _replace(node, _Patches(example(x), example(weight)).result, x, weight)
    for node in graph.find_nodes(op="call_function", target=aten.convolution_backward.default):
        arguments = node.args
        grad, x, weight, _, *settings, wanted = arguments
        is_split = all(user.target is operator.getitem for user in node.users)
        if wanted[2] or not is_split or not _takes_patches(example(x), example(weight), *settings):
            continue
        patches = _Patches(example(x), example(weight))
        for user in list(node.users):
            if user.users:
                gradient = patches.weight_gradient if user.args[1] else patches.image_gradient
                _replace(user, gradient, grad, x, weight)
            else:
                graph.erase_node(user)
        graph.erase_node(node)
