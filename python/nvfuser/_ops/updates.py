"""For the ops that write to an input of the fusion."""

from __future__ import annotations

from .._active import active_fusion
from .._C import TensorView
from .building import as_type


def input_behind(tensor: TensorView) -> TensorView | None:
    """The input that `tensor` is, or is a cast of."""
    definition = tensor.definition()
    source = definition.inputs()[0] if definition is not None and definition.op_name() == "cast" else tensor
    return source if isinstance(source, TensorView) and source in active_fusion("input_behind").inputs() else None


def write_back(value: TensorView, target: TensorView) -> None:
    active_fusion("write_back").add_update(as_type(value, target.dtype()), target)
