"""What becomes of each node of a traced graph: a torch call, a value that one fusion owns, or one that many repeat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node
from torch.multiprocessing.reductions import StorageWeakRef

from ..aten import Kind, Translation, translate
from ..common.collectives import is_wait, started_by
from ..common.rewriting import IS_INLINED, WRITES_IN_PLACE
from ..common.switches import Switches
from ..common.tensors import SYMBOLS, bytes_of, example, storage_of, written_by

_MOST_REPEATED_OPS = 24


def is_update(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default


class Roles:
    def __init__(self, graph: Graph, switches: Switches) -> None:
        self.switches = switches
        self.nodes: list[Node] = list(graph.nodes)
        self.fused: dict[Node, Translation] = {}
        self.left: dict[Node, str] = {}
        """The calls that torch makes in their order, and why."""
        self.early: dict[Node, None] = {}
        """Inputs, constants and arithmetic on their sizes, which wait for nothing."""
        self.inlined: set[Node] = set()
        """Every fusion that needs one of these computes it for itself."""
        self.absorbed: set[Node] = set()
        """The large products that have joined a fusion. It takes their operands as a torch call would."""
        self.for_torch: set[Node] = set()
        """The fused nodes that torch needs as tensors. Of a view, it needs the base too."""
        self.writes = {node: written for node in self.nodes if (written := {*map(storage_of, written_by(node))})}
        self.readers: dict[StorageWeakRef | None, list[Node]] = defaultdict(list)
        """The nodes that read each storage that is written."""
        self.in_flight = {node: start for node in self.nodes if is_wait(node) and (start := started_by(node))}
        """For each wait, its collective."""
        self.written = set().union(*self.writes.values())
        """The storages that any node writes."""
        self._sources: dict[Node, tuple[Node, ...]] = {}
        self._inlined_ops: dict[Node, int] = {}

        last_reads = self._last_reads()
        for node in self.nodes:
            if self._is_early(node):
                self.early[node] = None
            elif node.op != "output":
                self._classify(node, last_reads)
        for node in self.nodes:
            if node not in self.fused:
                self._give_to_torch(node.all_input_nodes)
        for node in (*self.left, *self.owned()) if self.written else ():
            # A collective reads its operands until it is waited for.
            reading = self.in_flight.get(node, node)
            for storage in {storage_of(each) for each in (*self.sources(node), *self.sources(reading))} & self.written:
                self.readers[storage].append(node)

    def is_view(self, node: Node) -> bool:
        return node in self.fused and self.fused[node].kind == Kind.VIEW

    def owned(self) -> list[Node]:
        """The nodes that belong to one fusion."""
        stored = {node for node in self.for_torch if not self.is_view(node)}
        return [node for node in self.fused if node not in self.inlined or node in stored]

    def sources(self, node: Node) -> tuple[Node, ...]:
        """The nodes whose results must exist before this one can be computed."""
        if node not in self._sources:
            needs = self._needed_by_fusion if node in self.fused else self._needed_by_torch
            behind = map(needs, node.all_input_nodes)
            self._sources[node] = tuple(dict.fromkeys(source for sources in behind for source in sources))
        return self._sources[node]

    def absorb(self, product: Node, translation: Translation) -> None:
        """Move a call to the fusion that reads it first."""
        self.sources(product)  # they stay those of a call
        del self.left[product]
        self.fused[product] = translation
        self.absorbed.add(product)
        if self.is_needed_by_torch(product):
            self.for_torch.add(product)

    def is_needed_by_torch(self, node: Node) -> bool:
        def takes_tensor(user: Node) -> bool:
            return user not in self.fused or user in self.absorbed or (self.is_view(user) and user in self.for_torch)

        return any(map(takes_tensor, node.users))

    def _needed_by_fusion(self, operand: Node) -> tuple[Node, ...]:
        return self.sources(operand) if operand in self.inlined else (operand,)

    def _needed_by_torch(self, operand: Node) -> tuple[Node, ...]:
        """The nodes that must be stored for torch to read `operand`.

        Torch takes a view for itself, but its base must be stored, even if fusions would compute that again.
        """
        if not self.is_view(operand):
            return (operand,)
        return tuple(source for each in operand.all_input_nodes for source in self._needed_by_torch(each))

    def _is_early(self, node: Node) -> bool:
        if node.op in ("placeholder", "get_attr"):
            return True
        reads_data = node.target is torch.ops.aten._local_scalar_dense.default
        is_number = isinstance(example(node), SYMBOLS) and not reads_data
        is_arithmetic = not isinstance(node.target, torch._ops.OperatorBase) or "sym_" in str(node.target)
        return is_number and is_arithmetic and all(each in self.early for each in node.all_input_nodes)

    def _last_reads(self) -> dict[StorageWeakRef | None, Node]:
        calls = (node for node in self.nodes if node.op != "output" and self.written)
        return {storage_of(each): node for node in calls for each in node.all_input_nodes}

    def _classify(self, node: Node, last_reads: dict[StorageWeakRef | None, Node]) -> None:
        translation = translate(node)
        if is_update(node) and isinstance(translation, Translation) and WRITES_IN_PLACE not in node.meta:
            # All that a fusion reads, it reads before it writes. What follows a marked update reads that node instead.
            target = node.all_input_nodes[0]
            if target.op != "placeholder" or last_reads[storage_of(target)] is not node:
                translation = "what it writes is no input, or is used again"
        if isinstance(translation, str):
            self.left[node] = translation
            return
        self.fused[node] = translation
        if IS_INLINED in node.meta and translation.kind != Kind.VIEW:
            self._inlined_ops[node] = 1
            self.inlined.add(node)
        elif translation.kind == Kind.VIEW or (translation.kind == Kind.CHEAP and self._is_worth_repeating(node)):
            self.inlined.add(node)

    def _is_worth_repeating(self, node: Node) -> bool:
        """Whether it is larger than all that it is made from, as a widening cast or a mask made of two vectors is."""
        count = self._inlined_ops[node] = 1 + sum(self._repeated_ops(each) for each in node.all_input_nodes)
        sources = self.sources(node)
        if self.written and any(storage_of(each) in self.written for each in (node, *sources)):
            return False
        return count <= _MOST_REPEATED_OPS and sum(map(bytes_of, sources)) < bytes_of(node)

    def _repeated_ops(self, node: Node) -> int:
        if self.is_view(node):
            return self._repeated_ops(node.all_input_nodes[0])
        return self._inlined_ops[node] if node in self.inlined else 0

    def _give_to_torch(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node in self.fused and node not in self.for_torch:
                self.for_torch.add(node)
                if self.is_view(node):
                    self._give_to_torch(node.all_input_nodes)
