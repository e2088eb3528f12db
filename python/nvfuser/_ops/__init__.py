"""The ops, as functions on the IR values of the active fusion. Importing a module registers its ops."""

from . import (
    arithmetic,
    attention,
    indexing,
    inputs,
    movement,
    normalization,
    pointwise,
    products,
    quantization,
    sampling,
    scans,
    sorting,
)
from .signatures import OPS

__all__ = [
    "OPS",
    "arithmetic",
    "attention",
    "indexing",
    "inputs",
    "movement",
    "normalization",
    "pointwise",
    "products",
    "quantization",
    "sampling",
    "scans",
    "sorting",
]
