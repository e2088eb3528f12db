"""Modules built on nvfuser."""

__all__ = ["nn"]
