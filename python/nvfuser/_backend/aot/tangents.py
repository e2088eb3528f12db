"""The gradients that a backward graph is given, which torch calls tangents, and what follows if some are absent."""

from __future__ import annotations

import math
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP
from torch.utils._sympy.printers import PythonPrinter

from ..common.tensors import example, inverse, memory_order
from ..passes.zeros import LEAST_REPEATED_BYTES, find_zeros, is_tangent

# These two also take FX's proxies.
_FUNCTIONS = SYMPY_INTERP | {"max": torch.sym_max, "min": torch.sym_min}


@dataclass
class Layout:
    """Of a tangent. It stays with the graph in torch's cache, which drops the examples."""

    sizes: list[str]
    """Outermost first, as Python expressions of the graph's inputs."""
    permutation: list[int]
    dtype: torch.dtype
    device: torch.device

    def evaluate_sizes(self, inputs: Mapping[str, Any]) -> list[Any]:
        return [int(size) if size.isdigit() else eval(size, _FUNCTIONS, inputs) for size in self.sizes]

    def zeros(self, inputs: Mapping[str, Any], may_repeat: bool) -> Tensor:
        sizes = self.evaluate_sizes(inputs)
        repeats = may_repeat and math.prod(sizes) * self.dtype.itemsize >= LEAST_REPEATED_BYTES
        zeros = torch.zeros([] if repeats else sizes, dtype=self.dtype, device=self.device)
        return (zeros.as_strided(sizes, [0] * len(sizes)) if repeats else zeros).permute(self.permutation)


def note_layouts(backward: GraphModule) -> None:
    """The partitioner has made an input of each symbol that a tangent's sizes hold."""
    inputs = backward.graph.find_nodes(op="placeholder")
    names = {str(example(x)): x.name for x in inputs if isinstance(example(x), torch.SymInt)}

    def text(size: int | torch.SymInt) -> str:
        if isinstance(size, int):
            return str(size)
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), PythonPrinter().doprint(size.node.expr))

    layouts = {}
    for node in inputs:
        if is_tangent(node) and isinstance(x := example(node), Tensor):
            order = memory_order(x) or list(range(x.ndim))
            layouts[node.name] = Layout([text(x.shape[axis]) for axis in order], inverse(order), x.dtype, x.device)
    backward.nvfuser_layouts = layouts  # type: ignore[assignment]


def _count_of_parts(kind: Any) -> int:
    """A graph takes a subclass of Tensor as its plain tensors and its other objects, such as a DeviceMesh."""
    return sum(map(_count_of_parts, kind.attrs.values())) if hasattr(kind, "attrs") else 1


def _parts_of_gradient(kind: Any) -> slice:
    start = kind.flat_tensor_start_idx if hasattr(kind, "attrs") else kind.unwrapped_idx
    return slice(start, start + getattr(kind, "arg_count", 1))


class Absence:
    """What follows for the backward graph of one of AOTAutograd's functions when some of its tangents are None."""

    def __init__(self, function: Any, module: GraphModule, is_absent: Sequence[bool]) -> None:
        self.module = module
        self.layouts: dict[str, Layout] = module.nvfuser_layouts  # type: ignore[assignment]
        self.donated: list[str] = module.nvfuser_donated  # type: ignore[assignment]
        self.budget: float = module.nvfuser_budget  # type: ignore[assignment]
        inputs = module.graph.find_nodes(op="placeholder")
        self.names = [node.name for node in inputs]
        places = iter([place for place, node in enumerate(inputs) if is_tangent(node)])
        parts = [[next(places) for _ in range(_count_of_parts(x))] for x in function.metadata.subclass_tangent_meta]
        self.absent_parts = [each for each, flag in zip(parts, is_absent, strict=True) if flag]
        """The places among the graph's inputs of each absent tangent. Torch passes one None for all its parts."""
        self.by_place = {place: flag for each, flag in zip(parts, is_absent, strict=True) for place in each}
        self.zeros = find_zeros(module.graph, self.by_place)

        outputs: Any = module.graph.output_node().args[0]
        subclasses = function.maybe_subclass_metadata
        kinds = subclasses.grad_input_metas if subclasses else ()
        gradients = [outputs[_parts_of_gradient(kind)] for kind in kinds] or [[each] for each in outputs]
        self._dropped = {place for place, each in enumerate(gradients) if not self.zeros.isdisjoint(each)}
        reach: Any = module.nvfuser_reach
        self._dropped |= reach.unreached(is_absent, [each.requires_grad for each in function.metadata.input_info])

    def put_in_zeros(self, inputs: list[Any], may_repeat: Container[int] = ()) -> None:
        """`may_repeat` has the places where the graph takes any strides."""
        for parts in self.absent_parts:
            inputs[parts[0] : parts[0] + 1] = [None] * len(parts)
        named = dict(zip(self.names, inputs, strict=False))
        for place in (place for parts in self.absent_parts for place in parts):
            if layout := self.layouts.get(self.names[place]):
                inputs[place] = layout.zeros(named, place in may_repeat)

    def with_nones(self, gradients: Sequence[Any]) -> tuple[Any, ...]:
        """The function's gradients, without those that only absent tangents lead to."""
        return tuple([None if place in self._dropped else each for place, each in enumerate(gradients)])
