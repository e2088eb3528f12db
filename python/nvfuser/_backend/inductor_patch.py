"""A patch to Inductor that is in force, for the whole process, while this backend compiles a graph.

Torch's cache key lists the custom passes of Inductor's backends, and loads them all to do so. We run none of those
passes, and loading them would add a tenth to a small model's start. Torch has no setting that skips it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from torch._inductor import codecache


@contextmanager
def without_inductors_backends() -> Iterator[None]:
    """Call it under Dynamo's lock, so that no compile by Inductor sees the patch."""
    names = vars(codecache)
    original = names.get("init_backend_registration")
    names["init_backend_registration"] = lambda: None
    try:
        yield
    finally:
        names["init_backend_registration"] = original
