"""A compiled graph as plain data, and loading it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, NoReturn

import torch

from ..._C import load_launch, load_steps
from ..._define import repro
from ..._frontend.fusion_definition import FusionDefinition
from ..._runtime.watching import watchers
from ..._support.devices import Device, device_index
from ..common.donation import still_in_use
from ..common.onlookers import may_a_mode_interfere
from ..common.origins import Origin
from ..common.switches import Switches
from ..running.following import followed
from ..running.planned import planning
from ..running.steps import Step
from .definitions import Recipe
from .output_code import log_steps, logging_kernels, logs_code

_EVERY_SLOT = range(sys.maxsize)
# A graph is loaded once for each set of tensors that its calls must keep.
_MOST_VARIANTS = 8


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


def _moved(step: Step, moved: Mapping[Origin, Origin]) -> Step:
    if step.place is None:
        return step
    return replace(step, place=replace(step.place, origins=[moved.get(each, each) for each in step.place.origins]))


@dataclass
class Listing:
    """Plain data, which torch's cache can pickle."""

    slots: list[Any] = field(default_factory=list)
    """What the slots after those of the inputs hold at the start: a constant, or None until a step fills them."""
    steps: list[Step] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    fusions: list[Recipe] = field(default_factory=list)
    donated: list[int] = field(default_factory=list)
    """The inputs that fusions may overwrite, in a call where nothing else refers to them."""
    inputs_of_any_strides: frozenset[int] = frozenset()
    """The inputs that only fusions read, and that nothing writes."""
    switches: Switches = field(default_factory=dict)

    def load(
        self, may_plan: bool, moved: Mapping[Origin, Origin] | None = None, is_followed: bool = False
    ) -> Callable[[list[Any]], Sequence[Any]]:
        """The function that runs the steps. Without `may_plan`, torch's CUDA graphs may replay one call for all others.

        It empties its list of inputs, to free each at its last use and as CUDA graph trees require. `moved` has the
        present origin for each that the steps were written with, if that differs.
        """
        own_steps = [_moved(step, moved) for step in self.steps] if moved else self.steps
        if logs_code() and not is_followed:
            log_steps(own_steps)
        names = functools.cache(lambda number: self.fusions[number].tensor_names())
        build = functools.cache(lambda number, spare: replace(self.fusions[number], spare_inputs=[*spare]).build())

        @functools.lru_cache(_MOST_VARIANTS)
        def keeping(kept: Container[int]) -> Callable[[list[Any]], Sequence[Any]]:
            steps, initial = [self._callable(step, build, kept) for step in own_steps], [*map(_resolved, self.slots)]
            for written, step in zip(own_steps, steps, strict=True) if is_followed else ():
                if place := step.place:
                    if isinstance(written.function, FusionNumber):
                        place = replace(place, tensor_names=names(written.function.number))
                    step.function = followed(step.function, place)
            if may_plan:
                return planning(steps, initial, self.outputs, self.switches)
            return load_steps(steps, initial, self.outputs, [])

        donated = frozenset(self.donated)

        def run(inputs: list[Any]) -> Sequence[Any]:
            if torch._C._len_torch_dispatch_stack() and may_a_mode_interfere():
                return keeping(_EVERY_SLOT)(inputs)
            return keeping(still_in_use(inputs, donated) if donated and may_plan else donated)(inputs)

        return run if any(recipe.spare_inputs for recipe in self.fusions) else keeping(())

    def _callable(self, step: Step, build: Callable[..., FusionDefinition], kept: Container[int]) -> Step:
        """The step, overwriting none of the `kept` slots."""
        if not isinstance(step.function, FusionNumber):
            return replace(step, function=_resolved(step.function))
        spare = (each for each in self.fusions[step.function.number].spare_inputs if step.operands[each] not in kept)
        definition = build(step.function.number, tuple(spare))
        launch, executor = _launcher(definition, **step.keywords), definition._executor
        if logs_code():
            launch = logging_kernels(launch, executor, f"fusion {step.function.number}")
        return replace(step, function=launch, keywords={}, executor=None if executor.dumps else executor)
