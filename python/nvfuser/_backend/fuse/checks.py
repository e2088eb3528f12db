"""Writing the function that tells whether what a traced function read is still as it was.

It walks from globals, closures and arguments as the traced function did, so it keeps alive nothing that they let go of.
"""

from __future__ import annotations

import operator
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

#: Takes a call's arguments, and returns the name of the first thing that has changed, or None.
Check: TypeAlias = Callable[[Sequence[Any]], "str | None"]

MISSING: Any = object()
CONTAINERS = list, tuple, dict, set, frozenset, deque, types.MappingProxyType

_ATOMS = {bool, int, float, complex, str, bytes, range, type(None), type(...)}
_ATOMS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_LASTING = type, types.ModuleType, types.BuiltinFunctionType, types.CodeType


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    return kind in _ATOMS or value is MISSING or (kind.__module__ == "numpy" and issubclass(kind, _numpy_scalar()))


def _numpy_scalar() -> type:
    import numpy

    return numpy.generic


def _same(value: Any, constant: Any) -> bool:
    """Equality would overlook the type of a number and the sign of a zero."""
    return type(value) is type(constant) and repr(value) == repr(constant)


def _same_items(items: Collection[Any], before: tuple[Any, ...]) -> bool:
    return len(items) == len(before) and (all(map(operator.is_, items, before)) or all(map(_same, items, before)))


@dataclass
class Known:
    """An object that is older than the call."""

    value: Any
    label: str
    """What the function calls it."""
    variable: str | None = None
    """What the check calls it."""


class CheckWriter:
    def __init__(self) -> None:
        self.known: dict[int, Known] = {}
        self._lines: list[str] = []
        self._read: set[str] = set()
        self._scope: dict[str, Any] = {"MISSING": MISSING, "same": _same, "same_items": _same_items}

    def hold(self, value: Any) -> str:
        """A name for it in the check, which keeps it alive."""
        self._scope[name := f"c{id(value)}"] = value
        return name

    def _hold_weakly(self, value: Any) -> str:
        kind = type(value)
        if issubclass(kind, _LASTING) or (kind is types.FunctionType and not value.__closure__):
            return self.hold(value)
        try:
            return f"{self.hold(weakref.ref(value))}()"
        except TypeError:
            return self.hold(value)

    def root(self, value: Any, label: str, variable: str | None = None) -> Known:
        """Start from an object that no checked path leads to."""
        return self.known.setdefault(id(value), Known(value, label, variable))

    def name(self, value: Any) -> str:
        """An expression for a constant or a known object."""
        known = self.known.get(id(value))
        if known is None:
            return repr(value) if type(value) in (str, int) else self.hold(value)
        if known.variable is None:
            known.variable = self._hold_weakly(value)
        return known.variable

    def require(self, condition: str, label: str) -> None:
        if condition not in self._read:
            self._read.add(condition)
            self._lines += [f"at = {label!r}", f"if not ({condition}): return at"]

    def require_items(self, expression: str, items: tuple[Any, ...], label: str) -> None:
        """Require that a collection has these constants, or these very objects. The shorter forms are quicker."""
        if not items:
            self.require(f"not {expression}", label)
        elif all(type(each) is str for each in items):
            self.require(f"tuple({expression}) == {self.hold(items)}", label)
        else:
            self.require(f"same_items({expression}, {self.hold(items)})", label)

    def read(self, expression: str, value: Any, label: str) -> Any:
        """Require that the expression gives this value again, or one that no later read can tell from it."""
        if expression in self._read:
            return value
        self._read.add(expression)
        variable, kind = f"v{len(self._lines)}", type(value)
        if is_constant(value):
            condition = f"{variable} is {self.hold(value)} or same({variable}, {self.hold(value)})"
        elif id(value) in self.known:
            condition = f"{variable} is {self.name(value)}"
        else:
            self.root(value, label, variable)
            if issubclass(kind, (*CONTAINERS, torch.Tensor, types.SimpleNamespace)) or kind.__name__ == "ndarray":
                condition = f"type({variable}) is {self.hold(kind)}"
            else:
                condition = f"{variable} is {self._hold_weakly(value)} is not None"
        self._lines += [f"at = {label!r}; {variable} = {expression}", f"if not ({condition}): return at"]
        return value

    def finish(self) -> Check:
        body = "".join(f"        {line}\n" for line in self._lines or ["pass"])
        source = f"def check(arguments):\n    try:\n{body}    except Exception:\n        return at\n"
        scope = dict(self._scope)
        exec(compile(source, "<nvfuser check>", "exec"), scope)
        check: Check = scope["check"]
        return check
