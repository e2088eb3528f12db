"""`fuse`: finding the trace that fits a call's arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling

from ..._C import load_shortcuts, shortcut_key
from ..._support.bounded import remember
from ..common.onlookers import may_a_mode_interfere
from ..common.report import open_reports
from .arguments import described
from .modes import current_modes, default_devices
from .versions import Shortcut

if TYPE_CHECKING:
    from .traces import Variants

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MOST_SIGNATURES = 1024
_MOST_SHORTCUTS_OF_A_KEY = 64


class _Traces:
    """All the traces of one function."""

    def __init__(self, function: Callable[..., Any], autotunes: bool) -> None:
        self._function = function
        self._autotunes = autotunes
        self._variants: dict[Hashable, Variants] = {}
        # For the commonest call, of distinct tensors and plain numbers, which then stays in native code.
        self._shortcuts: dict[bytes, tuple[Shortcut, ...]] = {}
        self.take_shortcut = load_shortcuts(self._shortcuts)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modes = current_modes()
        leaves, structure, signature = described(args, kwargs)
        key = structure, modes, *signature
        variants = self._variants.get(key)
        if variants is None:
            from .traces import trace_for

            variants = trace_for(self._function, leaves, structure, self._autotunes)
            if variants is None:
                return self._function(*args, **kwargs)
            variants = remember(self._variants, key, variants, _MOST_SIGNATURES)
        plain = shortcut_key(args, kwargs)  # the function may change its tensors' strides
        results = variants(leaves)
        if plain is not None and (shortcuts := variants.shortcuts(leaves)):
            shortcuts += [each for each in self._shortcuts.pop(plain, ()) if each not in shortcuts]
            remember(self._shortcuts, plain, tuple(shortcuts[:_MOST_SHORTCUTS_OF_A_KEY]), _MOST_SIGNATURES)
        return results


@overload
def fuse(function: Callable[_Arguments, _Result], *, autotune: bool = False) -> Callable[_Arguments, _Result]: ...
@overload
def fuse(*, autotune: bool = False) -> Callable[[Callable[_Arguments, _Result]], Callable[_Arguments, _Result]]: ...
def fuse(function: Any = ..., *, autotune: bool = False) -> Any:
    """Run a plain PyTorch function as fusions, with autograd.

    It is traced once for each signature: the sizes, strides, dtypes and devices of its tensors, and the values of its
    other arguments, though a float becomes an argument of the kernels where it can. It is traced again when something
    else that it read has changed, such as a global or an attribute. Its Python runs only while it is traced, so it can
    have no side effects, it cannot branch on a tensor's elements, and every tensor that it uses must be an argument.

    With `autotune`, as in `@fuse(autotune=True)`, it uses the kernels that are measured to be quickest.
    """
    if function is ...:
        return functools.partial(fuse, autotune=autotune)
    if not callable(function) or isinstance(function, torch.nn.Module):
        raise TypeError(f"fuse: expected a function, but got {type(function).__name__}; use torch.compile for a module")
    traces = _Traces(function, bool(autotune))

    # It is a Python function so that Dynamo can inline it, and so that it binds as a method.
    @functools.wraps(function)
    def fused(*args: Any, **kwargs: Any) -> Any:
        if (
            is_dynamo_compiling()
            or (_len_torch_dispatch_stack() and may_a_mode_interfere())
            or (_len_torch_function_stack() and not default_devices())
        ):
            return function(*args, **kwargs)  # an outer trace or a mode must see its ops
        results = NotImplemented if open_reports else traces.take_shortcut(args, kwargs)
        return traces.call(args, kwargs) if results is NotImplemented else results

    return fused
