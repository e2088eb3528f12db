"""`fuse`: finding the trace that fits a call's arguments, as quickly as Python can."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch._C import (
    _are_functorch_transforms_active,
    _is_any_autocast_enabled,
    _len_torch_dispatch_stack,
    _len_torch_function_stack,
)
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from ..._C import key_of_plain_arguments
from ..._support.bounded import remember
from ..common.settings import autocast, current_gpu
from .arguments import described

if TYPE_CHECKING:
    from .traces import Variants, Versions

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MOST_SIGNATURES = 1024


def _function_modes() -> tuple[Any, ...] | None:
    """The default devices, which torch keeps as modes, or None if a mode of the program's is among them."""
    modes = _get_current_function_mode_stack()  # type: ignore[no-untyped-call]
    if any(type(mode) is not DeviceContext and not type(mode).__module__.startswith("nvfuser.") for mode in modes):
        return None
    return tuple([mode.device if type(mode) is DeviceContext else type(mode) for mode in modes]), current_gpu()


def fuse(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a plain PyTorch function as fusions, with autograd.

    It is traced once for each signature: the sizes, strides, dtypes and devices of its tensors, and the values of its
    other arguments, though a float becomes an argument of the kernels where it can. It is traced again when something
    else that it read has changed, such as a global or an attribute. Its Python runs only while it is traced, so it can
    have no side effects, it cannot branch on a tensor's elements, and every tensor that it uses must be an argument.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise TypeError(f"fuse: expected a function, but got {type(function).__name__}; use torch.compile for a module")
    traces: dict[Hashable, Variants] = {}
    # For the commonest call, of distinct tensors and plain numbers, which then skips the describing and choosing.
    shortcuts: dict[Hashable, Versions] = {}

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or _len_torch_dispatch_stack()
            or (devices := _len_torch_function_stack() and _function_modes()) is None
        ):
            return function(*args, **kwargs)  # an outer trace or a mode must see its ops
        if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            raise RuntimeError("fuse: forward-mode gradients and the transforms of torch.func are not supported")
        given, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        plain = key_of_plain_arguments(given)
        # These settings change often and reach every op. A trace's own check has the others that matter to it.
        casts = _is_any_autocast_enabled() and autocast()
        modes = plain, names, is_grad_enabled(), is_inference_mode_enabled(), casts, get_default_dtype(), devices
        for changed, run in shortcuts.get(modes, ()):
            if changed(given) is None:
                return run(given)

        leaves, structure, signature = described(args, kwargs)
        key = structure, *modes[2:], *signature
        trace = traces.get(key)
        if trace is None:
            from .traces import trace_for

            trace = trace_for(function, leaves, structure)
            if trace is None:
                return function(*args, **kwargs)
            trace = remember(traces, key, trace, _MOST_SIGNATURES)
        results = trace(leaves)
        if plain is not None and (versions := trace.shortcut(leaves)):
            remember(shortcuts, modes, versions, _MOST_SIGNATURES)
        return results

    return fused
