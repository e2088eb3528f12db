"""Letting a script that was written for a GPU run without one, so that it can be explained or profiled.

This patches torch for the whole process, since the script calls it directly. Only the command line uses it.
"""

from __future__ import annotations

import contextlib
import functools
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import overrides

from .._ops import inputs
from .patching import replaced, wrapping_compiled


def _on_cpu(argument: Any) -> Any:
    if isinstance(argument, torch.device):
        return "cpu" if argument.type == "cuda" else argument
    return "cpu" if isinstance(argument, str) and argument.partition(":")[0] == "cuda" else argument


class _CudaMeansCpu(overrides.TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.to and len(args) > 1 and type(args[1]) is int:
            args = [args[0], "cpu", *args[2:]]
        if func is torch.Tensor.to or func is torch._C._nn._parse_to:
            args = [_on_cpu(each) for each in args]
        kwargs.pop("pin_memory", None)
        if "device" in kwargs:
            kwargs["device"] = "cpu" if isinstance(kwargs["device"], int) else _on_cpu(kwargs["device"])
        return func(*args, **kwargs)


def _idle(*names: str) -> dict[str, Any]:
    """Functions that do nothing. Dynamo needs each to be an object of its own."""
    return {name: lambda *_args, **_kwargs: None for name in names}


class _UntimedEvent:
    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        vars(self).update(_idle("record", "wait", "synchronize"))

    def elapsed_time(self, _end: _UntimedEvent) -> float:
        return math.nan  # the CPU's time would pass for a GPU's


class _AnyDevice(contextlib.nullcontext[Any]):
    """Stands for `torch.cuda.device`, which torch tests instances against."""


def _autocast_init(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)  # Dynamo reads its signature
    def init(self: torch.autocast, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        original(self, _on_cpu(device_type), dtype or torch.get_autocast_dtype(device_type), *args, **kwargs)

    return init


def _load(original: Callable[..., Any], f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    return original(f, _on_cpu(map_location or "cpu"), *args, **kwargs)


@contextlib.contextmanager
def _naming_the_cause() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not re.search(r"\bcuda\b|\bnvidia\b", str(error), re.IGNORECASE):
            raise
        raise RuntimeError(
            "there is no GPU, and the CPU may be unable to stand in for this use of one; see the error above"
        ) from error


def _outside_the_mode(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under a mode Dynamo breaks some graphs, and so would make other fusions."""

    def call(*args: Any, **kwargs: Any) -> Any:
        mode = overrides._get_current_function_mode()  # type: ignore[no-untyped-call]
        if not isinstance(mode, _CudaMeansCpu):
            return function(*args, **kwargs)
        with overrides._pop_mode_temporarily():
            return function(*args, **kwargs)

    return call


@contextlib.contextmanager
def _emulating() -> Iterator[None]:
    """With `emulate`, torch.compile and fuse make fusions of CPU tensors too."""
    enabled = os.environ.get("NVFUSER_ENABLE")
    os.environ["NVFUSER_ENABLE"] = f"{enabled or ''},emulate"
    try:
        yield
    finally:
        if enabled is None:
            os.environ.pop("NVFUSER_ENABLE", None)
        else:
            os.environ["NVFUSER_ENABLE"] = enabled


@contextlib.contextmanager
def cpu_for_cuda() -> Iterator[None]:
    set_default_device = torch.set_default_device
    with (
        _emulating(),
        wrapping_compiled(_outside_the_mode),
        replaced(torch, load=functools.partial(_load, torch.load)),
        replaced(torch, set_default_device=lambda device: set_default_device(_on_cpu(device))),
        replaced(torch.autocast, __init__=_autocast_init(torch.autocast.__init__)),
        replaced(inputs, is_cpu_scalar=lambda _: False),
        replaced(torch.cuda, current_device=lambda: 0, device=_AnyDevice, Event=_UntimedEvent),
        replaced(torch.cuda, **_idle("synchronize", "set_device", "reset_peak_memory_stats")),
        replaced(torch.cuda.nvtx, **_idle("range_push", "range_pop", "mark")),
        _CudaMeansCpu(),
        _naming_the_cause(),
    ):
        yield
