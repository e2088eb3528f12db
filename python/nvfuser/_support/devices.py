"""Devices as users name them, and as the core does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch

from .. import _C
from .values import flattened, leaves

Device: TypeAlias = int | str | torch.device | None

CPU = -1


def device_index(device: Device) -> int | None:
    if device is None or (isinstance(device, int) and device >= 0):
        return device
    place = torch.device(device)
    if place.type not in ("cuda", "cpu"):
        raise RuntimeError(f"device must be a CUDA device or the CPU, but got {place}")
    if place.type == "cpu":
        return CPU
    return torch.cuda.current_device() if place.index is None and torch.cuda.is_available() else place.index or 0


def is_autocasting(device_type: str) -> bool:
    """Torch raises if it is asked about the meta device."""
    return torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)


def is_cpu_scalar(tensor: torch.Tensor) -> bool:
    return tensor.ndim == 0 and tensor.is_cpu


def device_of_run(fusion: _C.Fusion, inputs: Sequence[Any], device: Device) -> torch.device:
    """Where `execute` would run, given inputs that fit."""
    for value, given in zip(fusion.inputs(), flattened(inputs), strict=True):
        if isinstance(value, _C.TensorView) and not value.is_cpu_scalar():
            return torch.device(given.device)
    index = device_index(device)
    if index == CPU or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", index or 0)


def target_for(inputs: Sequence[Any]) -> _C.Target:
    """The inputs' GPU, or the one that the emulator stands in for."""
    return _C.target_of(next((each.device.index for each in leaves(inputs, torch.Tensor) if each.is_cuda), CPU))
