"""Check that profiles agree with CUDA events around calls in a row, on each case that takes over 50 µs."""

from __future__ import annotations

import argparse
import statistics
import sys

import torch

import nvfuser

from .algebra import define
from .cases import CASES, Case
from .tables import table

BAR = 0.10
LEAST_MICROSECONDS = 50
_CALLS = 21


def _microseconds(case: Case) -> tuple[float, float]:
    inputs = case.inputs()
    fd = define(nvfuser, case.formula, inputs).fd
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for call in range(2 * _CALLS):
        if call == _CALLS:  # by now the host is ahead of the GPU
            start.record()
        fd.execute(inputs)
    end.record()
    with nvfuser.PythonProfiler() as profiler:
        for _ in range(_CALLS):
            fd.execute(inputs)
    profiled = statistics.median(profile.kernel_time_ms for profile in profiler.profiles)
    return profiled * 1e3, start.elapsed_time(end) / _CALLS * 1e3


def main() -> int:
    argparse.ArgumentParser(prog="python -m benchmarks.profiles", description=__doc__).parse_args()
    if not torch.cuda.is_available():
        sys.exit("there is no GPU to time")
    times = {name: _microseconds(case) for name, case in CASES.items() if case.times_gpu}
    ratios = {name: profiled / events for name, (profiled, events) in times.items() if events > LEAST_MICROSECONDS}
    lines = [[name, *(f"{each:.1f}" for each in times[name]), f"{ratio:.3f}"] for name, ratio in ratios.items()]
    print(table(["", "Profile, µs", "Events, µs", "Ratio"], lines))
    low, high = min(ratios.values()), max(ratios.values())
    print(f"On {torch.cuda.get_device_name()}, {len(ratios)} cases have ratios from {low:.3f} to {high:.3f}.")
    return max(1 - low, high - 1) > BAR


if __name__ == "__main__":
    sys.exit(main())
