"""What a function under `fuse` may have read when `bytecode` cannot tell the owner or the name of a look-up."""

from __future__ import annotations

import functools
import operator
import re
import types
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .guards import MISSING, is_constant
from .lookups import in_classes, is_a, vars_of
from .opaque import is_library, is_programs_module, why_not_searched, why_not_used
from .reads import UNKNOWN, Reads


class Reflection:
    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._asked_of_bystanders: dict[tuple[str, bool], int] = {}
        """For each name that was read or written on an unknown owner, how many open objects there were by then."""
        self._read_in_full = 0
        """How many open objects have had all their attributes read."""
        self._spelt_names: dict[str, int] = {}
        """For each name that compiled code may look up, how many open objects have had it read."""

    def attribute_of_any(self, name: str, is_written: bool = False) -> None:
        """`sys.modules` leads to very many bystanders, so each is asked for a name only once."""
        done = self._asked_of_bystanders.get((name, is_written), 0)
        self._asked_of_bystanders[name, is_written] = len(self._reads.open_objects)
        for owner in [*self._reads.named_objects.values(), *self._reads.open_objects[done:]]:
            namespace = vars_of(owner)
            is_there = name in (namespace or ()) or in_classes(type(owner), name) is not MISSING
            is_there = is_there or (is_a(owner, type) and in_classes(owner, name) is not MISSING)
            if is_there or (is_written and namespace is not None):
                with self._reads.in_bulk(id(owner) in self._reads.bystanders):
                    self._reads.escape(self._reads.attribute(owner, name))

    def all_attributes(self) -> None:
        """For `getattr` of a computed name, and the like."""
        owners, self._read_in_full = self._reads.open_objects[self._read_in_full :], len(self._reads.open_objects)
        for owner in owners:
            with self._reads.in_bulk(id(owner) in self._reads.bystanders):
                self._read_all_attributes(owner)

    def _read_all_attributes(self, owner: Any) -> None:
        if is_a(owner, types.ModuleType):
            if not is_library(owner.__name__):
                self._all_constants(vars(owner))
            return
        kind = owner if is_a(owner, type) else type(owner)
        classes = (each for each in kind.__mro__ if not is_library(each.__module__))
        for each in classes:
            for name, value in list(vars(each).items()):
                if not name.startswith("__") and (is_constant(value) or is_a(value, types.MemberDescriptorType)):
                    self._reads.escape(self._reads.attribute(owner, name))
                elif not name.startswith("__") and not hasattr(type(value), "__get__"):
                    with self._reads.in_bulk(True):
                        self._reads.escape(self._reads.attribute(owner, name))
        if kind is not owner and (not is_library(kind.__module__) or is_a(owner, Tensor)):
            self._reads.escape(self._reads.attribute(owner, "__dict__"))

    def spelt_attributes(self) -> None:
        """Reading one name may let the owner of the next escape."""
        while behind := self._names_behind():
            for name in behind:
                self._spelt_names[name] = len(self._reads.open_objects)
                self.attribute_of_any(name)

    def _names_behind(self) -> list[str]:
        while self._reads.spellers:
            self.note_spelling(self._reads.spellers.pop(0))
        return [name for name, done in self._spelt_names.items() if done < len(self._reads.open_objects)]

    def note_spelling(self, value: Any) -> None:
        """An `attrgetter`, the string that makes one, or a format string may name a path of attributes."""
        texts: Any = value.__reduce__()[1] if type(value) is operator.attrgetter else [value]
        for text in texts:
            for path in re.findall(r"^[\w.]+$|{[^}]*}", text) if type(text) is str else ():
                self._spelt_names = dict.fromkeys(re.findall(r"\w+", path), 0) | self._spelt_names

    def any_variable(self, module: types.ModuleType) -> None:
        """For a look-up in this very module, by a name that the watcher cannot tell."""
        if is_library(module.__name__):
            return
        if is_programs_module(module):
            self._reads.escape(self._reads.root(vars(module), f"vars({module.__name__})", vars(module)).value)
        else:
            self._search(module.__name__, vars(module))

    def any_attribute(self, owner: Any) -> None:
        """For `getattr` of a name that the watcher cannot work out."""
        if owner is UNKNOWN:
            for each in list(self._reads.named_objects.values()):
                self.any_attribute(each)
        elif is_a(owner, types.ModuleType):
            self._search(owner.__name__, vars(owner))
        else:
            for kind in (owner if is_a(owner, type) else type(owner)).__mro__:
                self._search(kind.__name__, self._reads.namespace_of(kind) or {})

    def any_item(self, container: Any) -> None:
        """For a key that the watcher cannot work out. Other containers refuse what they hold as they escape."""
        if id(container) in self._reads.known and self._reads.is_namespace(container):
            self._search(self._reads.label(container), container)

    def _search(self, label: str, namespace: Mapping[str, Any]) -> None:
        """Compiled code may be handed the value that is found, and call it unheard."""
        if is_library(namespace.get("__name__")):
            return
        for name, value in list(namespace.items()):
            function = value.__func__ if is_a(value, staticmethod) else value
            function = function.func if is_a(function, functools.partial) else function
            if not str(name).startswith("__") and (why_not_used(function, name) or id(value) in self._reads.spared):
                self._reads.refuse(why_not_searched(label, name))

    def _all_constants(self, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            if is_constant(value) and not name.startswith("__"):
                self._reads.global_variable(namespace, name)
