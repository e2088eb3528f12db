"""Timing the steps of one call, as the core reports them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _C
from .._support.devices import CPU
from .profiles import FusionProfile, KernelProfile

# Ample time for the host to queue a kernel or a library call with its events, in seconds.
_TO_QUEUE_KERNEL = 200e-6
_TO_QUEUE_CALL = 1e-3


class _HostClock:
    """Times the emulator's kernels on the host, since they have finished when their launches return."""

    device, stream = CPU, 0

    def hold(self, seconds: float) -> None:
        pass

    def mark(self) -> float:
        return time.monotonic()

    def milliseconds(self, start: float, end: float) -> float:
        return (end - start) * 1e3


class _GpuClock:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)
        self.device, self.stream = device.index, self._stream.cuda_stream
        self._cycles_per_second = torch.cuda.get_device_properties(device).clock_rate * 1e3
        self._held_until = 0.0

    def hold(self, seconds: float) -> None:
        """Keep the stream busy for this long. On an idle one, events would also time the host's launching."""
        if time.monotonic() + seconds > self._held_until:
            seconds += _TO_QUEUE_KERNEL
            torch.cuda._sleep(int(seconds * self._cycles_per_second))  # type: ignore[no-untyped-call]
            self._held_until = time.monotonic() + seconds

    def mark(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
        event.record(self._stream)
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end))


class Recorder:
    """The core calls `begin`, and then `before` and `after` for each step, unless the call has none."""

    def __init__(self, fusion_id: int, find_device: Callable[[], torch.device]) -> None:
        self._find_device = find_device
        self._profile = FusionProfile(fusion_id=fusion_id)
        self._clock: _HostClock | _GpuClock = _HostClock()
        self._marks: list[Any] = []
        # These marks have nothing between them, so they measure the cost of a mark.
        self._empty_marks: list[Any] = []
        self._peak_gbs = 0.0
        self._own_seconds = 0.0
        self._start = time.monotonic()

    def begin(self, program: dict[str, Any]) -> None:
        with self._off_the_record():
            self._profile.input_bytes, self._profile.output_bytes = program["input_bytes"], program["output_bytes"]
            self._profile.compile_time_ms = self._milliseconds_in_this_call(program["compiling"])
            self._peak_gbs = program["bytes_per_second"] / 1e9
            if (device := self._find_device()).type == "cuda":
                self._clock = _GpuClock(device)
            self._clock.hold((1 + program["kernels"]) * _TO_QUEUE_KERNEL + program["calls"] * _TO_QUEUE_CALL)
            self._empty_marks = [self._clock.mark() for _ in range(3)]

    def before(self, step: dict[str, Any]) -> None:
        with self._off_the_record():
            counts = _C.stats()
            kernel = KernelProfile(
                name=step["name"],
                segment_id=len(self._profile.kernel_profiles),
                device=self._clock.device,
                stream=self._clock.stream,
                correlation_id=counts["kernel_launches"] + counts["library_calls"] + 1,
                input_bytes=step["bytes_read"],
                output_bytes=step["bytes_written"],
                scheduler=step["scheduler"],
            )
            if is_kernel := "grid" in step:
                kernel.grid_str, kernel.block_str = str(step["grid"]), str(step["block"])
                kernel.cluster_str, kernel.shared_mem_str = str(step["cluster"]), f"[{step['shared_bytes']}, 0]"
                kernel.registers = step["registers"]
                kernel.compile_time_ms = self._milliseconds_in_this_call(step["compiling"])
            self._profile.kernel_profiles.append(kernel)
            self._clock.hold(_TO_QUEUE_KERNEL if is_kernel else _TO_QUEUE_CALL)
            self._marks.append(self._clock.mark())

    def after(self) -> None:
        with self._off_the_record():
            self._marks.append(self._clock.mark())

    def finish(self) -> FusionProfile:
        """Waits for the steps to end."""
        profile, marks = self._profile, self._marks
        profile.host_time_ms = (time.monotonic() - self._start - self._own_seconds) * 1e3
        profile.segments = len(profile.kernel_profiles)
        overhead = min(map(self._clock.milliseconds, self._empty_marks, self._empty_marks[1:]), default=0.0)
        for kernel, start, end in zip(profile.kernel_profiles, marks[::2], marks[1::2], strict=True):
            between = self._clock.milliseconds(start, end)
            kernel.time_ms = between - min(overhead, between / 2)
            profile.kernel_time_ms += kernel.time_ms
            kernel.effective_bandwidth_gbs, kernel.percentage_peak_bandwidth = self._speed(kernel, kernel.time_ms)
        if marks:
            profile.cuda_evt_time_ms = self._clock.milliseconds(marks[0], marks[-1])
        profile.effective_bandwidth_gbs, profile.percentage_peak_bandwith = self._speed(profile, profile.kernel_time_ms)
        return profile

    def _speed(self, work: KernelProfile | FusionProfile, milliseconds: float) -> tuple[float, float]:
        gbs = (work.input_bytes + work.output_bytes) / milliseconds / 1e6 if milliseconds else 0.0
        return gbs, 100 * gbs / self._peak_gbs if self._peak_gbs else 0.0

    def _milliseconds_in_this_call(self, period: tuple[float, float]) -> float:
        return (period[1] - period[0]) * 1e3 if period[0] >= self._start else 0.0

    @contextlib.contextmanager
    def _off_the_record(self) -> Iterator[None]:
        start = time.monotonic()
        yield
        self._own_seconds += time.monotonic() - start
