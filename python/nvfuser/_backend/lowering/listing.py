"""A compiled graph as plain data, and loading it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NoReturn

import torch

from ..._C import load_launch, load_steps
from ..._define import repro
from ..._frontend.fusion_definition import FusionDefinition
from ..._runtime.watching import watchers
from ..._support.devices import Device, device_index
from ..running.planned import planning
from ..running.steps import Step
from .definitions import Recipe


@dataclass(frozen=True)
class TorchName:
    """Stands for `torch.<path>`, since torch's ops cannot be pickled."""

    path: str


@dataclass(frozen=True)
class FusionNumber:
    """Stands for the `execute` of one of the listing's fusions."""

    number: int


def _launcher(definition: FusionDefinition, device: Device = None) -> Callable[[Sequence[Any]], Any]:
    """The definition's `execute`, but a warm call that nothing watches runs no Python."""
    runner, execute = definition._ready(), functools.partial(definition.execute, device=device)

    def raise_with_script(error: BaseException, inputs: Sequence[Any]) -> NoReturn:
        if isinstance(error, repro.OUR_FAULTS):
            repro.add_script(error, runner._fusion, inputs)
        try:
            raise error
        finally:
            del error  # its traceback holds this frame, and the cycle would keep the inputs alive

    if runner._options.dump:
        return execute
    return load_launch(runner._executor, device_index(device), watchers, execute, raise_with_script)


def _resolved(value: Any) -> Any:
    return attrgetter(value.path)(torch) if isinstance(value, TorchName) else value


@dataclass
class Listing:
    """Plain data, which torch's cache can pickle."""

    slots: list[Any] = field(default_factory=list)
    """What the slots after those of the inputs hold at the start: a constant, or None until a step fills them."""
    steps: list[Step] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    fusions: list[Recipe] = field(default_factory=list)

    def load(self, may_plan: bool) -> Callable[[list[Any]], Sequence[Any]]:
        """The function that runs the steps.

        It empties its list of inputs, to free each at its last use and as CUDA graph trees require.
        """
        definitions = [recipe.build() for recipe in self.fusions]

        def callable_step(step: Step) -> Step:
            if isinstance(step.function, FusionNumber):
                definition = definitions[step.function.number]
                launch, executor = _launcher(definition, **step.keywords), definition._executor
                return replace(step, function=launch, keywords={}, executor=None if executor.dumps else executor)
            return replace(step, function=_resolved(step.function))

        steps, initial = [*map(callable_step, self.steps)], [*map(_resolved, self.slots)]
        return planning(steps, initial, self.outputs) if may_plan else load_steps(steps, initial, self.outputs, [])
