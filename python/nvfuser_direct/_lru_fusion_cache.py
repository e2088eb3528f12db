"""LruFusionCache: a cache of its own for the definitions that one function makes."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import ParamSpec, Protocol, cast

from nvfuser._frontend.caches import DEFAULT_CAPACITY, LRUCache

from ._definition import FusionDefinition

_Arguments = ParamSpec("_Arguments")


class _Cached(Protocol[_Arguments]):
    def __call__(self, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> FusionDefinition: ...
    def stats(self) -> str: ...
    def num_fusions(self) -> int: ...


class LruFusionCache:
    """Decorates a function that returns a FusionDefinition. The result has the cache's `stats` and `num_fusions`."""

    def __init__(self, max_fusions: int = DEFAULT_CAPACITY) -> None:
        self.cache = LRUCache(max_fusions)

    def __call__(self, define: Callable[_Arguments, FusionDefinition]) -> _Cached[_Arguments]:
        @functools.wraps(define)
        def cached(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> FusionDefinition:
            fd = define(*args, **kwargs)
            if not isinstance(fd, FusionDefinition):
                raise TypeError(f"{define.__name__} must return a FusionDefinition, but returned {type(fd).__name__}")
            fd._define()
            fd.fec = self.cache._executor_for(fd.fusion, fd._options)
            return fd

        vars(cached).update(stats=self.cache.stats, num_fusions=self.cache.num_fusions)
        return cast(_Cached[_Arguments], cached)
