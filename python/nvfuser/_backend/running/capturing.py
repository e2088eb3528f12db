"""The streams on which planned runs are captured as CUDA graphs, and the memory that cuBLAS needs for them."""

from __future__ import annotations

import ctypes
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _C
from ..common.switches import Switches, is_on

# Torch gives cuBLAS a workspace of up to this size for each handle and stream, and keeps it. Those of our streams may
# take at most this share of the memory that torch has reserved.
_WORKSPACE_BYTES, _MOST_SHARE = 33 << 20, 0.02


@dataclass
class _Device:
    streams: dict[int, int] = field(default_factory=dict)
    """Each stream that replays graphs has one of ours to capture on, so streams that overlap share no workspace."""
    workspaces: set[tuple[int, int]] = field(default_factory=set)
    """These are pairs of a cuBLAS handle and a stream."""
    pool: Any = None
    """The workspaces come from it. Torch drops them on request, and the graphs must not lose that memory."""


_devices: dict[int, _Device] = {}


def _workspace_pool(index: int, device: _Device, stream: int) -> AbstractContextManager[Any] | None:
    cuda: Any = torch.cuda
    workspaces = device.workspaces | {(cuda.current_blas_handle(), stream)}
    needs_more = workspaces != device.workspaces
    if needs_more and len(workspaces) * _WORKSPACE_BYTES > _MOST_SHARE * cuda.memory_reserved(index):
        return None
    # The other allocators have no pools, and TunableOp may time its candidates.
    if cuda.get_allocator_backend() != "native" or cuda.tunable.is_enabled():
        return None
    if device.pool is None:
        device.pool = cuda.MemPool()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(device.pool))  # at exit, its destructor would outlast CUDA
    device.workspaces = workspaces
    context: AbstractContextManager[Any] = cuda.use_mem_pool(device.pool, index)
    return context


def prepare_capture(
    switches: Switches, index: int, stream: int, has_products: bool
) -> tuple[int, AbstractContextManager[Any]] | None:
    """The stream to capture a run on, and a context to do so in; or None if it is not to be captured."""
    if not is_on(switches, "cuda_graphs"):
        return None
    device = _devices.setdefault(index, _Device())
    context = _workspace_pool(index, device, stream) if has_products else nullcontext()
    if context is None:
        return None
    if stream not in device.streams:
        device.streams[stream] = _C.new_stream(index)
    return device.streams[stream], context
