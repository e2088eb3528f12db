"""Locks that a forked child finds open, though the threads that held them are gone."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Callable


class Lock:
    """A reentrant lock, for `with`.

    `with` is handed the inner lock's own methods, so that Ctrl-C cannot land between taking it and entering the block.
    """

    def __init__(self) -> None:
        self._inner = threading.RLock()
        _locks.add(self)

    @property
    def __enter__(self) -> Callable[[], object]:
        return self._inner.__enter__

    @property
    def __exit__(self) -> Callable[..., None]:
        return self._inner.__exit__


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


def _replace_abandoned_locks() -> None:
    for lock in _locks:
        if lock._inner.acquire(blocking=False):  # it is open, or the thread that forked holds it
            lock._inner.release()
        else:
            lock._inner = threading.RLock()


os.register_at_fork(after_in_child=_replace_abandoned_locks)
