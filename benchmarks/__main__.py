"""Check and time nvfuser beside its peers. A whole run on a GPU also rewrites the results in docs/performance.md."""

from __future__ import annotations

import argparse
import re
import sys
import time
from pathlib import Path

from .bars import bars
from .page import write_page
from .results import ENGINES, Results
from .supervisor import ROOT, measure
from .tables import bars_table, kernel_table, summary_table


def _parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--engines", nargs="+", default=ENGINES, metavar="NAME", help=f"some of {', '.join(ENGINES)}")
    add("--only", default="", metavar="REGEX", help="the cases whose names match")
    add("--upstream", default="upstream", metavar="MODULE", help="what to import for upstream nvFuser")
    add("--out", type=Path, default=ROOT / "build" / "benchmarks", metavar="DIR", help="where the JSON goes")
    add("--report", type=Path, metavar="DIR", help="measure nothing, and write the page from the JSON in DIR")
    add("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    add("--small", action="store_true", help="tiny tensors, to try the benchmark itself; needs no GPU")
    add("--timeout", type=float, default=90, metavar="SECONDS", help="how long one case may take")
    options = parser.parse_args()
    options.engines = [name for names in options.engines for name in names.split(",")]
    if unknown := set(options.engines) - set(ENGINES):
        parser.error(f"unknown engines {sorted(unknown)}; choose from {', '.join(ENGINES)}")
    try:
        re.compile(options.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    return options


def _measure(options: argparse.Namespace) -> Results:
    options.out.mkdir(parents=True, exist_ok=True)
    runs = {}
    for engine in options.engines:
        start = time.monotonic()
        run = measure(
            engine, upstream=options.upstream, only=options.only, is_small=options.small, patience=options.timeout
        )
        if run is None:
            print(f"{engine}: left out, since it did not start", flush=True)
            # An older run's figures must not pass for this one's.
            (options.out / f"{engine}.json").unlink(missing_ok=True)
            continue
        run.save(options.out, engine)
        runs[engine] = run
        print(f"{engine}: {len(run.rows)} cases in {time.monotonic() - start:.0f} s", flush=True)
    return Results(runs)


def main() -> int:
    options = _parse()
    results = Results.load(options.report) if options.report else _measure(options)
    if not any(run.rows for run in results.runs.values()):
        sys.exit(f"no results in {options.report}" if options.report else "nothing was measured")
    failures = [f"{e}, {name}: {why}" for e in results.runs for name, why in results.failures(e).items()]
    verdicts = bars_table(bars(results))
    print(kernel_table(results), summary_table(results), *failures, results.setting, verdicts, sep="\n\n")
    is_complete = not failures and set(options.engines) - {"upstream"} <= results.runs.keys()
    is_whole = set(options.engines) == set(ENGINES) and not options.only and not options.small
    if options.report or (is_whole and is_complete):
        write_page(results, options.page)
    return 0 if options.report or is_complete else 1


if __name__ == "__main__":
    sys.exit(main())
