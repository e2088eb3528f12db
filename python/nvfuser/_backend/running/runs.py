"""Cutting a recording into planned runs: consecutive steps that one native call makes, with no tensors between them.

A run allocates all its buffers before it launches anything, and frees its inputs only at its end. So it stops where
that would take more memory than the steps ever had alive.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ... import _C
from .recording import Allocation, Layout, Product, Record, Recording

# This much more memory is within what the allocator's rounding takes anyway.
_SLACK_BYTES, _SLACK_SHARE = 1 << 20, 0.005
# Buffers up to this size share one allocation, at the alignment that torch's allocator gives.
_MOST_POOLED_BYTES, _ALIGNMENT = 1 << 18, 512


@dataclass
class Run:
    """See `PlannedRun` in csrc/python/planned_run.h, and `Run` in steps.cpp."""

    first: int
    end: int
    device: int
    operands: list[int] = field(default_factory=list)
    results: list[int] = field(default_factory=list)
    repeated: list[int] = field(default_factory=list)
    description: list[int] = field(default_factory=list)
    input_buffers: int = 0
    allocations: list[Layout] = field(default_factory=list)
    result_buffers: list[tuple[int, Layout]] = field(default_factory=list)
    items: list[tuple[_C.BoundLaunch | Product, list[tuple[int, int]]]] = field(default_factory=list)
    written: list[int] = field(default_factory=list)
    function: Any = None
    """The native function that makes it, once that is loaded."""


class _Buffers:
    """Gives each allocation a dead buffer of its size, or else a new one. A buffer is named by its first user."""

    def __init__(self) -> None:
        self.of: dict[Allocation, Allocation] = {}
        self.bytes = 0
        self._dead: dict[int, list[Allocation]] = defaultdict(list)

    def add(self, record: Record) -> None:
        for allocation, starts in (*record.lifetimes(), *((each, False) for each in record.ended)):
            dead = self._dead[allocation.bytes]
            if starts:
                self.bytes += 0 if dead else allocation.bytes
                self.of[allocation] = dead.pop() if dead else allocation
            elif allocation in self.of:
                dead.append(self.of[allocation])


def _end_of_run(records: Sequence[Record], first: int, most_bytes: float) -> int:
    buffers, has_written, end, device = _Buffers(), False, first, None
    own_slots: set[int | None] = set()
    for number in range(first, len(records)):
        record = records[number]
        # A product may fail, and the steps can then start again only if nothing has been written.
        may_fail = any(isinstance(item.work, Product) for item in record.items)
        if not record.can_be_planned or (has_written and may_fail):
            break
        buffers.add(record)
        if record.device is None:
            continue
        if device not in (None, record.device) or records[first].live_bytes + buffers.bytes > most_bytes:
            break
        own_slots.update(each.slot for each in record.results)
        own_slots.update([slot for slot, (spare, _) in record.takeovers.items() if spare in own_slots])
        has_written |= bool(record.written) or not own_slots.issuperset(record.takeovers)
        end, device = number + 1, record.device
    return end


class _RunWriter:
    def __init__(self, recording: Recording, first: int, end: int) -> None:
        self._steps, self._records = recording.steps[first:end], recording.records[first:end]
        self._makers = {slot: number for number, step in enumerate(self._steps) for slot in step.filled}
        self._made = {each.slot: each for record in self._records for each in record.results}
        self._takeovers = {slot: each for record in self._records for slot, each in record.takeovers.items()}
        self._inputs: dict[int, int] = {}
        self._places: dict[Allocation, tuple[int, int]] = {}
        self.run = Run(first, end, next(each.device for each in self._records if each.device is not None))
        self._choose_operands(recording)
        self._choose_results()
        self._choose_allocations()
        for record in self._records:
            self.run.items += [(item.work, [self._place(*each) for each in item.places]) for item in record.items]
        written = {self._place(slot, 0)[0] for record in self._records for slot in record.written}
        self.run.written = sorted(each for each in written if each < self.run.input_buffers)

    def _choose_operands(self, recording: Recording) -> None:
        used = dict.fromkeys(slot for step in self._steps for slot in step.operands)
        given = [slot for slot in used if slot not in self._makers and slot in recording.descriptions]
        self._inputs = {slot: number for number, slot in enumerate(each for each in given if each in recording.tensors)}
        self.run.operands = [*self._inputs, *(slot for slot in given if slot not in self._inputs)]
        self.run.input_buffers = len(self._inputs)
        self.run.description = [word for slot in self.run.operands for word in recording.descriptions[slot] or ()]

    def _choose_results(self) -> None:
        """Later steps get their views from torch, so that those have the bases that they always had."""
        needed = self._makers.keys() - {slot for step in self._steps for slot in step.freed}
        for number in reversed(range(len(self._steps))):
            step = self._steps[number]
            if self._records[number].device is None and not needed.isdisjoint(step.filled):
                self.run.repeated.insert(0, self.run.first + number)
                needed.update(step.operands)
        self.run.results = sorted(slot for slot in needed if slot in self._made or slot in self._takeovers)

    def _choose_allocations(self) -> None:
        buffers, run = _Buffers(), self.run
        for record in self._records:
            buffers.add(record)
        places: dict[Allocation, tuple[int, int]] = {}
        for slot in run.results:
            layout = self._takeovers[slot][1] if slot in self._takeovers else self._made[slot].layout
            if (owner := self._first_owner(slot)) in self._made:
                buffer = self._allocate(layout)
                places[buffers.of[self._made[owner]]] = buffer, 0
            else:
                buffer = self._inputs[owner]
            run.result_buffers.append((buffer, layout))
        others = [each for each in dict.fromkeys(buffers.of.values()) if each not in places]
        places |= {each: (self._allocate(each.layout), 0) for each in others if each.bytes > _MOST_POOLED_BYTES}
        if small := [each for each in others if each not in places]:
            pool, size = run.input_buffers + len(run.allocations), 0
            for each in small:
                places[each] = pool, size
                size += -(-each.bytes // _ALIGNMENT) * _ALIGNMENT
            self._allocate((_C.DataType.Byte, [size], [1]))
        self._places = {allocation: places[buffer] for allocation, buffer in buffers.of.items()}

    def _first_owner(self, slot: int) -> int:
        return self._first_owner(self._takeovers[slot][0]) if slot in self._takeovers else slot

    def _allocate(self, layout: Layout) -> int:
        self.run.allocations.append(layout)
        return self.run.input_buffers + len(self.run.allocations) - 1

    def _place(self, tensor: Allocation | int, offset: int) -> tuple[int, int]:
        if isinstance(tensor, Allocation):
            buffer, start = self._places[tensor]
            return buffer, start + offset
        tensor = self._first_owner(tensor)
        if tensor in self._inputs:
            return self._inputs[tensor], offset
        if tensor in self._made:
            return self._place(self._made[tensor], offset)
        view = self._makers[tensor]
        return self._place(self._steps[view].operands[0], offset + (self._records[view].view_offset or 0))


def runs_of(recording: Recording) -> Iterator[Run]:
    records, first = recording.records, 0
    most_bytes = recording.peak_bytes * (1 + _SLACK_SHARE) + _SLACK_BYTES
    while first < len(records):
        end = _end_of_run(records, first, most_bytes)
        if any(record.items for record in records[first:end]):
            yield _RunWriter(recording, first, end).run
        first = max(end, first + 1)
