"""The ops, as functions on the IR values of the active fusion. Importing a module registers its ops."""

from . import arithmetic, inputs, movement
from .signatures import OPS

__all__ = ["OPS", "arithmetic", "inputs", "movement"]
