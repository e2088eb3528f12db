"""The ways to ask for profiles, and the ranges that Nsight shows."""

from __future__ import annotations

import os
from collections.abc import Callable

import torch

from .. import _C
from .._messages import logger
from .profiles import FusionProfile
from .watching import Call, Proceed, Watcher, watchers

_MODES = ("enable", "enable.nocupti", "print", "print.nocupti", "print.verbose")

_latest: FusionProfile | None = None


def is_capturing() -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())  # type: ignore[no-untyped-call]


def profiler(receive: Callable[[FusionProfile], object]) -> Watcher:
    """A watcher that profiles each call. It skips calls that a CUDA graph captures, since nothing runs then."""

    def watch(call: Call, proceed: Proceed) -> list[torch.Tensor]:
        global _latest
        call.wants_profile = not is_capturing()
        outputs = proceed()
        if call.profile is not None:
            _latest = call.profile
            receive(call.profile)
        return outputs

    return watch


class PythonProfiler:
    """Profiles every fusion that runs in its `with` block, on any thread. Each call waits for its kernels.

    Args:
        auto_scheduled: Has no effect: it profiles `execute` and `manual_execute` alike.
    """

    def __init__(self, auto_scheduled: bool = True) -> None:
        #: The profile of each call, in order.
        self.profiles: list[FusionProfile] = []
        self._watcher = profiler(self.profiles.append)

    def __enter__(self) -> PythonProfiler:
        if self._watcher in watchers:
            raise RuntimeError("this PythonProfiler is in use; make another one")
        self.profiles.clear()
        watchers.append(self._watcher)
        return self

    def __exit__(self, *_: object) -> None:
        watchers.remove(self._watcher)

    @property
    def profile(self) -> FusionProfile:
        """The profile of the latest call."""
        if not self.profiles:
            raise ValueError("profile: no fusion has run in this PythonProfiler's `with` block")
        return self.profiles[-1]


def get_fusion_profile() -> FusionProfile:
    """The profile of the latest call that had one, whatever asked for it."""
    if _latest is None:
        raise ValueError("get_fusion_profile: no call has been profiled; use PythonProfiler or set NVFUSER_PROF=enable")
    return _latest


def reset_profiler() -> None:
    """Forget the profile that `get_fusion_profile` returns."""
    global _latest
    _latest = None


def _in_nvtx_range(call: Call, proceed: Proceed) -> list[torch.Tensor]:
    if "nvtx" in call.disabled:
        return proceed()
    with torch.cuda.nvtx.range(f"nvfuser fusion {call.fusion_id}"):
        return proceed()


def watch_as_the_environment_asks() -> None:
    # Nsight sets this in the processes that it traces, and without it a range would go nowhere.
    has_nvtx_tool = os.environ.get("NVTX_INJECTION64_PATH") and torch.version.cuda
    if has_nvtx_tool and not _C.environment_lists("NVFUSER_DISABLE", "nvtx"):
        watchers.append(_in_nvtx_range)
    modes = [mode for mode in _MODES if _C.environment_lists("NVFUSER_PROF", mode)]

    def receive(profile: FusionProfile) -> None:
        profile.verbose = "print.verbose" in modes
        if any(mode.startswith("print") for mode in modes):
            print(profile, flush=True)

    if modes:
        watchers.append(profiler(receive))
    elif given := os.environ.get("NVFUSER_PROF", "").strip():
        logger.warning("NVFUSER_PROF is %r, which is not one of %s; nothing is profiled", given, ", ".join(_MODES))
