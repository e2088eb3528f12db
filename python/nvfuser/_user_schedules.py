"""What a definition's `schedule` method made of each recent signature of inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from ._bounded import remember
from ._executor_cache import FusionExecutorCache
from ._locks import new_lock

_SIGNATURES_KEPT = 1024


class UserSchedules:
    def __init__(self) -> None:
        #: Held while `schedule` runs, since all its runs go through one `sched`.
        self.lock = new_lock()
        #: What the latest call ran.
        self.latest: FusionExecutorCache | None = None
        self._runners: dict[Hashable, FusionExecutorCache] = {}

    def find(self, key: Hashable, make: Callable[[], FusionExecutorCache]) -> FusionExecutorCache:
        if (runner := self._runners.get(key)) is not None:
            return runner
        with self.lock:
            return self._runners.get(key) or remember(self._runners, key, make(), _SIGNATURES_KEPT)
