"""Philox4x32-10 in torch ops: the same values as device/random.cuh."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    return x & _WORD, x >> 32 & _WORD


def words(seed: Tensor, offset: Tensor, position: Tensor) -> Tensor:
    """Four 32-bit words for each position, on a new last axis. Everything is int64, whose products wrap."""
    key = _halves(seed)
    a, b, c, d = *_halves(offset), *_halves(position)
    for step in range(10):
        (first_low, first_high), (second_low, second_high) = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a = second_high ^ b ^ ((key[0] + step * 0x9E3779B9) & _WORD)
        c = first_high ^ d ^ ((key[1] + step * 0xBB67AE85) & _WORD)
        b, d = second_low, first_low
    return torch.stack([a, b, c, d], -1)


def _positive(seed: Tensor, offset: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """At least `count` numbers in (0, 1], in whole blocks."""
    blocks = -(-count * dtype.itemsize // 16)
    drawn = words(seed, offset, torch.arange(blocks, device=seed.device)).flatten()
    if dtype == torch.float32:
        return drawn.float() * 2.0**-32 + 2.0**-33
    return ((drawn[1::2] << 20 | drawn[::2] >> 12).double() + 0.5) * 2.0**-52


def uniform(seed: Tensor, offset: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    values = _positive(seed, offset, count, dtype)
    return values.masked_fill(values == 1, 0)[:count].reshape(shape)


def normal(seed: Tensor, offset: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    count = math.prod(shape)
    values = _positive(seed, offset, count, dtype)
    radius, angle = (-2 * values[::2].log()).sqrt(), math.tau * values[1::2]
    return torch.stack([radius * angle.sin(), radius * angle.cos()], -1).flatten()[:count].reshape(shape)
