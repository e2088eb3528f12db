"""Upstream's optional CUTLASS kernels, for block quantisation on Blackwell, are left out."""

from typing import NoReturn

__all__: list[str] = []


def __getattr__(name: str) -> NoReturn:
    if name.startswith("_"):
        raise AttributeError(name)
    raise NotImplementedError(
        f"nvf_cutlass.{name}: Blackwell's block-quantisation kernels are left out of this nvfuser"
    )
