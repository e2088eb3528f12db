"""The objects that `fuse` takes as arguments, such as modules and the `self` of a method."""

from __future__ import annotations

import enum
import functools
import types
from typing import Any

from torch import Tensor
from torch.nn import Module

from .opaque import compiled_base, is_library

_MOST_CLASSES = 256
# These give a class no state.
_MARKERS = "abc", "typing"


def _is_written_in_python(kind: type) -> bool:
    base = compiled_base(kind)
    return base in (None, types.SimpleNamespace) or base.__module__ in _MARKERS


def has_attributes(kind: Any) -> bool:
    """Whether the objects of this class are the program's, and keep their state in attributes."""
    return issubclass(kind, Module) or _is_programs_class(kind)


@functools.lru_cache(_MOST_CLASSES)
def _is_programs_class(kind: type) -> bool:
    if issubclass(kind, (Tensor, type, enum.Enum)) or kind is object or is_library(kind.__module__):
        return False
    is_collection = compiled_base(kind) in (dict, list) and kind not in (dict, list)
    return is_collection or _is_written_in_python(kind)


def is_object(kind: type) -> bool:
    return issubclass(kind, (type, enum.Enum)) or has_attributes(kind)


def is_interchangeable(kind: type) -> bool:
    """Whether guards can follow all the state of its objects, so that one trace may serve many of them."""
    if issubclass(kind, Module):
        # A parametrized module has a class to itself, through which a guard would keep the module alive.
        return not is_library(kind.__module__)
    libraries = (each for each in kind.__mro__ if is_library(each.__module__) and each.__module__ not in _MARKERS)
    return has_attributes(kind) and not any(libraries)
