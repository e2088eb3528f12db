"""Time the schedules of docs/scheduling.md beside the automatic plans. On a GPU, also rewrite that page's results."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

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
COPY_BAR = 1.10


class Kernel(NamedTuple):
    #: The names of a definition and a schedule of the page.
    define: str
    arrange: str
    dtype: torch.dtype = torch.float32
    #: It takes a vector as well as a matrix.
    takes_vector: bool = False
    uses_tma: bool = False
    #: It is timed beside a copy, and not beside its own automatic plan.
    races_copy: bool = False


KERNELS = [
    Kernel("biased_relu", "in_vectors", takes_vector=True),
    Kernel("row_sums", "block_for_each_row"),
    Kernel("rms_norm", "row_in_registers", torch.bfloat16, takes_vector=True),
    Kernel("transpose", "through_tiles"),
    Kernel("transpose", "through_swizzled_boxes", uses_tma=True, races_copy=True),
    Kernel("rms_norm", "rows_through_a_ring", torch.bfloat16, takes_vector=True, uses_tma=True),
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
    lines, has_missed = [], False
    for kernel in KERNELS:
        if kernel.uses_tma and not tutorial["has_tma"]:
            continue
        by_hand = tutorial["scheduled"](tutorial[kernel.define], tutorial[kernel.arrange])
        with FusionDefinition() as automatic:
            tutorial[kernel.define](automatic)
        for shape in [(12, 72)] if options.small else SHAPES:
            sizes = [shape, shape[1:]][: 1 + kernel.takes_vector]
            inputs = [torch.randn(size, device=DEVICE).to(kernel.dtype) for size in sizes]
            rival_us, expected = _measure(automatic.execute, inputs)
            if kernel.races_copy:
                rival_us, _ = _measure(lambda given: [given[0].clone()], inputs)
            scheduled_us, outputs = _measure(by_hand.manual_execute, inputs)
            torch.testing.assert_close(outputs, expected, atol=1e-3, rtol=2 * torch.finfo(kernel.dtype).eps)
            ratio = scheduled_us / rival_us
            has_missed |= ratio > (COPY_BAR if kernel.races_copy else BAR)
            name = f"`{kernel.define}`{' by TMA' * kernel.uses_tma} {shape[0]}x{shape[1]}"
            rival = f"{rival_us:.1f}{' (a copy)' * kernel.races_copy}"
            lines.append([name, f"{scheduled_us:.1f}", rival, f"{ratio:.2f}"])
    results = table(["", "By hand, µs", "Automatic, µs", "Ratio"], lines)
    print(results)
    if options.small:
        return 0
    setting = f"Measured on {torch.cuda.get_device_name()}, torch {torch.__version__}."
    replace_results(options.page, "benchmarks.schedules", [setting, results])
    return has_missed


if __name__ == "__main__":
    sys.exit(main())
