"""The modules that `fuse` has given twins. This stands apart from `modules`, whose code a trace watches."""

from __future__ import annotations

import weakref
from typing import Any

from torch.compiler import is_dynamo_compiling
from torch.nn import Module

#: By the id of its `__dict__`, each living module that was given a twin.
originals: weakref.WeakValueDictionary[int, Module] = weakref.WeakValueDictionary()


def call_twin(twin: Module, /, *args: Any, **kwargs: Any) -> Any:
    """A twin shares its module's state, but cannot follow it into another class."""
    base: Any = twin._unfused_class
    original = None if is_dynamo_compiling() else originals.get(id(vars(twin)))  # Dynamo cannot trace the look-up
    if original is not None and type(original) is not base and vars(original) is vars(twin):
        raise RuntimeError(
            f"fuse: this {base.__name__} has become a {type(original).__name__} since it was fused; fuse it again"
        )
    return base._call_impl(twin, *args, **kwargs)
