"""Sending every call of a graph through planned runs, which a program's few calls would not reach."""

import torch
from torch.utils._python_dispatch import _disable_current_modes

from nvfuser import _C
from nvfuser._backend.aot import tangents
from nvfuser._backend.lowering import placement, spare
from nvfuser._backend.running import capturing, planned

# On a GPU the first launches directly, the second captures and the third replays.
PLANNED_CALLS = 3 if torch.cuda.is_available() else 1


def _record_undo_and_run(planner, inputs):
    if _C.autograd_is_watching(inputs):
        return planner._singly(inputs)
    with _disable_current_modes():
        storages = [each.untyped_storage() for each in inputs if isinstance(each, torch.Tensor)]
        before = [each.clone() for each in storages]
        planner._run_and_plan("tested", list(inputs))
        for _ in range(PLANNED_CALLS):
            outputs = None  # so that their addresses come again
            for storage, old in zip(storages, before, strict=True):
                storage.copy_(old)
            outputs = planner._plans["tested"](list(inputs))
    inputs.clear()
    return outputs


def plan_every_call(monkeypatch):
    monkeypatch.setattr(planned, "_LEAST_STEPS", 1)
    monkeypatch.setattr(spare, "_LEAST_BYTES", 1)
    monkeypatch.setattr(placement, "_LEAST_HURRIED_BYTES", 1)
    monkeypatch.setattr(tangents, "LEAST_REPEATED_BYTES", 1)
    monkeypatch.setattr(capturing, "_WORKSPACE_BYTES", 0)
    monkeypatch.setattr(planned._Planner, "run", _record_undo_and_run)
