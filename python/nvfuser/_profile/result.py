"""The profile of one step, as data and as a table."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .._backend.common.report import GraphReport
from .._messages import in_bytes
from .page import page_of
from .records import Loss, Row
from .tables import HEADINGS, NUMBERS, cells_of, grouped, in_time

_WIDTH = 118


@dataclass(repr=False)
class StepProfile:
    """Where the time of one step goes. Times are in milliseconds. `str()` gives a table, and `save` a page."""

    gpu: str
    is_estimate: bool
    """If so, nothing was measured, and `step_ms` is `gpu_ms`."""
    step_ms: float
    host_ms: float | None
    """The time until the host has issued all of the step, with any that it spends waiting for values."""
    gpu_ms: float
    """For how long the GPU was busy."""
    peak_bytes: int
    rows: list[Row]
    """In the order in which they started."""
    losses: list[Loss]
    """The largest comes first."""
    graphs: Sequence[GraphReport]
    """The compiled graphs that ran, as `nvfuser.report` gives them."""

    @property
    def floor_ms(self) -> float:
        return sum(row.floor_ms for row in self.rows)

    def _summary(self) -> list[str]:
        if self.host_ms is None:
            step = f"Estimated for {self.gpu}, not measured: the GPU needs about {in_time(self.gpu_ms)} for a step."
        else:
            step = f"Measured on {self.gpu}: a step takes {in_time(self.step_ms)}. The GPU is busy for "
            step += f"{in_time(self.gpu_ms)}, and the host for {in_time(self.host_ms)}."
        shares = (
            f"{sum(row.time_ms for row in rows) / (sum(row.time_ms for row in self.rows) or 1):.0%} in {words}"
            for kind, words in _KINDS.items()
            if (rows := [row for row in self.rows if row.kind == kind])
        )
        memory = f"Peak memory is {'about ' * self.is_estimate}{in_bytes(self.peak_bytes)}."
        lines = [step, f"Of the GPU's time: {', '.join(shares)}.", f"The floor is {in_time(self.floor_ms)}. {memory}"]
        # Gradients flow through forward graphs, so these are pieces of one model. An optimiser's graph is not one.
        if (pieces := sum(each.kind == "forward" for each in self.graphs)) > 1:
            lines.append(f"The forward pass is {pieces} graphs, and nothing fuses across them.")
            lines[-1] += " TORCH_LOGS=graph_breaks shows what cuts it."
        return lines

    def table(self, limit: int | None = 20) -> str:
        """The summary, the largest losses, and up to `limit` lines of work. Equal work from one line shares a line."""
        lines = [wrapped for line in self._summary() for wrapped in textwrap.wrap(line, _WIDTH)]
        if self.losses:
            lines += ["", f"Largest losses{' (estimated)' * self.is_estimate}"]
        for loss in self.losses[: limit and 5]:
            lines += textwrap.wrap(f"{in_time(loss.time_ms):>9}  {loss.cause}", _WIDTH, subsequent_indent=" " * 11)
            lines += textwrap.wrap(loss.remedy, _WIDTH, initial_indent=" " * 11, subsequent_indent=" " * 11)
        groups = grouped(self.rows)
        headings = ["estimate" if self.is_estimate and each == "time" else each for each in HEADINGS]
        table = [headings, *(cells_of(group, self.gpu_ms) for group in groups[:limit])]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        formats = [f"{'>' if column < NUMBERS else '<'}{width}" for column, width in enumerate(widths)]
        lines += ["", *("  ".join(map(format, cells, formats)).rstrip() for cells in table)]
        if rest := groups[len(table) - 1 :]:
            lines.append(f"and {in_time(sum(row.time_ms for group in rest for row in group))} in {len(rest)} more")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self.table()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one HTML page with a timeline, which needs no other file and no network."""
        page = page_of(self._summary(), self.rows, self.losses, self.gpu_ms, self.is_estimate)
        Path(path).expanduser().write_text(page, encoding="utf-8", errors="backslashreplace")


_KINDS = {
    "generated": "generated kernels",
    "library": "torch's ops within compiled graphs",
    "eager": "eager ops",
    "unknown": "kernels of no torch op",
}
