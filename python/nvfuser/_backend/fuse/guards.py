"""The guards that tell whether what a traced function read is still as it was. `csrc/python/guards.cpp` evaluates them.

They walk from globals, closures and arguments as the traced function did, so they keep alive nothing that those let go
of. An operand of a read or a guard is a constant, unless it is a `Read`.
"""

from __future__ import annotations

import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch

from ..._C import load_guards, load_reads

#: Takes a call's arguments, and returns the label of the first guard that fails, or None.
Check: TypeAlias = Callable[[Sequence[Any]], "str | None"]

MISSING: Any = object()
IMMUTABLE_TYPE = 1 << 8
CONTAINERS = list, tuple, dict, set, frozenset, deque, types.MappingProxyType

_ATOMS = {bool, int, float, complex, str, bytes, range, type(None), type(...)}
_ATOMS |= {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
_LASTING = type, types.ModuleType, types.BuiltinFunctionType, types.CodeType

_ReadKind: TypeAlias = Literal[
    "argument",  # (place)
    "attribute",  # (owner, name), or MISSING
    "entry",  # (mapping, key), or MISSING; it passes over the methods of a dict's subclass
    "item",  # (sequence, index)
    "cell",  # (function, place in its closure), or MISSING
    "call",  # (function, *arguments)
]
_GuardKind: TypeAlias = Literal[
    "is",
    "is_referent",  # of a weak reference that is alive
    "type_is",
    "same",  # equal to a constant, also in its type and in the sign of a zero
    "same_items",  # as a tuple of constants, in order
]


@dataclass(frozen=True, eq=False)
class Read:
    """A value that a check fetches, once."""

    kind: _ReadKind
    operands: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class Guard:
    """A test of its first operand against its second. It also fails if a read raises an exception."""

    kind: _GuardKind
    operands: tuple[Any, Any]
    label: str
    """What the function calls the value."""


def check_of(guards: Iterable[Guard]) -> Check:
    return load_guards(guards, Read, MISSING)


def fetch_of(reads: Iterable[Read]) -> Callable[[Sequence[Any]], list[Any] | None]:
    """A function of a call's arguments that gives the values of the reads, or None if one raises an exception."""
    return load_reads(reads, Read, MISSING)


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is tuple or kind is frozenset:
        return all(map(is_constant, value))
    return kind in _ATOMS or value is MISSING or (kind.__module__ == "numpy" and _is_numpy_scalar(kind))


def _is_numpy_scalar(kind: type) -> bool:
    numpy = sys.modules["numpy"]
    return issubclass(kind, numpy.generic) and kind is not numpy.void  # a record is a view of its array


def _identity(kind: str, operands: Iterable[Any]) -> Hashable:
    return kind, *[(each,) if type(each) in (str, int) else id(each) for each in operands]


def _weak_reference(value: Any) -> Any:
    """None if the value may as well be kept alive, or must be."""
    kind = type(value)
    if issubclass(kind, _LASTING) or (kind is types.FunctionType and not value.__closure__):
        return None
    try:
        return weakref.ref(value)
    except TypeError:
        return None


@dataclass
class Known:
    """An object that is older than the call."""

    value: Any
    label: str
    """What the function calls it."""
    source: Any = None
    """The operand by which guards reach it, if they have a path to it."""


class GuardWriter:
    def __init__(self, is_interchangeable: Callable[[type], bool]) -> None:
        """An object of such a class that the arguments lead to may be another in a later call."""
        self.known: dict[int, Known] = {}
        self.originals: dict[int, Any] = {}
        """By the id of each example input, the tensor that guards will find in its place."""
        self.needs_identities = False
        """Whether the function may have told objects apart by more than `is`."""
        self._is_interchangeable = is_interchangeable
        self._interchanged: dict[int, Known] = {}
        self._from_arguments: set[Read] = set()
        self._guards: dict[Hashable, Guard] = {}
        self._reads: dict[Hashable, Read] = {}
        self._noted: set[Read] = set()
        self._noted_values: set[int] = set()

    @property
    def guards(self) -> list[Guard]:
        if self.needs_identities:
            for each in self._interchanged.values():
                self.require_identity(each.source, each.value, each.label)
        return [*self._guards.values(), *self._guards_of_distinctness()]

    def _guards_of_distinctness(self) -> Iterator[Guard]:
        alike: dict[type, list[Known]] = {type(each.value): [] for each in self._interchanged.values()}
        for each in self.known.values():
            alike.get(type(each.value), []).append(each)
        for kind, group in alike.items():
            if len(group) > 1:
                read = Read("call", (_are_distinct, *[self.source(each.value) for each in group]))
                yield Guard("is", (read, True), f"which of its {kind.__name__} objects are the same")

    def root(self, value: Any, label: str, source: Any = None) -> Known:
        """Make an object known. Without a source, guards start from the object itself."""
        return self.known.setdefault(id(value), Known(value, label, source))

    def source(self, value: Any) -> Any:
        """The operand for a constant or a known object."""
        known = self.known.get(id(value))
        if known is not None and known.source is not None:
            return known.source
        reference = None if known is None else _weak_reference(value)
        return value if reference is None else self.read("call", reference)

    def read(self, kind: _ReadKind, *operands: Any) -> Read:
        read = self._reads.setdefault(_identity(kind, operands), Read(kind, operands))
        if kind == "argument" or any(type(each) is Read and each in self._from_arguments for each in operands):
            self._from_arguments.add(read)
        return read

    def was_noted(self, value: Any) -> bool:
        return id(value) in self._noted_values

    def require(self, value: Any, kind: _GuardKind, expected: Any, label: str) -> None:
        self._guards.setdefault(_identity(kind, (value, expected)), Guard(kind, (value, expected), label))

    def require_identity(self, read: Read, value: Any, label: str) -> None:
        if (interchanged := self._interchanged.get(id(value))) and interchanged.source is not read:
            self.require(read, "is", interchanged.source, label)
        if (reference := _weak_reference(value)) is None:
            self.require(read, "is", value, label)
        else:
            self.require(read, "is_referent", reference, label)
        # The program may assign to `__class__`. A class can hold its object, so the guard must not hold the class.
        if not type(value).__flags__ & IMMUTABLE_TYPE and not issubclass(type(value), type):
            kind = weakref.ref(type(value))
            self.require(self.read("call", type, read), "is_referent", kind, f"the class of {label}")

    def note(self, read: Read, value: Any, label: str) -> Any:
        """Require that the read gives this value again, or one that no later read can tell from it."""
        if read in self._noted:
            return value
        self._noted.add(read)
        found, value = value, self.originals.get(id(value), value)
        self._noted_values.add(id(value))
        kind, known = type(value), self.known.get(id(value))
        if is_constant(value):
            self.require(read, "same", value, label)
        elif known is not None and known.source is not None:
            self.require(read, "is", known.source, label)
        elif known is None and _is_told_by_parts(kind):
            self.require(read, "type_is", kind, label)
        elif known is None and read in self._from_arguments and self._is_interchangeable(kind):
            self.require(read, "type_is", kind, label)
            self._interchanged[id(value)] = self.root(value, label, read)
        else:
            self.require_identity(read, value, label)
        if known is None and not is_constant(value):
            self.root(value, label, read)
        return found


def _are_distinct(*objects: Any) -> bool:
    return len(set(map(id, objects))) == len(objects)


def _is_told_by_parts(kind: type) -> bool:
    return issubclass(kind, (*CONTAINERS, torch.Tensor, types.SimpleNamespace)) or kind.__name__ == "ndarray"
