"""The fusion that this thread's ops add to."""

from __future__ import annotations

import threading

from .. import _C


class _State(threading.local):
    fusion: _C.Fusion | None = None


_state = _State()


class Activation:
    """Makes a fusion active in a `with` block. Each op enters one, and a generator would cost three times as much."""

    def __init__(self, fusion: _C.Fusion) -> None:
        self._fusion = fusion

    def __enter__(self) -> None:
        self._previous, _state.fusion = _state.fusion, self._fusion
        _C.set_active_fusion(self._fusion)

    def __exit__(self, *_: object) -> None:
        _state.fusion = self._previous
        _C.set_active_fusion(self._previous)


def active_fusion(action: str) -> _C.Fusion:
    if _state.fusion is None:
        raise RuntimeError(f"{action}: no fusion is active; call it in a FusionDefinition's or a FusionGuard's block")
    return _state.fusion
