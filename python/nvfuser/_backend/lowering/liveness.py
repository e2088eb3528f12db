"""Which tensors each step of a graph makes, and which it is the last to read."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from torch.fx import Node

from ..common.donation import IS_DONATED
from ..common.tensors import is_view
from .roles import Roles, is_update

Region: TypeAlias = list[Node]
"""The nodes that one fusion owns, in the graph's order."""


def nodes_of(step: Node | Region) -> Region:
    return step if isinstance(step, list) else [step]


class Liveness:
    """It leaves out the memory that outlasts the graph whatever its steps do, such as a parameter's."""

    def __init__(self, roles: Roles, steps: Sequence[Node | Region]) -> None:
        self.made: list[list[Node]] = [[] for _ in steps]
        self.ended: list[list[Node]] = [[] for _ in steps]
        last_reader: dict[Node, int] = {}
        for position, step in enumerate([*steps, roles.nodes[-1]]):
            last_reader |= {source: position for node in nodes_of(step) for source in roles.sources(node)}
        for position, step in enumerate(steps):
            read_later = (node for node in nodes_of(step) if last_reader.get(node, position) > position)
            self.made[position] = [node for node in read_later if not is_view(node) and not is_update(node)]
        self.given = {node: None for node in roles.early if IS_DONATED in node.meta and node in last_reader}
        """The saved tensors that are donated to a backward graph."""
        for node in (*self.given, *(node for made in self.made for node in made)):
            if last_reader[node] < len(steps):
                self.ended[last_reader[node]].append(node)
