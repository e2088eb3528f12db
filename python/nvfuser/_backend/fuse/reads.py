"""What a function under `fuse` reads of the objects that are older than its call.

Where `bytecode` can tell which attribute or item is read, only that one is noted. An object that goes where it cannot
follow, such as into a builtin, *escapes*: all items of a container count as read, and so does any attribute of it that
the function goes on to take from an object of unknown origin. No look-up here runs the user's code.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import gc
import operator
import re
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

from .caches import entries_of
from .guards import CONTAINERS, MISSING, GuardWriter, Read, check_of, is_constant
from .lookups import cell_value, in_classes, is_a, is_array, is_compiled_field, is_reflective, is_wrapper_of_fx, vars_of
from .objects import is_interchangeable
from .opaque import (
    BUFFERS,
    QUESTIONS,
    VIEWS_OF_DICTS,
    Refusal,
    is_library,
    is_programs_module,
    owner_of_method,
    why_not_asked,
    why_not_searched,
    why_not_used,
)

UNKNOWN: Any = object()

#: By its id, a dict and a copy of it.
Contents: TypeAlias = dict[int, tuple[dict[Any, Any], dict[Any, Any]]]

_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}
_IMMUTABLE_TYPE = 1 << 8


def _is_open(value: Any) -> bool:
    return not is_a(value, (*CONTAINERS, types.FunctionType, *_PARTS))


def _is_read_unwatched(value: Any) -> bool:
    """Libraries' Python reads the attributes of NumPy's polynomials, and of modules such as a parametrization."""
    kind = type(value)
    if is_a(value, Module):
        return any(is_library(each.__module__) and issubclass(each, Module) for each in kind.__mro__)
    return str(kind.__module__).startswith("numpy") and not is_a(value, type)


class Reads(GuardWriter):
    def __init__(self, at_rest: Contents, is_first_run: bool) -> None:
        """What a run puts in place only for a while is its own doing, so the check expects what is there `at_rest`."""
        super().__init__(is_interchangeable)
        self.met_reflection = False
        """Set when a function like `getattr` escapes, for the frame that let it escape."""
        self.needs_calls = False
        """Whether the function could reach something that is refused only if its call is heard."""
        self._is_first_run = is_first_run
        self._is_in_bulk = False
        self._bystanders: set[int] = set()
        """The ids of the objects that escaped only in bulk."""
        self._spared: dict[int, str] = {}
        """By the id of each that was reached in bulk, why it or something that it holds may not be used."""
        self._holders: list[int] = []
        """The ids of those through which the present object was reached in bulk."""
        self._open_objects: list[Any] = []
        """Those that escaped, and whose attributes are the program's."""
        self._named_objects: dict[int, Any] = {}
        """By their ids, those of them that are no bystanders."""
        self._asked_of_bystanders: dict[tuple[str, bool], int] = {}
        """For each name that was read or written on an unknown owner, how many open objects there were by then."""
        self._read_in_full = 0
        """How many open objects have had all their attributes read."""
        self._spelt_names: dict[str, int] = {}
        """For each name that compiled code may look up, how many of those objects have had it read."""
        self._hits: dict[int, int] = {}
        """By the id of each cache that escaped, the count of its hits that guards account for."""
        self._at_rest = at_rest
        self._dicts: dict[int, dict[Any, Any]] = {}
        self.codes: dict[int, list[Callable[[], None]]] = defaultdict(list)
        """By the id of each code object that the function may run, what to note if it does."""
        self._escaped: dict[int, Any] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._slots: list[tuple[Callable[[], Any], Callable[[], None]]] = []

    def refuse(self, reason: str | None) -> None:
        """The first run may do anything to fill a cache, since the guards come from a later one."""
        self.needs_calls |= reason is not None
        if reason is not None and not self._is_first_run and not self._is_in_bulk:
            raise Refusal(reason)

    @contextlib.contextmanager
    def _in_bulk(self, applies: bool) -> Iterator[None]:
        """A module's namespace, as `exec` gets it, leads to every builtin. That refuses none until it is named."""
        before = self._is_in_bulk, self._holders
        if applies:
            self._is_in_bulk, self._holders = True, []
        try:
            yield
        finally:
            self._is_in_bulk, self._holders = before

    def judge(self, function: Any, *arguments: Any) -> None:
        """For a call that was heard of. What the function could reach has been read, but was perhaps spared."""
        owner = owner_of_method(function)
        if id(owner) in self.known:
            self.refuse(why_not_used(function, self._label(owner)))
        for each in function, *arguments:
            self.refuse(self._spared.get(id(each)))

    def _label(self, value: Any) -> str:
        return self.known[id(value)].label

    def note_attribute(self, owner: Any, name: str, label: str | None = None) -> Any:
        """For one of a known object that no code of the program's computes."""
        read = self.read("attribute", self.source(owner), name)
        return self.note(read, getattr(owner, name, MISSING), label or f"{self._label(owner)}.{name}")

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

    def _namespace_of(self, kind: type) -> Mapping[str, Any] | None:
        """None if the class cannot change, or is not the program's."""
        if kind.__flags__ & _IMMUTABLE_TYPE or is_library(kind.__module__):
            return None
        return self._namespaces.setdefault(id(kind), vars(kind))

    def item(self, container: Any, key: Any) -> Any:
        kind, is_known = type(container), id(container) in self.known
        if not is_constant(key):
            return UNKNOWN
        if self.is_mapping(container):
            if not is_known:
                return container.get(key, MISSING)
            return self._entry(container, self.source(container), key, f"{self._label(container)}[{key!r}]")
        if kind not in (list, tuple) or type(key) is not int or not -len(container) <= key < len(container):
            return UNKNOWN
        if is_known and id(container) not in self._escaped:  # otherwise all are noted, as they were before any write
            self.note(
                self.read("item", self.source(container), key), container[key], f"{self._label(container)}[{key}]"
            )
        return container[key]

    def _class_attribute(self, kind: type, name: str, label: str) -> Any:
        for each in kind.__mro__:
            if id(kind) not in self.known or (namespace := self._namespace_of(each)) is None:
                value = vars(each).get(name, MISSING)
            else:
                value = self._entry(namespace, namespace, name, label)
                undo: Any = (delattr, each, name) if value is MISSING else (setattr, each, name, value)
                self._slots.append((functools.partial(vars(each).get, name), functools.partial(*undo)))
            if value is not MISSING:
                return value
        return MISSING

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value, or UNKNOWN if code computes that."""
        if is_a(owner, types.ModuleType):
            self.root(owner, owner.__name__)  # an import within the function may have given it
        kind, is_known = type(owner), id(owner) in self.known
        label = f"{self._label(owner) if is_known else kind.__name__}.{name}"
        if is_a(owner, types.ModuleType) and name in vars(owner):
            self._entry(vars(owner), vars(owner), name, label)
            return vars(owner)[name]
        if is_known:
            self.root(kind, kind.__name__)
        value = self._class_attribute(kind, name, label)
        is_computed = hasattr(type(value), "__get__")
        if name == "__class__":
            return kind
        if name == "__dict__" and is_a(owner, type):
            members = self._namespace_of(owner) if is_known else None
            return vars(owner) if members is None else self.root(members, label, members).value
        if is_known and name == "__dict__" and vars_of(owner) is not None:
            return self.note_attribute(owner, name)
        is_field = is_compiled_field(value) and not is_a(value, types.MemberDescriptorType)
        if is_known and is_field and not is_a(owner, (Tensor, type)):
            with contextlib.suppress(Exception):  # the function will meet that itself
                if is_constant(getattr(owner, name)):
                    return self.note_attribute(owner, name)
        if is_a(value, types.MemberDescriptorType):
            value, is_computed = getattr(owner, name, MISSING), False
            if is_known:
                self.note_attribute(owner, name)
        elif is_a(owner, type):
            if (own := self._class_attribute(owner, name, label)) is not MISSING:
                # A class that is asked for a field of its objects gives the descriptor, and reads nothing.
                is_field = is_a(own, (types.MemberDescriptorType, types.GetSetDescriptorType))
                value, is_computed = own, hasattr(type(own), "__get__") and not is_field
        elif not hasattr(type(value), "__set__") and (namespace := vars_of(owner)) is not None:
            # Nobody hides a method of one tensor, and a function calls many.
            if is_known and (name in namespace or not is_computed or not is_a(owner, Tensor)):
                self._entry(namespace, self.read("attribute", self.source(owner), "__dict__"), name, label)
            if name in namespace:
                value, is_computed = namespace[name], False
        if is_computed or value is MISSING or is_a(in_classes(kind, "__getattribute__"), types.FunctionType):
            if is_computed and (is_known or is_a(owner, type)):
                self.refuse(why_not_asked(owner, name, label))
            self.escape(owner)
            self.escape(value)
            return UNKNOWN
        return value

    def attribute_of_any(self, name: str, is_written: bool = False) -> None:
        """`sys.modules` leads to very many bystanders, so each is asked for a name only once."""
        done = self._asked_of_bystanders.get((name, is_written), 0)
        self._asked_of_bystanders[name, is_written] = len(self._open_objects)
        for owner in [*self._named_objects.values(), *self._open_objects[done:]]:
            namespace = vars_of(owner)
            is_there = name in (namespace or ()) or in_classes(type(owner), name) is not MISSING
            is_there = is_there or (is_a(owner, type) and in_classes(owner, name) is not MISSING)
            if is_there or (is_written and namespace is not None):
                with self._in_bulk(id(owner) in self._bystanders):
                    self.escape(self.attribute(owner, name))

    def all_attributes(self) -> None:
        """For `getattr` of a computed name, and the like."""
        owners, self._read_in_full = self._open_objects[self._read_in_full :], len(self._open_objects)
        for owner in owners:
            with self._in_bulk(id(owner) in self._bystanders):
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
                    self.escape(self.attribute(owner, name))
                elif not name.startswith("__") and not hasattr(type(value), "__get__"):
                    with self._in_bulk(True):
                        self.escape(self.attribute(owner, name))
        if kind is not owner and (not is_library(kind.__module__) or is_a(owner, Tensor)):
            self.escape(self.attribute(owner, "__dict__"))

    def spelt_attributes(self) -> None:
        """Reading one name may let the owner of the next escape."""
        while behind := [name for name, done in self._spelt_names.items() if done < len(self._open_objects)]:
            for name in behind:
                self._spelt_names[name] = len(self._open_objects)
                self.attribute_of_any(name)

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
            self.escape(self.root(vars(module), f"vars({module.__name__})", vars(module)).value)
        else:
            self._search(module.__name__, vars(module))

    def any_attribute(self, owner: Any) -> None:
        """For `getattr` of a name that the watcher cannot work out."""
        if owner is UNKNOWN:
            for each in list(self._named_objects.values()):
                self.any_attribute(each)
        elif is_a(owner, types.ModuleType):
            self._search(owner.__name__, vars(owner))
        else:
            for kind in (owner if is_a(owner, type) else type(owner)).__mro__:
                self._search(kind.__name__, self._namespace_of(kind) or {})

    def any_item(self, container: Any) -> None:
        """For a key that the watcher cannot work out. Other containers refuse what they hold as they escape."""
        if id(container) in self.known and self._is_namespace(container):
            self._search(self._label(container), container)

    def _is_namespace(self, value: Any) -> bool:
        return self.is_mapping(value) and (type(value) is not dict or "__spec__" in value or "__builtins__" in value)

    def _search(self, label: str, namespace: Mapping[str, Any]) -> None:
        """Compiled code may be handed the value that is found, and call it unheard."""
        if is_library(namespace.get("__name__")):
            return
        for name, value in list(namespace.items()):
            function = value.__func__ if is_a(value, staticmethod) else value
            function = function.func if is_a(function, functools.partial) else function
            if not str(name).startswith("__") and (why_not_used(function, name) or id(value) in self._spared):
                self.refuse(why_not_searched(label, name))

    def _all_constants(self, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            if is_constant(value) and not name.startswith("__"):
                self.global_variable(namespace, name)

    def escape(self, value: Any) -> None:
        value = self.originals.get(id(value), value)
        if not self._is_in_bulk and id(value) in self._bystanders:
            self._bystanders.remove(id(value))
            if _is_open(value):
                self._named_objects[id(value)] = value
        if id(value) not in self.known:
            return
        is_new = id(value) not in self._escaped
        reason = why_not_used(value, self._label(value)) if is_new else self._spared.get(id(value))
        self.refuse(reason)
        if reason is not None and self._is_in_bulk:
            self._spared |= dict.fromkeys((*self._holders, id(value)), reason)
        elif is_new:
            self._escaped[id(value)] = value
            if self._is_in_bulk:
                self._bystanders.add(id(value))
            self._holders.append(id(value))
            self._read_inside(value)
            self._holders.pop()

    def _read_inside(self, value: Any) -> None:
        kind, label = type(value), self._label(value)
        if _is_open(value):
            self._open_objects.append(value)
            if not self._is_in_bulk:
                self._named_objects[id(value)] = value
        if is_reflective(value):
            self.met_reflection = True
            self.note_spelling(getattr(value, "__self__", value))
        if value is sys.modules:  # it grows with every import, which changes none of the modules that were in it
            with self._in_bulk(True):
                for name, module in list(value.items()):
                    self.escape(self.root(module, name).value if is_a(module, types.ModuleType) else None)
        elif is_a(value, CONTAINERS):
            with self._in_bulk(self._is_namespace(value)):
                self._read_items(value)
        elif kind is types.FunctionType:
            self._reach(value)
        elif any(value is each for each in QUESTIONS):
            self._note_call(f"{label}()", value)
        elif parts := next((_PARTS[each] for each in kind.__mro__ if each in _PARTS), None):
            is_builtin = is_a(value, types.BuiltinFunctionType)
            if not is_builtin or is_a(value.__self__, type) or owner_of_method(value) is not None:
                for part in parts:
                    self.escape(self.note_attribute(value, part))
        elif is_array(value) or is_a(value, BUFFERS):
            self._read_bytes(value)
        elif is_a(value, VIEWS_OF_DICTS):
            self.escape(self._note_call(label, list, value))
        elif kind.__name__ == "Decimal" or (is_a(value, type) and value.__name__ == "Decimal"):
            self._note_call("the context of decimal", _decimal_settings)
        elif kind.__name__ == "ufunc":  # `frompyfunc` keeps a function in it
            for each in gc.get_referents(value):
                if is_a(each, types.FunctionType):
                    self.escape(self.root(each, label).value)
        elif kind is contextvars.ContextVar:
            self.escape(self._note_call(label, contextvars.ContextVar.get, value, MISSING))
        elif kind is weakref.ref:
            self.escape(self._note_call(label, value))
        elif is_a(value, functools._lru_cache_wrapper):
            self._reach_cached(value)
        elif is_a(value, ScriptModule) and self.source(value) in self._from_arguments:
            self.refuse(f"uses {label}, but no guard can see the state of a ScriptModule")
        if _is_read_unwatched(value) and vars_of(value):
            self.escape(self.attribute(value, "__dict__"))
        self._reach_methods(value if is_a(value, type) else kind)

    def _read_bytes(self, value: Any) -> None:
        label = self._label(value)
        if not is_array(value):
            self._note_call(label, bytes, value)
            return
        self.note_attribute(value, "shape", label)
        self.require(self.read("attribute", self.source(value), "dtype"), "same", value.dtype, label)
        if value.dtype.hasobject:
            self.escape(self._note_call(label, type(value).tolist, value))
        else:
            self._note_call(label, type(value).tobytes, value)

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

    def _read_items(self, container: Any) -> None:
        source, label = self.source(container), self._label(container)
        base: Any = next(each for each in CONTAINERS if is_a(container, each))
        if is_a(container, (dict, types.MappingProxyType)):
            usual = self._resting(container) if type(container) is dict else container
            keys = tuple(usual) if type(usual).__module__ == "collections" else tuple(base.keys(usual))
            self._require_keys(source, keys, label)
            for key in keys:
                self.escape(key if is_constant(key) else self.root(key, label).value)
            items, source = tuple(base.values(usual)), self.read("call", base.values, source)
            labels: Iterable[Any] = base.keys(usual)
        else:
            items = tuple(base.__iter__(container))
            labels = range(len(items))
            if is_a(in_classes(type(container), "__iter__"), types.FunctionType):
                source = self.read("call", tuple, self.read("call", base.__iter__, source))
        if base in (list, dict, set, deque):
            self._slots.append((lambda: container, functools.partial(_refill, container, base, base.copy(container))))
        if all(map(is_constant, items)):
            if items or base is not dict:
                self.require(source, "same_items", items, label)
            return
        for read, key, item in zip(self._reads_of_items(source, len(items), label), labels, items, strict=True):
            self.note(read, item, f"{label}[{key!r}]" if is_constant(key) else label)
        for item in items:
            self.escape(item)

    def _reach(self, function: types.FunctionType) -> None:
        waiting = self.codes[id(function.__code__)]
        if not is_library(function.__globals__.get("__name__")):
            waiting.append(functools.partial(self._read_function, function))
            return
        # It may be a decorator's wrapper, such as that of `no_grad`.
        for place, cell in enumerate(function.__closure__ or ()):
            if callable(value := cell_value(cell)):
                self.escape(self._note_cell(function, place, value))

    def _note_cell(self, function: types.FunctionType, place: int, value: Any) -> Any:
        return self.note(self.read("cell", self.source(function), place), value, function.__code__.co_freevars[place])

    def _read_function(self, function: types.FunctionType) -> None:
        label = function.__name__
        self.require(self.read("attribute", self.source(function), "__code__"), "is", function.__code__, label)
        for part in "__defaults__", "__kwdefaults__":
            if getattr(function, part) is not None:
                self.escape(self.note_attribute(function, part, f"{label}.{part}"))
        for place, cell in enumerate(function.__closure__ or ()):
            if (value := cell_value(cell)) is not MISSING:
                self._note_cell(function, place, value)
                undo = functools.partial(setattr, cell, "cell_contents", value)
                self._slots.append((functools.partial(cell_value, cell), undo))

    def _reach_methods(self, kind: type) -> None:
        """Operators and `super()` call them with no instruction that names them."""
        for each in kind.__mro__:
            if each.__flags__ & _IMMUTABLE_TYPE or is_library(each.__module__):
                continue
            for name, member in vars(each).items():
                function = member.__func__ if is_a(member, (staticmethod, classmethod)) else member
                if is_a(function := function.fget if is_a(function, property) else function, types.FunctionType):
                    self.codes[id(function.__code__)].append(functools.partial(self._read_method, each, name))

    def _read_method(self, kind: type, name: str) -> None:
        self.root(kind, kind.__name__)
        self.escape(self._class_attribute(kind, name, f"{kind.__name__}.{name}"))

    def _reach_cached(self, cached: Any) -> None:
        """What `functools.cache` returns may be an object that the program changes."""
        label = self._label(cached)
        # A call that the cache answers runs nothing, and `_read_hit_entries` sees to it.
        if cached.cache_info().maxsize == 0 or why_not_used(cached.__wrapped__, label) is None:
            self.escape(self.note_attribute(cached, "__wrapped__", label))
        self._slots.append((functools.partial(gc.get_referents, cached), cached.cache_clear))
        self._hits[id(cached)] = cached.cache_info().hits
        for _, result in entries_of(cached)[1]:
            if not is_constant(result):
                self.root(result, f"{label}()")
                if not callable(result) and not is_a(result, CONTAINERS):
                    self.escape(result)

    def _read_hit_entries(self, cached: Any) -> None:
        """For calls whose arguments were not seen. Only a bounded cache shows which entries they found."""
        info, label = cached.cache_info(), f"{self._label(cached)}()"
        if (count := info.hits - self._hits[id(cached)]) > 0:
            table, entries = entries_of(cached)
            for key, result in entries if info.maxsize is None else entries[-count:]:
                self.needs_identities |= not is_constant(tuple(key) if is_a(key, list) else key)
                is_its_value = info.maxsize is None and is_constant(result)
                self.require(self.read("entry", table, key), "same" if is_its_value else "is", table[key], label)
                if is_a(result, CONTAINERS):
                    self.escape(result)

    def first_change(self, arguments: Sequence[Any]) -> str | None:
        """The label of what is no longer as the run found it. It also completes the guards."""
        for key in list(self._hits):
            self._read_hit_entries(self._escaped[key])
        changed = check_of(self.guards)(arguments)
        self._hits = {key: self._escaped[key].cache_info().hits for key in self._hits}
        return changed

    def cached_result(self, cached: Any, arguments: list[Any]) -> Any:
        """For a call that has been made before, so that it runs no code. The program may clear the cache."""
        if id(cached) not in self.known or not all(is_constant(each) or id(each) in self.known for each in arguments):
            return UNKNOWN
        for each in cached, *arguments:
            self.escape(each)
        with contextlib.suppress(Exception):  # the function will meet that itself
            result = self._note_call(f"{self._label(cached)}()", cached, *arguments)
            self._hits[id(cached)] += 2  # this call, and the function's own
            return result
        return UNKNOWN

    def enter(self, code: types.CodeType) -> None:
        waiting = self.codes[id(code)]
        while waiting:
            waiting.pop()()
        for constant in code.co_consts:
            if type(constant) is types.CodeType:
                self.codes.setdefault(id(constant), [])

    def undo_where(self, is_spoilt: Callable[[Any], bool]) -> bool:
        """Give their old values back to the variables and containers whose present ones are spoilt."""
        spoilt = [undo for current, undo in reversed(self._slots) if is_spoilt(current())]
        for undo in spoilt:
            with contextlib.suppress(AttributeError):
                undo()
        return bool(spoilt)


def _decimal_settings() -> tuple[int, str]:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding


def _refill(container: Any, base: Any, items: Any) -> None:
    container.clear()
    (container.extend if base in (list, deque) else container.update)(items)
