"""A clock for pytest-benchmark and the like, which advances only while a fusion's kernels run."""

from __future__ import annotations

from nvfuser._runtime.profiling import profiler as _profiler
from nvfuser._runtime.watching import watchers as _watchers

from .pytorch_utils import get_device_properties

__all__ = ["FusionProfileTimer", "get_device_properties"]


class FusionProfileTimer:
    """Calling it gives the seconds that kernels have taken since its first call. It profiles until `cleanup`."""

    def __init__(self) -> None:
        # The watcher must not hold this timer, or dropping the timer could not end the profiling.
        self._seconds = seconds = [0.0]
        self._watcher = _profiler(lambda profile: seconds.append(seconds.pop() + profile.kernel_time_ms / 1e3))

    def __call__(self) -> float:
        if self._watcher not in _watchers:
            _watchers.append(self._watcher)
        return self._seconds[0]

    def set_fd(self, fd: object) -> None:
        """Has no effect: every fusion counts."""

    def cleanup(self) -> None:
        if self._watcher in _watchers:
            _watchers.remove(self._watcher)

    __del__ = cleanup
