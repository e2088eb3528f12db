"""The results as Markdown."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from statistics import geometric_mean, median

from .bars import Bar
from .results import FROM_PYTORCH, OURS, PEERS, Results


def table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---", *["--:"] * (len(heading) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def cell(figure: float | None, digits: int = 2) -> str:
    return "-" if figure is None else f"{figure:.{digits}f}"


def bars_table(bars: Iterable[Bar]) -> str:
    rows = ([bar.label, cell(bar.figure), f"{bar.limit:g}", bar.verdict] for bar in bars)
    return table(["Bar", "Figure", "At most", "Verdict"], rows)


def figures_table(bars: Iterable[Bar]) -> str:
    """The figures that the bars judge, without their limits and verdicts."""
    rows = ([bar.label, "a case failed" if bar.has_failures else cell(bar.figure)] for bar in bars)
    return table(["Measure of nvfuser", "Figure"], rows)


def kernel_table(results: Results) -> str:
    times = {engine: results.figures(engine) for engine in ("copy", *PEERS, "backend", OURS) if engine in results.runs}
    to_copy, to_peer = results.ratios(OURS, "copy"), results.ratios(OURS, *PEERS)
    extra = {name: size / 2**20 for name, size in results.figures("latency", "extra_bytes").items()}
    names = dict.fromkeys(name for figures in (*times.values(), extra) for name in figures)

    def row(name: str) -> list[str]:
        cells = ["failed" if name in results.failures(e) else cell(times[e].get(name), 1) for e in times]
        return [name, *cells, *(cell(column.get(name)) for column in (to_copy, to_peer, extra))]

    return table(["GPU time, µs", *times, "ours / copy", "ours / fastest peer", "our extra MiB"], map(row, names))


def summary_table(results: Results) -> str:
    engines = [engine for engine in (*PEERS, *FROM_PYTORCH, OURS) if engine in results.runs]
    columns: dict[str, dict[str, str]] = {}
    for engine in engines:
        column = columns[engine] = {}
        if to_copy := results.ratios(engine, "copy"):
            column["GPU time / copy, geometric mean"] = cell(geometric_mean(to_copy.values()))
        if first_calls := results.figures(engine, "first_call_s"):
            column["First call, median, s"] = cell(median(first_calls.values()), 3)
        for name, microseconds in results.figures(engine, "host_us").items():
            column[f"Host time, {name}, µs"] = cell(microseconds, 1)
        column["Failed cases"] = str(len(results.failures(engine)))
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    return table(["", *engines], ([label, *(columns[e].get(label, "-") for e in engines)] for label in labels))
