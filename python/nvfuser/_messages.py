"""All that nvfuser says unasked: log records, and a line of progress on a terminal while compiling or tuning lasts."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import sys
import threading
import time
from dataclasses import dataclass, field

from ._support.locks import Lock

logger = logging.getLogger("nvfuser")

#: The line appears once compiling has gone on for this long, in seconds, with no longer pause.
_PATIENCE = 2.0


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def in_bytes(count: float) -> str:
    power = sum(count >= 999.5 * 1000**each for each in range(4))
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


@dataclass
class _Count:
    """The kernels that all threads have got through, and those that they have in hand."""

    waiting: dict[int, tuple[int, int]] = field(default_factory=dict)
    finished: int = 0

    def update(self, done: int, total: int) -> None:
        self.waiting[threading.get_ident()] = done, total
        if done == total:
            del self.waiting[threading.get_ident()]
            self.finished += total

    def __str__(self) -> str:
        done, total = (self.finished + sum(each) for each in zip(*self.waiting.values(), strict=True))
        return f"{done} of {total}"


class _Progress:
    """One line for all threads. It is erased whenever nothing is in hand, so that other output never lands on it."""

    def __init__(self) -> None:
        self._lock = Lock()
        # Tuning compiles too, so it is shown first.
        self._counts = {"tuned": _Count(), "compiled": _Count()}
        self._began = self._last_heard = -_PATIENCE
        self._line = ""

    def update(self, verb: str, done: int, total: int) -> None:
        with self._lock:
            now = time.monotonic()
            if not any(count.waiting for count in self._counts.values()) and now - self._last_heard > _PATIENCE:
                self._began, self._counts = now, {each: _Count() for each in self._counts}
            self._last_heard = now
            self._counts[verb].update(done, total)
            busy = [f"{each} {count}" for each, count in self._counts.items() if count.waiting]
            if busy and now - self._began >= _PATIENCE:
                self._show(f"nvfuser: {busy[0]} kernels so far, in {now - self._began:.0f} s")
            else:
                self._show("")

    def forget_other_threads(self) -> None:
        for count in self._counts.values():
            count.waiting.clear()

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

#: The core calls these while a thread waits for the compiler, and while it tunes.
show_progress = functools.partial(_progress.update, "compiled")
show_tuning = functools.partial(_progress.update, "tuned")
