"""`fuse` of a module, which gives a twin of it: an object of a subclass, with the very same `__dict__`."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, SupportsIndex

import torch
from torch.nn import Module

# Twins of one class share their traces for as long as any of them lives.
_classes: weakref.WeakValueDictionary[Any, type[Module]] = weakref.WeakValueDictionary()


def _sharing(kind: type[Module], module: Module) -> Module:
    other = object.__new__(kind)
    object.__setattr__(other, "__dict__", vars(module))
    return other


def _twin(module: Module, fuse: Callable[..., Any], options: dict[str, Any]) -> Module:
    """Pickles name this function, and may call it before the module has its state."""
    base = vars(type(module)).get("_unfused_class", type(module))
    key = id(base), *options.items()
    twin = _sharing(_classes.get(key) or _classes.setdefault(key, _subclass(base, fuse, options)), module)
    # Outside a tuple, a copy that uses `setattr` would take the module for a child.
    object.__setattr__(twin, "_unfused", (module if type(module) is base else _original(module, base), base))
    return twin


def _original(twin: Module, base: type[Module]) -> Module:
    """The module that was fused, or one like it if that has changed."""
    original: Any = getattr(twin, "_unfused", (None,))[0]
    return original if type(original) is base and vars(original) is vars(twin) else _sharing(base, twin)


def _call_twin(twin: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A twin shares its module's state, but cannot follow it into another class."""
    base: Any = twin._unfused_class
    # A replica for DataParallel has none of its own, and its class may forward the question to a child.
    held: Any = getattr(twin, "_unfused", (None, None))
    original, fused_as = held
    if fused_as is base and type(original) is not base:
        raise RuntimeError(
            f"fuse: this {base.__name__} has become a {type(original).__name__} since it was fused; fuse it again"
        )
    return base._call_impl(twin, *args, **kwargs)


def _subclass(base: type[Module], fuse: Callable[..., Any], options: dict[str, Any]) -> type[Module]:
    @wraps(base.forward, assigned=("__name__", "__doc__"), updated=())
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    def reduce(self: Module, _protocol: SupportsIndex) -> Any:
        """Pickle could not find the subclass by its name. A module and its twin that are copied together stay twins."""
        return _twin, (_original(self, base), fuse, options)

    def shallow_copy(self: Module) -> Module:
        return _twin(copy.copy(_original(self, base)), fuse, options)

    members = {"forward": fuse(forward, **options), "_unfused_class": base, "_call_impl": _call_twin}
    members |= {"__slots__": ("_unfused",)}  # anything in its __dict__ would be the original's too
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
