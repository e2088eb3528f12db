"""The steps of a compiled graph, which are torch calls and fusions. `csrc/python/steps.cpp` runs them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from ..._C import Executor


@dataclass
class Step:
    """One call. Its operands and results are numbered slots."""

    function: Any
    operands: list[int]
    results: int | slice
    """A slice if the function returns a list of values, each of which gets a slot."""
    keywords: dict[str, Any] = field(default_factory=dict)
    takes_sequence: bool = False
    """Whether the function takes all its operands as one argument."""
    freed: list[int] = field(default_factory=list)
    """The slots that no later step reads."""
    is_view: bool = False
    """Whether it only views its first operand, at a distance that follows from the sizes and strides."""
    executor: Executor | None = None
    """The executor of its fusion, once that is loaded."""

    @property
    def filled(self) -> range:
        results = self.results
        return range(results.start, results.stop) if isinstance(results, slice) else range(results, results + 1)
