"""Running a script, and explaining each fusion in it the first time that it meets a signature of inputs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from .. import _C
from .._reference import evaluator
from .._runtime.watching import Call, Proceed, watchers
from .._support.devices import target_for
from .._support.locks import Lock
from .scripts import run_script


def _described(given: Any) -> str:
    if isinstance(given, torch.Tensor):
        layout = "" if given.is_contiguous() else f" with strides {list(given.stride())}"
        return f"{str(given.dtype).removeprefix('torch.')}{list(given.shape)}{layout}"
    return f"[{', '.join(map(_described, given))}]" if isinstance(given, list | tuple) else repr(given)


@dataclass
class Explainer:
    #: What to plan for; by default the GPU of each call's inputs, or an H100.
    target: _C.Target | None
    shows_source: bool
    drawings: Path | None
    #: How many explanations have been printed.
    count: int = 0
    _programs: dict[tuple[Any, ...], _C.Program] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def run(self, script: Path, arguments: Sequence[str]) -> None:
        watchers.append(self._watch)
        run_script(script, arguments)

    def _watch(self, call: Call, proceed: Proceed) -> list[torch.Tensor]:
        has_gpu = torch.cuda.is_available()
        if not has_gpu:
            call.device = None
        runs_kernels = has_gpu or call.wants_profile or "emulate" in call.enabled
        key = call.executor, call.executor.signature_of(call.inputs, call.device)
        with self._lock:
            if key not in self._programs:
                self._programs[key] = self._explain(call)
                if not runs_kernels:
                    print(self._programs[key]._dump_text, end="")
        if runs_kernels:
            return proceed()
        # The reference evaluator is far quicker than the emulator.
        call.unrun_program = self._programs[key]
        return evaluator.evaluate(call.fusion, call.inputs)

    def _explain(self, call: Call) -> _C.Program:
        program = call.executor.compile_for(call.inputs, self.target or target_for(call.inputs))
        self.count += 1
        print(f"==== fusion {call.fusion_id}, given {', '.join(map(_described, call.inputs)) or 'nothing'}\n{program}")
        if self.shows_source:
            print(*(kernel._text for kernel in program.kernels), sep="\n")
        if self.drawings:
            path = self.drawings / f"{self.count}_fusion_{call.fusion_id}.dot"
            path.write_text(program.to_dot())
            print(f"Drawn in {path}")
        print(flush=True)
        return program
