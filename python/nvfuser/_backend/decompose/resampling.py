"""Upsampling and average pooling, and their gradients."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format
from torch.nn.functional import interpolate
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from ..common.tensors import computed_in, is_always

aten = torch.ops.aten

_MOST_TAPS = 16
_NEAREST = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}
_WEIGHTED = {mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")}


# Torch cannot trace most of its own with sizes that vary, so this op stands for them all.
@torch.library.custom_op("nvfuser::interpolate_backward", mutates_args=())
def _interpolate_backward(
    grad: Tensor, input_sizes: list[int], mode: str, align_corners: bool, scales: list[float]
) -> Tensor:
    op = getattr(aten, f"{(_NEAREST | _WEIGHTED)[mode]}{grad.ndim - 2}d_backward").default
    result: Tensor = op(grad, grad.shape[2:], input_sizes, *([align_corners] if mode in _WEIGHTED else []), *scales)
    return result.contiguous(memory_format=suggest_memory_format(grad))


@_interpolate_backward.register_fake
def _(grad: Tensor, input_sizes: list[int], *_: Any) -> Tensor:
    return torch.empty(input_sizes, dtype=grad.dtype, device=grad.device, memory_format=suggest_memory_format(grad))


def _note_forward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, _, mode, align_corners, scales = inputs
    ctx.options = {"scale_factor": scales} if scales else {"size": grad.shape[2:]}
    ctx.options |= {"mode": mode, "align_corners": align_corners if mode in _WEIGHTED else None}


def _interpolate_again(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return interpolate(grad, **ctx.options), None, None, None, None


_interpolate_backward.register_autograd(_interpolate_again, setup_context=_note_forward)


class _Interpolation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, options: dict[str, Any], scales: list[float]) -> Tensor:
        context.arguments = list(x.shape), options["mode"], bool(options["align_corners"]), scales
        result: Tensor = interpolate(x, **options)
        return result

    @staticmethod
    def backward(context: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _interpolate_backward(grad, *context.arguments), None, None


def _is_honoured(scale: Any, size: int | torch.SymInt) -> bool:
    """Where a size stays or doubles, some of torch's kernels ignore the scale, which its traced forward never does."""
    if type(scale) not in (int, float):
        return False
    return bool(scale == int(scale) or (type(size) is int and int(size * scale) not in (size, 2 * size)))


def _interpolated(input: Tensor, **options: Any) -> Tensor:
    given = None if options["recompute_scale_factor"] else options["scale_factor"]
    scales = [] if given is None else list(given) if isinstance(given, list | tuple) else [given] * (input.ndim - 2)
    is_plain = options["mode"] in _NEAREST | _WEIGHTED and not options["antialias"]
    is_plain &= all(map(_is_honoured, scales, input.shape[2:])) and not is_traceable_wrapper_subclass(input)
    apply: Callable[..., Tensor] = _Interpolation.apply
    return apply(input, options, scales) if is_plain and input.requires_grad else interpolate(input, **options)


def keep_upsampling_gradient(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """Tracing would differentiate the gathers of `interpolate` into scatters, which torch runs by sorting."""
    if torch._C._are_functorch_transforms_active():
        return function(*args, **kwargs)
    bound = inspect.signature(function).bind(*args, **kwargs)
    bound.apply_defaults()
    return _interpolated(**bound.arguments)


def _sum_of_tiles(x: Tensor, tile: Sequence[int]) -> Tensor:
    """The sum of each tile of the last axes.

    A tile that is cut short is dropped. Adding views, unlike reducing, fuses with anything.
    """
    wide = x.to(computed_in(x.dtype))
    ends = [size // side * side for size, side in zip(x.shape[-len(tile) :], tile, strict=True)]
    taps: list[Any] = [(..., *map(slice, corner, ends, tile)) for corner in itertools.product(*map(range, tile))]
    return functools.reduce(torch.add, (wide[tap] for tap in taps))


def _nearest_backward(grad: Tensor, input_sizes: list[int], mode: str, _: bool, scales: list[float]) -> Any:
    def is_whole(factor: int, size: int, smaller: int, scale: float | None) -> bool:
        return is_always(size, factor * smaller) and scale in (None, factor)

    # Torch finds each source in float32, which is exact only for these factors.
    axes = itertools.zip_longest(grad.shape[2:], input_sizes[2:], scales)
    tile = [next((factor for factor in (1, 2, 4) if is_whole(factor, *axis)), 0) for axis in axes]
    is_tiled = mode in _NEAREST and 1 < math.prod(tile) <= _MOST_TAPS
    return _sum_of_tiles(grad, tile).to(grad.dtype) if is_tiled else NotImplemented


def _pooled_tile(
    x: Tensor,
    window: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    _counts_padding: bool = True,
    divisor: int | None = None,
) -> list[int] | None:
    """The sides of the windows, if they are small and lie side by side."""
    tile, steps = (list(each) * (2 // len(each)) for each in (window, stride or window))
    is_plain = tile == steps and not (any(padding) or ceil_mode or divisor) and x.is_floating_point()
    is_fixed = all(type(size) is int for size in x.shape[-2:])  # or what is left over would become a guard
    return tile if is_plain and is_fixed and 1 < math.prod(tile) <= _MOST_TAPS else None


def _average_pool(x: Tensor, *settings: Any) -> Any:
    tile = _pooled_tile(x, *settings)
    return (_sum_of_tiles(x, tile) * (1 / math.prod(tile))).to(x.dtype) if tile else NotImplemented


def _average_pool_backward(grad: Tensor, x: Tensor, *settings: Any) -> Any:
    tile = _pooled_tile(x, *settings)
    if not tile:
        return NotImplemented
    *batch, rows, columns = grad.shape
    shares = (grad * (1 / math.prod(tile)))[..., None, :, None].expand(*batch, rows, tile[0], columns, tile[1])
    spread = shares.reshape(*batch, rows * tile[0], columns * tile[1])
    return aten.constant_pad_nd(spread, [0, x.shape[-1] - spread.shape[-1], 0, x.shape[-2] - spread.shape[-2]])


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.avg_pool2d.default: _average_pool,
    aten.avg_pool2d_backward.default: _average_pool_backward,
    torch.ops.nvfuser.interpolate_backward.default: _nearest_backward,
}
