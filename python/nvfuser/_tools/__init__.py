"""The commands of `python -m nvfuser`."""
