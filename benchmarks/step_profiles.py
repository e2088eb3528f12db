"""Check that the profile of a whole step adds up to the step's own time, and rewrite that in the manual."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import torch

import nvfuser

from .jobs.catalog import JOBS, Step
from .page import replace_results
from .supervisor import ROOT
from .tables import table
from .timing import setting, timed

BAR = 0.10
# The GPU bounds these, so their rows alone must account for the step.
_CHOSEN = ["train deit3", "train convnextv2", "infer resnext50"]
_HEADINGS = ["", "Step, ms", "Profile's step, ms", "Sum of its rows, ms", "Of those, of no op, ms"]


def _milliseconds(step: Step) -> list[float]:
    profile = nvfuser.profile(step)
    alone = statistics.median(timed(step, waits=True)[0] for _ in range(9)) * 1e3
    unknown = sum(row.time_ms for row in profile.rows if row.kind == "unknown")
    print(profile, end="\n\n", flush=True)
    return [alone, profile.step_ms, sum(row.time_ms for row in profile.rows), unknown]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.step_profiles", description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=_CHOSEN, metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no GPU to time")
    times = {name: _milliseconds(JOBS[name](False)("nvfuser")) for name in options.jobs}
    lines = [[name, *(f"{figure:.2f}" for figure in each)] for name, each in times.items()]
    blocks = [f"Measured on {setting()}.", table(_HEADINGS, lines)]
    print(*blocks, sep="\n\n")
    if options.jobs == _CHOSEN:
        replace_results(options.page, "benchmarks.step_profiles", blocks)
    return any(abs(figure / alone - 1) > BAR for alone, *figures, _ in times.values() for figure in figures)


if __name__ == "__main__":
    sys.exit(main())
