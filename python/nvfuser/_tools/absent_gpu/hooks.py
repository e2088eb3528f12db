"""What torch's C++ asks about the GPU. Python has no way to answer, so this changes two objects through ctypes."""

from __future__ import annotations

import ctypes
from pathlib import Path
from typing import Any

import torch

#: Its number among torch's types of device.
CUDA = 1

# Enough for the virtual methods of either class. Two words come before them.
_MOST_METHODS = 128
# Their places in `at::AcceleratorHooksInterface`, after its two destructors.
_IS_BUILT, _HAS_PRIMARY_CONTEXT, _INIT, _GET_PINNED_MEMORY_ALLOCATOR = 2, 4, 5, 12

_Table = ctypes.c_void_p * (2 + _MOST_METHODS)
_returning_zero = ctypes.CFUNCTYPE(ctypes.c_int)(lambda: 0)
_returning_true = ctypes.CFUNCTYPE(ctypes.c_bool)(lambda: True)


def _library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / name))


def _refuse() -> None:
    raise RuntimeError(f"torch {torch.__version__} cannot pretend to have a GPU; call save_kernels on a real one")


def _address(function: Any) -> int | None:
    return ctypes.cast(function, ctypes.c_void_p).value


def _install_device_guard() -> None:
    """A guard knows the current device and stream, and torch has a fake one for machines without a GPU.

    It installs that only in place of one that counts no devices. A torch without CUDA has none, so it is first given an
    object whose every method returns 0.
    """
    guards = (ctypes.c_void_p * (CUDA + 1)).in_dll(_library("libc10.so"), "_ZN3c104impl26device_guard_impl_registryE")
    counting_none = ctypes.pointer(_Table(*[_address(_returning_zero)] * _MOST_METHODS))
    before, guards[CUDA] = guards[CUDA], ctypes.addressof(counting_none)
    vars(torch._C)["_ensureCUDADeviceGuardSet"]()  # only some releases of torch declare it
    if guards[CUDA] == ctypes.addressof(counting_none):
        guards[CUDA] = before
        _refuse()


def _claim_a_context() -> None:
    """Autograd's engine takes CUDA tensors only if CUDA is the accelerator, and asks whether it has a context.

    Pinned memory becomes ordinary memory.
    """
    find_hooks = _library("libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    find_hooks.restype = ctypes.POINTER(ctypes.c_void_p)
    hooks, before_methods = find_hooks(), 2 * ctypes.sizeof(ctypes.c_void_p)
    table = _Table.from_buffer_copy(_Table.from_address(hooks[0] - before_methods))
    table[2 + _IS_BUILT] = table[2 + _HAS_PRIMARY_CONTEXT] = table[2 + _INIT] = _address(_returning_true)
    table[2 + _GET_PINNED_MEMORY_ALLOCATOR] = _address(_library("libc10.so")._ZN3c1015GetCPUAllocatorEv)
    for each in table, _returning_true:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(each))  # torch may use them until the process ends
    hooks[0] = ctypes.addressof(table) + before_methods
    if torch.accelerator.current_accelerator() != torch.device("cuda"):
        _refuse()


def install() -> None:
    _install_device_guard()
    _claim_a_context()
