"""Running a graph's steps once, and noting what each launches and how much memory is alive around it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ... import _C
from ..._support.devices import CPU
from ..._support.dtypes import FROM_TORCH, TO_TORCH
from ..common.tensors import runs_kernels
from .steps import Step

#: A dtype, sizes and strides.
Layout: TypeAlias = tuple[_C.DataType, list[int], list[int]]

PRODUCTS = {torch.mm: "mm", torch.addmm: "addmm", torch.bmm: "bmm"}
_PRODUCT_TYPES = torch.bfloat16, torch.float16, torch.float32, torch.float64


@dataclass(eq=False)
class Allocation:
    """A tensor that a step makes, either as a result or for its own kernels."""

    layout: Layout
    slot: int | None = None
    """It is set for a result."""

    @property
    def bytes(self) -> int:
        dtype, sizes, _ = self.layout
        return math.prod(sizes) * TO_TORCH[dtype].itemsize


@dataclass
class Product:
    name: str
    layouts: list[Layout]
    """That of the result comes first."""


@dataclass
class Item:
    """A kernel or a matrix product."""

    work: _C.BoundLaunch | Product
    places: list[tuple[Allocation | int, int]]
    """For each of its pointers, an allocation of its own step or the slot of an operand, and an offset in bytes."""


@dataclass
class Record:
    """What one step did."""

    live_bytes: int
    """What was alive before it."""
    can_be_planned: bool = False
    device: int | None = None
    """It is None for a step that only the host works on."""
    items: list[Item] = field(default_factory=list)
    results: list[Allocation] = field(default_factory=list)
    takeovers: dict[int, tuple[int, Layout]] = field(default_factory=dict)
    """By its slot, each result that was written over a spare operand: the slot of that operand, and its own layout."""
    written: list[int] = field(default_factory=list)
    """The slots that it writes in place."""
    view_offset: int | None = None
    """For a view, the bytes from its operand's first element to its own."""
    ended: list[Allocation] = field(default_factory=list)
    """The results, of any step, whose memory was freed just after it."""

    def lifetimes(self) -> Iterator[tuple[Allocation, bool]]:
        """Its allocations in the order of their starts and ends, each with whether this is its start."""
        uses = [[place for place, _ in item.places if isinstance(place, Allocation)] for item in self.items]
        last_use = {each: number for number, used in enumerate(uses) for each in used}
        started = {each: None for each in self.results if each not in last_use}
        yield from ((each, True) for each in started)
        for number, used in enumerate(map(dict.fromkeys, uses)):
            yield from ((each, True) for each in used if each not in started)
            started |= used
            yield from ((each, False) for each in used if each.slot is None and last_use[each] == number)


def _layout_of(tensor: Tensor) -> Layout:
    return FROM_TORCH[tensor.dtype], list(tensor.shape), list(tensor.stride())


def _index_of(device: torch.device) -> int:
    return CPU if device.index is None else device.index


def _suits_blas(matrix: Tensor) -> bool:
    """Torch copies any other operand first."""
    (rows, columns), (row_stride, column_stride) = matrix.shape[-2:], matrix.stride()[-2:]
    return (column_stride == 1 and row_stride >= columns) or (row_stride == 1 and column_stride >= rows)


def _storages_in(value: Any) -> Iterator[torch.UntypedStorage]:
    if isinstance(value, list | tuple):
        for each in value:
            yield from _storages_in(each)
    elif type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested:
        yield value.untyped_storage()


_reference_to: Callable[[torch.UntypedStorage], StorageWeakRef] = StorageWeakRef


class Recording:
    def __init__(self, steps: Sequence[Step], initial: Sequence[Any], input_count: int) -> None:
        self.steps = steps
        self.records: list[Record] = []
        self.descriptions: dict[int, list[int] | None] = {}
        """For each operand that may differ in a later call, what a run would have to check of it."""
        self.tensors: set[int] = set()
        """The slots among those that held tensors."""
        self.peak_bytes = 0
        self._initial = initial
        filled = {slot for step in steps for slot in step.filled}
        plain = {slot for slot, value in enumerate(initial, input_count) if not isinstance(value, Tensor)}
        self._constants = plain - filled
        self._live: dict[StorageWeakRef, tuple[int, Allocation | None]] = {}
        self._live_bytes = 0

    def run(self, inputs: list[Any], outputs: Sequence[int]) -> tuple[Any, ...]:
        slots = [*inputs, *self._initial]
        inputs.clear()
        try:
            self._note_live(slots)
            for step in self.steps:
                self.records.append(record := self._run_step(step, slots))
                freed = [*map(_reference_to, _storages_in([slots[slot] for slot in step.freed]))]
                for slot in step.freed:
                    slots[slot] = None
                self._note_ends(freed, record)
            return tuple(slots[slot] for slot in outputs)
        finally:
            slots.clear()  # a traceback would keep them alive

    def _note_live(self, value: Any, allocation: Allocation | None = None) -> None:
        for storage in _storages_in(value):
            if (key := _reference_to(storage)) not in self._live:
                self._live[key] = storage.nbytes(), allocation
                self._live_bytes += storage.nbytes()

    def _note_ends(self, freed: Sequence[StorageWeakRef], record: Record) -> None:
        """The caller may still hold an input, and a view holds its base, so only the storage can tell."""
        for key in freed:
            if key.expired() and key in self._live:  # type: ignore[no-untyped-call]
                size, allocation = self._live.pop(key)
                self._live_bytes -= size
                record.ended += [allocation] if allocation else []

    def _run_step(self, step: Step, slots: list[Any]) -> Record:
        record = Record(self._live_bytes)
        operands = [slots[slot] for slot in step.operands]
        try:
            result = step.function(*([operands] if step.takes_sequence else operands), **step.keywords)
            slots[step.results] = result
            if self._are_described(step, operands):
                record.can_be_planned = self._note_work(step, operands, result, record)
        finally:
            operands.clear()
        allocations = {each.slot: each for each in record.results}
        for slot in step.filled:
            self._note_live(slots[slot], allocations.get(slot))
        within = record.live_bytes
        for allocation, starts in record.lifetimes():
            within += allocation.bytes if starts else -allocation.bytes
            self.peak_bytes = max(self.peak_bytes, within)
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)
        return record

    def _are_described(self, step: Step, operands: Sequence[Any]) -> bool:
        if not (step.executor or step.is_view or step.function in (*PRODUCTS, list, tuple)):
            return False
        for slot, value in zip(step.operands, operands, strict=True):
            if slot not in self._constants and slot not in self.descriptions:
                self.descriptions[slot] = _C.describe_value(value)
                if isinstance(value, Tensor):
                    self.tensors.add(slot)
        return all(self.descriptions.get(slot, ()) is not None for slot in step.operands)

    def _note_work(self, step: Step, operands: Sequence[Any], result: Any, record: Record) -> bool:
        if step.executor:
            return self._note_fusion(step, step.executor, operands, result, record)
        if step.function in PRODUCTS:
            return self._note_product(step, operands, result, record)
        if not step.is_view:
            return not any(isinstance(each, Tensor) for each in operands)
        if not isinstance(result, Tensor) or result.untyped_storage()._cdata != operands[0].untyped_storage()._cdata:
            return False
        base = operands[0]
        record.view_offset = result.storage_offset() * result.itemsize - base.storage_offset() * base.itemsize
        return True

    @staticmethod
    def _note_fusion(
        step: Step, executor: _C.Executor, operands: Sequence[Any], results: Sequence[Tensor], record: Record
    ) -> bool:
        devices = {each.device for each in (*operands, *results) if isinstance(each, Tensor)}
        if len(devices) != 1 or not (parts := _C.dissect(executor, operands, device := _index_of(*devices))):
            return False
        launches, layouts, result_slots, written = parts
        if len(set(result_slots)) < len(result_slots):
            return False
        own = dict(enumerate(map(Allocation, layouts), len(operands)))
        buffers: dict[int, Allocation | int] = {**dict(enumerate(step.operands)), **own}
        for slot, made, tensor in zip(step.filled, result_slots, results, strict=True):
            if made in own:
                own[made].slot = slot
                record.results.append(own[made])
            else:
                record.takeovers[slot] = step.operands[made], _layout_of(tensor)
        record.device = device
        record.items = [Item(each, [(buffers[slot], offset) for slot, offset in each.places]) for each in launches]
        record.written = [step.operands[position] for position in written]
        return True

    @staticmethod
    def _note_product(step: Step, operands: Sequence[Tensor], result: Tensor, record: Record) -> bool:
        is_plain = all(
            each.dtype == result.dtype and each.device == result.device and each.numel() for each in (result, *operands)
        )
        if step.keywords or not is_plain or result.dtype not in _PRODUCT_TYPES or not runs_kernels(result.device):
            return False
        if not result.is_contiguous() or not all(map(_suits_blas, operands[-2:])):
            return False
        made = Allocation(_layout_of(result), *step.filled)
        product = Product(PRODUCTS[step.function], [*map(_layout_of, (result, *operands))])
        record.device, record.results = _index_of(result.device), [made]
        record.items = [Item(product, [(made, 0), *((slot, 0) for slot in step.operands)])]
        return True
