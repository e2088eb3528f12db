"""Gathering fused nodes into regions, and ordering those among the torch calls.

Torch calls keep their order, which keeps memory and random numbers as the program had them. Slot n is the gap before
call n. Each fused node may take any slot in some range, and the nodes in one slot can always be one fusion.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from operator import getitem

import torch
from torch.fx import Node

from ..common.collectives import is_wait
from ..common.tensors import bytes_of, example
from .liveness import Liveness, Region, nodes_of
from .roles import Roles

# Unrelated work shares launches only within a fusion. Larger fusions would take longer to plan, and gain no more.
_MOST_PACKED_SOURCES = 1024
# A kernel that reads this much takes longer than a launch, so it loses little by running apart from others.
_LEAST_HURRIED_BYTES = 16 << 20


@dataclass(eq=False)
class _Group:
    """Nodes that will share a slot."""

    members: list[Node]
    weight: int
    """The bytes of the largest tensor that it touches."""
    home: int
    """The slot in which the traced program touched that tensor."""
    latest: int
    earliest: int = 0
    before: set[_Group] = field(default_factory=set)
    after: set[_Group] = field(default_factory=set)


def _narrow(group: _Group, earliest: int, latest: int) -> None:
    """Limit a group's slots, and with it those of the groups that it waits for or that wait for it."""
    group.earliest, group.latest = max(group.earliest, earliest), min(group.latest, latest)
    delayed, hurried = [group], [group]
    while delayed:
        for later in (current := delayed.pop()).after:
            if later.earliest < current.earliest:
                later.earliest = current.earliest
                delayed.append(later)
    while hurried:
        for earlier in (current := hurried.pop()).before:
            if earlier.latest > current.latest:
                earlier.latest = current.latest
                hurried.append(earlier)


class _Placer:
    def __init__(self, roles: Roles) -> None:
        self.roles = roles
        self.calls = {node: number for number, node in enumerate(roles.left)}
        self.position = {node: number for number, node in enumerate(roles.nodes)}
        self.groups: dict[Node, _Group] = {}
        owned, slot = set(roles.owned()), 0
        for node in roles.nodes:
            slot += node in self.calls
            if node in owned:
                weight = max(map(bytes_of, (node, *roles.sources(node))))
                self.groups[node] = _Group([node], weight, home=slot, latest=len(self.calls))
        self.orders = list(self._orders())

    def _orders(self) -> Iterator[tuple[Node, Node]]:
        """Pairs of which the first must not come after the second."""
        for node in (*self.calls, *self.groups):
            yield from ((source, node) for source in self.roles.sources(node) if source not in self.roles.early)
        for writer, storages in self.roles.writes.items():
            for reader in (each for storage in storages for each in self.roles.readers[storage] if each is not writer):
                yield (reader, writer) if self.position[reader] < self.position[writer] else (writer, reader)

    def slots(self) -> dict[Node, int]:
        for first, second in self.orders:
            if first in self.groups and second in self.groups:
                self.groups[first].after.add(self.groups[second])
                self.groups[second].before.add(self.groups[first])
        for first, second in self.orders:
            if first in self.calls and second in self.groups:
                _narrow(self.groups[second], self.calls[first] + 1, len(self.calls))
            elif first in self.groups and second in self.calls:
                _narrow(self.groups[first], 0, self.calls[second])
        self._keep_overlap()
        for saved, first, second in sorted(self._shared_tensors(), key=lambda each: -each[0]):
            # Holding large operands to wait for the user of a small result would cost more memory than it saves time.
            if 8 * saved >= self.groups[first].weight:
                self._join(self.groups[first], self.groups[second])
        for group in sorted(dict.fromkeys(self.groups.values()), key=lambda each: -each.weight):
            slot = min(max(group.home, group.earliest), group.latest)
            _narrow(group, slot, slot)
        return {node: group.earliest for node, group in self.groups.items()}

    def _keep_overlap(self) -> None:
        """Keep work that the program does during a collective between that collective and its wait."""
        for wait, start in self.roles.in_flight.items():
            for node in self.roles.nodes[self.position[start] : self.position[wait]]:
                if node in self.groups:
                    _narrow(self.groups[node], self.calls[start] + 1, self.calls[wait])

    def _shared_tensors(self) -> Iterator[tuple[int, Node, Node]]:
        """Pairs of nodes, each preceded by the bytes that sharing a kernel would save."""
        last_reader: dict[Node, Node] = {}
        for node, group in self.groups.items():
            for source in self.roles.sources(node):
                size = bytes_of(source)
                if source in self.groups:
                    yield size, source, node
                if 2 * size >= group.weight:
                    if source in last_reader:
                        yield size // 2, last_reader[source], node
                    last_reader[source] = node

    def _join(self, kept: _Group, other: _Group) -> None:
        if kept is other or max(kept.earliest, other.earliest) > min(kept.latest, other.latest):
            return
        home = other.home if other.weight > kept.weight else kept.home
        if len(other.members) > len(kept.members):
            kept, other = other, kept
        kept.home, kept.weight = home, max(kept.weight, other.weight)
        kept.members += other.members
        self.groups.update(dict.fromkeys(other.members, kept))
        for earlier in other.before:
            earlier.after = earlier.after - {other} | {kept}
        for later in other.after:
            later.before = later.before - {other} | {kept}
        kept.before = (kept.before | other.before) - {kept, other}
        kept.after = (kept.after | other.after) - {kept, other}
        _narrow(kept, other.earliest, other.latest)

    def connected_parts(self, slots: dict[Node, int]) -> list[Region]:
        parent = {node: node for node in slots}

        def root(node: Node) -> Node:
            while parent[node] is not node:
                parent[node] = parent[parent[node]]
                node = parent[node]
            return node

        for first, second in self.orders:
            if first in slots and slots[first] == slots.get(second):
                parent[root(first)] = root(second)
        for group in dict.fromkeys(self.groups.values()):
            for member in group.members:
                parent[root(member)] = root(group.members[0])
        parts: dict[Node, Region] = defaultdict(list)
        for node in slots:
            parts[root(node)].append(node)
        return list(parts.values())


def _packed(parts: list[Region], sources: Callable[[Node], tuple[Node, ...]]) -> list[Region]:
    regions: list[Region] = []
    open_regions: dict[torch.device, tuple[Region, set[Node]]] = {}
    for part in parts:
        device = example(part[0]).device
        needed = {source for node in part for source in sources(node)}.difference(part)
        region, taken = open_regions.get(device, ([], set()))
        if not region or len(taken | needed) > _MOST_PACKED_SOURCES:
            region, taken = [], set()
            regions.append(region)
        region += part
        open_regions[device] = region, taken | needed
    return regions


def _delay_waits(steps: list[Node | Region], roles: Roles) -> None:
    """Move each collective's wait to the first use of its result, where eager waits.

    A trace waits at once. No wait passes a write, a collective or another wait.
    """

    def is_apart(node: Node, wait: Node) -> bool:
        is_plain = node in roles.fused or getattr(node.target, "namespace", None) == "aten"
        return (is_plain or node.target is getitem) and node not in roles.writes and wait not in roles.sources(node)

    for place, wait in reversed(list(enumerate(steps))):
        while isinstance(wait, Node) and is_wait(wait) and place + 1 < len(steps):
            following = steps[place + 1]
            if not all(is_apart(node, wait) for node in nodes_of(following)):
                break
            steps[place : place + 2] = following, wait
            place += 1


def _hurry(steps: list[Node | Region], roles: Roles) -> None:
    """Move each large part that frees as much as it makes ahead of steps that free nothing. No peak can rise by that.

    So of three products, the first one's result is rotated and freed before the others exist.
    """
    life = Liveness(roles, steps)
    ended = life.ended

    def can_pass(place: int, needed: set[Node]) -> bool:
        nodes = nodes_of(steps[place])
        is_plain = all(node in roles.fused or getattr(node.target, "namespace", None) == "aten" for node in nodes)
        touched = {each for node in nodes for each in (node, *roles.sources(node))}
        return is_plain and not ended[place] and roles.writes.keys().isdisjoint(nodes) and touched.isdisjoint(needed)

    for place, (part, made, freed) in enumerate(list(zip(steps, life.made, ended, strict=True))):
        least = max(sum(map(bytes_of, made)), _LEAST_HURRIED_BYTES)
        if isinstance(part, list) and sum(map(bytes_of, freed)) >= least and roles.writes.keys().isdisjoint(part):
            needed = {source for node in part for source in roles.sources(node) if source not in roles.early}
            first = place
            while first > 0 and can_pass(first - 1, needed.union(freed)):
                first -= 1
            steps.insert(first, steps.pop(place))
            ended.insert(first, ended.pop(place))


def place(roles: Roles) -> list[Node | Region]:
    """The torch calls and regions, in running order."""
    placer = _Placer(roles)
    slots = placer.slots()
    parts: dict[int, list[Region]] = defaultdict(list)
    for part in placer.connected_parts(slots):
        parts[slots[part[0]]].append(part)
    unpacked: list[Node | Region] = []
    for slot, call in enumerate([*roles.left, None]):
        unpacked += parts[slot] if call is None else [*parts[slot], call]
    _hurry(unpacked, roles)
    steps: list[Node | Region] = []
    for are_parts, neighbours in groupby(unpacked, lambda step: isinstance(step, list)):
        if are_parts:
            regions = _packed([*map(nodes_of, neighbours)], roles.sources)
            steps += (sorted(region, key=placer.position.__getitem__) for region in regions)
        else:
            steps += neighbours
    _delay_waits(steps, roles)
    return steps
