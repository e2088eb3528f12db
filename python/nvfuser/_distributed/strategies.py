"""Chooses, for each op and each dimension of the mesh, how its work is divided.

Going forward, an op keeps its operands where they are if it can, and otherwise moves the fewest bytes. That settles the
outputs. Going back, each op is chosen again now that its users are known: a sum that is wanted in shards is scattered
as it is reduced, and a mask is made only where it is used.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from .. import _library
from .._support.op_tables import REDUCTIONS
from .graph import Graph, Op, Value
from .layouts import Grid, Layout, Partial, Placement, Shard, chunks
from .rules import rule_for


@dataclass(frozen=True)
class Split:
    """The axes with this label are sharded. If their sizes differ, each is `pieces` units long."""

    label: Hashable
    pieces: int


Strategy: TypeAlias = Split | Partial | None


class Choice:
    """An op, with its strategy on each dimension."""

    def __init__(self, op: Op, dims: int) -> None:
        self.op = op
        self.rule = rule_for(op)
        self.strategies: list[Strategy] = [None] * dims
        #: The most pieces into which all the axes of a label can be cut.
        self.pieces: dict[Hashable, int] = defaultdict(int)
        for (is_result, position), labels in self.rule.labels.items():
            for label, size in zip(labels, self.values(is_result)[position].shape, strict=True):
                self.pieces[label] = math.gcd(self.pieces[label], size)
        self.pieces.pop(None, None)

    def values(self, is_result: bool) -> list[Value]:
        return self.op.results if is_result else self.op.operands

    def placements(self, is_result: bool, dim: int, strategy: Strategy) -> list[Placement]:
        if self.op.pinned is not None:
            return [self.op.pinned[dim]]
        return [self._placement(is_result, position, strategy) for position in range(len(self.values(is_result)))]

    def layouts(self, is_result: bool) -> list[Layout]:
        return list(zip(*(self.placements(is_result, *each) for each in enumerate(self.strategies)), strict=True))

    def split_like(self, is_result: bool, position: int, shard: Shard, ranks: int) -> Split | None:
        """The split that is nearest to how this operand or result is sharded."""
        labels = self.rule.labels.get((is_result, position))
        if labels is None or (label := labels[shard.axis]) is None:
            return None
        if label in self.rule.shifted:
            return Split(label, 0)
        held = self.values(is_result)[position].shape[shard.axis] // shard.unit
        pieces = math.gcd(held, self.pieces[label])
        return Split(label, pieces) if pieces >= min(held, ranks) else None

    def allows(self, dim: int, strategy: Strategy) -> bool:
        """Dimensions that shard one axis must agree on its unit, and an axis that shifts has only one."""
        others = [each for other, each in enumerate(self.strategies) if other != dim and isinstance(each, Split)]
        return not isinstance(strategy, Split) or all(
            each.label != strategy.label or (each == strategy and each.label not in self.rule.shifted)
            for each in others
        )

    def _placement(self, is_result: bool, position: int, strategy: Strategy) -> Placement:
        value, labels = self.values(is_result)[position], self.rule.labels.get((is_result, position))
        if strategy is None or labels is None or not value.is_tensor:
            return None
        if isinstance(strategy, Partial):
            return strategy
        if strategy.label not in labels:
            return Partial(self.rule.combiner) if is_result else None
        axis = labels.index(strategy.label)
        return Shard(axis, value.shape[axis] // strategy.pieces if strategy.pieces else 1)


def _settled(placement: Placement) -> Placement:
    """The placement in which a result is returned: a plain shard, or else replicated."""
    return Shard(placement.axis) if isinstance(placement, Shard) else None


class _Dimension:
    def __init__(self, dim: int, ranks: int) -> None:
        self.dim = dim
        self.ranks = max(ranks, 2)  # so that one rank gets the placements that several would
        self.held: dict[Value, Placement] = defaultdict(lambda: None)
        self.asked: dict[Value, Counter[Placement]] = defaultdict(Counter)
        #: An expanded tensor is moved before it is expanded.
        self.unexpanded_bytes: dict[Value, int] = {}

    def choose(self, choice: Choice) -> None:
        op, candidates = choice.op, self._candidates(choice)
        kept = (each for each in candidates if not self._cost_of_operands(choice, each, is_shared=False))
        self._take(choice, next(kept, None) or self._cheapest(choice, candidates, is_first=True))
        if op.name in ("expand", "broadcast_in_dim"):
            self.unexpanded_bytes[op.results[0]] = op.operands[0].bytes

    def choose_again(self, choice: Choice) -> None:
        current = choice.strategies[self.dim]
        is_heavy = choice.op.name in REDUCTIONS or choice.op.name in _library.FUNCTIONS
        if is_heavy and isinstance(current, Split) and not self._cost_of_operands(choice, current, is_shared=False):
            return  # the user has divided this work so
        self._ask(choice, current, -1)
        # A rank need not compute what none of its users read.
        asks = {(position, ask) for position, each in enumerate(choice.op.results) for ask in +self.asked[each]}
        shards = [(position, ask) for position, ask in asks if isinstance(ask, Shard)]
        shards.sort(key=lambda each: (each[0], each[1].axis, each[1].unit))
        splits = (choice.split_like(True, *each, self.ranks) for each in shards)
        wanted = [each for each in splits if each is not None and choice.allows(self.dim, each)]
        candidates = [*wanted, current] if current is None else [current, *wanted]
        self._take(choice, self._cheapest(choice, candidates + self._candidates(choice), is_first=False))

    def _candidates(self, choice: Choice) -> list[Strategy]:
        """In order of preference."""
        held = [self.held[each] for each in choice.op.operands]
        found: list[Strategy] = []
        if held and isinstance(held[0], Partial) and held[0].op in choice.rule.passes and len(set(held)) == 1:
            found.append(held[0])
        shards = ((position, each) for position, each in enumerate(held) if isinstance(each, Shard))
        found += filter(None, (choice.split_like(False, *each, self.ranks) for each in shards))
        found.append(None)
        if any(isinstance(each, Shard) for each in held):
            labels = (label for label, most in choice.pieces.items() if most >= self.ranks)
            found += (Split(label, choice.pieces[label]) for label in labels if label not in choice.rule.shifted)
        return [each for each in dict.fromkeys(found) if choice.allows(self.dim, each)]

    def _cheapest(self, choice: Choice, candidates: list[Strategy], is_first: bool) -> Strategy:
        costs = {}
        for each in dict.fromkeys(candidates):
            costs[each] = self._cost(choice, each, is_first)
            if not costs[each]:
                break
        return min(costs, key=costs.__getitem__)

    def _take(self, choice: Choice, strategy: Strategy) -> None:
        choice.strategies[self.dim] = strategy
        self._ask(choice, strategy, 1)
        self.held.update(zip(choice.op.results, choice.placements(True, self.dim, strategy), strict=True))

    def _ask(self, choice: Choice, strategy: Strategy, count: int) -> None:
        for value, ask in zip(choice.op.operands, choice.placements(False, self.dim, strategy), strict=True):
            self.asked[value][ask] += count

    def _cost(self, choice: Choice, strategy: Strategy, is_first: bool) -> float:
        total = self._cost_of_operands(choice, strategy, is_shared=True)
        for value, made in zip(choice.op.results, choice.placements(True, self.dim, strategy), strict=True):
            asks = [None] if is_first and isinstance(made, Partial) else +self.asked[value]
            total += self._cost_of_serving(value, value.bytes, made, asks)
            if isinstance(strategy, Split) and strategy.label in choice.rule.shifted:
                total += 1 + value.bytes / self.ranks
        return total

    def _cost_of_operands(self, choice: Choice, strategy: Strategy, is_shared: bool) -> float:
        asks: dict[Value, list[Placement]] = defaultdict(list)
        for value, ask in zip(choice.op.operands, choice.placements(False, self.dim, strategy), strict=True):
            asks[value].append(ask)
        total = 0.0
        for value, own in asks.items():
            size, others = self.unexpanded_bytes.get(value, value.bytes), +self.asked[value] if is_shared else ()
            total += self._cost_of_serving(value, size, self.held[value], [*own, *others])
        return total

    def _cost_of_serving(self, value: Value, size: int, held: Placement, asks: Iterable[Placement]) -> float:
        """Whoever wants a shard of what is gathered anyway cuts it from that."""
        distinct = set(asks) - {held}
        if None in distinct:
            distinct = {each for each in distinct if not isinstance(each, Shard)}
        return math.fsum((size + 1) * self._traffic(value, held, ask) for ask in distinct)

    def _traffic(self, value: Value, held: Placement, ask: Placement) -> float:
        """In units of one gather."""
        if isinstance(ask, Partial):  # it will have to be reduced
            return 2 + self._traffic(value, held, None)
        if held is None:
            return 0
        if isinstance(held, Partial):
            return 2 if ask is None else 1
        if ask is None:
            return 1
        if ask.axis != held.axis:
            return 1 / self.ranks
        before, after = (chunks(value.shape[ask.axis], self.ranks, each.unit) for each in (held, ask))
        return 0 if before == after else 0.5 / self.ranks


@dataclass
class Sharded:
    choices: list[Choice]
    outputs: list[Layout]


def _made_from_inputs(graph: Graph) -> set[Value]:
    found = {each for each in graph.inputs if each.is_tensor}
    for op in graph.ops:
        if op.pinned is not None or found.intersection(op.operands):
            found.update(op.results)
    return found


def shard(graph: Graph, inputs: Sequence[Layout], grid: Grid) -> Sharded:
    choices = [Choice(op, len(grid.sizes)) for op in graph.ops]
    promised = _made_from_inputs(graph)
    outputs: list[list[Placement]] = [[] for _ in graph.outputs]
    for dim, ranks in enumerate(grid.sizes):
        dimension = _Dimension(dim, ranks)
        dimension.held.update((value, layout[dim]) for value, layout in zip(graph.inputs, inputs, strict=True))
        for choice in choices:
            dimension.choose(choice)
        for value, position in graph.updates:
            dimension.asked[value][inputs[position][dim]] += 1
        returned = (output.value for output in graph.outputs if output.written_input is None)
        fixed = {value: _settled(dimension.held[value]) for value in returned if value in promised}
        for value, placement in fixed.items():
            dimension.asked[value][placement] += 1
        for choice in reversed(choices):
            dimension.choose_again(choice)
        for output, layout in zip(graph.outputs, outputs, strict=True):
            own = fixed.get(output.value, _settled(dimension.held[output.value]))
            layout.append(own if output.written_input is None else inputs[output.written_input][dim])
    return Sharded(choices, [tuple(layout) for layout in outputs])
