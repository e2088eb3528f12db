"""Clocks for pytest-benchmark and the like, which advance only while kernels run."""

from __future__ import annotations

import torch as _torch

from nvfuser._runtime.profiling import profiler as _profiler
from nvfuser._runtime.watching import watchers as _watchers

from .pytorch_utils import get_device_properties

__all__ = ["CuptiProfiler", "CuptiTimer", "FusionProfileTimer", "Timer", "get_device_properties"]


class Timer:
    """Calling one gives `current_time`, which a subclass first brings up to date. It is in seconds."""

    def __init__(self) -> None:
        self.current_time = 0.0

    def __call__(self) -> float:
        raise NotImplementedError("Timer is a base class: use CuptiTimer or FusionProfileTimer")

    def cleanup(self) -> None:
        """Stop measuring."""

    def _increment_global_time(self, elapsed_time: float) -> None:
        self.current_time += elapsed_time


class FusionProfileTimer(Timer):
    """Counts the time of fusions' kernels and library calls since its first call. It profiles until `cleanup`."""

    def __init__(self) -> None:
        super().__init__()
        # The watcher must not hold this timer, or dropping the timer could not end the profiling.
        self._uncounted = seconds = [0.0]
        self._watcher = _profiler(lambda profile: seconds.append(seconds.pop() + profile.kernel_time_ms / 1e3))

    def __call__(self) -> float:
        if self._watcher not in _watchers:
            _watchers.append(self._watcher)
        self._increment_global_time(self._uncounted[0])
        self._uncounted[0] = 0.0
        return self.current_time

    def set_fd(self, fd: object) -> None:
        """Has no effect: every fusion counts."""

    def cleanup(self) -> None:
        if self._watcher in _watchers:
            _watchers.remove(self._watcher)

    __del__ = cleanup


class CuptiProfiler:
    """Times every kernel of the process, torch's too. It reaches CUPTI through `torch.profiler`."""

    def __init__(self) -> None:
        if _torch.profiler.ProfilerActivity.CUDA not in _torch.profiler.supported_activities():  # type: ignore[no-untyped-call]
            raise RuntimeError("CuptiProfiler: this torch has no GPU to profile; FusionProfileTimer needs none")
        self._session: _torch.profiler.profile | None = None

    def start(self) -> None:
        if self._session is not None:
            raise RuntimeError("CuptiProfiler.start: it is running already; call stop first")
        _torch.cuda.synchronize()
        session = _torch.profiler.profile(activities=[_torch.profiler.ProfilerActivity.CUDA])
        session.start()
        self._session = session

    def stop(self) -> list[tuple[str, float]]:
        """Wait for the GPU, and return the name and the seconds of each kernel since `start`."""
        session, self._session = self._session, None
        if session is None:
            raise RuntimeError("CuptiProfiler.stop: it is not running; call start first")
        try:
            _torch.cuda.synchronize()
        finally:
            session.stop()
        on_gpu = (each for each in session.events() if each.device_type == _torch.autograd.DeviceType.CUDA)  # type: ignore[attr-defined, no-untyped-call]
        kernels = (
            each for each in on_gpu if not (each.is_user_annotation or each.name.startswith(("Memcpy", "Memset")))
        )
        return [(each.name, each.time_range.elapsed_us() / 1e6) for each in kernels]

    def teardown_cupti(self) -> None:
        """Stop, if it is running."""
        if self._session is not None:
            self.stop()


class CuptiTimer(Timer):
    """Calls come in pairs. The second of each counts the time of all the kernels that ran since the first."""

    def __init__(self) -> None:
        super().__init__()
        self.cupti_profiler = CuptiProfiler()
        self.is_running = False

    def __call__(self) -> float:
        if self.is_running:
            self.is_running = False
            self._increment_global_time(sum(seconds for _, seconds in self.cupti_profiler.stop()))
        else:
            self.cupti_profiler.start()
            self.is_running = True
        return self.current_time

    def cleanup(self) -> None:
        self.is_running = False
        self.cupti_profiler.teardown_cupti()
