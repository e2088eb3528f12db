"""Float4 in torch, which can only store it. Unpacked elements are held in a type that has all their values."""

from __future__ import annotations

import torch
from torch import Tensor

PACKED = torch.float4_e2m1fn_x2
UNPACKED = torch.float8_e4m3fn
# A code's bits make this much less in UNPACKED, which has a larger bias.
_BIAS = 64


def copyable(x: Tensor) -> Tensor:
    """Any tensor, as a view that torch can copy to and from. It has no kernel for Float4 in some layouts."""
    return x.view(torch.uint8) if x.dtype == PACKED else x


def rounded(x: Tensor) -> Tensor:
    """To the nearest Float4, ties to the even code. Larger numbers saturate at 6, which NaN gives too."""
    x = x.float().nan_to_num(6).clamp(-6, 6)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0)).float()
    return ((x / step).round() * step).to(UNPACKED)


def unpacked(pairs: Tensor, axis: int, dtype: torch.dtype = UNPACKED) -> Tensor:
    """The elements that share bytes along an axis, the even one in the low half."""
    raw = pairs.view(torch.uint8).movedim(axis, -1)
    codes = torch.stack([raw, raw >> 4], -1).flatten(-2)
    values = ((codes & 8) << 4 | (codes & 7) << 2).view(UNPACKED).to(torch.bfloat16) * _BIAS
    return values.to(dtype).movedim(-1, axis)


def packed(values: Tensor, axis: int) -> Tensor:
    """The reverse, of values that Float4 has. The result is dense, with that axis innermost."""
    bits = (values.movedim(axis, -1).float() / _BIAS).to(UNPACKED).view(torch.uint8)
    codes = bits >> 4 & 8 | bits >> 2 & 7
    return (codes[..., ::2] | codes[..., 1::2] << 4).contiguous().movedim(-1, axis).view(PACKED)
