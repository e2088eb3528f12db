"""`nvfuser.profile`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .result import StepProfile


def profile(step: Callable[..., object], /, *inputs: Any, target: str | None = None) -> StepProfile:
    """Show where the time of `step(*inputs)` goes: each kernel and torch call, and the largest losses.

    The step is called 12 times on a GPU, with all its effects. Without a GPU, or if it works on the meta device, it is
    called three times, and the times are estimates for `target`, such as "sm_80". By default that is an H100.
    """
    if not callable(step):
        raise TypeError(f"profile: expected a function or a module to call, but got {type(step).__name__}")
    from .session import profile_of  # it imports Dynamo, which takes a second

    return profile_of(lambda: step(*inputs), target)
