"""Bounds a cache that is a plain dict, so that a look-up needs no lock and no Python frame."""

from __future__ import annotations

from typing import TypeVar

from .locks import Lock

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")

_lock = Lock()


def remember(cache: dict[_Key, _Value], key: _Key, value: _Value, most: int) -> _Value:
    """Add an entry, and drop the oldest beyond `most`. Returns the value of whichever thread came first."""
    with _lock:
        value = cache.setdefault(key, value)
        while len(cache) > most:
            del cache[next(iter(cache))]
        return value
