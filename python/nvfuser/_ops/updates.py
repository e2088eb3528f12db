"""For the ops that write to an input of the fusion."""

from __future__ import annotations

from .._C import TensorView
from .._support.active import active_fusion
from .._support.values import identity
from .building import as_type


def input_behind(tensor: TensorView) -> TensorView | None:
    """The input that `tensor` is, or is a cast of."""
    definition = tensor.definition()
    source = definition.inputs()[0] if definition is not None and definition.op_name() == "cast" else tensor
    return source if isinstance(source, TensorView) and source in active_fusion("input_behind").inputs() else None


def latest(target: TensorView) -> TensorView:
    """What an earlier op writes to this input, or else the input. The values of `add_output` do not count."""
    fusion = active_fusion("latest")
    for value, written in fusion.updates():
        if identity(written) == identity(target) and not fusion._is_named(value):
            return value
    return target


def write_back(value: TensorView, target: TensorView) -> None:
    """`value` takes the place of `latest(target)`, so it should be computed from that."""
    fusion, earlier = active_fusion("write_back"), latest(target)
    if earlier is not target:
        fusion._remove_output(earlier)
    fusion.add_update(as_type(value, target.dtype()), target)
