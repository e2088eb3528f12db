"""Check that profiles agree with CUDA events on the cases that take over 50 µs, and rewrite that in the manual."""

from __future__ import annotations

import argparse
import statistics
import sys
from pathlib import Path

import torch

import nvfuser

from .algebra import define
from .cases import CASES, Case
from .page import replace_results
from .supervisor import ROOT
from .tables import table

BAR = 0.10
LEAST_MICROSECONDS = 50
_CALLS = 21


def _microseconds(case: Case) -> tuple[float, float, float]:
    """A call's time by the profile, by events around one call, and by events around calls in a row."""
    inputs = case.inputs()
    fd = define(nvfuser, case.formula, inputs).fd

    def between_events(calls: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        for call in range(_CALLS + calls):
            if call == _CALLS:  # by now the host is ahead of the GPU
                start.record()
            fd.execute(inputs)
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / calls * 1e3

    in_a_row = between_events(_CALLS)
    alone = statistics.median(between_events(1) for _ in range(5))
    with nvfuser.PythonProfiler() as profiler:
        for _ in range(_CALLS):
            fd.execute(inputs)
    return statistics.median(profile.kernel_time_ms for profile in profiler.profiles) * 1e3, alone, in_a_row


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.profiles", description=__doc__)
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no GPU to time")
    times = {name: _microseconds(case) for name, case in CASES.items() if case.times_gpu}
    times = {name: each for name, each in times.items() if each[1] > LEAST_MICROSECONDS}
    lines = [[name, *(f"{figure:.1f}" for figure in each)] for name, each in times.items()]
    print(table(["", "Profile, µs", "One call, µs", "In a row, µs"], lines))
    alone, in_a_row = ([each[0] / each[baseline] for each in times.values()] for baseline in (1, 2))
    summary = (
        f"Measured on {torch.cuda.get_device_name()}, over {len(times)} cases: a profile gives {min(alone):.2f} to "
        f"{max(alone):.2f} of the time between two events around one call,\nand {min(in_a_row):.2f} to "
        f"{max(in_a_row):.2f} of a call's time in a row of them, where kernels overlap."
    )
    print(summary)
    replace_results(options.page, "benchmarks.profiles", [summary])
    return max(abs(ratio - 1) for ratio in alone) > BAR


if __name__ == "__main__":
    sys.exit(main())
