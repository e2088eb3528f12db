"""Cuts a rank's graph at its collectives. A stage is one fusion, and then all the collectives that are ready."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from .. import _C
from .._define.fusion import Fusion, FusionGuard
from .._runtime.executor_cache import LocalExecutorCache
from .collectives import Collective
from .lowering import Local
from .nodes import Kind, Node

_GIVEN = (Kind.INPUT, Kind.NUMBER, Kind.COLLECTIVE)


@dataclass
class Stage:
    """Its values are named by their slots in a list."""

    runner: LocalExecutorCache | None = None
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    collectives: list[tuple[Collective, int, bool, int]] = field(default_factory=list)
    """Each with its operand, whether it may overwrite that, and its result."""
    freed: list[int] = field(default_factory=list)


@dataclass
class Program:
    slots: list[Any]
    """What follows the arguments, the seed and the offset at the start of a run."""
    stages: list[Stage]
    outputs: list[int]


def reached(roots: Iterable[Node]) -> list[Node]:
    """The nodes that `roots` depend on, and the roots, with operands before their users."""
    found, waiting = set(), list(roots)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting += node.operands
    return sorted(found, key=lambda node: node.serial_number)


def declared(fusion: Fusion, node: Node, is_cpu: bool) -> Any:
    """The next input of the active fusion, for this node with any strides."""
    value = (
        _C.ops.tensor(node.shape, [False] * len(node.shape), node.dtype, is_cpu, [])
        if node.is_tensor
        else _C.ops.scalar(node.dtype)
    )
    fusion.add_input(value)
    return value


def _worth_repeating(ordered: Sequence[Node]) -> set[Node]:
    """The nodes that take less traffic to compute again in a later stage than to write and read back."""
    traffic: dict[Node, int] = {}
    repeated = set()
    for node in ordered:
        traffic[node] = node.bytes * (1 if node.kind in _GIVEN else 2) if node.is_tensor else 0
        again = sum(traffic[each] for each in set(node.operands))
        if node.kind in (Kind.VIEW, Kind.SCALAR) or (node.kind == Kind.CHEAP and again < traffic[node]):
            repeated.add(node)
            is_part = node.kind == Kind.VIEW and node.bytes < node.operands[0].bytes
            traffic[node] = min(again, node.bytes) if is_part else again
    return repeated


class _Cutter:
    def __init__(self, local: Local, cpu_scalars: set[int], options: _C.Options) -> None:
        self.local, self.cpu_scalars, self.options = local, cpu_scalars, options
        roots = [*local.outputs, *(value for value, _ in local.updates)]
        self.ordered = reached(roots)
        self.uses = Counter([*roots, *(each for node in self.ordered for each in node.operands)])
        self.earliest: dict[Node, int] = {}
        for node in self.ordered:
            waited = max((self.earliest[each] for each in node.operands), default=0)
            self.earliest[node] = waited + (node.kind == Kind.COLLECTIVE)
        self.last = max(self.earliest.values(), default=0)
        self.slots = {node: slot for slot, node in enumerate(local.inputs)}
        #: By stage: what it computes, and which of those it stores.
        self.computed: dict[int, list[Node]] = defaultdict(list)
        self.stored: dict[int, list[Node]] = defaultdict(list)
        self.repeated: set[Node] = set()

    def slot(self, node: Node) -> int:
        return self.slots.setdefault(node, len(self.slots))

    def place(self) -> None:
        stored_in = {}
        for node in self.ordered:
            if node.kind == Kind.COLLECTIVE:
                stored_in[node.operands[0]] = self.earliest[node] - 1
        for node in self.local.outputs:
            is_late = self.local.updates and node.base.kind == Kind.INPUT
            stored_in[node] = self.last if is_late else self.earliest[node]
        cheap = _worth_repeating(self.ordered)
        wanted: dict[Node, set[int]] = defaultdict(set)
        for value, _ in self.local.updates:
            wanted[value].add(self.last)
        for node in reversed(self.ordered):
            if node.kind in _GIVEN:
                continue
            stages = wanted[node] | ({stored_in[node]} if node in stored_in else set())
            if node not in cheap or (node in stored_in and node.kind == Kind.CHEAP):
                first = self.earliest[node] if node.kind == Kind.EAGER else min(stages)
                if stages != {first}:
                    stored_in[node] = first
                stages = {first}
            for stage in stages:
                self.computed[stage].append(node)
            if len(stages) > 1:
                self.repeated.add(node)
            if node in stored_in:
                self.stored[stored_in[node]].append(node)
            for operand in node.operands:
                wanted[operand] |= stages

    def fuse(self, number: int) -> Stage:
        computed, stored = self.computed[number][::-1], self.stored[number]
        updates = self.local.updates if number == self.last else []
        if not stored and not updates:
            return Stage()
        # With every input, and in order, so that it sees all overlaps and its errors have the caller's numbers.
        taken = [*self.local.inputs[:-2], *(value for value, _ in updates)] if updates else []
        taken += (each for node in computed for each in node.operands)
        made = set(computed)
        taken = [node for node in dict.fromkeys(taken) if node not in made]
        fusion = Fusion()
        with FusionGuard(fusion):
            values = {
                node: declared(fusion, node, node.kind == Kind.INPUT and node.detail in self.cpu_scalars)
                for node in taken
            }
            for node in computed:
                values[node] = node.detail(*(values[each] for each in node.operands))
            for node in stored:
                _C.Fusion.add_output(fusion, values[node])
            for value, target in updates:
                fusion.add_update(_C.ops.elementwise("set", [values[value]]), values[target])
        options = _C.Options(self.options)
        # A product that one stage contracted and another did not would have two values.
        options.fma &= not any(node.is_product and node in self.repeated for node in computed)
        return Stage(LocalExecutorCache(fusion, _settings=options), [*map(self.slot, taken)], [*map(self.slot, stored)])

    def is_spare(self, node: Node) -> bool:
        while node.kind == Kind.VIEW and self.uses[node] == 1:
            node = node.operands[0]
        return self.uses[node] == 1 and node.kind != Kind.INPUT


def cut(local: Local, cpu_scalars: set[int], options: _C.Options) -> Program:
    cutter = _Cutter(local, cpu_scalars, options)
    cutter.place()
    stages = [cutter.fuse(number) for number in range(cutter.last + 1)]
    for node in cutter.ordered:
        if node.kind == Kind.COLLECTIVE:
            (operand,) = node.operands
            step = node.detail, cutter.slot(operand), cutter.is_spare(operand), cutter.slot(node)
            stages[cutter.earliest[node] - 1].collectives.append(step)
    outputs = [cutter.slot(node) for node in local.outputs]
    last_use = {slot: stage for stage in stages for slot in (*stage.inputs, *(each[1] for each in stage.collectives))}
    for slot in last_use.keys() - outputs:
        last_use[slot].freed.append(slot)
    numbers = [node.detail if node.kind == Kind.NUMBER else None for node in cutter.slots]
    return Program(numbers[len(local.inputs) :], stages, outputs)
