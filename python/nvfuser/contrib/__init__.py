"""Modules built on nvfuser."""
