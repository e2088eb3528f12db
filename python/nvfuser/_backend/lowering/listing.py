"""A compiled graph as a list of steps, which are torch calls and fusions, and running those steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

import torch

from ..._define.record import Call
from .definitions import build


@dataclass(frozen=True)
class TorchName:
    """Stands for `torch.<path>`, since torch's ops cannot be pickled."""

    path: str


@dataclass(frozen=True)
class FusionNumber:
    """Stands for the `execute` of one of the listing's fusions."""

    number: int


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


def _getter(slots: Sequence[int]) -> Callable[[list[Any]], Sequence[Any]]:
    """Like `itemgetter`, but the result is a sequence even for one slot or none."""
    if len(slots) > 1:
        return itemgetter(*slots)
    return itemgetter(slice(slots[0], slots[0] + 1) if slots else slice(0))


def _resolved(value: Any) -> Any:
    return attrgetter(value.path)(torch) if isinstance(value, TorchName) else value


@dataclass
class Listing:
    """Plain data, which torch's cache can pickle."""

    slots: list[Any] = field(default_factory=list)
    """What the slots after those of the inputs hold at the start: a constant, or None until a step fills them."""
    steps: list[Step] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    fusions: list[list[Call]] = field(default_factory=list)

    def _run_alone(self, execute: Any) -> Callable[[list[Any]], Sequence[Any]] | None:
        """A graph that is one fusion of its inputs needs no slots, which shortens a small function's warm call."""
        (step,), results = self.steps, self.steps[0].results
        if not isinstance(step.function, FusionNumber) or not isinstance(results, slice):
            return None
        if self.outputs != [*range(results.start, results.stop)] or len(self.slots) != len(self.outputs):
            return None
        operands = _getter(step.operands)

        def run(inputs: list[Any]) -> Any:
            given = operands(inputs)
            inputs.clear()
            return execute(given)

        return run

    def load(self) -> Callable[[list[Any]], Sequence[Any]]:
        """The function that runs the steps.

        It empties its list of inputs, to free each at its last use and as CUDA graph trees require.
        """
        fusions = [build(calls).execute for calls in self.fusions]

        def function_of(step: Step) -> Any:
            given = step.function
            function = fusions[given.number] if isinstance(given, FusionNumber) else _resolved(given)
            return functools.partial(function, **step.keywords) if step.keywords else function

        steps = [
            (function_of(step), _getter(step.operands), step.takes_sequence, step.results, step.freed)
            for step in self.steps
        ]
        initial, outputs = [*map(_resolved, self.slots)], _getter(self.outputs)

        if len(steps) == 1 and (alone := self._run_alone(steps[0][0])):
            return alone

        # This is on the path of every warm call, so a step costs no Python frame of its own.
        def run(inputs: list[Any]) -> Sequence[Any]:
            slots = inputs + initial
            inputs.clear()
            for function, operands, takes_sequence, results, freed in steps:
                slots[results] = function(operands(slots)) if takes_sequence else function(*operands(slots))
                for slot in freed:
                    slots[slot] = None
            return outputs(slots)

        return run
