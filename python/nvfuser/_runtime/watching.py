"""Letting profilers and the like stand around every call. A call that nothing watches never comes here."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from .. import _C
from .._define.fusion import Fusion
from .._reference import evaluator
from .._support.devices import CPU, device_of_run
from .profiles import FusionProfile
from .recording import Recorder


@dataclass
class Call:
    fusion: Fusion
    fusion_id: int
    executor: _C.Executor
    inputs: Sequence[Any]
    device: int | None
    enabled: frozenset[str]
    disabled: frozenset[str]
    is_as_scheduled: bool
    #: A watcher sets `wants_profile` before it proceeds, and finds `profile` afterwards.
    wants_profile: bool = False
    profile: FusionProfile | None = None
    #: A watcher may set this to hear of each step, as a `Recorder` does. The call then has no `profile`.
    recorder: object = None
    #: What a watcher that does not proceed has compiled instead.
    unrun_program: _C.Program | None = None

    def run(self) -> list[torch.Tensor]:
        recorder = Recorder(self.fusion_id, self._place) if self.wants_profile and not self.recorder else None
        emulates = self.is_as_scheduled or "emulate" in self.enabled
        outputs = self.executor.run(self.inputs, self.device, emulates, self.recorder or recorder)
        if outputs is None:
            outputs = evaluator.evaluate(self.fusion, self.inputs)
        self.profile = recorder.finish() if recorder else None
        return outputs

    def _place(self) -> torch.device:
        return device_of_run(self.fusion, self.inputs, "cpu" if self.device == CPU else self.device)


Proceed: TypeAlias = Callable[[], list[torch.Tensor]]
#: A watcher returns the call's outputs, usually by proceeding.
Watcher: TypeAlias = Callable[[Call, Proceed], list[torch.Tensor]]

# Not by thread, because autograd runs a backward graph on a thread of its own.
watchers: list[Watcher] = []


def watched(call: Call, own_watcher: Watcher | None) -> list[torch.Tensor]:
    proceed: Proceed = call.run
    for watcher in [*watchers, own_watcher]:
        if watcher is not None:
            proceed = functools.partial(watcher, call, proceed)
    return proceed()
