"""The steps of a compiled graph, which are torch calls and fusions. `csrc/python/steps.cpp` runs them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch

from ..._C import Executor
from ..common.origins import Origin


@dataclass(frozen=True)
class Place:
    """What a step that does work on the device stands for in the user's program."""

    name: str
    device: torch.device | None
    origins: list[Origin]
    """A torch call has one. A fusion has one for each call of its definition."""
    reason: str = ""
    """Why a call is left to torch."""
    tensor_names: list[int] = field(default_factory=list)
    """Once a fusion is loaded to be followed, the greatest name of a tensor that was made up to each call."""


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
    place: Place | None = None

    @property
    def filled(self) -> range:
        results = self.results
        return range(results.start, results.stop) if isinstance(results, slice) else range(results, results + 1)
