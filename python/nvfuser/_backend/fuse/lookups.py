"""Looking at objects without running any code of the program's."""

from __future__ import annotations

import functools
import operator
import re
import sys
import types
from collections.abc import Mapping
from typing import Any

from torch.fx import _symbolic_trace

from .guards import MISSING

_REFLECTION = getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller
_REFLECTIVE_METHODS = {"__getattribute__", "__setattr__", "__reduce_ex__", "__getstate__", "format", "format_map"}


def is_reflective_method(owner: Any, name: str) -> bool:
    return name in _REFLECTIVE_METHODS and (type(owner) is not str or bool(re.search(r"{[^}]*[.[]", owner)))


def is_reflective(value: Any) -> bool:
    """Whether calling it may read an attribute that no instruction names."""
    kind = type(value)
    if is_a(value, functools.partial):
        return is_reflective(value.func)
    if kind in (types.BuiltinMethodType, types.MethodWrapperType) and is_reflective_method(
        value.__self__, value.__name__
    ):
        return value is not format
    return kind in (operator.attrgetter, operator.methodcaller) or any(value is each for each in _REFLECTION)


def is_a(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask the object for its `__class__`."""
    return issubclass(type(value), kinds)


def vars_of(value: Any) -> Mapping[str, Any] | None:
    try:
        return vars(value)  # type: ignore[no-any-return]
    except TypeError:
        return None


def in_classes(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), MISSING)


def is_compiled_field(descriptor: Any) -> bool:
    if type(descriptor) is property:
        return type(descriptor.fget).__name__ in ("instancemethod", "nb_method")  # of pybind11 or nanobind
    return is_a(in_classes(type(descriptor), "__set__"), types.WrapperDescriptorType) and not is_a(descriptor, property)


def is_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return numpy is not None and is_a(value, (numpy.ndarray, numpy.void))


def is_wrapper_of_fx(value: Any) -> bool:
    is_of_fx = type(value) is types.FunctionType and value.__globals__ is vars(_symbolic_trace)
    return is_of_fx and hasattr(value, "__wrapped__")


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
