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
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.jit import ScriptModule
from torch.nn import Module

from .caches import entries_of
from .guards import CONTAINERS, IMMUTABLE_TYPE, MISSING, check_of, is_constant
from .lookups import cell_value, in_classes, is_a, is_array, is_compiled_field, is_reflective, vars_of
from .opaque import (
    BUFFERS,
    QUESTIONS,
    VIEWS_OF_DICTS,
    Refusal,
    is_library,
    owner_of_method,
    why_not_asked,
    why_not_used,
)
from .places import Contents, Places

UNKNOWN: Any = object()

_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
}


def _is_open(value: Any) -> bool:
    return not is_a(value, (*CONTAINERS, types.FunctionType, *_PARTS))


def _is_read_unwatched(value: Any) -> bool:
    """Libraries' Python reads the attributes of NumPy's polynomials, and of modules such as a parametrization."""
    kind = type(value)
    if is_a(value, Module):
        return any(is_library(each.__module__) and issubclass(each, Module) for each in kind.__mro__)
    return str(kind.__module__).startswith("numpy") and not is_a(value, type)


class Reads(Places):
    def __init__(self, at_rest: Contents, is_first_run: bool) -> None:
        super().__init__(at_rest)
        self.met_reflection = False
        """Set when a function like `getattr` escapes, for the frame that let it escape."""
        self.spellers: list[Any] = []
        """The strings and objects, not yet looked into, that may name attributes for compiled code to read."""
        self.needs_calls = False
        """Whether the function could reach something that is refused only if its call is heard."""
        self._is_first_run = is_first_run
        self._is_in_bulk = False
        self.bystanders: set[int] = set()
        """The ids of the objects that escaped only in bulk."""
        self.spared: dict[int, str] = {}
        """By the id of each that was reached in bulk, why it or something that it holds may not be used."""
        self._holders: list[int] = []
        """The ids of those through which the present object was reached in bulk."""
        self.open_objects: list[Any] = []
        """Those that escaped, and whose attributes are the program's."""
        self.named_objects: dict[int, Any] = {}
        """By their ids, those of them that are no bystanders."""
        self._hits: dict[int, int] = {}
        """By the id of each cache that escaped, the count of its hits that guards account for."""
        self.codes: dict[int, list[Callable[[], None]]] = defaultdict(list)
        """By the id of each code object that the function may run, what to note if it does."""
        self._escaped: dict[int, Any] = {}

    def refuse(self, reason: str | None) -> None:
        """The first run may do anything to fill a cache, since the guards come from a later one."""
        self.needs_calls |= reason is not None
        if reason is not None and not self._is_first_run and not self._is_in_bulk:
            raise Refusal(reason)

    @contextlib.contextmanager
    def in_bulk(self, applies: bool) -> Iterator[None]:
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
            self.refuse(why_not_used(function, self.label(owner)))
        for each in function, *arguments:
            self.refuse(self.spared.get(id(each)))

    def item(self, container: Any, key: Any) -> Any:
        kind, is_known = type(container), id(container) in self.known
        if not is_constant(key):
            return UNKNOWN
        if self.is_mapping(container):
            if not is_known:
                return container.get(key, MISSING)
            return self._entry(container, self.source(container), key, f"{self.label(container)}[{key!r}]")
        if kind not in (list, tuple) or type(key) is not int or not -len(container) <= key < len(container):
            return UNKNOWN
        if is_known and id(container) not in self._escaped:  # otherwise all are noted, as they were before any write
            self.note(self.read("item", self.source(container), key), container[key], f"{self.label(container)}[{key}]")
        return container[key]

    def attribute(self, owner: Any, name: str) -> Any:
        """Its value, or UNKNOWN if code computes that."""
        if is_a(owner, types.ModuleType):
            self.root(owner, owner.__name__)  # an import within the function may have given it
        kind, is_known = type(owner), id(owner) in self.known
        label = f"{self.label(owner) if is_known else kind.__name__}.{name}"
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
            members = self.namespace_of(owner) if is_known else None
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

    def escape(self, value: Any) -> None:
        value = self.originals.get(id(value), value)
        if not self._is_in_bulk and id(value) in self.bystanders:
            self.bystanders.remove(id(value))
            if _is_open(value):
                self.named_objects[id(value)] = value
        if id(value) not in self.known:
            return
        is_new = id(value) not in self._escaped
        reason = why_not_used(value, self.label(value)) if is_new else self.spared.get(id(value))
        self.refuse(reason)
        if reason is not None and self._is_in_bulk:
            self.spared |= dict.fromkeys((*self._holders, id(value)), reason)
        elif is_new:
            self._escaped[id(value)] = value
            if self._is_in_bulk:
                self.bystanders.add(id(value))
            self._holders.append(id(value))
            self._read_inside(value)
            self._holders.pop()

    def _read_inside(self, value: Any) -> None:
        kind, label = type(value), self.label(value)
        if _is_open(value):
            self.open_objects.append(value)
            if not self._is_in_bulk:
                self.named_objects[id(value)] = value
        if is_reflective(value):
            self.met_reflection = True
            self.spellers.append(getattr(value, "__self__", value))
        if value is sys.modules:  # it grows with every import, which changes none of the modules that were in it
            with self.in_bulk(True):
                for name, module in list(value.items()):
                    self.escape(self.root(module, name).value if is_a(module, types.ModuleType) else None)
        elif is_a(value, CONTAINERS):
            with self.in_bulk(self.is_namespace(value)):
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
        label = self.label(value)
        if not is_array(value):
            self._note_call(label, bytes, value)
            return
        self.note_attribute(value, "shape", label)
        self.require(self.read("attribute", self.source(value), "dtype"), "same", value.dtype, label)
        if value.dtype.hasobject:
            self.escape(self._note_call(label, type(value).tolist, value))
        else:
            self._note_call(label, type(value).tobytes, value)

    def _read_items(self, container: Any) -> None:
        source, label = self.source(container), self.label(container)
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
        # A module's loader may lead to the whole state of whatever imported it, such as a test runner.
        loader = container.get("__loader__") if self.is_namespace(container) else None
        for item in items:
            self.escape(None if item is loader else item)

    def _reach(self, function: types.FunctionType) -> None:
        waiting = self.codes[id(function.__code__)]
        if not is_library(function.__globals__.get("__name__")):
            waiting.append(functools.partial(self._read_function, function))
            return
        # It may be a decorator's wrapper, such as that of `no_grad`.
        for place, cell in enumerate(function.__closure__ or ()):
            if callable(value := cell_value(cell)):
                self.escape(self._note_cell(function, place, value))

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
            if each.__flags__ & IMMUTABLE_TYPE or is_library(each.__module__):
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
        label = self.label(cached)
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
        info, label = cached.cache_info(), f"{self.label(cached)}()"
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
            result = self._note_call(f"{self.label(cached)}()", cached, *arguments)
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


def _decimal_settings() -> tuple[int, str]:
    context = sys.modules["decimal"].getcontext()
    return context.prec, context.rounding


def _refill(container: Any, base: Any, items: Any) -> None:
    container.clear()
    (container.extend if base in (list, deque) else container.update)(items)
