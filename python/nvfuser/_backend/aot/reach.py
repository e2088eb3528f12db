"""Which results of a traced function lead to each of its inputs in autograd's graph.

The backward graph does not always show it, since the gradient of `round` and the like is a constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from graphlib import TopologicalSorter
from typing import Any

from torch import Tensor


def _nodes_in_running_order(results: Sequence[Tensor]) -> list[Any]:
    """Their sequence numbers would not do: a view of a written tensor gets a new node after its user has one."""
    found: dict[Any, list[Any]] = {}
    waiting: list[Any] = [getattr(x, "grad_fn", None) for x in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found:
            found[node] = [each for each, _ in node.next_functions if each is not None]
            waiting += found[node]
    return list(TopologicalSorter(found).static_order())[::-1]


def _start(x: Any) -> Any:
    return getattr(x, "grad_fn", None) or id(x)


def _key(node: Any) -> Any:
    """The node that accumulates a leaf's gradient goes by that leaf, since asking a leaf for it would trace an op."""
    return id(node.variable) if hasattr(node, "variable") else node


@dataclass
class Reach:
    result_count: int = 0
    sources: Sequence[int] = ()
    """For each input that needs a gradient, a bit for each result that leads to it."""

    def note(self, grad: Callable[..., Any], results: Sequence[Tensor], inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of `torch.autograd.grad`. The last call of a trace is AOTAutograd's."""
        self.result_count, self.sources = len(results), ()
        if len(results) > 1:
            bits: dict[Any, int] = defaultdict(int)
            for place, x in enumerate(results):
                bits[_start(x)] |= 1 << place
            for node in _nodes_in_running_order(results):
                for following, _ in node.next_functions:
                    bits[_key(following)] |= bits[node]
            self.sources = [bits[_start(x)] for x in inputs]
        return grad(results, inputs, *args, **kwargs)

    def unreached(self, is_absent: Sequence[bool], needs_gradient: Sequence[bool]) -> set[int]:
        """The places of the inputs that only absent gradients lead to."""
        places = [place for place, flag in enumerate(needs_gradient) if flag]
        if all(is_absent):
            return set(places)
        if (self.result_count, len(self.sources)) != (len(is_absent), len(places)):
            return set()
        present = sum(1 << place for place, flag in enumerate(is_absent) if not flag)
        return {place for place, bits in zip(places, self.sources, strict=True) if not bits & present}
