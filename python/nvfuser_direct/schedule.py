"""Scheduling that spans a fusion: spreading one tensor's loops over the rest, and the built-in schedulers."""

from collections.abc import Sequence as _Sequence
from typing import Any as _Any

from nvfuser import _C
from nvfuser._C import (
    bounded_transform_backward,
    inline_at,
    inline_most,
    parallelize_like,
    transform_like,
    warp_specialize,
)
from nvfuser._runtime import schedulers as _schedulers

__all__ = [
    "bounded_transform_backward",
    "can_schedule",
    "compute_heuristics",
    "find_compatible_schedulers",
    "inline_at",
    "inline_most",
    "parallelize_like",
    "schedule",
    "transform_like",
    "warp_specialize",
]


def can_schedule(fusion: _C.Fusion, scheduler_type: _C.SchedulerType, inputs: _Sequence[_Any]) -> tuple[bool, str]:
    """Whether the planner makes this kind of kernel for inputs like these, and if not, why."""
    return _schedulers.schedulers_for(fusion, inputs).can_schedule(scheduler_type)


def find_compatible_schedulers(fusion: _C.Fusion, inputs: _Sequence[_Any]) -> list[_C.SchedulerType]:
    """The schedulers that `can_schedule` accepts."""
    return _schedulers.schedulers_for(fusion, inputs).compatible()


def compute_heuristics(fusion: _C.Fusion, scheduler_type: _C.SchedulerType, inputs: _Sequence[_Any]) -> _Any:
    """The planner's choices for inputs like these: PointwiseParams, ReductionParams or else HeuristicParams."""
    return _schedulers.schedulers_for(fusion, inputs).propose(scheduler_type)


def schedule(
    fusion: _C.Fusion,
    scheduler_type: _C.SchedulerType,
    inputs: _Sequence[_Any] | _C.HeuristicParams | None = None,
    *,
    heuristic_params: _C.HeuristicParams | None = None,
) -> _Any:
    """Have `manual_execute` and KernelExecutor run `fusion` by these parameters as they are now, and return them.

    Given inputs in their place, it takes those of `compute_heuristics`.
    """
    if (inputs is None) == (heuristic_params is None):
        raise TypeError("schedule: expected either inputs or heuristic_params")
    given = heuristic_params if inputs is None else inputs
    params = given if isinstance(given, _C.HeuristicParams) else compute_heuristics(fusion, scheduler_type, given or ())
    _schedulers.apply(fusion, scheduler_type, params)
    return params
