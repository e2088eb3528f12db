"""Float4, block quantisation and tiled scales, from their definitions. Nothing here uses nvfuser."""

import torch

FLOAT4 = torch.float4_e2m1fn_x2
E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
SIZES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)


def codes_of(x):
    """The nearest of the table, and of two that are as near, the even code."""
    x = x.cpu().double()
    distances = (x.abs().clamp(max=6)[..., None] - SIZES).abs()
    is_nearest = distances == distances.amin(-1, keepdim=True)
    codes = (is_nearest * (2 - torch.arange(8) % 2)).argmax(-1) + 8 * x.signbit()
    return codes.where(~x.isnan(), 7).to(torch.uint8)


def bytes_of(codes):
    return codes[..., ::2] + 16 * codes[..., 1::2]


def values_of(pairs):
    raw = pairs.view(torch.uint8).cpu().long()
    codes = torch.stack([raw % 16, raw // 16], -1).flatten(-2)
    return (SIZES[codes % 8] * (1 - 2 * (codes // 8))).float()


def e4m3(x):
    return x.clamp(-448, 448).to(E4M3)


def _blocks(x, size):
    blocks = x.cpu().float().unflatten(-1, (x.shape[-1] // size, size))
    return blocks, blocks.abs().where(~blocks.isnan(), 0).amax(-1)


def to_float4(x, global_scale=None):
    """The bytes of the values, and the scales."""
    (blocks, largest), six = _blocks(x, 16), torch.tensor(6.0)
    scales = e4m3(largest / six if global_scale is None else largest / six * global_scale.cpu())
    divisors = scales.float() if global_scale is None else scales.float() * (1 / global_scale.cpu())
    factors = (1 / divisors).clamp(max=torch.finfo(torch.float32).max)
    return bytes_of(codes_of((blocks * factors[..., None]).flatten(-2))), scales


def to_float8(x):
    blocks, largest = _blocks(x, 32)
    wanted = (largest * (torch.tensor(1.0) / 448)).double()
    exponents = (wanted[..., None] > 2 ** torch.arange(-127, 127, dtype=torch.float64)).sum(-1)
    factors = (2 ** (127 - exponents.double())).float().where(exponents > 0, 1)
    return e4m3((blocks * factors[..., None]).flatten(-2)), exponents.to(torch.uint8).view(E8M0)


def places(rows, columns):
    i, j, pitch = torch.arange(rows)[:, None], torch.arange(columns), (columns + 3) // 4 * 4
    return (i // 128) * 128 * pitch + (j // 4) * 512 + (i % 32) * 16 + (i % 128 // 32) * 4 + j % 4


def offsets_of(counts):
    """The first row of each group, before and after padding."""
    counts = torch.tensor([0, *counts[:-1]])
    return counts.cumsum(0).int(), ((counts + 127) // 128 * 128).cumsum(0).int()


def grouped_places(counts, columns):
    pitch = (columns + 3) // 4 * 4
    starts = offsets_of(counts)[1].tolist()
    return torch.cat([start * pitch + places(rows, columns) for rows, start in zip(counts, starts, strict=True)])


def stored(scales):
    """The bytes of all its storage."""
    return scales.new_empty(0, dtype=torch.uint8).set_(scales.untyped_storage()).cpu()


def tiled(scales, counts=None):
    """With NaN in the padding, which nothing may use."""
    rows, columns = scales.shape
    counts = counts or [rows]
    shape = sum((count + 127) // 128 * 128 for count in counts), (columns + 3) // 4 * 4
    storage = torch.full(shape, 255, dtype=torch.uint8)
    storage.view(-1)[grouped_places(counts, columns)] = scales.view(torch.uint8)
    return storage.view(scales.dtype)
