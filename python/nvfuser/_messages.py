"""All that nvfuser says unasked: log records, and a line of progress on a terminal while a long compile lasts."""

from __future__ import annotations

import contextlib
import logging
import os
import sys
import threading
import time

from ._support.locks import Lock

logger = logging.getLogger("nvfuser")

#: The line appears once compiling has gone on for this long, in seconds, with no longer pause.
_PATIENCE = 2.0


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


class _Progress:
    """One line for all threads. It is erased whenever nothing compiles, so that other output never lands on it."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._waiting: dict[int, tuple[int, int]] = {}
        self._finished = 0
        self._began = self._last_heard = -_PATIENCE
        self._line = ""

    def update(self, done: int, total: int) -> None:
        with self._lock:
            now = time.monotonic()
            if not self._waiting and now - self._last_heard > _PATIENCE:
                self._began, self._finished = now, 0
            self._last_heard = now
            self._waiting[threading.get_ident()] = done, total
            if done == total:
                del self._waiting[threading.get_ident()]
                self._finished += total
            if self._waiting and now - self._began >= _PATIENCE:
                done, total = (self._finished + sum(each) for each in zip(*self._waiting.values(), strict=True))
                self._show(f"nvfuser: compiled {done} of {total} kernels so far, in {now - self._began:.0f} s")
            else:
                self._show("")

    def forget_other_threads(self) -> None:
        self._waiting.clear()

    def _show(self, line: str) -> None:
        if line == self._line:
            return
        self._line = line
        # There may be no stderr, or a closed or broken one.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            if sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
                print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)


_progress = _Progress()
os.register_at_fork(after_in_child=_progress.forget_other_threads)

#: The core calls this while a thread waits for the compiler.
show_progress = _progress.update
