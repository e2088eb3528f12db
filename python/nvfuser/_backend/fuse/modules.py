"""`fuse` of a module, which gives a twin of it: an object of a subclass, with the very same `__dict__`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, SupportsIndex

import torch
from torch.nn import Module

from .originals import call_twin, originals

# Twins of one class share their traces for as long as any of them lives.
_classes: weakref.WeakValueDictionary[Any, type[Module]] = weakref.WeakValueDictionary()


def _sharing(kind: type[Module], module: Module) -> Module:
    other = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(module))
    return other


def _twin(module: Module, fuse: Callable[..., Any], options: dict[str, Any]) -> Module:
    """Pickles name this function, and may call it before the module has its state."""
    base = vars(type(module)).get("_unfused_class", type(module))
    if type(module) is base:
        originals[id(vars(module))] = module
    key = id(base), *options.items()
    return _sharing(_classes.get(key) or _classes.setdefault(key, _subclass(base, fuse, options)), module)


def _original(twin: Module, base: type[Module]) -> Module:
    """The module that was fused, or one like it if that is gone."""
    original = originals.get(id(vars(twin)))
    if original is None or type(original) is not base or vars(original) is not vars(twin):
        original = originals[id(vars(twin))] = _sharing(base, twin)
    return original


def _subclass(base: type[Module], fuse: Callable[..., Any], options: dict[str, Any]) -> type[Module]:
    @wraps(base.forward, assigned=("__name__", "__doc__"), updated=())
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    def reduce(self: Module, _protocol: SupportsIndex) -> Any:
        """Pickle could not find the subclass by its name. A module and its twin that are copied together stay twins."""
        return _twin, (_original(self, base), fuse, options)

    def shallow_copy(self: Module) -> Module:
        return _twin(copy.copy(_original(self, base)), fuse, options)

    members = {"forward": fuse(forward, **options), "_unfused_class": base, "_call_impl": call_twin}
    members |= {"__reduce_ex__": reduce, "__copy__": shallow_copy}
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(base)(base.__name__, (base,), members)  # type: ignore[misc, no-any-return]


def twin_of(module: Module, fuse: Callable[..., Any], options: dict[str, Any]) -> Module:
    name = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        raise TypeError("fuse: a ScriptModule keeps its state in compiled code; pass the module that it was made from")
    if "forward" in vars(module):
        raise TypeError(f"fuse: this {name} has a forward of its own; write module.forward = fuse(module.forward)")
    if any(map(torch.nn.parameter.is_lazy, (*module.parameters(), *module.buffers()))):
        raise TypeError(f"fuse: this {name} has lazy parameters; call it once first, so that it makes them")
    return _twin(module, fuse, options)
