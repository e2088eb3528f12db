"""`fuse` of a module, which gives a twin of it: an object of a subclass, with the very same `__dict__`."""

from __future__ import annotations

import copyreg
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, SupportsIndex

import torch
from torch.nn import Module

# Twins of one class share their traces for as long as any of them lives.
_classes: weakref.WeakValueDictionary[Any, type[Module]] = weakref.WeakValueDictionary()


def _blank(base: type[Module], fuse: Callable[..., Any], options: dict[str, Any]) -> Module:
    """Pickles name this function."""
    key = id(base), *options.items()
    return object.__new__(_classes.get(key) or _classes.setdefault(key, _subclass(base, fuse, options)))


def _subclass(base: type[Module], fuse: Callable[..., Any], options: dict[str, Any]) -> type[Module]:
    @wraps(base.forward, assigned=("__name__", "__doc__"), updated=())
    def forward(self: Module, /, *args: Any, **kwargs: Any) -> Any:
        return base.forward(self, *args, **kwargs)

    def reduce(self: Module, protocol: SupportsIndex) -> Any:
        """Pickle could not find the subclass by its name."""
        reduced: Any = base.__reduce_ex__(self, max(int(protocol), 2))
        return (_blank, (base, fuse, options), *reduced[2:]) if reduced[0] is vars(copyreg)["__newobj__"] else reduced

    members = {"forward": fuse(forward, **options), "__reduce_ex__": reduce, "_unfused_class": base}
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
    twin = _blank(vars(type(module)).get("_unfused_class", type(module)), fuse, options)
    object.__setattr__(twin, "__dict__", vars(module))
    return twin
