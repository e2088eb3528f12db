"""Counting and weighing what a graph fuses and what it leaves to torch."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves

from ..common.attention import FORMULA_REASON
from ..common.report import GraphReport
from ..common.tensors import SYMBOLS, example
from ..common.traffic import distinct_bytes, traffic_of
from .definitions import RegionWriter
from .roles import Roles


def op_name(node: Node) -> str:
    target: Any = node.target
    return str(target.overloadpacket if isinstance(target, torch._ops.OpOverload) else target.__name__)


def is_free(node: Node) -> bool:
    """Whether the node needs no kernel: it is a view, or arithmetic on sizes."""
    is_size = isinstance(example(node), SYMBOLS) and node.target is not torch.ops.aten._local_scalar_dense.default
    return is_size or node.target is operator.getitem or getattr(node.target, "is_view", False)


def _bytes_of_call(node: Node) -> int:
    args, kwargs = map_arg((node.args, node.kwargs), example)
    return sum(size for moved in traffic_of(node.target, args, kwargs, example(node)) for _, size in moved)


def _bytes_in(nodes: Iterable[Node]) -> int:
    return sum(distinct_bytes(each) for each in tree_leaves([*map(example, nodes)]) if isinstance(each, torch.Tensor))


def _bytes_of_fusion(roles: Roles, region: RegionWriter) -> int:
    """Of a table or a cache that it only indexes, a fusion moves no more than its ops would each by themselves."""
    nodes = [node for node in dict.fromkeys(region.nodes_of_calls) if not roles.is_view(node)]
    written = [node for node in nodes if node in roles.writes]
    return min(_bytes_in([*region.inputs, *region.outputs, *written]), sum(map(_bytes_of_call, nodes)))


def report_on(
    kind: str,
    module: GraphModule,
    roles: Roles,
    regions: Sequence[RegionWriter],
    notes: dict[Node, tuple[str, str] | None],
) -> GraphReport:
    """`notes` has the name and reason of the calls that `roles` cannot explain, or None for one that is not left."""
    fused = Counter(op_name(node) for node in roles.fused if not roles.is_view(node))
    left: Counter[tuple[str, str]] = Counter()
    left_bytes: Counter[tuple[str, str]] = Counter()
    for node, reason in roles.left.items():
        if not is_free(node) and (entry := notes.get(node, (op_name(node), reason))):
            left[entry] += 1
            left_bytes[entry] += _bytes_of_call(node)
    formulas = Counter(node.meta[FORMULA_REASON] for node in module.graph.nodes if FORMULA_REASON in node.meta)
    fused_bytes = sum(_bytes_of_fusion(roles, each) for each in regions)
    return GraphReport(kind, len(regions), dict(fused), dict(left), {}, dict(formulas), fused_bytes, dict(left_bytes))
