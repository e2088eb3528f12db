"""`fuse`: finding the trace that fits a call's arguments, as quickly as Python can."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

from ._bounded import remember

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
    traces: dict[Hashable, Callable[[Sequence[Any]], Any]] = {}

    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling() or torch._C._len_torch_dispatch_stack():
            return function(*args, **kwargs)  # an outer trace or a dispatch mode must see its ops
        leaves: Sequence[Any] = args
        structure = None
        signature = None if kwargs else _signature(args)
        if signature is None:
            leaves, structure = flatten_arguments(args, kwargs)
            leaves = [_without_numpy(leaf) for leaf in leaves]
            signature = _signature(leaves)
        if signature is None:
            kind = next(torch.typename(type(leaf)) for leaf in leaves if _signature([leaf]) is None)
            raise TypeError(f"fuse: an argument must be a tensor, a number, or a list or dict of those, but got {kind}")
        if forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active():
            raise RuntimeError("fuse: forward-mode gradients and the transforms of torch.func are not supported")
        autocast = torch._C._is_any_autocast_enabled() and _autocast_state()
        key = structure, torch.is_grad_enabled(), autocast, torch.get_default_dtype(), *signature
        trace = traces.get(key)
        if trace is None:
            from ._backend.traces import trace_for

            trace = trace_for(function, leaves, structure)
            if trace is None:
                return function(*args, **kwargs)
            trace = remember(traces, key, trace, _MOST_SIGNATURES)
        return trace(leaves)

    return fused
