"""The ops take the argument names and positions of `nvfuser_direct`. This accepts those of `nvfuser` too."""

from __future__ import annotations

from typing import Any

from .._C import TensorView
from .._define.record import unwrapped
from .._ops.building import require

_RENAMED = {
    "gather": {"arg1": "arg"},
    "take_along_axis": {"arg1": "arg"},
    "triu": {"input": "arg"},
    "sdpfa_bwd": {"log_sumexp": "logsumexp"},
}
_ATTENTION_SCALARS = ("dropout_p", "is_causal", "scale")


def _has_scalar(bias_and_mask: tuple[Any, ...]) -> bool:
    """Thunder 0.2.6 uses the positions of `nvfuser` with `nvfuser_direct`, where bias and mask now stand."""
    return any(each is not None and not isinstance(each, TensorView) for each in unwrapped(bias_and_mask))


def _require_increasing(broadcast_dims: object) -> None:
    """Axes in another order would read as a transpose, which the op never makes."""
    if isinstance(broadcast_dims, list | tuple) and all(type(axis) is int and axis >= 0 for axis in broadcast_dims):
        require(
            list(broadcast_dims) == sorted(broadcast_dims),
            f"broadcast_in_dim: broadcast_dims must increase, but got {list(broadcast_dims)}; permute first",
        )


def respelled(
    op: str, args: tuple[Any, ...], kwargs: dict[str, Any], is_direct: bool
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if op == "broadcast_in_dim" and not is_direct:
        _require_increasing(args[2] if len(args) > 2 else kwargs.get("broadcast_dims"))
    if op in _RENAMED:
        renamed = [(_RENAMED[op].get(name, name), each) for name, each in kwargs.items()]
    elif op == "sdpfa_fwd" and len(args) <= 6 and (not is_direct or _has_scalar(args[3:5])):
        args, renamed = args[:3], [*zip(_ATTENTION_SCALARS, args[3:], strict=False), *kwargs.items()]
    else:
        return args, kwargs
    if len(dict(renamed)) < len(renamed):
        raise TypeError(f"{op}: an argument is given twice")
    return args, dict(renamed)
