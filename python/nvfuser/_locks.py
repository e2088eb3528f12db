"""Locks that a forked child finds open, though the threads that held them are gone."""

from __future__ import annotations

import os
import threading
import weakref
from typing import Any

_locks: weakref.WeakSet[Any] = weakref.WeakSet()


def reopened_after_forks(lock: threading.RLock) -> threading.RLock:
    _locks.add(lock)
    return lock


def new_lock() -> threading.RLock:
    return reopened_after_forks(threading.RLock())


def _open_abandoned_locks() -> None:
    for lock in _locks:
        if not lock._is_owned():
            lock._at_fork_reinit()


os.register_at_fork(after_in_child=_open_abandoned_locks)
