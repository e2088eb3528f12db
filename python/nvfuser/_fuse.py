"""`fuse`: finding the trace that fits a call's arguments, as quickly as Python can."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

import torch
from torch import Tensor, get_default_dtype, is_grad_enabled, is_inference_mode_enabled
from torch._C import _are_functorch_transforms_active, _is_any_autocast_enabled, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

from ._bounded import remember
from ._C import key_of_plain_arguments

if TYPE_CHECKING:
    from ._backend.traces import Variants

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_TENSORS = {Tensor, torch.nn.Parameter}
CONSTANTS = {bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.Size}
_MOST_SIGNATURES = 1024


def require_dense(tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "a nested one" if tensor.is_nested else f"one with layout {tensor.layout}"
        raise TypeError(f"fuse: a tensor argument must be dense, but got {kind}") from None


def _without_numpy(leaf: Any) -> Any:
    return leaf.item() if type(leaf).__module__ == "numpy" and not hasattr(leaf, "__len__") else leaf


def _signature(leaves: Sequence[Any]) -> list[Hashable] | None:
    """None if one is of a kind that cannot be a leaf. Floats have their values looked at later."""
    described: list[Any] = []
    for leaf in leaves:
        kind = type(leaf)
        if kind in _TENSORS:
            try:
                described.append((leaf.shape, leaf.stride(), dtype := leaf.dtype, leaf.device, leaf.requires_grad))
            except RuntimeError:
                require_dense(leaf)
                raise
            if dtype.is_complex:
                described.append(leaf.is_conj())
        elif kind is float:
            described.append(float)
        elif kind in CONSTANTS:
            described.append((kind, leaf))
        elif kind is complex:
            described.append(repr(leaf))  # equality overlooks the sign of a zero
        else:
            return None
    return described


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten((args, kwargs), is_leaf=lambda each: type(each) is torch.Size)


def _described(args: Any, kwargs: Any) -> tuple[Sequence[Any], pytree.TreeSpec | None, list[Hashable]]:
    """The leaves, their structure unless they are the positional arguments, and their signature."""
    if not kwargs and (signature := _signature(args)) is not None:
        return args, None, signature
    leaves, structure = flatten_arguments(args, kwargs)
    leaves = [_without_numpy(leaf) for leaf in leaves]
    if (signature := _signature(leaves)) is None:
        kind = next(torch.typename(type(leaf)) for leaf in leaves if _signature([leaf]) is None)
        raise TypeError(f"fuse: an argument must be a tensor, a number, or a list or dict of those, but got {kind}")
    return leaves, structure, signature


def _autocast_state() -> Hashable:
    return tuple(torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in ("cuda", "cpu"))


def fuse(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Run a plain PyTorch function as fusions, with autograd.

    It is traced once for each signature: the sizes, strides, dtypes and devices of its tensors, and the values of its
    other arguments, though a float becomes an argument of the kernels where it can. So its Python runs only while it
    is traced, it cannot branch on a tensor's elements, and every tensor that it uses must be an argument.
    """
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise TypeError(f"fuse: expected a function, but got {type(function).__name__}; use torch.compile for a module")
    traces: dict[Hashable, Variants] = {}
    # For the commonest call, of distinct tensors and plain numbers, which then skips the describing and choosing.
    shortcuts: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or _len_torch_dispatch_stack():
            return function(*args, **kwargs)  # an outer trace or a dispatch mode must see its ops
        if forward_ad._current_level >= 0 or _are_functorch_transforms_active():
            raise RuntimeError("fuse: forward-mode gradients and the transforms of torch.func are not supported")
        given, names = ((*args, *kwargs.values()), tuple(kwargs)) if kwargs else (args, ())
        plain = key_of_plain_arguments(given)
        autocast = _is_any_autocast_enabled() and _autocast_state()
        modes = plain, names, is_grad_enabled(), is_inference_mode_enabled(), autocast, get_default_dtype()
        if shortcut := shortcuts.get(modes):
            return shortcut(given)

        leaves, structure, signature = _described(args, kwargs)
        key = structure, *modes[2:], *signature
        trace = traces.get(key)
        if trace is None:
            from ._backend.traces import trace_for

            trace = trace_for(function, leaves, structure)
            if trace is None:
                return function(*args, **kwargs)
            trace = remember(traces, key, trace, _MOST_SIGNATURES)
        results = trace(leaves)
        if plain is not None and (only := trace.only_trace(leaves)):
            remember(shortcuts, modes, only, _MOST_SIGNATURES)
        return results

    return fused
