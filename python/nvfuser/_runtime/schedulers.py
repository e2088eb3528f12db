"""The built-in schedulers, as both generations call them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .._C import HeuristicParams, SchedulerType
from .._support.devices import CPU
from .._support.values import leaves


def schedulers_for(fusion: _C.Fusion, inputs: Sequence[Any], options: _C.Options | None = None) -> _C.Schedulers:
    """The built-in schedulers for these inputs. They plan for the inputs' GPU, or without one for an H100."""
    device = next((tensor.device.index for tensor in leaves(inputs, torch.Tensor) if tensor.is_cuda), CPU)
    return _C.Schedulers(fusion, inputs, options or _C.Options(), device)


def apply(fusion: _C.Fusion, scheduler_type: SchedulerType, params: HeuristicParams) -> None:
    if not isinstance(scheduler_type, SchedulerType):
        raise TypeError(f"schedule: expected a SchedulerType, but got {type(scheduler_type).__name__}")
    if params.scheduler_type != scheduler_type:
        raise RuntimeError(
            f"schedule: these parameters are the {params.scheduler_type.name} scheduler's, "
            f"not the {scheduler_type.name} scheduler's"
        )
    _C.apply_scheduler(fusion, params)
