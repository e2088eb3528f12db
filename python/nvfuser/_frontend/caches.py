"""The caches through which equal fusions share their kernels."""

from __future__ import annotations

import atexit
import copy
import os
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from .. import _C
from .._define import serialization
from .._define.fusion import Fusion
from .._messages import counted, logger
from .._runtime.options import sharing_key
from .._support.locks import Lock
from .executor_cache import FusionExecutorCache
from .workspace import Workspace

DEFAULT_CAPACITY = 16384


@dataclass
class _Entry:
    id: int
    fusion: Fusion
    executors: dict[Hashable, FusionExecutorCache] = field(default_factory=dict)


def _with_own_latest_call(shared: FusionExecutorCache) -> FusionExecutorCache:
    """A copy that shares plans and kernels, but whose `get_output_shardings` describes only its own calls."""
    own = copy.copy(shared)
    own._sharded = copy.copy(shared._sharded)
    return own


class LRUCache:
    """Keeps the executors of the `max_fusions` fusions that were last asked for."""

    def __init__(self, max_fusions: int) -> None:
        self._lock = Lock()
        self._entries: OrderedDict[bytes, _Entry] = OrderedDict()
        self._next_id = self._lookups = self._hits = 0
        self._resize(max_fusions)

    def cache_compile(self, fusion: Fusion) -> FusionExecutorCache:
        """The executor that all fusions equal to this one share."""
        if not isinstance(fusion, Fusion):
            raise TypeError(f"cache_compile: expected a Fusion, but got {type(fusion).__name__}")
        return self._executor_for(fusion, _C.Options())

    def num_fusions(self) -> int:
        return len(self._entries)

    def stats(self) -> str:
        """How full the cache is, and how often it was of use."""
        rate = self._hits / self._lookups if self._lookups else 0
        return (
            f"Total Fusions: {self.num_fusions()} of at most {self._capacity}\n"
            f"Cache Lookups: {self._lookups}\nCache Hits: {self._hits}\nHit Rate: {rate:.0%}\n"
        )

    def _executor_for(self, fusion: Fusion, options: _C.Options) -> FusionExecutorCache:
        structure, key = fusion._digest(), sharing_key(options)
        with self._lock:
            self._lookups += 1
            entry = self._entries.get(structure)
            if entry is None:
                executor = FusionExecutorCache(fusion, self._next_id, _settings=options)
                entry = self._insert(structure, _Entry(self._next_id, executor._fusion))
            else:
                self._hits += 1
                self._entries.move_to_end(structure)
                executor = entry.executors.get(key) or FusionExecutorCache(fusion, entry.id, _settings=options)
                executor._executor.forget_lengths()
            if key is not None:
                entry.executors[key] = executor
        return _with_own_latest_call(executor) if executor._has_mesh else executor

    def _insert(self, structure: bytes, entry: _Entry) -> _Entry:
        self._entries[structure] = entry
        self._next_id = max(self._next_id, entry.id + 1)
        self._resize(self._capacity)
        return entry

    def _resize(self, capacity: int) -> None:
        if capacity < 1:
            raise RuntimeError(f"max_fusions must be at least 1, but got {capacity}")
        with self._lock:
            self._capacity = capacity
            while len(self._entries) > capacity:
                self._entries.popitem(last=False)


class FusionCache(LRUCache):
    """The process's cache, in which equal definitions share an id and kernels. `get()` returns it."""

    _instance: ClassVar[FusionCache | None] = None
    _creation_lock = Lock()

    def __init__(self, max_fusions: int) -> None:
        super().__init__(max_fusions)
        self._workspace = Workspace()

    @staticmethod
    def get(
        max_fusions: int | None = None, selected_device: int | None = None, load_from_default_workspace: bool = True
    ) -> FusionCache:
        """Return the cache, resized if `max_fusions` is given. It serves every device.

        The first call loads what `nvfuser.serialize()` saved, unless the flag is off.
        """
        with FusionCache._creation_lock:
            cache = FusionCache._instance
            if cache is None:
                cache = FusionCache._instance = FusionCache(DEFAULT_CAPACITY)
                if load_from_default_workspace:
                    try:
                        cache._fill(cache._workspace.load())
                    except (OSError, RuntimeError) as error:
                        logger.warning("starting with an empty FusionCache: %s", error)
        if max_fusions is not None:
            cache._resize(max_fusions)
        return cache

    @staticmethod
    def reset() -> None:
        """Forget every fusion, and count ids from 0. Definitions that exist still run."""
        cache = FusionCache.get(load_from_default_workspace=False)
        with cache._lock:
            cache._entries.clear()
            cache._next_id = cache._lookups = cache._hits = 0

    def serialize(self, filename: str | os.PathLike[str]) -> None:
        """Save the definitions and their ids as JSON. Their kernels are in the disk cache already.

        If no Python calls rebuild some of them, it saves the others and raises RuntimeError with their ids.
        """
        path = Path(filename).expanduser()
        serialization.replaceable(path)
        self._save(lambda saved: serialization.write(saved, path))

    def deserialize(self, filename: str | os.PathLike[str]) -> None:
        """Load what `serialize` saved into this cache, which must be empty, since the ids come too."""
        path = Path(filename).expanduser()
        fusions = serialization.rebuilt(serialization.read(path), path)
        self._fill(fusions)
        if len(fusions) > self._capacity:
            logger.warning("%s holds %d fusions, but max_fusions keeps only %d", path, len(fusions), self._capacity)

    def _save(self, write: Callable[[list[serialization.Saved]], None]) -> None:
        with self._lock:
            fusions = {entry.id: entry.fusion for entry in self._entries.values()}
        saved, obstacles = serialization.described(fusions)
        write(saved)
        if obstacles:
            reasons = "; ".join(f"id {fusion_id}: {reason}" for fusion_id, reason in obstacles.items())
            raise RuntimeError(f"serialize: saved {len(saved)} of {counted(len(fusions), 'fusion')}, but not {reasons}")

    def _fill(self, fusions: dict[int, Fusion]) -> None:
        with self._lock:
            if self._entries:
                raise RuntimeError("deserialize: the FusionCache holds fusions already; call FusionCache.reset() first")
            for fusion_id, fusion in fusions.items():
                structure = fusion._digest()
                # Two processes, or another version, may have given equal fusions two ids. Both stay valid.
                key = structure + str(fusion_id).encode() if structure in self._entries else structure
                self._insert(key, _Entry(fusion_id, fusion))

    def _fusion_with_id(self, fusion_id: int) -> Fusion:
        with self._lock:
            for entry in self._entries.values():
                if entry.id == fusion_id:
                    return entry.fusion
        raise RuntimeError(f"the FusionCache holds no fusion with id {fusion_id}")


def serialize() -> None:
    """Save the FusionCache in the cache folder, where the next process finds it beside what others saved there."""
    cache = FusionCache.get()
    cache._save(lambda saved: cache._workspace.save(saved, max(cache._capacity, DEFAULT_CAPACITY)))


def _serialize_at_exit() -> None:
    try:
        serialize()
    except (OSError, RuntimeError) as error:
        logger.warning("the FusionCache was not saved in full: %s", error)


def enable_automatic_serialization() -> None:
    """Call `serialize()` when the process exits."""
    atexit.unregister(_serialize_at_exit)
    atexit.register(_serialize_at_exit)


def disable_automatic_serialization() -> None:
    """Undo `enable_automatic_serialization()`."""
    atexit.unregister(_serialize_at_exit)
