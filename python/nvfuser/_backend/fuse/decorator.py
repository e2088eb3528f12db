"""`fuse`: finding the trace that fits a call's arguments."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, overload

import torch
from torch._C import _len_torch_dispatch_stack, _len_torch_function_stack
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import TreeSpec

from ..._C import load_shortcuts, shortcut_key
from ..._support.bounded import remember
from ..common.onlookers import may_a_mode_interfere
from ..common.report import open_reports
from .arguments import described, has_objects, may_have_shortcut, signature_of_held, signature_without_sizes
from .holdings import Holding, Path, held_tensors
from .modes import current_modes, default_devices
from .modules import twin_of
from .objects import has_attributes
from .versions import Shortcut

if TYPE_CHECKING:
    from .traces import Subject
    from .variants import Family, Variants

_Fusable = TypeVar("_Fusable", bound=Callable[..., Any])

_MOST_SIGNATURES = 1024
_MOST_SHORTCUTS_OF_A_KEY = 64
_MOST_HOLDINGS = 64
_NOTHING_HELD = Holding(())


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    leaves: Sequence[Any]
    structure: TreeSpec | None
    modes: Hashable
    signature: list[Hashable]


class _Traces:
    """All the traces of one function."""

    def __init__(self, function: Callable[..., Any], autotunes: bool, opens_sizes: bool) -> None:
        self._function = function
        self._autotunes = autotunes
        self._opens_sizes = opens_sizes
        self._variants: dict[Hashable, Variants] = {}
        self._families: dict[Hashable, Family] = {}
        self._holdings: dict[tuple[Path, ...], Holding] = {}
        # For the commonest call, of distinct tensors, plain numbers and objects, which then stays in native code.
        self._shortcuts: dict[bytes, tuple[Shortcut, ...]] = {}
        self._shortcuts_of_holdings: list[Any] = []
        self.take_shortcut = load_shortcuts(self._shortcuts, self._shortcuts_of_holdings)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        modes = current_modes()
        leaves, structure, signature = described(args, kwargs)
        call = _Call(args, kwargs, leaves, structure, modes, signature)
        if not has_objects(leaves):
            variants = self._variants_for(call, _NOTHING_HELD, [])
            if variants is None:
                return self._function(*args, **kwargs)
            run = variants.find(leaves) or functools.partial(variants.trace_and_run, leaves)
            return self._run(call, self._shortcuts, [], variants, run)
        if found := self._find_with_objects(call):
            return found()

        from torch._dynamo.convert_frame import compile_lock

        with compile_lock:  # while another thread traces, the objects may hold its examples
            if not (found := self._find_with_objects(call)) and (traced := self._prepare_trace(call)):
                return traced()
        return found() if found else self._function(*args, **kwargs)

    def _find_with_objects(self, call: _Call) -> Callable[[], Any] | None:
        for holding in list(self._holdings.values()):
            held = holding.fetch(call.leaves)
            variants = None if held is None else self._variants_for(call, holding, held)
            if held is not None and variants and (run := variants.find([*call.leaves, *held])):
                return functools.partial(self._run, call, holding.shortcuts, held, variants, run)
        return None

    def _prepare_trace(self, call: _Call) -> Callable[[], Any] | None:
        """For a call with objects. None if no kernel runs on their device."""
        from .variants import has_kernels, paths_in_use

        found = held_tensors(call.leaves)
        if not has_kernels([*call.leaves, *found.values()]):
            return None
        paths = paths_in_use(self._subject(call, ()), call.leaves, found)
        holding = self._holdings.get(paths) or remember(self._holdings, paths, Holding(paths), _MOST_HOLDINGS)
        self._shortcuts_of_holdings[:] = [(each.fetch, each.shortcuts) for each in self._holdings.values()]
        held = [found[path] for path in paths]
        if (variants := self._variants_for(call, holding, held)) is None:
            return None
        run = functools.partial(variants.trace_and_run, [*call.leaves, *held])
        return functools.partial(self._run, call, holding.shortcuts, held, variants, run)

    def _subject(self, call: _Call, paths: tuple[Path, ...]) -> Subject:
        from .traces import Subject

        return Subject(self._function, call.structure, paths, self._autotunes)

    def _variants_for(self, call: _Call, holding: Holding, held: list[Any]) -> Variants | None:
        """None if what is held cannot be an input, or if no kernel runs on the device."""
        if (of_held := signature_of_held(held) if held else []) is None:
            return None
        key = call.structure, call.modes, holding, *call.signature, *of_held
        if variants := self._variants.get(key):
            return variants if variants.can_run else None

        from .variants import Family, Variants, has_kernels

        leaves = [*call.leaves, *held]
        if not has_kernels(leaves):
            return None
        family = Family(self._subject(call, holding.paths), self._opens_sizes)
        family = remember(self._families, (*key[:3], *signature_without_sizes(leaves)), family, _MOST_SIGNATURES)
        return remember(self._variants, key, Variants(family, leaves), _MOST_SIGNATURES)

    def _run(
        self, call: _Call, table: dict[bytes, Any], held: list[Any], variants: Variants, run: Callable[[], Any]
    ) -> Any:
        plain = shortcut_key(call.args, call.kwargs, held)  # the function may change its tensors' strides
        results = run()
        if plain is not None and (shortcuts := variants.shortcuts(call.leaves)) and may_have_shortcut(*call[:2]):
            shortcuts += [each for each in table.pop(plain, ()) if each not in shortcuts]
            remember(table, plain, tuple(shortcuts[:_MOST_SHORTCUTS_OF_A_KEY]), _MOST_SIGNATURES)
        return results


@overload
def fuse(function: _Fusable, *, autotune: bool = False, dynamic: bool = True) -> _Fusable: ...
@overload
def fuse(*, autotune: bool = False, dynamic: bool = True) -> Callable[[_Fusable], _Fusable]: ...
def fuse(function: Any = ..., *, autotune: bool = False, dynamic: bool = True) -> Any:
    """Run a plain PyTorch function, a method or a module as fusions, with autograd.

    It is traced once for each signature: the sizes, strides, dtypes and devices of its tensors, and the values of its
    other arguments, though a size or a number that changes is left open where it can be. It is traced again when
    something else that it read has changed, such as a global or an attribute. Its Python runs only while it is traced,
    so it can have no side effects, and it cannot branch on a tensor's elements. Every tensor that it uses must be an
    argument, or be held by one, as a module holds its parameters.

    For a module it returns another, which shares all its state and has a fused `forward`.

    Args:
        autotune: Use the kernels that are measured to be quickest.
        dynamic: If false, trace for each size, and make kernels for that size alone.
    """
    options = {"autotune": bool(autotune), "dynamic": bool(dynamic)}
    if function is ...:
        return functools.partial(fuse, **options)
    if isinstance(function, torch.nn.Module):
        return twin_of(function, fuse, options)
    if isinstance(function, staticmethod | classmethod):
        return type(function)(fuse(function.__func__, **options))
    if not callable(function):
        raise TypeError(f"fuse: expected a function, a method or a module, but got {type(function).__name__}")
    method = function.__call__ if has_attributes(type(function)) else function
    if isinstance(method, types.MethodType) and has_attributes(type(method.__self__)):
        return types.MethodType(fuse(method.__func__, **options), method.__self__)
    traces = _Traces(function, bool(autotune), bool(dynamic))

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
