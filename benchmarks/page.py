"""Puts results into the documentation."""

from __future__ import annotations

from pathlib import Path

from .bars import bars
from .chart import chart
from .results import Results
from .tables import figures_table, kernel_table, summary_table

END = "<!-- end of results -->"


def replace_results(page: Path, module: str, blocks: list[str]) -> None:
    """Replace what lies between the page's markers for the results of `python -m module`."""
    start = f"<!-- results: written by python -m {module} -->"
    before, _, rest = page.read_text(encoding="utf-8").partition(start)
    _, end, after = rest.partition(END)
    if not end:
        raise ValueError(f"{page} lacks the lines {start} and {END}")
    page.write_text("\n\n".join([before + start, *blocks, end + after]), encoding="utf-8")


def write_page(results: Results, page: Path) -> None:
    """Write the results, and beside them their chart."""
    picture = page.with_suffix(".svg")
    blocks = [
        f"Measured on {results.setting}.",
        summary_table(results),
        figures_table(bars(results)),
        f"![Each engine's GPU time over the copy's, for each case]({picture.name})",
        kernel_table(results),
    ]
    replace_results(page, "benchmarks", blocks)
    picture.write_text(chart(results), encoding="utf-8")
