"""Orders a graph's ops into loops over chunks, and the work on whole tensors between them."""

from __future__ import annotations

from dataclasses import dataclass, field

from .._distributed.graph import Graph, Op, Value
from .._distributed.layouts import chunks
from .._distributed.rules import rule_for
from .._support.op_tables import VIEWS
from .cuts import Cut, Port, along_with


@dataclass
class Stage:
    #: Each op, with the cuts of the operands and results that a trip takes a chunk of.
    ops: list[tuple[Op, dict[Port, Cut]]] = field(default_factory=list)
    #: Tensors are cut into this many chunks, of which the first `trips` are not empty. Both are 0 outside a loop.
    count: int = 0
    trips: int = 0


def views_of_inputs(graph: Graph) -> set[Value]:
    """These include the inputs."""
    views = set(graph.inputs)
    for op in graph.ops:
        if op.name in VIEWS and op.operands[0] in views:
            views.update(op.results)
    return views


def _division(op: Op, cuts: dict[Value, Cut], used: set[Value]) -> dict[Port, Cut]:
    """It is empty unless each trip can make its own chunk of every result that is used."""
    wanted = [(True, position) for position, result in enumerate(op.results) if result in used]
    cut = cuts.get(op.results[wanted[0][1]])
    division = {} if cut is None else along_with(op, rule_for(op), wanted[0], cut)
    return division if all(port in division for port in wanted) else {}


def arranged(graph: Graph, cuts: dict[Value, Cut]) -> list[Stage]:
    """Loops stand at the odd positions, and each op in the first stage that can take it. Ops on scalars are in none."""
    used = {each for op in graph.ops for each in op.operands}
    used |= {output.value for output in graph.outputs} | {value for value, _ in graph.updates}
    free = views_of_inputs(graph)
    stages = [Stage()]
    made: dict[Value, tuple[int, Cut | None]] = {}
    for op in graph.ops:
        if not op.results[0].is_tensor:
            continue
        division = {} if op.results[0] in free else _division(op, cuts, used)
        place = 0
        for position, operand in enumerate(op.operands):
            stage, cut = made.get(operand, (0, None))
            place = max(place, stage if cut in (None, division.get((False, position))) else stage + 1)
        if division:
            (_, position), cut = next((port, cut) for port, cut in division.items() if port[0])
            trips = sum(map(bool, chunks(op.results[position].shape[cut.axis], cut.count)))
            while place < len(stages) and (stages[place].count, stages[place].trips) != (cut.count, trips):
                place += 1
            if place == len(stages):
                stages += [Stage(count=cut.count, trips=trips), Stage()]
        stages[place].ops.append((op, division))
        made |= {result: (place, division.get((True, position))) for position, result in enumerate(op.results)}
    return stages
