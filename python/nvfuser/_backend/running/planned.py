"""Choosing, for each call of a graph, between its single steps and the runs that were planned for such inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import torch

from ... import _C
from ..._runtime.watching import watchers
from ..._support.bounded import remember
from ..common.settings import precision
from ..common.switches import Switches, is_on
from .capturing import prepare_capture
from .recording import PRODUCTS, Recording
from .runs import runs_of
from .steps import Step

_Function: TypeAlias = Callable[[list[Any]], Sequence[Any]]

# With fewer fusions and products, and fewer operands of them, choosing a plan costs what the plan saves.
_LEAST_STEPS, _LEAST_OPERANDS = 3, 16
# Recording costs several calls, so sizes that keep changing get only this many plans.
_MOST_PLANS = 16
_SIZES_REMEMBERED = 64


class _Planner:
    def __init__(self, steps: list[Step], initial: list[Any], outputs: list[int], switches: Switches) -> None:
        self._switches = switches
        self._steps, self._initial, self._outputs = steps, initial, outputs
        self._singly = _C.load_steps(steps, initial, outputs, [])
        self._plans: dict[Hashable, _Function] = {}
        self._seen: dict[Hashable, bool] = {}

    def run(self, inputs: list[Any]) -> Sequence[Any]:
        # A run holds the kernels that a scatter and cuBLAS chose under these settings.
        key = _C.hash_of_sizes(inputs), torch._C._get_deterministic_algorithms(), *precision()
        # A profile, a dispatch mode, autocast and autograd each have to see every step.
        is_watched = watchers or torch._C._len_torch_dispatch_stack() or torch._C._is_any_autocast_enabled()
        if not is_watched and not _C.autograd_is_watching(inputs):
            if plan := self._plans.get(key):
                return plan(inputs)
            if key in self._seen and len(self._plans) < _MOST_PLANS:
                return self._run_and_plan(key, inputs)
        remember(self._seen, key, True, _SIZES_REMEMBERED)
        return self._singly(inputs)

    def _run_and_plan(self, key: Hashable, inputs: list[Any]) -> Sequence[Any]:
        recording = Recording(self._steps, self._initial, len(inputs))
        outputs = recording.run(inputs, self._outputs)
        runs = list(runs_of(recording))
        for run in runs:
            run.function = _C.load_run(run, functools.partial(prepare_capture, self._switches, run.device))
        self._plans[key] = _C.load_steps(self._steps, self._initial, self._outputs, runs)
        return outputs


def planning(steps: list[Step], initial: list[Any], outputs: list[int], switches: Switches) -> _Function:
    """The function that runs the steps. It plans them when it gets inputs of some sizes for the second time."""
    work = [step for step in steps if step.executor or step.function in tuple(PRODUCTS)]
    is_small = len(work) < _LEAST_STEPS and sum(len(step.operands) for step in work) < _LEAST_OPERANDS
    if is_small or not is_on(switches, "planned_runs"):
        return _C.load_steps(steps, initial, outputs, [])
    return _Planner(steps, initial, outputs, switches).run
