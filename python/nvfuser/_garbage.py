"""Keeps Python's garbage collector out of `import nvfuser`."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collection_paused() -> Iterator[None]:
    """Each collection brings a full one nearer, and with torch loaded that takes three times as long as our import."""
    if not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
        gc.collect(0)  # or else the next allocation starts a collection, which may be the full one
    finally:
        gc.enable()
