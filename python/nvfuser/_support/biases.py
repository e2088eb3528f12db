"""Preparing a bias for torch's fused attention kernels, so that they give what the formula gives."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

#: The kernels load rows in vectors of up to this many elements.
ALIGNMENT = 8
#: They give the batch and the heads a dimension of the grid each.
MOST_BLOCKS = 65535

#: A bias that absorbs any score, and that stays exact when a kernel multiplies and divides it by log2(e).
LEVEL = -(2.0**60)

# Added to a bias below this, an ordinary score is rounded away in float32.
_ABSORBING = -1e8


def can_absorb(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and torch.finfo(dtype).min < _ABSORBING


class AbsorbedRows:
    """The rows in which a huge finite bias, such as the least float, hides every key.

    There the formula gives equal weights to the keys with the largest bias. In a kernel such a bias would overflow.
    """

    def __init__(self, bias: Tensor, peaks: Tensor) -> None:
        """`peaks` has the largest bias of each row."""
        self.rows = (peaks < _ABSORBING) & (peaks > -math.inf)
        self._is_seen = bias >= peaks.where(self.rows, math.nan)
        self.bias = bias.masked_fill(self.rows, -math.inf).masked_fill(self._is_seen, LEVEL)
        """What the kernel gets in place of the bias."""

    def gradient_factors(self) -> Tensor:
        """For each row, what the gradient of the output must be multiplied by.

        The logsumexp absorbs the count of keys too, so the backward kernel takes each of their weights to be 1.
        """
        counts = self._is_seen.to(self.bias.dtype).sum(-1, keepdim=True, dtype=torch.float32)
        return counts.clamp_min(1).reciprocal()


def with_aligned_rows(bias: Tensor) -> Tensor:
    """A copy whose rows start on whole vectors. Torch would make one too, but of the bias with all its repeats."""
    keys = bias.shape[-1]
    padded = functional.pad(bias, (0, ALIGNMENT - 1 - (keys + ALIGNMENT - 1) % ALIGNMENT))
    return padded.contiguous().narrow(-1, 0, keys)
