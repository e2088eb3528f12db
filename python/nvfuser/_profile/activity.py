"""What the GPU really ran, from torch's profiler, and giving those times to the rows."""

from __future__ import annotations

import bisect
import difflib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch._C._autograd import DeviceType

from .records import Row
from .tracing import RANGE_PREFIX


@dataclass
class Launch:
    """A kernel, a copy or a memset. Its times are in nanoseconds."""

    name: str
    start: int
    end: int
    stream: int
    work: int | None = None
    """The position of the innermost piece of work that was running when the host launched it."""


class _Ranges:
    def __init__(self, events: Iterable[Any]) -> None:
        ours = (each for each in events if each.name().startswith(RANGE_PREFIX))
        self._ranges = sorted((x.start_ns(), int(x.name().removeprefix(RANGE_PREFIX)), x.end_ns()) for x in ours)
        self._starts = [start for start, *_ in self._ranges]

    def innermost_at(self, time: int) -> int | None:
        begun = (self._ranges[each] for each in reversed(range(bisect.bisect_right(self._starts, time))))
        return next((position for _, position, end in begun if end >= time), None)


def launches_in(events: Sequence[Any]) -> list[Launch]:
    """`events` are those of `kineto_results`. One on the GPU is linked to the op or range that launched it."""
    on_host = [each for each in events if each.device_type() == DeviceType.CPU and not each.linked_correlation_id()]
    # The CUDA runtime numbers its own calls apart, and those that no op made have no link either.
    starts = {each.correlation_id(): each.start_ns() for each in on_host if not _is_of_cuda(each.name())}
    ranges = _Ranges(on_host)
    launches = []
    for event in events:
        if event.device_type() == DeviceType.CUDA and not event.is_user_annotation():
            asked = starts.get(event.linked_correlation_id()) if event.linked_correlation_id() else None
            work = None if asked is None else ranges.innermost_at(asked)
            launches.append(Launch(event.name(), event.start_ns(), event.end_ns(), event.device_resource_id(), work))
    return sorted(launches, key=lambda each: each.start)


def _is_of_cuda(name: str) -> bool:
    return name.startswith("cu") and "::" not in name


def _pairs(followed: Sequence[Launch], timed: Sequence[Launch]) -> Iterator[tuple[Launch, Launch]]:
    """The two runs launch the same kernels, but for a few that a library or a CUDA graph chooses otherwise."""
    names = [each.name for each in followed], [each.name for each in timed]
    if names[0] == names[1]:
        yield from zip(followed, timed, strict=True)
        return
    for _, first, end, other_first, other_end in difflib.SequenceMatcher(None, *names, autojunk=False).get_opcodes():
        if end - first == other_end - other_first:
            yield from zip(followed[first:end], timed[other_first:other_end], strict=True)


def timed_rows(rows: Sequence[Row], followed: Sequence[Launch], timed: Sequence[Launch]) -> list[Row]:
    """The rows that launched something, in the order in which they started.

    A kernel that starts before the one ahead of it on its stream has ended is charged only for the rest of its time.
    """
    for known, launch in _pairs(followed, timed):
        launch.work = known.work
    found: dict[Row, None] = {}
    busy_until: dict[int, int] = defaultdict(int)
    for launch in timed:
        row = Row(launch.name, "unknown") if launch.work is None else rows[launch.work]
        start = max(launch.start, busy_until[launch.stream])
        busy_until[launch.stream] = max(launch.end, start)
        if row not in found:
            found[row] = None
            row.start_ms, row.stream = (start - timed[0].start) / 1e6, launch.stream
        row.time_ms += (busy_until[launch.stream] - start) / 1e6
        row.kernels.append(launch.name)
    return list(found)


def busy_ms(launches: Sequence[Launch]) -> float:
    """For how long any stream was running something."""
    total = reached = 0
    for launch in launches:
        total += max(launch.end - max(launch.start, reached), 0)
        reached = max(reached, launch.end)
    return total / 1e6
