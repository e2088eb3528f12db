"""What a cache of `functools` holds, which only the garbage collector shows."""

from __future__ import annotations

import gc
from typing import Any


def entries_of(cached: Any) -> tuple[dict[Any, Any], list[tuple[Any, Any]]]:
    """The cache's dict, and its keys and results. In a bounded cache, those that were used last come last."""
    held = gc.get_referents(cached)
    size, bound = cached.cache_info().currsize, cached.cache_info().maxsize
    # The entries of a bounded cache come first, then its own parts, among which its `__dict__` is the last.
    table = [each for each in held if type(each) is dict and each is not vars(cached)][-1:]
    if not table or not size:
        return {}, []
    if bound is None:
        return table[0], list(table[0].items())
    keys = {id(key) for key in table[0]}
    rest, entries = iter(held), []
    for each in rest:
        if id(each) in keys:
            keys.remove(id(each))
            entries.append((each, next(rest)))
    return table[0], entries
