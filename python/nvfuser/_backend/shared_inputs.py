"""Giving a graph one base in place of inputs that overlap, if it writes any, so that each sees the others' updates.

AOTAutograd would do so too. But it overlooks windows of one matrix that overlap in a corner, misjudges the size of the
base in inference mode, and confuses its notes on the results.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch.fx import GraphModule, Proxy

from .dynamo_graphs import copy_of, example_value, is_plain, reshaped_tensors, written_storages
from .memory import span
from .tensors import storage_id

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


def _base(tensors: Sequence[Tensor]) -> Tensor:
    """A tensor that holds all their elements, and through which their gradients flow."""
    recorded = [x for x in tensors if x.requires_grad]
    base = _own_base((recorded or tensors)[0])
    (start, stop), end = span(base), max(span(x)[1] for x in tensors)
    is_filled = stop - start == base.nbytes and start <= min(span(x)[0] for x in tensors) and end <= stop
    holds_all = base.dtype == tensors[0].dtype and (is_filled or all(_own_base(x) is base for x in tensors))
    if not recorded:
        is_usable = holds_all and is_filled and not base.requires_grad
        return base if is_usable else tensors[0].detach().as_strided((end // tensors[0].itemsize,), (1,), 0)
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


class Merger:
    """Turns the inputs into those that stand apart, followed by the bases of the others, and back."""

    def __init__(self, inputs: Sequence[Any], groups: Sequence[list[int]] = ()) -> None:
        self.groups = groups
        self.merged: dict[int, tuple[int, bool, Any]] = {}
        """For each such input: its group, whether autograd knows it as a view of the base, and where it lies."""
        for number, group in enumerate(self.groups):
            base = _base([inputs[place] for place in group])
            for place in group:
                x = inputs[place]
                if x.dtype != inputs[group[0]].dtype or x.is_conj() or x.is_neg():
                    _refuse("read it as different types")
                self.merged[place] = number, _own_base(x) is base, (tuple(x.shape), x.stride(), x.storage_offset())
        self.apart = [place for place in range(len(inputs)) if place not in self.merged]

    def require_faithful(self, traced: Sequence[Any], is_reshaped: Callable[[Tensor], bool]) -> None:
        """Given the inputs as the program leaves them. Only their elements and the base's history get out."""
        for place, (_, is_attached, _) in self.merged.items():
            if is_reshaped(traced[place]):
                _refuse("change their sizes or strides in place")
            if traced[place].requires_grad and not is_attached:
                _refuse("come to need gradients but are not views of one tensor")

    def gather(self, inputs: Sequence[Any]) -> list[Any]:
        bases = [_base([inputs[place] for place in group]) for group in self.groups]
        return [*(inputs[place] for place in self.apart), *bases]

    def spread(self, gathered: Sequence[Any]) -> list[Any]:
        inputs = dict(zip(self.apart, gathered, strict=False))
        for place, (number, is_attached, geometry) in self.merged.items():
            # Functionalization can write through as_strided only if that is the first view taken.
            view = gathered[len(self.apart) + number].as_strided(*geometry)
            inputs[place] = view if is_attached else view.detach()
        return [inputs[place] for place in range(len(inputs))]


def compile_merged(module: GraphModule, inputs: Sequence[Any], *, compiler: Callable[..., _Run]) -> _Run:
    """Compile a graph of Dynamo, with bases in place of those of its inputs that need one."""
    graph = module.graph
    nodes = graph.find_nodes(op="placeholder")
    examples, written = list(map(example_value, nodes)), written_storages(graph)
    storages = [storage_id(x) if is_plain(x) else None for x in examples]
    groups = groups_to_merge(inputs, {place for place, storage in enumerate(storages) if storage in written})
    if not groups:
        return compiler(module, inputs)
    merger, reshaped = Merger(inputs, groups), set(map(id, reshaped_tensors(graph)))
    merger.require_faithful(examples, lambda x: id(x) in reshaped)
    for x in (examples[place] for place in merger.merged):
        for number in (*x.shape, *x.stride(), x.storage_offset()):
            int(number)  # adds a guard, if it might vary

    module = copy_of(module)
    graph, nodes = module.graph, module.graph.find_nodes(op="placeholder")
    with graph.inserting_before(nodes[-1].next):
        bases = [graph.placeholder(f"shared_base_{number}") for number in range(len(merger.groups))]
        views = merger.spread([*(nodes[place] for place in merger.apart), *map(Proxy, bases)])
    for base in bases:
        base._dynamo_source = None  # type: ignore[attr-defined]
    for place in merger.merged:
        nodes[place].replace_all_uses_with(views[place].node)
        graph.erase_node(nodes[place])
    module.recompile()

    gathered, fake_mode = merger.gather(inputs), TracingContext.get().fake_mode
    assert fake_mode is not None
    gathered[-len(bases) :] = [fake_mode.from_tensor(x, static_shapes=True) for x in gathered[-len(bases) :]]
    run = compiler(module, gathered)
    return lambda *given: run(*merger.gather(given))
