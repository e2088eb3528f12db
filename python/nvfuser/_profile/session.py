"""The runs of a step that make up its profile."""

from __future__ import annotations

import contextlib
import statistics
import time
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import TypeAlias

import torch
from torch.profiler import ProfilerActivity

from .. import _C
from .._backend.attention.stand_in import eager_attention_as_on_a_gpu
from .._backend.common.report import GraphReport, report
from .._backend.common.tensors import stand_ins
from .activity import Launch, busy_ms, launches_in, timed_rows
from .floors import Gpu
from .losses import losses_of
from .result import StepProfile
from .standing_in import standing_in
from .tracing import StandIn, Trace, Work

#: It yields whenever the caller is to run the step once.
Session: TypeAlias = Generator[None, None, StepProfile]

_TIMED_STEPS = 5


def target_named(name: str | None) -> _C.Target:
    return _C.Target(name) if name else _C.target_of(-1)


@contextlib.contextmanager
def _recording_launches(*activities: ProfilerActivity) -> Iterator[list[Launch]]:
    launches: list[Launch] = []
    if not torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        yield launches
        return
    torch.cuda.synchronize()
    with contextlib.ExitStack() as stack:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*Profiler clears events")  # torch 2.11 says so even of a single cycle
            recorded = stack.enter_context(torch.profiler.profile(activities=activities))
        yield launches
        torch.cuda.synchronize()
    launches += launches_in(recorded.profiler.kineto_results.events())


def _with_floors(works: Sequence[Work], gpu: Gpu) -> None:
    for work in works:
        work.row.floor_ms = gpu.floor_ms(work.row.bytes, work.row.flops, work.arithmetic)


def _estimate(trace: Trace, graphs: Sequence[GraphReport], target: _C.Target) -> StepProfile:
    device_type = "meta" if any(work.device_type == "meta" for work in trace.works) else "cpu"
    works = [work for work in trace.works if work.device_type == device_type and work.row.bytes]
    if device_type not in stand_ins or not works:
        raise RuntimeError(
            "profile: the step ran no op on the GPU, nor on the meta device or a CPU that stands in for one"
        )
    gpu = Gpu(f"sm_{target.architecture}", target)
    _with_floors(works, gpu)
    total = 0.0
    for work in works:
        work.row.start_ms, work.row.time_ms = total, gpu.usual_ms(work.row.bytes, work.row.flops, work.arithmetic)
        total += work.row.time_ms
    losses = losses_of(works, [], graphs, gpu, total, total)
    rows = [work.row for work in works]
    return StepProfile(gpu.name, True, total, None, total, trace.memory.peak_bytes(device_type), rows, losses, graphs)


def _bytes_kept_for_graphs() -> int:
    """A CUDA graph's replay allocates nothing, but uses memory that its pool keeps from everything else."""
    segments = torch.cuda.memory_snapshot()  # type: ignore[no-untyped-call]
    pooled = (
        each for each in segments if any(each["segment_pool_id"]) and each["device"] == torch.cuda.current_device()
    )
    return sum(each["total_size"] - each["allocated_size"] for each in pooled)


def _measure(trace: Trace, graphs: Sequence[GraphReport], followed: Sequence[Launch]) -> Session:
    steps, hosts = [], []
    torch.cuda.reset_peak_memory_stats()
    for _ in range(_TIMED_STEPS):
        torch.cuda.synchronize()
        start = time.perf_counter()
        yield
        hosts.append(1e3 * (time.perf_counter() - start))
        torch.cuda.synchronize()
        steps.append(1e3 * (time.perf_counter() - start))
    peak_bytes = torch.cuda.max_memory_allocated() + _bytes_kept_for_graphs()
    with _recording_launches(ProfilerActivity.CUDA) as timed:
        yield
    if not timed or not followed:
        raise RuntimeError("profile: torch's profiler saw no kernel; CUPTI is missing, or another tool is using it")

    gpu = Gpu(torch.cuda.get_device_name(), _C.target_of(torch.cuda.current_device()))
    _with_floors(trace.works, gpu)
    rows = timed_rows([work.row for work in trace.works], followed, timed)
    by_row = {work.row: work for work in trace.works}
    works = [by_row.get(row) or Work(row) for row in rows]
    waits = [work.row for work in trace.works if work.makes_host_wait and work.device_type == "cuda"]
    step_ms, gpu_ms = statistics.median(steps), busy_ms(timed)
    losses = losses_of(works, waits, graphs, gpu, step_ms, gpu_ms)
    return StepProfile(gpu.name, False, step_ms, statistics.median(hosts), gpu_ms, peak_bytes, rows, losses, graphs)


def session(target: _C.Target) -> Session:
    """The step must have been compiled, under `standing_in`."""
    if torch.autograd.profiler._is_profiler_enabled:
        raise RuntimeError("profile: torch's profiler is running, and there can be only one at a time")
    activities = ProfilerActivity.CPU, ProfilerActivity.CUDA
    with (
        _recording_launches(*activities) as followed,
        eager_attention_as_on_a_gpu(),
        report() as compiled,
        Trace(target) as trace,
    ):
        yield
    if not any(work.device_type == "cuda" for work in trace.works):
        return _estimate(trace, compiled.graphs, target)
    # Runs are planned at a graph's second call, and captured as CUDA graphs at the next ones.
    for _ in range(3):
        yield
    return (yield from _measure(trace, compiled.graphs, followed))


def profile_of(step: Callable[[], object], target: str | None) -> StepProfile:
    with standing_in(), contextlib.closing(session(target_named(target))) as runs:
        # An optimiser makes its state in the first step, so the second may compile too.
        with StandIn():
            step()
            step()
        while True:
            try:
                next(runs)
            except StopIteration as end:
                result: StepProfile = end.value
                return result
            step()
