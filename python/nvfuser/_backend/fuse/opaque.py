"""What no guard can follow, because only compiled code reads it.

The watcher sees no instruction of compiled code. So a compiled function or class is trusted only if its results are
known to depend on its arguments alone. An object of a compiled class is trusted only if it cannot change, or if `reads`
can look inside it. Each `why_` function returns the reason for a refusal, or None.
"""

from __future__ import annotations

import array
import builtins
import contextvars
import datetime
import functools
import gc
import importlib.machinery
import io
import os
import random
import re
import sys
import threading
import time
import types
import weakref
from typing import Any

import torch

from .guards import CONTAINERS


class Refusal(BaseException):
    """What the function does that a trace would lose. Its `except Exception` must not hide that."""


# Their state is not the program's. That of torch is in `settings`, but for that of its modules and optimisers.
_LIBRARIES = {"torch", "numpy", "nvfuser", "logging", "warnings", "_py_warnings", "importlib", "typing", "abc", "re"}
_LIBRARIES |= {"_frozen_importlib", "_frozen_importlib_external", "inspect", "linecache", "traceback"}
_LIBRARIES |= {"loguru", "structlog", "rich", "tqdm", "sympy"}
_PROGRAMS_OWN = "torch.nn.modules.", "torch.optim.", "torch.amp.grad_scaler", "nvfuser._backend.fuse.modules"

# Compiled modules of the standard library, without their leading underscores. The objects of the first never change.
_IMMUTABLE_MODULES = {"operator", "re", "sre", "json", "struct", "datetime", "zoneinfo", "abc", "typing", "types"}
_PURE_MODULES = _IMMUTABLE_MODULES | {"builtins", "math", "cmath", "decimal", "statistics", "random", "itertools"}
_PURE_MODULES |= {"functools", "collections", "heapq", "bisect", "array", "weakref", "contextvars", "warnings"}
_PURE_MODULES |= {"string", "codecs", "unicodedata", "binascii", "zlib", "ast"}
_PURE_MODULES |= {"hashlib", "blake2", "md5", "sha1", "sha2", "sha256", "sha3", "sha512"}
_LOCKS = type(threading.Lock()), type(threading.RLock())
_PURE = os.fspath, gc.collect, time.sleep, io.StringIO, io.BytesIO, threading.Lock, *_LOCKS
# Some Pythons lack some of these.
_PURE_BY_NAME = {("sys", name) for name in ("intern", "exc_info", "exception", "audit", "getsizeof", "_getframe")}
_PURE_BY_NAME |= {("sys", name) for name in ("_getframemodulename", "getfilesystemencoding", "getdefaultencoding")}
_PURE_BY_NAME |= {("posix", name) for name in ("_path_normpath", "_path_splitroot_ex")}
#: A guard can ask these again, since they take no arguments and change nothing.
QUESTIONS = os.getpid, os.getcwd, os.cpu_count, threading.get_ident, sys.getrecursionlimit, gc.isenabled

VIEWS_OF_DICTS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
BUFFERS = bytearray, array.array, memoryview
_TRANSPARENT = (
    *(*CONTAINERS, *VIEWS_OF_DICTS, *BUFFERS, int, float, complex, str, bytes, slice, type, BaseException, property),
    *(types.ModuleType, types.FunctionType, types.MethodType, types.CodeType, types.SimpleNamespace, threading.local),
    *(types.GenericAlias, types.UnionType, types.MemberDescriptorType, types.GetSetDescriptorType, staticmethod),
    *(classmethod, functools.partial, functools._lru_cache_wrapper, contextvars.ContextVar, weakref.ref),
)
_METHODS = types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType
_BOUND = types.BuiltinMethodType, types.MethodWrapperType, types.MethodType
# A builtin or an operator reads an object through these, with no instruction that names them.
_OPERATORS = {"__call__", "__len__", "__iter__", "__next__", "__getitem__", "__contains__", "__bool__", "__int__"}
_OPERATORS |= {"__float__", "__index__", "__add__", "__mul__", "__eq__", "__lt__"}
_WRITING = {"write", "writelines", "flush", "isatty", "fileno"}
_LOCKING = {"acquire", "release", "__enter__", "__exit__"}

READS_A_CLOCK = "reads a clock; pass the time instead"
_OPENS_A_FILE = "opens a file each time it runs, which a trace would not repeat; do that outside"
DRAWS_ENTROPY = "draws random bytes; pass them instead, or give the generator a seed"
_REMEDY = "do that outside and pass the result, or keep it with functools.cache"
_CLOCKS = re.compile(r"(time|perf_counter|monotonic|process_time|thread_time|clock_gettime)(_ns)?")
_GENERATOR_STATE = {"seed", "seed_all", "initial_seed", "get_rng_state", "set_rng_state", "fork_rng"}
_READ_FILES = {("torch", "load"), ("io", "open")}
_READ_FILES |= {("numpy", name) for name in ("load", "loadtxt", "genfromtxt", "fromfile", "fromregex", "memmap")}
# The exceptions in the modules that are trusted.
_READ_STATE = {("builtins", "input"), ("decimal", "getcontext"), ("decimal", "localcontext")}
_READ_STATE |= {("contextvars", "copy_context"), ("numpy", "geterr"), ("numpy", "get_printoptions")}
_READ_STATE |= {("torch", f"{peak}memory_{what}") for peak in ("", "max_") for what in ("allocated", "reserved")}
_READ_STATE |= {("torch", name) for name in ("mem_get_info", "memory_stats")}


def is_library(module: Any) -> bool:
    return isinstance(module, str) and module.partition(".")[0] in _LIBRARIES and not module.startswith(_PROGRAMS_OWN)


def is_programs_module(module: types.ModuleType) -> bool:
    """Whether it is neither an extension nor a part of the standard library."""
    is_extension = str(vars(module).get("__file__")).endswith(tuple(importlib.machinery.EXTENSION_SUFFIXES))
    return not is_extension and module.__name__.partition(".")[0] not in sys.stdlib_module_names


def _is_builtin(value: Any) -> bool:
    return issubclass(type(value), types.BuiltinFunctionType)


def _package(module: Any) -> str:
    return str(module).partition(".")[0].removeprefix("_")


def _class_of_member(member: Any) -> Any:
    """The class for which a method or a constructor was compiled."""
    if type(member) in _METHODS:
        return member.__objclass__
    return member.__self__ if _is_builtin(member) and issubclass(type(member.__self__), type) else None


def compiled_base(kind: type) -> type | None:
    """The first of its classes, other than `object`, that has a compiled constructor or method of its own."""
    return next((each for each in kind.__mro__[:-1] if each in map(_class_of_member, vars(each).values())), None)


def _module_of_class(kind: type) -> str:
    """A class that names no module claims to be a builtin, as those of PyO3 do."""
    is_heap_type = kind.__flags__ & 1 << 9
    is_impostor = kind.__module__ == "builtins" and is_heap_type and vars(builtins).get(kind.__name__) is not kind
    return "" if is_impostor else str(kind.__module__)


def _is_function(value: Any) -> bool:
    kind = type(value)
    return _is_builtin(value) or kind in _METHODS or kind.__name__.endswith("function_or_method")


def _module_of_function(function: Any) -> str:
    owner: Any = function.__objclass__ if type(function) in _METHODS else getattr(function, "__self__", None)
    return _module_of_class(owner) if issubclass(type(owner), type) else str(function.__module__)


def _is_trusted(value: Any, module: str) -> bool:
    if is_library(module) or _package(module) in _PURE_MODULES or (module, value.__name__) in _PURE_BY_NAME:
        return True
    return any(value is each for each in (*_PURE, *QUESTIONS))


def _is_generator(kind: type) -> bool:
    numpy: Any = sys.modules.get("numpy.random")
    of_numpy = (numpy.RandomState, numpy.Generator, numpy.BitGenerator, numpy.SeedSequence) if numpy else ()
    return issubclass(kind, (random.Random, torch.Generator, *of_numpy))


def _is_stream(kind: type) -> bool:
    return any("write" in vars(each) for each in kind.__mro__)


def _hides_state(kind: type) -> bool:
    base = None if issubclass(kind, _TRANSPARENT) else compiled_base(kind)
    if base is None or _is_generator(kind):
        return base is not None
    if any(is_library(each.__module__) and compiled_base(each) for each in kind.__mro__):
        return False
    is_immutable = _package(base.__module__) in _IMMUTABLE_MODULES or base.__name__ == "Decimal"
    return not is_immutable and not any("__entries" in vars(each) for each in kind.__mro__)  # an enum of pybind11


def owner_of_method(value: Any) -> Any:
    """The object that it is bound to. A builtin function of pybind11 is bound to its own description."""
    owner = value.__self__ if issubclass(type(value), _BOUND) else None
    is_part = type(owner).__name__ == "PyCapsule" or "function_record" in type(owner).__name__
    return None if is_part or issubclass(type(owner), (type, types.ModuleType)) else owner


def why_it_varies(value: Any, label: str | None) -> str | None:
    """For what is refused even while the function fills a cache. Only an object older than the call has a label."""
    if type(value) in (types.FunctionType, types.BuiltinFunctionType):
        name, module = value.__name__, value.__module__
        if module == "time" and _CLOCKS.fullmatch(name):
            return READS_A_CLOCK
        if value is os.urandom:
            return DRAWS_ENTROPY
        if module in ("torch.random", "torch.cuda.random") and name in _GENERATOR_STATE:
            return f"calls {name}, which would act only while it is traced; do that outside"
    if label is None:
        return None
    kind = type(value if (owner := owner_of_method(value)) is None else owner)
    if issubclass(kind, torch.Generator):
        return "draws from a Generator, or seeds one; only draws from the device's default one can be traced"
    if _is_generator(kind):
        return f"draws from {label}, which would give one value for good; pass the number, or use torch.rand"
    if hasattr(kind, "__next__") and not issubclass(kind, (io.IOBase, *weakref.ProxyTypes)) and not _is_stream(kind):
        return f"uses the iterator {label}, which would advance only while it is traced; pass the value"
    return None


def _why_not_called(value: Any, module: str, is_compiled: bool) -> str | None:
    name = _package(module), value.__name__
    if name in _READ_FILES:
        return _OPENS_A_FILE
    if name in _READ_STATE or (is_compiled and not _is_trusted(value, module)):
        whole = f"{module}.{value.__name__}".lstrip("._")
        return f"calls {whole}, which may read state that no guard can see; {_REMEDY}"
    return None


def why_not_used(value: Any, label: str | None) -> str | None:
    """For a value that may be called, or be handed to compiled code."""
    kind = type(value)
    if (owner := owner_of_method(value)) is not None:
        is_compiled = kind is not types.MethodType or type(value.__func__) is not types.FunctionType
        name = getattr(value, "__name__", "")
        return why_not_asked(owner, name, label) if label is not None and is_compiled else None
    if _is_builtin(value) and issubclass(type(value.__self__), type):
        return why_not_asked(value.__self__, value.__name__, value.__self__.__name__)
    if kind is types.FunctionType:
        return _why_not_called(value, str(value.__module__), is_compiled=False)
    if _is_function(value):
        return _why_not_called(value, _module_of_function(value), is_compiled=True)
    if label is None or not _hides_state(kind) or _is_stream(kind):
        return None
    if any(name in vars(each) for each in kind.__mro__[:-1] for name in _OPERATORS):
        return why_it_varies(value, label) or _unseen(f"uses {label}", kind)
    return None


def why_not_made(kind: type) -> str | None:
    """For a class that is called."""
    base = compiled_base(kind)
    if base is None or is_library(kind.__module__):
        return _why_not_called(kind, kind.__module__, is_compiled=False)
    is_plain = issubclass(kind, _TRANSPARENT) or any(is_library(each.__module__) for each in kind.__mro__)
    return None if is_plain else _why_not_called(kind, _module_of_class(base), not _is_trusted(base, ""))


def why_not_asked(owner: Any, name: str, label: str) -> str | None:
    """For a method of a class or of an object that is older than the call, or an attribute that code computes."""
    kind = type(owner)
    if name in vars(object):
        return None
    if issubclass(kind, type):
        if issubclass(owner, datetime.date) and name in ("now", "utcnow", "today"):
            return READS_A_CLOCK
        return why_not_made(owner) and _unseen(f"uses {owner.__name__}.{name}", owner)
    if not _hides_state(kind) or name in (_LOCKING if kind in _LOCKS else _WRITING if _is_stream(kind) else ()):
        return None
    return why_it_varies(owner, label) or _unseen(
        f"uses {label}" if label.endswith(name) else f"uses {label}.{name}", kind
    )


def why_not_searched(namespace: str, member: str) -> str:
    return (
        f"looks up a computed name in {namespace}, whose {member} may read state that no guard can see; "
        "put the name in a variable first"
    )


def _unseen(action: str, kind: type) -> str:
    return f"{action}, but no guard can see the state of a {kind.__name__}, which compiled code keeps; {_REMEDY}"
