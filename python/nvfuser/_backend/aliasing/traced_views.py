"""Keeping from AOTAutograd the aliases among the arguments and results of a function under `fuse`.

It mishandles a tensor that is given twice, and what `shared_inputs` and `returned_views` describe.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch._C import _functionalization
from torch._functorch._aot_autograd.functional_utils import has_data_mutation
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_map_only

from ..common.tensors import storage_id
from .returned_views import LOSES_HISTORY
from .shared_inputs import Merger, Outcome, groups_to_merge

_Run = Callable[[list[Tensor]], Sequence[Tensor]]


def steps_to(x: Any) -> list[Any]:
    """The views by which functionalization makes a traced tensor from the first in its storage."""
    return list(_functionalization.get_view_meta_sequence(x.elem))


class _StartAgain(Exception):
    """Ends a trace that has shown some arguments to need a base or an alias in their place."""


@dataclass
class View:
    source: int
    """A place among the arguments, followed by the graph's results."""
    steps: list[Any] = field(default_factory=list)
    is_detached: bool = False
    records: bool | None = None
    """Whether autograd saw it taken, if it needs a gradient."""

    def take(self, sources: Sequence[Tensor]) -> Tensor:
        x = sources[self.source]
        x = x.detach() if self.is_detached else x
        if not self.steps:
            return x
        with nullcontext() if self.records is None else torch.set_grad_enabled(self.records):
            return _functionalization.apply_view_meta_sequence(x, self.steps)


def _has_own_history(base: Tensor, x: Tensor) -> bool:
    """Whether the gradient of an alias takes another way than through plain views to `base`."""
    node: Any = x.grad_fn
    if x is base or node is None:
        return False
    if x._base is not base:
        return True
    while node is not None and node is not base.grad_fn:
        if isinstance(node, BackwardCFunction) or type(node).__name__ == "CppFunction":
            return True
        node = node.next_functions[0][0] if node.next_functions else None
    return False


def is_taken_from(base: Tensor, x: Tensor) -> bool:
    """Whether an alias was taken from `base` in its present shape, and not before that changed in place."""
    before, steps = steps_to(base), steps_to(x)
    return len(steps) >= len(before) and all(a is b for a, b in zip(before, steps, strict=False))


def view_of(base: Tensor, x: Tensor, source: int) -> View | None:
    """`x` as a view of `base`, or None if it cannot be made again from what `base` is when the graph ends."""
    if x is base:
        return View(source)
    if not is_taken_from(base, x) or (x.requires_grad and (x._base is not base or not base.requires_grad)):
        return None
    if _has_own_history(base, x):
        return None
    steps = steps_to(x)[len(steps_to(base)) :]
    records = x.grad_fn is not None if x.requires_grad else None
    return View(source, steps, not x.requires_grad and (base.requires_grad or not steps), records)


def _can_replay(steps: list[Any]) -> bool:
    return not any(type(step).__name__.startswith("resize") for step in steps)


def _itself(x: Tensor) -> Tensor:
    return x


def _hidden(x: Tensor) -> Any:
    """The same memory, in a tensor that AOTAutograd does not know for an alias, and so does not make again."""
    return torch.ops.aten._unsafe_view.default(x, x.shape)


class ViewsApart:
    """A function of tensors as the part that is traced, and the views that are taken of its results."""

    def __init__(self, function: Callable[..., list[Tensor]], arguments: Sequence[Tensor]) -> None:
        self._function = function
        places = {id(x): place for place, x in reversed(list(enumerate(arguments)))}
        self._distinct = sorted(places.values())
        self._spread = [self._distinct.index(places[id(x)]) for x in arguments]
        self._merger: Merger | None = None
        self._reshaped: list[View] = []
        """The arguments that are written and change shape in place. Torch would move them to the start of storage."""
        self._first_arguments: list[Tensor] = []
        self._views: list[View] | None = None
        self._kept: list[tuple[int, Callable[[Tensor], Any]]] = []
        """For each result of the graph, a result of the function and how to get from that to it."""
        self.arity = 0, 0
        self.leaves_views_of_arguments = False

    def traced(self, *given: Tensor) -> list[Any]:
        distinct = self._merger.spread(given) if self._merger else list(given)
        for view in self._reshaped:
            distinct[view.source] = torch.ops.aten.alias.default(distinct[view.source])
        results = self._function(*[distinct[place] for place in self._spread])
        if self._views is None:  # only in the first run has each argument a storage of its own
            self._views = self._plan(distinct, results)
            written = {place for place, x in enumerate(distinct) if has_data_mutation(x)}
            reshaped = {place: steps for place, x in enumerate(distinct) if (steps := steps_to(x))}
            self._reshaped = [
                View(at, steps, True) for at, steps in reshaped.items() if at in written and _can_replay(steps)
            ]
            if (groups := groups_to_merge(self._first_arguments, written)) or self._reshaped:
                kept = [results[place] for place, _ in self._kept]
                raise _StartAgain(groups, Outcome(distinct, written, reshaped, kept))
        self.arity = len(given), len(self._kept)
        return [take(results[place]) for place, take in self._kept]

    def first_call(self, run: _Run, arguments: list[Tensor]) -> Sequence[Tensor]:
        """`run` compiles `traced` and calls it. Only tracing shows which arguments are written."""
        self._first_arguments = distinct = [arguments[place] for place in self._distinct]
        try:
            return self._call(run, arguments)
        except _StartAgain as found:
            groups, outcome = found.args
        finally:
            self._first_arguments = []
        self._merger = Merger(distinct, groups, outcome)
        return self._call(run, arguments)

    def with_numbers(self, value_of: Callable[[torch.SymInt], int]) -> ViewsApart:
        """A copy for real tensors, whose views have numbers where the trace had symbols."""

        def settled(step: Any) -> Any:
            if not step.has_symbolic_inputs:
                return step
            return type(step)((False, *tree_map_only(torch.SymInt, value_of, step.as_tuple()[1:])))

        views = copy.copy(self)
        views._views = [replace(view, steps=[*map(settled, view.steps)]) for view in self._views or ()]
        return views

    def around(self, run: _Run) -> _Run:
        """The function, given what was compiled of `traced`."""
        count = len(self._spread)
        is_plain = self._views == [View(count + place) for place in range(len(self._kept))]
        return run if is_plain and len(self._distinct) == count and not self._merger else partial(self._call, run)

    def _call(self, run: _Run, arguments: list[Tensor]) -> list[Tensor]:
        distinct = [arguments[place] for place in self._distinct]
        distinct += run(self._merger.gather(distinct) if self._merger else distinct.copy())
        for view in self._reshaped:
            x = view.take(distinct)
            distinct[view.source].as_strided_(x.shape, x.stride(), x.storage_offset())
        return [view.take(distinct) for view in self._views or ()]

    def _plan(self, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> list[View]:
        sharing = defaultdict(list)
        for place, x in enumerate(results):
            if x.layout == torch.strided:
                sharing[storage_id(x)].append(place)
        bases: dict[int, tuple[Tensor, int]] = {storage_id(x): (x, place) for place, x in enumerate(arguments)}
        views = []
        for place, x in enumerate(results):
            storage = storage_id(x) if x.layout == torch.strided else 0
            recorded = [each for each in sharing[storage] if results[each].requires_grad]
            if storage not in bases and recorded and any(results[each] is not x for each in sharing[storage]):
                first = results[recorded[0]]
                base = first if first._base is None or not first._base.requires_grad else first._base
                bases[storage] = base, len(arguments) + len(self._kept)
                self._kept.append((recorded[0], _itself if base is first else attrgetter("_base")))
            view = view_of(bases[storage][0], x, bases[storage][1]) if storage in bases else None
            if view is None:
                view = View(len(arguments) + len(self._kept))
                is_fork = storage in bases and _has_own_history(bases[storage][0], x)
                if is_fork and bases[storage][1] < len(arguments) and has_data_mutation(x):
                    raise RuntimeError(LOSES_HISTORY)
                self._kept.append((place, _hidden if is_fork else _itself))
                self.leaves_views_of_arguments |= storage in bases
            views.append(view)
        return views
