"""What each IR op computes, in torch. The IR has made every cast explicit, so no op here promotes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from .._support import float4, philox, scale_tiles
from .._support.op_tables import ADDING_SCATTERS, MOVING, REDUCTIONS, SCANS, VIEWS
from .elementwise import elementwise
from .reductions import reduction, scan


def home_of_scalars(device: torch.device) -> torch.device:
    """The meta device keeps no values, and sizes need theirs."""
    return torch.device("cpu") if device.type == "meta" else device


def _ints(scalars: Sequence[Tensor]) -> list[int]:
    return [int(scalar) for scalar in scalars]


def _broadcast(is_new: list[int], x: Tensor) -> Tensor:
    return x[tuple(None if flag else slice(None) for flag in is_new)]


def _expand(_: list[int], x: Tensor, *sizes: Tensor) -> Tensor:
    return x[(None,) * (len(sizes) - x.ndim)].expand(_ints(sizes))


def _slice(_: list[int], x: Tensor, *bounds: Tensor) -> Tensor:
    numbers = _ints(bounds)
    ranges = [numbers[axis :: x.ndim] for axis in range(x.ndim)]
    # Torch's count of elements overflows with a huge step.
    return x[
        tuple(slice(start, end, min(step, size + 1)) for (start, end, step), size in zip(ranges, x.shape, strict=True))
    ]


def _pad(_: list[int], x: Tensor, fill: Tensor, *widths: Tensor) -> Tensor:
    """Pads before it trims, so one side may trim into what the other added."""
    numbers, fill = _ints(widths), fill.to(x.device)
    for axis, before, after in zip(reversed(range(x.ndim)), numbers[::2], numbers[1::2], strict=False):
        length = x.shape[axis] + before + after
        sides = [fill.expand(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :]) for width in (before, after)]
        x = torch.cat([sides[0], x, sides[1]], axis).narrow(axis, max(-before, 0), length)
    return x


def _gather(attributes: list[int], x: Tensor, index: Tensor) -> Tensor:
    return x.gather(attributes[0], index)


def _scatter(attributes: list[int], x: Tensor, index: Tensor, source: Tensor) -> Tensor:
    return x.contiguous().scatter(attributes[0], index, source if source.ndim else source.expand(index.shape))


def _scatter_add(attributes: list[int], x: Tensor, index: Tensor, source: Tensor) -> Tensor:
    """Floats are summed as doubles and rounded once, so the order in which torch adds them hardly matters."""
    wide = torch.float64 if x.is_floating_point() else torch.int64
    terms = (source if source.ndim else source.expand(index.shape)).to(wide)
    return convert(x.to(wide).contiguous().scatter_add(attributes[0], index, terms), x.dtype)


def _tile_scales(_: list[int], x: Tensor, *offsets: Tensor) -> Tensor:
    """The padding, which kernels do not write, holds zeros."""
    rows, columns = x.shape
    height, pitch = scale_tiles.padded(rows, columns)
    if offsets:
        height = rows + (scale_tiles.ROWS - 1) * len(offsets[0])
    places = scale_tiles.places(rows, columns, x.device, *offsets)
    if places.numel() and not 0 <= places.min() <= places.max() < height * pitch:
        raise RuntimeError(
            f"the offsets {offsets[0].tolist()} and {offsets[1].tolist()} put some of {rows} rows of scales outside "
            f"the {height} that are stored"
        )
    bits = _SAME_WIDTH.get(x.dtype, x.dtype)
    storage = x.new_zeros(height * pitch, dtype=bits).index_put_((places,), x.view(bits)).view(height, pitch)
    return (storage[:rows, :columns] if offsets else storage).view(x.dtype)


# Each takes the expression's attributes, then its operands.
_STRUCTURAL: dict[str, Callable[..., Tensor]] = {
    **{name: functools.partial(reduction, name) for name in REDUCTIONS},
    **{name: functools.partial(scan, name) for name in SCANS},
    "size": lambda attributes, x: torch.tensor(x.shape[attributes[0]], device=home_of_scalars(x.device)),
    "broadcast": _broadcast,
    "broadcast_in_dim": _expand,
    "expand": _expand,
    "full": _expand,
    "permute": lambda order, x: x.permute(order),
    "squeeze": lambda axes, x: x.squeeze(axes),
    "reshape": lambda _, x, *sizes: x.reshape(_ints(sizes)),
    "slice": _slice,
    "pad": _pad,
    "cat": lambda attributes, *pieces: torch.cat(pieces, attributes[0]),
    "gather": _gather,
    "index_select": _gather,
    "take_along_axis": _gather,
    "select": lambda attributes, x, position: x.select(attributes[0], int(position)),
    "scatter": _scatter,
    **dict.fromkeys(ADDING_SCATTERS, _scatter_add),
    "tile_scales": _tile_scales,
    "iota": lambda _, length: torch.arange(int(length), device=length.device),
}

_SAME_WIDTH = {
    torch.float8_e4m3fn: torch.uint8,
    torch.float8_e5m2: torch.uint8,
    torch.float8_e8m0fnu: torch.uint8,
    torch.uint64: torch.int64,
}
_RANDOM = {"random_uniform": philox.uniform, "random_normal": philox.normal}


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float4 comes unpacked."""
    if x.is_complex() and not dtype.is_complex and dtype != torch.bool:
        x = x.real
    if dtype == float4.PACKED:
        return float4.rounded(x)
    if dtype == torch.float8_e4m3fn:  # older versions of torch overflow to NaN
        x = x.float().clamp(-448, 448)
    return x.to(dtype)


def compute(name: str, attributes: list[int], operands: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """The result, of this dtype, of one expression. Scalars are tensors of rank 0."""
    if name == "cast":
        return convert(operands[0], dtype)
    if dtype == float4.PACKED:  # only moves and sums of scatters have such operands, and Float holds those exactly
        wide = [x.float() if x.dtype == float4.UNPACKED else x for x in operands]
        return convert(compute(name, attributes, wide, torch.float32), dtype)
    if name in _RANDOM:
        return _RANDOM[name](operands[0], operands[1], _ints(operands[2:]), dtype)
    if dtype in _SAME_WIDTH and name in MOVING - VIEWS:  # torch has few kernels for these
        bits = _SAME_WIDTH[dtype]
        return compute(name, attributes, [x.view(bits) if x.dtype == dtype else x for x in operands], bits).view(dtype)
    if name in _STRUCTURAL:
        return _STRUCTURAL[name](attributes, *operands)
    return elementwise(name)(*operands)
