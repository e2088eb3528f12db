"""Tensors that torch takes for CUDA ones, though their memory is the host's."""

from __future__ import annotations

import ctypes
import mmap
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

#: With these, a call goes straight to an op's kernel for the CPU. That of a view reads no data, and serves any device.
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

_SMALL = 4096
_MAP_NORESERVE = 0x4000
_DLPACK_CUDA = 2
_pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _DLTensorStart(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("device_type", ctypes.c_int32), ("device_id", ctypes.c_int32))


def _relabelled(x: Tensor) -> Tensor:
    capsule = torch._C._to_dlpack(x)
    described = _DLTensorStart.from_address(_pointer_in(capsule, b"dltensor"))
    described.device_type, described.device_id = _DLPACK_CUDA, 0
    return torch._C._from_dlpack(capsule)


def span_of(sizes: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in sizes else 1 + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))


def zeros(sizes: Sequence[int], strides: Sequence[int], dtype: torch.dtype) -> Tensor:
    """A large one takes no memory until it is written, so a model may be larger than the host's memory."""
    count = span_of(sizes, strides)
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
        if count <= _SMALL:
            flat = torch.zeros(max(count, 1), dtype=dtype, device="cpu")
        else:
            pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
            flat = torch.frombuffer(pages, dtype=dtype)
        made = _relabelled(flat)
        place(made, made, 0, sizes, strides)
    return made


def place(x: Tensor, owner: Tensor, offset: int, sizes: Sequence[int], strides: Sequence[int]) -> None:
    """Make `x` a tensor in the storage of `owner`."""
    setter: Any = torch.ops.aten.set_.source_Storage_storage_offset
    setter.redispatch(CPU_KEYS, x, owner.untyped_storage(), offset, sizes, strides)


def on_host(x: Tensor) -> Tensor:
    """A CPU tensor in the same memory, which it does not keep alive."""
    if not x.is_cuda:
        return x
    storage = x.untyped_storage()
    same = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    return torch.empty(0, dtype=x.dtype, device="cpu").set_(same, x.storage_offset(), x.shape, x.stride())


def is_small(x: Tensor) -> bool:
    return x.numel() <= _SMALL


def may_steer(x: Tensor) -> bool:
    """Whether a script's Python is likely to depend on its values, as on positions, masks and tokens."""
    return not (x.is_floating_point() or x.is_complex())


def install() -> None:
    """Torch makes storages itself to copy and to load tensors."""
    storage: Any = torch.UntypedStorage
    new, is_resizable = storage.__new__, storage.resizable

    def new_storage(cls: type, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("device") is None or torch.device(kwargs["device"]).type != "cuda":
            return new(cls, *args, **kwargs)
        return zeros(args or [0], [1], torch.uint8).untyped_storage()

    storage.__new__ = staticmethod(new_storage)
    # A graph overwrites only saved tensors that own their memory, as those of a GPU do.
    storage.resizable = lambda self: self.is_cuda or is_resizable(self)
    torch.Tensor.pin_memory = lambda x, *_args, **_kwargs: x  # type: ignore[method-assign]
