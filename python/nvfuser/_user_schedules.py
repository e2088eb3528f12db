"""What a definition's `schedule` method made of each recent signature of inputs."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable

from ._executor_cache import FusionExecutorCache

_SIGNATURES_KEPT = 1024


class UserSchedules:
    def __init__(self) -> None:
        #: Held while `schedule` runs, since all its runs go through one `sched`.
        self.lock = threading.RLock()
        #: What the latest call ran.
        self.latest: FusionExecutorCache | None = None
        self._runners: dict[Hashable, FusionExecutorCache] = {}

    def find(self, key: Hashable, make: Callable[[], FusionExecutorCache]) -> FusionExecutorCache:
        if (runner := self._runners.get(key)) is not None:
            return runner
        with self.lock:
            if key not in self._runners:
                self._runners[key] = make()
            if len(self._runners) > _SIGNATURES_KEPT:
                del self._runners[next(iter(self._runners))]
            return self._runners[key]
