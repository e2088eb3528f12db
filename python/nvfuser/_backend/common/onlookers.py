"""Dispatch modes that only look on, under which compiled code runs as it otherwise would."""

from __future__ import annotations

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

# From 2.11 on, torch makes a graph's first call under this mode, which keeps nothing. Importing it imports Dynamo.
_FIRST_CALL_MODE = "_AnalyzeCustomOpInputOutputMode"


class Onlooker(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """It changes no call and keeps no tensor."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True


def may_a_mode_interfere() -> bool:
    """Any other mode may change a torch call, or keep what it takes or gives, as selective checkpointing does."""
    modes = _get_current_dispatch_mode_stack()
    return not all(isinstance(mode, Onlooker) or type(mode).__name__ == _FIRST_CALL_MODE for mode in modes)
