"""What a definition's `schedule` method made of each recent signature of inputs."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from .._support.bounded import remember
from .._support.locks import Lock
from .executor_cache import FusionExecutorCache

_SIGNATURES_KEPT = 1024


class UserSchedules:
    def __init__(self) -> None:
        #: Held while `schedule` runs, since all its runs go through one `sched`.
        self.lock = Lock()
        #: What the latest call ran.
        self.latest: FusionExecutorCache | None = None
        self._runners: dict[Hashable, FusionExecutorCache] = {}

    def find(self, key: Hashable, make: Callable[[], FusionExecutorCache]) -> FusionExecutorCache:
        if (runner := self._runners.get(key)) is not None:
            return runner
        with self.lock:
            return self._runners.get(key) or remember(self._runners, key, make(), _SIGNATURES_KEPT)
