"""Telling the user what the torch.compile backend and `fuse` made of their program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from ..._messages import counted, in_bytes


@dataclass(frozen=True, eq=False)
class GraphReport:
    """One traced graph. Ops have their ATen names, after decomposition, and views are not counted."""

    kind: str
    """One of inference, forward, backward, and untouched for a graph that torch runs as it is."""
    fusions: int
    fused: Mapping[str, int]
    """How many times each op was fused."""
    left: Mapping[tuple[str, str], int]
    """How many times each op was left to torch, by op and reason."""
    bodies: Mapping[str, int] = field(default_factory=dict)
    """How many bodies of each higher-order op, such as `cond`, were compiled. The other counts include theirs."""
    formulas: Mapping[str, int] = field(default_factory=dict)
    """How many calls of attention run as the formula, which stores every score, by reason."""
    fused_bytes: int = 0
    """What its fusions read and write, at the sizes that it was traced with."""
    left_bytes: Mapping[tuple[str, str], int] = field(default_factory=dict)
    """The same for each entry of `left`."""

    def including(self, op: str, body: GraphReport) -> GraphReport:
        return GraphReport(
            self.kind,
            self.fusions + body.fusions,
            dict(Counter(self.fused) + Counter(body.fused)),
            dict(Counter(self.left) + Counter(body.left)),
            dict(Counter(self.bodies) + Counter(body.bodies) + Counter([op])),
            dict(Counter(self.formulas) + Counter(body.formulas)),
            self.fused_bytes + body.fused_bytes,
            dict(Counter(self.left_bytes) + Counter(body.left_bytes)),
        )

    def __str__(self) -> str:
        lines = [
            f"{self.kind} graph: {counted(sum(self.fused.values()), 'op')} in {counted(self.fusions, 'fusion')}, "
            f"{sum(self.left.values())} left to torch"
        ]
        total = self.fused_bytes + sum(self.left_bytes.values())
        if total:
            lines.append(f"  moves {in_bytes(total)}, of which the fusions move {self.fused_bytes / total:.0%}")
        if self.bodies:
            lines.append("  bodies: " + ", ".join(f"{count} of {op}" for op, count in sorted(self.bodies.items())))
        if self.fused:
            lines.append("  fused: " + ", ".join(f"{count} {op}" for op, count in sorted(self.fused.items())))
        for op, reason in sorted(self.left, key=lambda each: (-self.left_bytes.get(each, 0), each)):
            share = f"{self.left_bytes.get((op, reason), 0) / total:.0%} of the bytes in " if total else ""
            lines.append(f"  left: {share}{self.left[op, reason]} {op}, because {reason}")
        for reason, count in sorted(self.formulas.items()):
            lines.append(f"  slow: {count} attention as the formula, which stores every score, because {reason}")
        return "\n".join(lines)


@dataclass(eq=False)
class Report:
    graphs: list[GraphReport] = field(default_factory=list)
    """Each graph that ran, once, in order."""

    def __str__(self) -> str:
        return "\n".join(map(str, self.graphs)) or "no compiled graph ran"


# Not by thread, because autograd runs a backward graph on a thread of its own.
open_reports: list[Report] = []


def note_run(graph: GraphReport) -> None:
    for each in open_reports:
        if graph not in each.graphs:
            each.graphs.append(graph)


@contextmanager
def report() -> Iterator[Report]:
    """Collect, for each compiled graph that runs in the block, which ops are fused and which are left to torch."""
    collected = Report()
    open_reports.append(collected)
    try:
        yield collected
    finally:
        open_reports.remove(collected)
