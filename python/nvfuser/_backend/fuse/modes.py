"""The modes of torch that change often and reach every op. A trace's own guards have the other settings."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..common.settings import autocast, current_gpu
from .guards import Guard, Read


def default_devices() -> tuple[Any, ...] | None:
    """The default devices, which torch keeps as modes, or None if a mode of the program's is among them."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if any(type(mode) is not DeviceContext and not type(mode).__module__.startswith("nvfuser.") for mode in modes):
        return None
    return tuple([mode.device if type(mode) is DeviceContext else type(mode) for mode in modes]), current_gpu()


def _getters() -> list[Callable[[], Hashable]]:
    """The two that are slow to ask are there only while they matter."""
    return [
        torch.is_grad_enabled,
        torch.is_inference_mode_enabled,
        torch.get_default_dtype,
        _is_any_autocast_enabled,
        _len_torch_function_stack,
        *([autocast] if _is_any_autocast_enabled() else []),
        *([default_devices] if _len_torch_function_stack() else []),
    ]


def current_modes() -> tuple[Hashable, ...]:
    if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
        raise RuntimeError("fuse: forward-mode gradients and the transforms of torch.func are not supported")
    return tuple([getter() for getter in _getters()])


def guards_of_modes() -> list[Guard]:
    """They pass while `current_modes` would return what it does now."""
    values = [(Read("call", (getter,)), getter()) for getter in (*_getters(), _are_functorch_transforms_active)]
    values.append((Read("entry", (vars(forward_ad), "_current_level")), forward_ad._current_level))
    return [Guard("same", each, "a mode of torch") for each in values]
