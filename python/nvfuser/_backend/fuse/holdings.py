"""The tensors that a call's objects hold, such as parameters and buffers, which become inputs of its trace.

A trace knows the paths to them, and each call fetches what is there by then. So it keeps none of them alive.
"""

from __future__ import annotations

import contextlib
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .guards import MISSING, Read, fetch_of
from .lookups import is_a, vars_of
from .objects import has_attributes

_Step: TypeAlias = tuple[Literal["argument", "attribute", "entry", "item"], Any]
Path: TypeAlias = tuple[_Step, ...]

# A longer collection is data, and searching it would slow each trace.
_MOST_ITEMS = 4096
_UNSPOKEN = {"__dict__", "_modules", "_parameters", "_buffers"}


class Holding:
    """Some paths, with what `csrc/python/shortcuts.cpp` needs for calls whose tensors they lead to."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self.paths = tuple(paths)
        self.shortcuts: dict[bytes, Any] = {}
        reads: dict[Path, Read] = {}

        def read(path: Path) -> Read:
            if path not in reads:
                kind, key = path[-1]
                reads[path] = Read(kind, (key,) if kind == "argument" else (read(path[:-1]), key))
            return reads[path]

        self.fetch = fetch_of([read(path) for path in paths])
        """It takes the leaves of the arguments, and returns None if a path is broken."""


def _parts(value: Any) -> Iterator[tuple[_Step, Any]]:
    kind = type(value)
    if is_a(value, dict) and dict.__len__(value) <= _MOST_ITEMS:
        yield from ((("entry", key), each) for key, each in list(dict.items(value)) if type(key) in (str, int))
    elif (kind in (list, tuple) or (is_a(value, tuple) and hasattr(kind, "_fields"))) and len(value) <= _MOST_ITEMS:
        yield from ((("item", place), each) for place, each in enumerate(list(value)))
    if has_attributes(kind):
        if (namespace := vars_of(value)) is not None:
            yield ("attribute", "__dict__"), namespace
        members = (item for each in kind.__mro__ if "__slots__" in vars(each) for item in vars(each).items())
        for name, member in members:
            if type(member) is types.MemberDescriptorType:
                with contextlib.suppress(AttributeError):
                    yield ("attribute", name), member.__get__(value)


def _can_be_input(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout == torch.strided and not value.is_nested


def held_tensors(leaves: Sequence[Any]) -> dict[Path, Tensor]:
    """Each place that has a tensor, by the shortest path to it."""
    waiting: deque[tuple[Path, Any]] = deque(
        ((("argument", place),), leaf) for place, leaf in enumerate(leaves) if has_attributes(type(leaf))
    )
    found, seen = {}, {}
    while waiting:
        path, value = waiting.popleft()
        if _can_be_input(value):
            found[path] = value
        elif is_a(value, tuple) or id(value) not in seen:  # a tuple is replaced, so that is done wherever it is
            seen[id(value)] = value
            waiting += (((*path, step), each) for step, each in _parts(value))
    return found


def _name_of(path: Path) -> str:
    return ".".join(str(key) for _, key in path[1:] if key not in _UNSPOKEN)


def _get(owner: Any, step: _Step) -> Any:
    kind, key = step
    if kind == "entry":
        return dict.get(owner, key, MISSING)
    if kind == "attribute":
        return getattr(owner, key, MISSING)
    return owner[key] if key < len(owner) else MISSING


def _set(owner: Any, step: _Step, value: Any) -> None:
    kind, key = step
    if kind == "attribute":
        object.__setattr__(owner, key, value)
    elif kind == "entry" and key in dict.keys(owner):
        dict.__setitem__(owner, key, value)
    elif kind == "entry" or key < len(owner):
        owner[key] = value


class _Swap(NamedTuple):
    path: Path
    owner: Any
    own: Any
    lent: Any


class Loan:
    """Within its `with` block, which may be entered again, the objects hold examples in place of their tensors."""

    def __init__(self, leaves: Sequence[Any], examples: dict[Path, Tensor]) -> None:
        self.replaced: str | None = None
        """The name of a place in which something else was found at the end of a block."""
        self._swaps: list[_Swap] = []
        try:
            for path, example in examples.items():
                self._lend(leaves, path, example)
        finally:
            self.__exit__()

    def _lend(self, leaves: Sequence[Any], path: Path, value: Any) -> None:
        owner: Any = leaves
        for step in path[:-1]:
            owner = _get(owner, step)
        if is_a(owner, tuple) and path[-1][0] == "item":
            items = list(owner)
            items[path[-1][1]] = value
            self._lend(leaves, path[:-1], tuple.__new__(type(owner), items))
        else:
            self._swaps.append(_Swap(path, owner, _get(owner, path[-1]), value))
            _set(owner, path[-1], value)

    def __enter__(self) -> None:
        for path, owner, _, lent in self._swaps:
            _set(owner, path[-1], lent)

    def __exit__(self, *_: object) -> None:
        for path, owner, own, lent in reversed(self._swaps):
            if _get(owner, path[-1]) is not lent:
                self.replaced = self.replaced or _name_of(path)
            _set(owner, path[-1], own)
