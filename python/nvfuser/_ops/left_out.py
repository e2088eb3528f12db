"""Ops of upstream's that are not implemented, and say so."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from .signatures import OPS

BLOCK_QUANTIZATION = (
    "cutlass_nvfp4_grouped_mm",
    "nv_block_quantize",
    "nv_grouped_block_quantize",
    "preprocess_grouped_matmul_input_sf",
)


def _left_out(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{name}: Blackwell's block-quantisation ops are left out of this nvfuser")

    refuse.__name__ = refuse.__qualname__ = name
    refuse.__doc__ = "Left out, like all of Blackwell's block quantisation: calling it raises NotImplementedError."
    return refuse


OPS.update({name: _left_out(name) for name in BLOCK_QUANTIZATION})
