"""The outputs of a fusion that only view an input, as torch's own views, which a graph knows for aliases."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _C
from .results import EXPANDS, numbers_of

_VIEWS = {"broadcast", "permute", "squeeze", "select", "reshape", "slice", *EXPANDS}


class InputView(NamedTuple):
    source: int
    """The place of the input."""
    steps: list[_C.Expr]

    def take(self, x: Tensor, fusion: _C.Fusion, inputs: Sequence[Any]) -> Tensor:
        numbers = iter(numbers_of(fusion, inputs, [each for step in self.steps for each in step.inputs()[1:]]))
        for step in self.steps:
            x = _viewed(x, step.op_name(), step.attributes(), [next(numbers) for _ in step.inputs()[1:]])
        return x


def _viewed(x: Tensor, name: str, attributes: Sequence[int], numbers: list[Any]) -> Tensor:
    match name:
        case "broadcast":
            return x[tuple([None if is_new else slice(None) for is_new in attributes])]
        case "permute":
            return x.permute(tuple(attributes))
        case "squeeze":  # an axis that was expanded may be longer than 1
            return x[tuple([0 if axis in attributes else slice(None) for axis in range(x.ndim)])]
        case "select":
            return x.select(attributes[0], numbers[0])
        case "reshape":
            return x.reshape(numbers)
        case "slice":
            return x[tuple([slice(*numbers[axis :: x.ndim]) for axis in range(x.ndim)])]
    return x.expand(numbers)


def input_view(fusion: _C.Fusion, output: _C.Val) -> InputView | None:
    """It follows `return_views` in `csrc/graph/strided_views.cpp`."""
    if not isinstance(output, _C.TensorView) or output.has_allocation() or output.dtype() == _C.DataType.Float4_e2m1fn:
        return None
    steps: list[_C.Expr] = []
    value: _C.Val = output
    while (step := value.definition()) is not None and step.op_name() in _VIEWS and step.input(0).is_tensor():
        steps, value = [step, *steps], step.input(0)
    unwritten = {each: place for place, each in enumerate(fusion.inputs())}
    for _, target in fusion.updates():
        unwritten.pop(target, None)
    return InputView(unwritten[value], steps) if steps and value in unwritten else None
