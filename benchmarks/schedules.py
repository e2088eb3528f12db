"""Time the schedules of docs/scheduling.md beside the automatic plans. On a GPU, also rewrite that page's results."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nvfuser_direct import FusionDefinition

from .inputs import DEVICE
from .page import replace_results
from .supervisor import ROOT
from .tables import table
from .timing import gpu_microseconds

TUTORIAL = ROOT / "docs" / "scheduling.md"
BAR = 1.25
# A definition and a schedule of the page, their dtype, and whether they take a vector as well as a matrix.
KERNELS = [
    ("biased_relu", "in_vectors", torch.float32, True),
    ("row_sums", "block_for_each_row", torch.float32, False),
    ("rms_norm", "row_in_registers", torch.bfloat16, True),
    ("transpose", "through_tiles", torch.float32, False),
]
SHAPES = [(16384, 4096), (5000, 6000)]


def _run_tutorial() -> dict[str, Any]:
    names: dict[str, Any] = {}
    exec("".join(re.findall(r"```python\n(.*?)```", TUTORIAL.read_text(encoding="utf-8"), re.DOTALL)), names)
    return names


def _measure(run: Callable[[list[Tensor]], list[Tensor]], inputs: list[Tensor]) -> tuple[float, list[Tensor]]:
    moved = sum(tensor.nbytes for tensor in [*inputs, *run(inputs)])
    return gpu_microseconds(lambda *given: run(list(given)), inputs, moved)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.schedules", description=__doc__)
    parser.add_argument("--page", type=Path, default=TUTORIAL, help="the page to write")
    parser.add_argument("--small", action="store_true", help="tiny tensors, to try the benchmark itself; needs no GPU")
    options = parser.parse_args()
    if DEVICE != "cuda" and not options.small:
        sys.exit("there is no GPU to time; --small tries the benchmark without one")
    tutorial = _run_tutorial()
    lines, ratios = [], []
    for define, arrange, dtype, takes_vector in KERNELS:
        by_hand = tutorial["scheduled"](tutorial[define], tutorial[arrange])
        with FusionDefinition() as automatic:
            tutorial[define](automatic)
        for shape in [(9, 72)] if options.small else SHAPES:
            inputs = [torch.randn(size, device=DEVICE).to(dtype) for size in [shape, shape[1:]][: 1 + takes_vector]]
            planned_us, expected = _measure(automatic.execute, inputs)
            scheduled_us, outputs = _measure(by_hand.manual_execute, inputs)
            torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=2 * torch.finfo(dtype).eps)
            ratios.append(scheduled_us / planned_us)
            name = f"`{define}` {shape[0]}x{shape[1]}"
            lines.append([name, f"{scheduled_us:.1f}", f"{planned_us:.1f}", f"{ratios[-1]:.2f}"])
    results = table(["", "By hand, µs", "Automatic, µs", "Ratio"], lines)
    print(results)
    if options.small:
        return 0
    setting = f"Measured on {torch.cuda.get_device_name()}, torch {torch.__version__}."
    replace_results(options.page, "benchmarks.schedules", [setting, results])
    return max(ratios) > BAR


if __name__ == "__main__":
    sys.exit(main())
