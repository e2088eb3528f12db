"""Running a graph one step at a time for whoever follows it: a model's profile, or `torch.profiler` with stacks."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, TypeAlias

import torch
from torch._C._profiler import _RecordFunctionFast
from torch.autograd import profiler

from .steps import Place

#: A follower returns the context in which a step runs.
Follower: TypeAlias = Callable[[Place], AbstractContextManager[Any]]

# Not by thread, because autograd runs a backward graph on a thread of its own.
followers: list[Follower] = []

_records_stacks = False


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _wants_labels() -> bool:
    """Without `with_stack`, torch's profiler should see the planned runs that it is timing."""
    global _records_stacks
    if not profiler._is_profiler_enabled:
        return False
    # Torch shows that setting only by installing its tracer, and autograd's thread may not have got one.
    if not is_in_backward():
        _records_stacks = type(sys.getprofile()).__name__ == "TraceContext"
    return _records_stacks


def is_followed() -> bool:
    return bool(followers) or _wants_labels()


def label_of(place: Place) -> str:
    """It names up to three lines, those with the most ops first."""
    origins = [origin for origin, _ in Counter(filter(any, place.origins)).most_common(3)]
    described = [" at ".join(filter(None, (each.module.removeprefix("self."), each.source))) for each in origins]
    return f"nvfuser {place.name}" + (f" from {', '.join(described)}" if described else "")


def followed(function: Callable[..., Any], place: Place) -> Callable[..., Any]:
    label = label_of(place)

    def call(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            if _wants_labels():
                stack.enter_context(_RecordFunctionFast(label))
            for follower in followers:
                stack.enter_context(follower(place))
            return function(*args, **kwargs)

    return call
