"""Following the tensors of one step: when each storage is freed, and the most that are alive at once."""

from __future__ import annotations

import weakref
from collections import Counter
from dataclasses import dataclass

import torch
from torch import Tensor

from .._backend.common.traffic import Moved


@dataclass(eq=False)
class Buffer:
    size: int
    device_type: str
    freed_before: float = float("inf")
    """The position of the first piece of work after it was freed."""


class Memory:
    def __init__(self) -> None:
        self.position = 0
        self._buffers: weakref.WeakKeyDictionary[torch.UntypedStorage, Buffer] = weakref.WeakKeyDictionary()
        self._alive: Counter[str] = Counter()
        self._peaks: Counter[str] = Counter()

    def peak_bytes(self, device_type: str) -> int:
        return self._peaks[device_type]

    def note(self, moved: Moved, is_result: bool) -> dict[Buffer, int]:
        """How many bytes of each buffer are moved. Operands must be noted before the results."""
        sizes: Counter[Buffer] = Counter()
        for tensor, size in moved:
            if type(tensor) in (Tensor, torch.nn.Parameter) and size:
                sizes[self._buffer_of(tensor.untyped_storage(), is_result)] += size
        return dict(sizes)

    def _buffer_of(self, storage: torch.UntypedStorage, is_result: bool) -> Buffer:
        if storage not in self._buffers:
            buffer = self._buffers[storage] = Buffer(storage.nbytes(), storage.device.type)
            kind = buffer.device_type
            self._alive[kind] += buffer.size
            # An operand that is new to us has been there since before the step.
            self._peaks[kind] = max(self._peaks[kind] + (0 if is_result else buffer.size), self._alive[kind])
            weakref.finalize(storage, self._free, buffer)
        return self._buffers[storage]

    def _free(self, buffer: Buffer) -> None:
        self._alive[buffer.device_type] -= buffer.size
        buffer.freed_before = self.position
