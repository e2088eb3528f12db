"""The fusion that this thread's ops add to."""

from __future__ import annotations

import threading

from .. import _C


class NamingFusion(_C.Fusion):
    """What ops need of a fusion beyond its IR."""

    def _is_named(self, value: _C.Val) -> bool:
        """Whether a call has returned `value` to the program."""
        raise NotImplementedError


class _State(threading.local):
    fusion: NamingFusion | None = None


_state = _State()


class Activation:
    """A class, since each op enters one and a generator costs three times as much."""

    def __init__(self, fusion: NamingFusion) -> None:
        self._fusion = fusion

    def __enter__(self) -> None:
        self._previous, _state.fusion = _state.fusion, self._fusion
        _C.set_active_fusion(self._fusion)

    def __exit__(self, *_: object) -> None:
        _state.fusion = self._previous
        _C.set_active_fusion(self._previous)


def active_fusion(action: str) -> NamingFusion:
    if _state.fusion is None:
        raise RuntimeError(f"{action}: no fusion is active; call it in a FusionDefinition's or a FusionGuard's block")
    return _state.fusion
