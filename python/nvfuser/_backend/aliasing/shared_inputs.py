"""Giving a graph one base in place of inputs that overlap, if it writes any, so that each sees the others' updates.

AOTAutograd would do so too. But it overlooks slices of one matrix that overlap in a corner, misjudges the size of the
base in inference mode, and confuses its notes on the results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule, Proxy

from ..common.dynamo_graphs import copy_of, example_value, is_plain, reshaped_tensors, written_storages
from ..common.memory import span
from ..common.tensors import storage_id

_Run = Callable[..., Any]


def _refuse(problem: str) -> NoReturn:
    raise RuntimeError(f"nvfuser: inputs that share memory, of which one is written, {problem}; pass a clone of one")


def _are_side_by_side(first: Tensor, second: Tensor) -> bool:
    """Whether they are different columns of one matrix."""
    if first.ndim != 2 or first.stride() != second.stride() or first.stride(1) != 1 or first.dtype != second.dtype:
        return False
    pitch = first.stride(0)
    distance = int(second.storage_offset() - first.storage_offset())
    return pitch > 0 and first.shape[1] <= distance % pitch <= pitch - second.shape[1]


def _may_overlap(tensors: Sequence[Tensor]) -> bool:
    unfinished: list[Tensor] = []
    for x in sorted((each for each in tensors if each.numel()), key=span):
        unfinished = [each for each in unfinished if span(each)[1] > span(x)[0]]
        if not all(_are_side_by_side(each, x) for each in unfinished):
            return True
        unfinished.append(x)
    return False


def _own_base(x: Tensor) -> Tensor:
    return x if x._base is None else x._base


def _detached_base(tensors: Sequence[Tensor]) -> Tensor:
    end = max(span(x)[1] for x in tensors)
    return tensors[0].detach().as_strided((end // tensors[0].itemsize,), (1,), 0)


def _recorded_base(tensors: Sequence[Tensor]) -> Tensor:
    """A tensor that holds all their elements, and through which their gradients flow."""
    recorded = [x for x in tensors if x.requires_grad]
    base = _own_base((recorded or tensors)[0])
    start, stop = span(base)
    is_filled = stop - start == base.nbytes and all(start <= first and end <= stop for first, end in map(span, tensors))
    holds_all = base.dtype == tensors[0].dtype and (is_filled or all(_own_base(x) is base for x in tensors))
    if not recorded:
        return base if holds_all and is_filled and not start and not base.requires_grad else _detached_base(tensors)
    if not holds_all or not base.requires_grad or any(_own_base(x) is not base for x in recorded):
        _refuse("need gradients but are not views of one tensor that does")
    return base


def groups_to_merge(inputs: Sequence[Any], written: Collection[int]) -> list[list[int]]:
    """The places of the inputs in each storage that is written, if some of them overlap."""
    sharing = defaultdict(list)
    for place, x in enumerate(inputs):
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and not x.is_nested:
            sharing[storage_id(x)].append(place)
    shared = (group for group in sharing.values() if len(group) > 1 and any(each in written for each in group))
    return [group for group in shared if _may_overlap([inputs[place] for place in group])]


@dataclass
class Outcome:
    """The example inputs and results, after the program has run with inputs that do not overlap."""

    inputs: Sequence[Any]
    written: Collection[int]
    reshaped: Collection[int]
    results: Sequence[Any]

    def has_gradients(self, inputs: Sequence[Any]) -> bool:
        """Whether a result or a written input needs a gradient.

        Leaves do not count, since one that needs a gradient can be written only behind autograd's back.
        """
        written = (self.inputs[at] for at in self.written if not (inputs[at].requires_grad and inputs[at].is_leaf))
        return any(getattr(x, "requires_grad", False) for x in (*written, *self.results))


class Merger:
    """Turns the inputs into those that stand apart, followed by the bases of the others, and back."""

    def __init__(self, inputs: Sequence[Any], groups: Sequence[list[int]], outcome: Outcome) -> None:
        self._groups = groups
        self._base = _recorded_base if outcome.has_gradients(inputs) else _detached_base
        self.merged: dict[int, tuple[int, bool, Any]] = {}
        """For each such input: its group, whether autograd knows it as a view of the base, and where it lies."""
        for number, group in enumerate(groups):
            tensors = [inputs[place] for place in group]
            if any(x.dtype != tensors[0].dtype or x.is_conj() or x.is_neg() for x in tensors):
                _refuse("read it as different types")
            base = self._base(tensors)
            for place, x in zip(group, tensors, strict=True):
                # Only its elements and the history of its base get out of the graph.
                is_attached = _own_base(x) is base
                if place in outcome.reshaped:
                    _refuse("change their sizes or strides in place")
                if outcome.inputs[place].requires_grad and not x.requires_grad and not is_attached:
                    _refuse("come to need gradients but are not views of one tensor")
                self.merged[place] = number, is_attached, (tuple(x.shape), x.stride(), x.storage_offset())
        self.apart = [place for place in range(len(inputs)) if place not in self.merged]

    def gather(self, inputs: Sequence[Any]) -> list[Any]:
        bases = [self._base([inputs[place] for place in group]) for group in self._groups]
        return [*(inputs[place] for place in self.apart), *bases]

    def spread(self, gathered: Sequence[Any]) -> list[Any]:
        inputs = dict(zip(self.apart, gathered, strict=False))
        for place, (number, is_attached, geometry) in self.merged.items():
            # Functionalization can write through as_strided only if that is the first view taken.
            view = gathered[len(self.apart) + number].as_strided(*geometry)
            inputs[place] = view if is_attached else view.detach()
        return [inputs[place] for place in range(len(inputs))]


def _run_gathered(merger: Merger, run: _Run, /, *given: Any) -> Any:
    return run(*merger.gather(given))


def compile_merged(module: GraphModule, inputs: Sequence[Any], *, compiler: Callable[..., _Run]) -> _Run:
    """Compile a graph of Dynamo, with bases in place of those of its inputs that need one."""
    graph = module.graph
    nodes = graph.find_nodes(op="placeholder")
    examples, storages = list(map(example_value, nodes)), written_storages(graph)
    written = {place for place, x in enumerate(examples) if is_plain(x) and storage_id(x) in storages}
    groups = groups_to_merge(inputs, written)
    if not groups:
        return compiler(module, inputs)
    changed = set(map(id, reshaped_tensors(graph)))
    reshaped = [place for place, x in enumerate(examples) if id(x) in changed]
    results = list(map(example_value, graph.output_node().all_input_nodes))
    merger = Merger(inputs, groups, Outcome(examples, written, reshaped, results))
    for x in (examples[place] for place in merger.merged):
        for number in (*x.shape, *x.stride(), x.storage_offset()):
            int(number)  # adds a guard, if it might vary

    module = copy_of(module)
    graph, nodes = module.graph, module.graph.find_nodes(op="placeholder")
    with graph.inserting_before(nodes[-1].next):
        bases = [graph.placeholder(f"shared_base_{number}") for number in range(len(groups))]
        views = merger.spread([*(nodes[place] for place in merger.apart), *map(Proxy, bases)])
    for base in bases:
        base._dynamo_source = None
    for place in merger.merged:
        nodes[place].replace_all_uses_with(views[place].node)
        graph.erase_node(nodes[place])
    module.recompile()

    gathered, fake_mode = merger.gather(inputs), TracingContext.get().fake_mode
    assert fake_mode is not None
    gathered[-len(bases) :] = [fake_mode.from_tensor(x, static_shapes=True) for x in gathered[-len(bases) :]]
    return partial(_run_gathered, merger, compiler(module, gathered))
