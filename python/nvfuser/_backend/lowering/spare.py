"""Which tensors a fusion may write its results over: those that the graph made, at their last use."""

from __future__ import annotations

from collections import defaultdict
from operator import getitem

import torch
from torch.fx import Node

from ..common.tensors import bytes_of, storage_of
from .placement import Region
from .roles import Roles, is_update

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
    return node.target in _PLAIN_CALLS or (node in roles.fused and not is_update(node))


def spare_tensors(roles: Roles, steps: list[Node | Region]) -> dict[int, set[Node]]:
    """For the position of each region among the steps, the tensors that nothing needs after it."""
    last_reader: dict[Node, int] = {}
    escaping = set(roles.sources(roles.nodes[-1]))
    for position, step in enumerate(steps):
        for node in step if isinstance(step, list) else [step]:
            last_reader |= dict.fromkeys(roles.sources(node), position)
        if isinstance(step, Node) and step.target not in _PLAIN_CALLS:
            escaping.update(roles.sources(step))
    written = set().union(*roles.writes.values())
    spare: dict[int, set[Node]] = defaultdict(set)
    for node, position in last_reader.items():
        is_private = node not in escaping and _is_new_memory(node, roles) and storage_of(node) not in written
        if is_private and bytes_of(node) >= _LEAST_BYTES:
            spare[position].add(node)
    return spare
