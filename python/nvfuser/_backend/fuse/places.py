"""Noting what single places hold, such as a dict's entry or a class's attribute, and putting their old values back."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from .guards import IMMUTABLE_TYPE, MISSING, GuardWriter, Read, is_constant
from .lookups import is_a, is_wrapper_of_fx
from .objects import is_interchangeable
from .opaque import (
    is_library,
)

#: By its id, a dict and a copy of it.
Contents: TypeAlias = dict[int, tuple[dict[Any, Any], dict[Any, Any]]]


class Places(GuardWriter):
    def __init__(self, at_rest: Contents) -> None:
        """What a run puts in place only for a while is its own doing, so the check expects what is there `at_rest`."""
        super().__init__(is_interchangeable)
        self._at_rest = at_rest
        self._dicts: dict[int, dict[Any, Any]] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._slots: list[tuple[Callable[[], Any], Callable[[], None]]] = []
        """For each place, what gets its present value and what restores its old one."""

    def label(self, value: Any) -> str:
        return self.known[id(value)].label

    def note_attribute(self, owner: Any, name: str, label: str | None = None) -> Any:
        """For one of a known object that no code of the program's computes."""
        read = self.read("attribute", self.source(owner), name)
        return self.note(read, getattr(owner, name, MISSING), label or f"{self.label(owner)}.{name}")

    def _note_call(self, label: str, function: Any, *arguments: Any) -> Any:
        read = self.read("call", *map(self.source, (function, *arguments)))
        return self.note(read, function(*arguments), label)

    def _entry(self, mapping: Any, source: Any, key: Any, label: str) -> Any:
        """`source` is how guards reach the dict."""
        if not is_a(mapping, dict):
            return self._note_entry(mapping, source, key, mapping.get(key, MISSING), label)
        value = dict.get(mapping, key, MISSING)
        usual = dict.get(self._resting(mapping), key, MISSING)
        noted = self._note_entry(mapping, source, key, usual, label)
        return noted if usual is value else value

    def _resting(self, mapping: Any) -> Any:
        self._dicts[id(mapping)] = mapping
        return self._at_rest.get(id(mapping), (mapping, mapping))[1]

    def contents(self) -> Contents:
        """The contents of the dicts that have been read, as they are now."""
        return {key: (each, dict(dict.items(each))) for key, each in self._dicts.items()}

    def _note_entry(self, mapping: Any, source: Any, key: Any, value: Any, label: str) -> Any:
        read = self.read("entry", source, key)
        if is_wrapper_of_fx(value):
            # What `torch.fx.wrap` names is in a wrapper only while FX traces. A builtin is missing otherwise.
            own = vars(value)["__wrapped__"]
            self.require(self.read("call", operator.contains, (own, value, MISSING), read), "is", True, label)
            return self.root(own, label).value
        if is_a(mapping, dict):
            undo: Any = (mapping.pop, key, None) if value is MISSING else (mapping.__setitem__, key, value)
            self._slots.append((lambda: dict.get(mapping, key), functools.partial(*undo)))
        return self.note(read, value, label)

    def global_variable(self, namespace: dict[str, Any], name: str) -> Any:
        return self._entry(namespace, namespace, name, name)

    def is_mapping(self, value: Any) -> bool:
        """Whether it is a plain dict, or the namespace of a class."""
        is_proxy = type(value) is types.MappingProxyType
        return type(value) is dict or (is_proxy and any(value is each for each in self._namespaces.values()))

    def namespace_of(self, kind: type) -> Mapping[str, Any] | None:
        """None if the class cannot change, or is not the program's."""
        if kind.__flags__ & IMMUTABLE_TYPE or is_library(kind.__module__):
            return None
        return self._namespaces.setdefault(id(kind), vars(kind))

    def _class_attribute(self, kind: type, name: str, label: str) -> Any:
        for each in kind.__mro__:
            if id(kind) not in self.known or (namespace := self.namespace_of(each)) is None:
                value = vars(each).get(name, MISSING)
            else:
                value = self._entry(namespace, namespace, name, label)
                undo: Any = (delattr, each, name) if value is MISSING else (setattr, each, name, value)
                self._slots.append((functools.partial(vars(each).get, name), functools.partial(*undo)))
            if value is not MISSING:
                return value
        return MISSING

    def _note_cell(self, function: types.FunctionType, place: int, value: Any) -> Any:
        return self.note(self.read("cell", self.source(function), place), value, function.__code__.co_freevars[place])

    def _require_keys(self, source: Any, keys: tuple[Any, ...], label: str) -> None:
        if is_constant(keys):
            self.require(source, "same_items", keys, label)
            return
        # A key that looks alike would not do, since it may find another value.
        for place, read in enumerate(self._reads_of_items(source, len(keys), label)):
            if is_constant(key := keys[place]):
                self.require(read, "same", key, label)
            else:
                self.require_identity(read, key, label)

    def _reads_of_items(self, source: Any, count: int, label: str) -> list[Read]:
        items = self.read("call", tuple, source)
        self.require(self.read("call", len, items), "same", count, label)
        return [self.read("item", items, place) for place in range(count)]

    def undo_where(self, is_spoilt: Callable[[Any], bool]) -> bool:
        """Give their old values back to the variables and containers whose present ones are spoilt."""
        spoilt = [undo for current, undo in reversed(self._slots) if is_spoilt(current())]
        for undo in spoilt:
            with contextlib.suppress(AttributeError):
                undo()
        return bool(spoilt)

    def is_namespace(self, value: Any) -> bool:
        return self.is_mapping(value) and (type(value) is not dict or "__spec__" in value or "__builtins__" in value)
