"""What `TORCH_LOGS=output_code` prints: a graph's steps when it first runs, and each kernel when that first runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch._logging._internal import getArtifactLogger, log_state

from ... import _C
from ..running.following import label_of
from ..running.steps import Step

# Torch gives handlers only to the loggers that it knows, so ours is a child of one of those.
_log = getArtifactLogger("torch._dynamo.backends.nvfuser", "output_code")


def logs_code() -> bool:
    return "output_code" in log_state.artifact_names


def log_steps(steps: Sequence[Step]) -> None:
    places = (step.place for step in steps if step.place)
    lines = (
        label_of(each).removeprefix("nvfuser ") + (f", because {each.reason}" if each.reason else "") for each in places
    )
    _log.debug("Steps of a graph:\n%s", "\n".join(lines))


def logging_kernels(
    execute: Callable[[Sequence[Any]], Any], executor: _C.Executor, name: str
) -> Callable[[Sequence[Any]], Any]:
    logged: set[str] = set()

    def call(inputs: Sequence[Any]) -> Any:
        outputs = execute(inputs)
        program = executor.last_program()
        for kernel in program.kernels if program else ():
            if kernel._text not in logged:
                logged.add(kernel._text)
                _log.debug("A kernel of %s:\n%s", name, kernel._text)
        return outputs

    return call
