"""Kinds of memory-bound work, each with a way to draw sizes that real models could have."""

from __future__ import annotations

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from . import eager
from . import inputs as make
from .fusions import EPSILON, GROUPS, Shape
from .inputs import full, per_channel


def head_norm_rope(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return eager.rope(eager.rms_norm(x, weight), cos, sin)


def capped_softmax(x: Tensor) -> Tensor:
    return (30 * torch.tanh(x / 30)).softmax(-1)


def middle_softmax(x: Tensor) -> Tensor:
    return x.softmax(1)


def token_mixing_norm(x: Tensor, mixed: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    total = x + mixed.mT
    return functional.layer_norm(total, weight.shape, weight, weight, EPSILON), total


def cat_batch_norm(*parts: Tensor) -> Tensor:
    return functional.batch_norm(torch.cat(parts, 1), None, None, training=True, eps=EPSILON).relu()


def max_pool(x: Tensor) -> Tensor:
    return functional.max_pool2d(x, 3, 2, 1)


def _between(draw: random.Random, least: int, most: int) -> int:
    return round(math.exp(draw.uniform(math.log(least), math.log(most))))


def _width(draw: random.Random, least: int, most: int) -> int:
    """Half are multiples of 64, as most widths of models are, and a quarter are odd."""
    width, multiple = _between(draw, least, most), draw.choice([64, 64, 8, 1])
    return width | 1 if multiple == 1 or width < multiple else width // multiple * multiple


def _matrices(least: int, most: int) -> Callable[[random.Random, int], Shape]:
    def sizes(draw: random.Random, elements: int) -> Shape:
        columns = _width(draw, least, max(min(most, elements // 4), least))
        return max(elements // columns, 2), columns

    return sizes


def _images(draw: random.Random, elements: int) -> Shape:
    side = draw.choice([each for each in (7, 14, 16, 28, 32, 56, 64, 112) if each == 7 or 256 * each**2 <= elements])
    channels = GROUPS * _between(draw, 1, max(min(64, elements // (4 * GROUPS * side**2)), 1))
    return max(elements // (channels * side**2), 2), channels, side, side


def _heads(draw: random.Random, elements: int) -> Shape:
    heads, width = draw.choice([4, 8, 12, 32]), draw.choice([64, 96, 128, 256])
    return 2, heads, max(elements // (2 * heads * width), 2), width


def _sequences(draw: random.Random, elements: int) -> Shape:
    tokens, width = _width(draw, 16, 1024), _width(draw, 32, 1024)
    return max(elements // (tokens * width), 2), tokens, width


def _per_element_of_row(*shape: int) -> Tensor:
    return full(shape[-1])


def _swapped(batch: int, tokens: int, width: int) -> Tensor:
    return full(batch, width, tokens)


def _some_channels(batch: int, channels: int, *image: int) -> Tensor:
    return make.channels_last(batch, channels // 4, *image)


@dataclass(frozen=True)
class Kind:
    function: Callable[..., Any]
    makers: list[Callable[..., Tensor]]
    sizes: Callable[[random.Random, int], Shape]
    """Draws a shape of about this many elements."""

    def inputs(self, shape: Shape) -> list[Tensor]:
        return [maker(*shape) for maker in self.makers]


_HIDDEN, _ANY_ROWS = _matrices(64, 20000), _matrices(8, 300000)
_AFFINE = per_channel, per_channel

KINDS = {
    "layer_norm_backward": Kind(
        eager.layer_norm_backward, [full, full, per_channel, make.row_means, make.row_scales], _HIDDEN
    ),
    "batch_norm_nhwc": Kind(eager.batch_norm, [make.channels_last, *_AFFINE], _images),
    "batch_norm_nchw": Kind(eager.batch_norm, [full, *_AFFINE], _images),
    "group_norm_nhwc": Kind(eager.group_norm_silu, [make.channels_last, *_AFFINE], _images),
    "group_norm_nchw": Kind(eager.group_norm_silu, [full, *_AFFINE], _images),
    "rms_norm_backward": Kind(eager.rms_norm_backward, [full, full, per_channel, make.row_scales], _HIDDEN),
    "head_norm_rope": Kind(head_norm_rope, [full, _per_element_of_row, make.per_position, make.per_position], _heads),
    "dropout_add_layer_norm": Kind(eager.dropout_add_layer_norm, [full, full, *_AFFINE], _HIDDEN),
    "capped_softmax": Kind(capped_softmax, [full], _matrices(1024, 300000)),
    "token_mixing_norm": Kind(token_mixing_norm, [full, _swapped, _per_element_of_row], _sequences),
    "cat_batch_norm": Kind(cat_batch_norm, [_some_channels] * 8, _images),
    "transpose_add": Kind(eager.transpose_add, [full, make.transposed], _matrices(16, 30000)),
    "middle_softmax": Kind(middle_softmax, [full], _sequences),
    "short_softmax": Kind(eager.softmax, [full], _matrices(5, 200)),
    "max_pool": Kind(max_pool, [make.channels_last], _images),
    "softmax": Kind(eager.softmax, [full], _ANY_ROWS),
    "softmax_backward": Kind(eager.softmax_backward, [full, full], _ANY_ROWS),
    "layer_norm": Kind(eager.layer_norm, [full, *_AFFINE], _HIDDEN),
    "add_rms_norm": Kind(eager.add_rms_norm, [full, full, per_channel], _HIDDEN),
    "sum_rows": Kind(eager.sum_rows, [full], _ANY_ROWS),
    "sum_columns": Kind(eager.sum_columns, [full], _ANY_ROWS),
    "bias_relu_backward": Kind(eager.bias_relu_backward, [full, full, per_channel], _HIDDEN),
    "bias_gelu": Kind(eager.bias_gelu, [full, per_channel], _HIDDEN),
    "cross_entropy": Kind(eager.cross_entropy, [full, make.labels], _matrices(1000, 300000)),
}


def drawn(count: int, seed: int, kinds: list[str], elements: tuple[int, int]) -> list[tuple[str, Shape]]:
    """The kinds take turns, with numbers of elements that are spread evenly on a log scale."""
    draw = random.Random(seed)
    names = (kinds[number % len(kinds)] for number in range(count))
    return [(name, KINDS[name].sizes(draw, _between(draw, *elements))) for name in names]
