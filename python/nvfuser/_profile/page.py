"""A step's profile as one HTML page. Every name passes through `escape`, and none reaches the page's script."""

from __future__ import annotations

import linecache
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template

from .._messages import in_bytes
from .records import Loss, Row
from .tables import HEADINGS, NUMBERS, cells_of, grouped, in_time

_TICKS = 10


def _details(row: Row) -> str:
    flops = f" and {row.flops / 1e9:.3g} GFLOP" if row.flops else ""
    lines = [
        row.name,
        f"{in_time(row.time_ms)}, from {in_time(row.start_ms)}",
        row.floor_ms and f"{in_bytes(row.bytes)}{flops}; the floor is {in_time(row.floor_ms)}",
        row.module,
        row.source,
        linecache.getline(row.file, row.line).strip(),
        row.reason and f"left to torch, because {row.reason}",
        *(f"also {each}" for each in row.other_sources),
        *(f"kernel {each[:200]}" for each in dict.fromkeys(row.kernels) if each != row.name),
    ]
    return escape("\n".join(each for each in lines if isinstance(each, str) and each))


def _timeline(rows: Sequence[Row], numbers: dict[Row, int]) -> str:
    span = max((row.start_ms + row.time_ms for row in rows), default=0) or 1
    lanes: dict[tuple[int, str], list[str]] = {}
    for row in rows:
        place = f"left:{row.start_ms / span:.4%};width:{row.time_ms / span:.4%}"
        bar = f'<i class="{row.kind}" data-group="{numbers[row]}" style="{place}" title="{_details(row)}"></i>'
        lanes.setdefault((row.stream, row.phase if row.kind != "unknown" else "other"), []).append(bar)
    has_streams = len({stream for stream, _ in lanes}) > 1
    parts = [
        f'<div class="lane"><b>{phase}{f", stream {stream}" * has_streams}</b>{"".join(bars)}</div>'
        for (stream, phase), bars in lanes.items()
    ]
    ticks = (f'<span style="left:{n / _TICKS:.0%}">{in_time(span * n / _TICKS)}</span>' for n in range(_TICKS))
    return "\n".join([*parts, f'<div class="axis">{"".join(ticks)}</div>'])


def _cells(tag: str, cells: Sequence[str]) -> str:
    classes = ("number" if position < NUMBERS else "text" for position in range(len(cells)))
    return "".join(f'<{tag} class="{kind}">{escape(cell)}</{tag}>' for kind, cell in zip(classes, cells, strict=True))


def _loss(loss: Loss, numbers: dict[Row, int]) -> str:
    groups = " ".join(map(str, sorted({numbers[row] for row in loss.rows})))
    words = f"<b>{in_time(loss.time_ms)}</b> {escape(loss.cause)} <em>{escape(loss.remedy)}</em>"
    return f'<li tabindex="0" data-groups="{groups}">{words}</li>'


def page_of(
    summary: Sequence[str], rows: Sequence[Row], losses: Sequence[Loss], gpu_ms: float, is_estimate: bool
) -> str:
    groups = grouped(rows)
    numbers = {row: number for number, group in enumerate(groups) for row in group}
    lines = (
        f'<tr tabindex="0" data-groups="{number}" title="{_details(group[0])}">'
        f"{_cells('td', cells_of(group, gpu_ms))}</tr>"
        for number, group in enumerate(groups)
    )
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    return Template(template).substitute(
        title="Estimated profile of a step" if is_estimate else "Profile of a step",
        summary="".join(f"<p>{escape(line)}</p>" for line in summary),
        losses="\n".join(_loss(each, numbers) for each in losses)
        or "<li>None reaches half a percent of the step.</li>",
        timeline=_timeline(rows, numbers),
        headings=_cells("th", HEADINGS),
        lines="\n".join(lines),
    )
