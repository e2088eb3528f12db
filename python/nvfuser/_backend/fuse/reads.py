"""What a function under `fuse` reads of the objects that are older than its call.

Where `bytecode` can tell which attribute or item is read, only that one is noted. An object that goes where it cannot
follow, such as into a builtin, *escapes*: all items of a container count as read, and so does any attribute of it that
the function goes on to take from an object of unknown origin. No look-up here runs the user's code.
"""

from __future__ import annotations

import array
import contextlib
import contextvars
import functools
import gc
import operator
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from torch import Tensor
from torch.fx import _symbolic_trace

from .guards import CONTAINERS, MISSING, GuardWriter, Read, is_constant

UNKNOWN: Any = object()

#: By its id, a dict and a copy of it.
Contents: TypeAlias = dict[int, tuple[dict[Any, Any], dict[Any, Any]]]

# Their state is not the program's. That of torch is in `settings`, but for that of its modules and optimisers.
_LIBRARIES = {"torch", "numpy", "nvfuser", "logging", "warnings", "_py_warnings", "importlib", "typing", "abc", "re"}
_LIBRARIES |= {"_frozen_importlib", "_frozen_importlib_external", "inspect", "linecache", "traceback"}
_LIBRARIES |= {"loguru", "structlog", "rich", "tqdm"}
_PROGRAMS_OWN = "torch.nn.modules.", "torch.optim.", "torch.amp.grad_scaler"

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


def is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES and not module.startswith(_PROGRAMS_OWN)


def _is(value: Any, kinds: Any) -> bool:
    """`isinstance` would ask the object for its `__class__`."""
    return issubclass(type(value), kinds)


def _vars(value: Any) -> Mapping[str, Any] | None:
    try:
        return vars(value)  # type: ignore[no-any-return]
    except TypeError:
        return None


def _in_classes(kind: type, name: str) -> Any:
    return next((vars(each)[name] for each in kind.__mro__ if name in vars(each)), MISSING)


def _is_wrapper_of_fx(value: Any) -> bool:
    is_of_fx = type(value) is types.FunctionType and value.__globals__ is vars(_symbolic_trace)
    return is_of_fx and hasattr(value, "__wrapped__")


def _cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


class Reads(GuardWriter):
    def __init__(self, at_rest: Contents) -> None:
        """What a run puts in place only for a while is its own doing, so the check expects what is there `at_rest`."""
        super().__init__()
        self._at_rest = at_rest
        self._dicts: dict[int, dict[Any, Any]] = {}
        self.codes: dict[int, list[Callable[[], None]]] = defaultdict(list)
        """By the id of each code object that the function may run, what to note if it does."""
        self._escaped: dict[int, Any] = {}
        self._namespaces: dict[int, Mapping[str, Any]] = {}
        self._slots: list[tuple[Callable[[], Any], Callable[[], None]]] = []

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
        if not _is(mapping, dict):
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
        if _is_wrapper_of_fx(value):
            # What `torch.fx.wrap` names is in a wrapper only while FX traces. A builtin is missing otherwise.
            own = vars(value)["__wrapped__"]
            self.require(self.read("call", operator.contains, (own, value, MISSING), read), "is", True, label)
            return self.root(own, label).value
        if _is(mapping, dict):
            undo: Any = (mapping.pop, key, None) if value is MISSING else (mapping.__setitem__, key, value)
            self._slots.append((lambda: dict.get(mapping, key), functools.partial(*undo)))
        return self.note(read, value, label)

    def global_variable(self, namespace: dict[str, Any], name: str) -> Any:
        return self._entry(namespace, namespace, name, name)

    def item(self, container: Any, key: Any) -> Any:
        kind, is_known = type(container), id(container) in self.known
        if not is_constant(key):
            return UNKNOWN
        if kind is dict:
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
            if each.__flags__ & _IMMUTABLE_TYPE or is_library(each.__module__) or id(kind) not in self.known:
                value = vars(each).get(name, MISSING)
            else:
                namespace = self._namespaces.setdefault(id(each), vars(each))
                value = self._entry(namespace, namespace, name, label)
                undo: Any = (delattr, each, name) if value is MISSING else (setattr, each, name, value)
                self._slots.append((functools.partial(vars(each).get, name), functools.partial(*undo)))
            if value is not MISSING:
                return value
        return MISSING

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value, or UNKNOWN if code computes that."""
        if _is(owner, types.ModuleType):
            self.root(owner, owner.__name__)  # an import within the function may have given it
        kind, is_known = type(owner), id(owner) in self.known
        label = f"{self._label(owner) if is_known else kind.__name__}.{name}"
        if _is(owner, types.ModuleType) and name in vars(owner):
            self._entry(vars(owner), vars(owner), name, label)
            return vars(owner)[name]
        if is_known:
            self.root(kind, kind.__name__)
        value = self._class_attribute(kind, name, label)
        is_computed = hasattr(type(value), "__get__")
        if name == "__class__":
            return kind
        if is_known and name == "__dict__" and not _is(owner, type) and _vars(owner) is not None:
            return self.note_attribute(owner, name)
        if is_known and _is(value, types.GetSetDescriptorType) and not _is(owner, (Tensor, type)):
            with contextlib.suppress(Exception):  # the function will meet that itself
                if is_constant(getattr(owner, name)):
                    self.note_attribute(owner, name)
        if _is(value, types.MemberDescriptorType):
            value, is_computed = getattr(owner, name, MISSING), False
            if is_known:
                self.note_attribute(owner, name)
        elif _is(owner, type):
            if (own := self._class_attribute(owner, name, label)) is not MISSING:
                value, is_computed = own, hasattr(type(own), "__get__")
        elif not hasattr(type(value), "__set__") and (namespace := _vars(owner)) is not None:
            # Nobody hides a method of one tensor, and a function calls many.
            if is_known and (name in namespace or not is_computed or not _is(owner, Tensor)):
                self._entry(namespace, self.read("attribute", self.source(owner), "__dict__"), name, label)
            if name in namespace:
                value, is_computed = namespace[name], False
        if is_computed or value is MISSING or _is(_in_classes(kind, "__getattribute__"), types.FunctionType):
            self.escape(owner)
            self.escape(value)
            return UNKNOWN
        return value

    def _open_objects(self) -> list[Any]:
        """The objects that escaped, and whose attributes are the program's."""
        return [each for each in self._escaped.values() if not _is(each, (*CONTAINERS, types.FunctionType, *_PARTS))]

    def attribute_of_any(self, name: str, is_written: bool = False) -> None:
        for owner in self._open_objects():
            namespace = _vars(owner)
            is_there = name in (namespace or ()) or _in_classes(type(owner), name) is not MISSING
            is_there = is_there or (_is(owner, type) and _in_classes(owner, name) is not MISSING)
            if is_there or (is_written and namespace is not None):
                self.escape(self.attribute(owner, name))

    def all_attributes(self) -> None:
        """For `getattr` of a computed name, and the like."""
        for owner in self._open_objects():
            if _is(owner, types.ModuleType):
                if not is_library(owner.__name__):
                    self.all_constants(vars(owner))
                continue
            kind = owner if _is(owner, type) else type(owner)
            classes = (each for each in kind.__mro__ if not is_library(each.__module__))
            for each in classes:
                for name, value in list(vars(each).items()):
                    if not name.startswith("__") and (is_constant(value) or _is(value, types.MemberDescriptorType)):
                        self.escape(self.attribute(owner, name))
            if kind is not owner and (not is_library(kind.__module__) or _is(owner, Tensor)):
                self.escape(self.attribute(owner, "__dict__"))

    def all_constants(self, namespace: dict[str, Any]) -> None:
        for name, value in list(namespace.items()):
            if is_constant(value) and not name.startswith("__"):
                self.global_variable(namespace, name)

    def escape(self, value: Any) -> None:
        if id(value) not in self.known or id(value) in self._escaped:
            return
        self._escaped[id(value)] = value
        kind, label = type(value), self._label(value)
        if _is(value, CONTAINERS):
            self._read_items(value)
        elif kind is types.FunctionType:
            self._reach(value)
        elif kind in _PARTS:
            if not _is(getattr(value, "__self__", None), types.ModuleType):
                for part in _PARTS[kind]:
                    self.escape(self.note_attribute(value, part))
        elif kind.__name__ == "ndarray" or kind in (bytearray, array.array):
            self._read_bytes(value)
        elif kind is contextvars.ContextVar:
            self.escape(self._note_call(label, contextvars.ContextVar.get, value, MISSING))
        elif kind is weakref.ref:
            self.escape(self._note_call(label, value))
        elif _is(value, functools._lru_cache_wrapper):
            self._reach_cached(value)
        self._reach_methods(value if _is(value, type) else kind)

    def _read_bytes(self, value: Any) -> None:
        label = self._label(value)
        if type(value).__name__ != "ndarray":
            self._note_call(label, bytes, value)
        else:
            self._note_call(label, type(value).tobytes, value)
            self.note_attribute(value, "shape", label)
            self.require(self.read("attribute", self.source(value), "dtype"), "same", value.dtype, label)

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
        base: Any = next(each for each in CONTAINERS if _is(container, each))
        if _is(container, (dict, types.MappingProxyType)):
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
            if callable(value := _cell_value(cell)):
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
            if (value := _cell_value(cell)) is not MISSING:
                self._note_cell(function, place, value)
                undo = functools.partial(setattr, cell, "cell_contents", value)
                self._slots.append((functools.partial(_cell_value, cell), undo))

    def _reach_methods(self, kind: type) -> None:
        """Operators and `super()` call them with no instruction that names them."""
        for each in kind.__mro__:
            if each.__flags__ & _IMMUTABLE_TYPE or is_library(each.__module__):
                continue
            for name, member in vars(each).items():
                function = member.__func__ if _is(member, (staticmethod, classmethod)) else member
                if _is(function := function.fget if _is(function, property) else function, types.FunctionType):
                    self.codes[id(function.__code__)].append(functools.partial(self._read_method, each, name))

    def _read_method(self, kind: type, name: str) -> None:
        self.root(kind, kind.__name__)
        self.escape(self._class_attribute(kind, name, f"{kind.__name__}.{name}"))

    def _reach_cached(self, cached: Any) -> None:
        """What `functools.cache` returns may be an object that the program changes."""
        label = self._label(cached)
        self.escape(self.note_attribute(cached, "__wrapped__", label))
        self._slots.append((functools.partial(gc.get_referents, cached), cached.cache_clear))
        for held in gc.get_referents(cached):
            for value in held.values() if type(held) is dict else [held]:
                if not is_constant(value) and not callable(value) and not _is(value, CONTAINERS):
                    self.escape(self.root(value, f"{label}()").value)

    def cached_result(self, cached: Any, arguments: list[Any]) -> Any:
        """For a call that has been made before, so that it runs no code. The program may clear the cache."""
        if id(cached) not in self.known or not all(is_constant(each) or id(each) in self.known for each in arguments):
            return UNKNOWN
        for each in cached, *arguments:
            self.escape(each)
        with contextlib.suppress(Exception):  # the function will meet that itself
            return self._note_call(f"{self._label(cached)}()", cached, *arguments)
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


def _refill(container: Any, base: Any, items: Any) -> None:
    container.clear()
    (container.extend if base in (list, deque) else container.update)(items)
