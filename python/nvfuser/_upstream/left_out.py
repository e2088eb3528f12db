"""Ops and classes of upstream's that are not implemented. They can be imported, and say so when they are used."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

from .._ops.signatures import OPS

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


class MatmulParams:
    def __init__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("MatmulParams: the matmul scheduler is left out; matrix products are library calls")
