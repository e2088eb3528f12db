"""The fusion that this thread's ops add to."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import _C


class _State(threading.local):
    fusion: _C.Fusion | None = None


_state = _State()


@contextmanager
def activated(fusion: _C.Fusion) -> Iterator[None]:
    previous, _state.fusion = _state.fusion, fusion
    _C.set_active_fusion(fusion)
    try:
        yield
    finally:
        _state.fusion = previous
        _C.set_active_fusion(previous)


def active_fusion(action: str) -> _C.Fusion:
    if _state.fusion is None:
        raise RuntimeError(f"{action}: no fusion is active; call it in a FusionDefinition's or a FusionGuard's block")
    return _state.fusion
