"""What is kept of a finished trace."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .guards import Check


class Shortcut(NamedTuple):
    """How `csrc/python/shortcuts.cpp` runs a trace. It tells no open report."""

    check: Check
    """It also checks torch's modes."""
    run: Callable[[list[Tensor]], Sequence[Tensor]]
    """It takes the tensors among the arguments."""
    rebuild: Callable[[Sequence[Tensor]], Any]
    """It makes the function's result."""


class Version(NamedTuple):
    """A trace for one state of Python."""

    check: Check
    run: Callable[[Sequence[Any]], Any]
    """It takes all the leaves of the arguments."""
    shortcut: Shortcut
