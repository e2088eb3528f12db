"""What a fusion may write its results over: tensors that the graph made or was donated, at their last use."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from operator import getitem

import torch
from torch.fx import Node

from ..common.tensors import bytes_of, example, storage_of
from .liveness import Liveness, Region
from .roles import Roles

aten = torch.ops.aten

# These return new memory, and keep no reference to an operand. That cannot be known of an op in general.
_PLAIN_CALLS = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default}
_PLAIN_CALLS |= {aten.convolution.default, aten.convolution_backward.default}
# Smaller tensors matter little to the peak, and would only make equal layers' kernels differ.
_LEAST_BYTES = 1 << 20


def _is_new_memory(node: Node, roles: Roles) -> bool:
    if node.target is getitem:
        call = node.all_input_nodes[0]
        return call.target in _PLAIN_CALLS and sum(user.args[1:] == node.args[1:] for user in call.users) == 1
    return node.target in _PLAIN_CALLS or node in roles.fused


def _bytes_saved(made: list[Node], spare: Iterable[Node]) -> int:
    """At best; only the core knows which takeovers are safe."""
    wanted, offered = (Counter((example(node).dtype, bytes_of(node)) for node in nodes) for nodes in (made, spare))
    return sum(size * count for (_, size), count in (wanted & offered).items())


def _donate_at_peak(life: Liveness, spare: list[set[Node]], donated: list[set[Node]]) -> None:
    """Overwriting an input ends a planned run at its next product, so it is kept for where it lowers the peak."""
    live, least_peak, needs = sum(map(bytes_of, life.given)), 0, {}
    for position, (made, ended) in enumerate(zip(life.made, life.ended, strict=True)):
        live += sum(map(bytes_of, made))
        offered = spare[position] | donated[position]
        least_peak = max(least_peak, live - (_bytes_saved(made, offered) if offered else 0))
        if donated[position]:
            needs[position] = live - _bytes_saved(made, spare[position])
        live -= sum(map(bytes_of, ended))
    for position, need in needs.items():
        if need > least_peak:
            spare[position] |= donated[position]


def spare_tensors(roles: Roles, steps: list[Node | Region], may_donate: bool) -> list[set[Node]]:
    """For each step that is a region, the tensors that nothing needs after it."""
    life = Liveness(roles, steps)
    others = (step for step in steps if isinstance(step, Node) and step.target not in _PLAIN_CALLS)
    escaping = {source for call in others for source in roles.sources(call)}
    spare: list[set[Node]] = [set() for _ in steps]
    donated: list[set[Node]] = [set() for _ in steps]
    for position, step in enumerate(steps):
        if not isinstance(step, list):
            continue
        # A product takes views of its operands, which the core would not know to be the same memory.
        multiplied = {source for node in roles.absorbed.intersection(step) for source in roles.sources(node)}
        for node in life.ended[position]:
            if (
                node in escaping
                or node in multiplied
                or bytes_of(node) < _LEAST_BYTES
                or storage_of(node) in roles.written
            ):
                continue
            if node in life.given:
                donated[position].add(node)
            elif _is_new_memory(node, roles):
                spare[position].add(node)
    if may_donate and any(donated):
        _donate_at_peak(life, spare, donated)
    return spare
