"""What nvfuser costs besides its kernels: start-up, new shapes, planning and memory."""

from __future__ import annotations

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import nvfuser

from . import fusions
from .algebra import Value, define
from .cases import CASES, Case
from .engines import bytes_of
from .inputs import DEVICE, full, per_channel, positive
from .results import Row
from .timing import timed

# Enough to outlast the spells in which a shared host runs at half speed.
_NEW_SHAPES = 64 if DEVICE == "cuda" else 16
_NEW_PROCESSES = 5 if DEVICE == "cuda" else 1


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise RuntimeError(complaint)


def _counted(action: Callable[[], Any], *, waits: bool = False) -> Row:
    before = nvfuser.stats()
    seconds, _ = timed(action, waits=waits)
    growth = {name: count - before[name] for name, count in nvfuser.stats().items()}
    return {
        "ms": seconds * 1e3,
        "compiles": growth["nvrtc_compiles"] + growth["emulator_compiles"],
        "disk_hits": growth["disk_cache_hits"],
        "kernels": growth["kernel_launches"],
    }


def _first_call(case: Case) -> Row:
    inputs, formula = case.inputs(), case.formula
    return _counted(lambda: define(nvfuser, formula, inputs).fd.execute(inputs), waits=True)


def warm_disk_cache(case: Case) -> Row:
    _first_call(case)
    command = [sys.executable, "-m", __name__, case.name, *(["small"] if case.shape == case.small_shape else [])]
    rows = [json.loads(subprocess.check_output(command).splitlines()[-1]) for _ in range(_NEW_PROCESSES)]
    for row in rows:
        _require(row["compiles"] == 0 < row["disk_hits"], f"a new process did not load its kernels from disk: {row}")
    times = [row["ms"] for row in rows]
    return {"ms": statistics.median(times), "least_ms": min(times), "most_ms": max(times)}


def _new_shapes(fd: Any, inputs_of: Callable[[int], list[torch.Tensor]], rows: int) -> Row:
    # Largest first, so that torch's allocator has the memory already. Odd counts are alike in what divides them.
    first, *others = (inputs_of(rows + 1 + 2 * step) for step in range(_NEW_SHAPES, -1, -1))
    fd.execute(first)
    calls = [_counted(partial(fd.execute, inputs)) for inputs in others]
    reusing = [call for call in calls if call["compiles"] == call["disk_hits"] == 0]
    # A shape may cross a threshold of the planner; it is then not what is measured here.
    _require(len(reusing) >= _NEW_SHAPES - 2, f"only {len(reusing)} of {_NEW_SHAPES} shapes reused their kernels")
    return {
        "ms": statistics.median(call["ms"] for call in reusing),
        "warm_ms": statistics.median(_counted(partial(fd.execute, inputs))["ms"] for inputs in others),
        "shapes": len(reusing),
        "kernels": reusing[0]["kernels"],
    }


def new_shape_of_layer_norm(rows: int, columns: int) -> Row:
    def inputs_of(rows: int) -> list[torch.Tensor]:
        return [maker(rows, columns) for maker in (full, per_channel, per_channel)]

    return _new_shapes(define(nvfuser, fusions.layer_norm, inputs_of(rows)).fd, inputs_of, rows)


def _pointwise(x: Value, ops: int) -> Value:
    for step in range(ops):
        x = x + 0.25 if step % 2 else x * 0.75
    return x


def _ten_kernels(x: Value) -> Value:
    for stage in range(10):
        # Explicit cuts, so that the count does not move with the planner.
        x = _pointwise(x.segment_set(), 16) if stage else _pointwise(x, 17)
        x = x / x.sum([1]).along(x, 0)
    return x


def new_shape_of_ten_kernels(rows: int, columns: int) -> Row:
    recording = define(nvfuser, _ten_kernels, [positive(rows, columns)])
    row = _new_shapes(recording.fd, lambda rows: [positive(rows, columns)], rows)
    counts = recording.op_count, row["kernels"]
    _require(counts == (200, 10), f"expected 200 ops and 10 kernels, but got {counts}")
    return row


def _alternating_sums(x: Value, ops: int) -> Value:
    for stage in range(ops // 20):
        x = _pointwise(x, 17)
        x = x / x.sum([stage % 2]).along(x, 1 - stage % 2)
    return x


def planning(formula: Callable[[Value, int], Value], ops: int) -> Row:
    inputs = [torch.empty(256, 256, device="meta")]

    def milliseconds(ops: int) -> float:
        recording = define(nvfuser, partial(formula, ops=ops), inputs)
        _require(recording.op_count == ops, f"expected {ops} ops, but got {recording.op_count}")
        # `compile_for` plans every time, and after the first finds its kernels on disk.
        _, *calls = (_counted(partial(recording.fd.compile_for, inputs)) for _ in range(4))
        _require(not any(call["compiles"] for call in calls), "planning again compiled again")
        return min(call["ms"] for call in calls)

    few, many = milliseconds(ops // 10), milliseconds(ops)
    return {"few_ms": few, "many_ms": many, "growth": many / few}


def allocation(case: Case) -> Row:
    if DEVICE != "cuda":
        return {}
    inputs = case.inputs()
    fd = define(nvfuser, case.formula, inputs).fd
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats()["requested_bytes.all.current"]
    _, outputs = timed(partial(fd.execute, inputs), waits=True)
    peak = torch.cuda.memory_stats()["requested_bytes.all.peak"] - before
    return {"bytes": bytes_of([*inputs, *outputs]), "peak_bytes": peak, "extra_bytes": peak - bytes_of(outputs)}


def measurements(cases: dict[str, Case], is_small: bool) -> dict[str, Callable[[], Row]]:
    shape, ops = ((8, 32), 200) if is_small else ((2048, 1024), 10_000)
    return {
        "warm disk cache": partial(warm_disk_cache, cases["layer_norm 8192x4096"]),
        "new shape, layer norm": partial(new_shape_of_layer_norm, *shape),
        "new shape, ten kernels": partial(new_shape_of_ten_kernels, *shape),
        "planning, one kernel": partial(planning, _pointwise, ops),
        "planning, many kernels": partial(planning, _alternating_sums, ops),
        **{name: partial(allocation, case) for name, case in cases.items()},
    }


if __name__ == "__main__":
    chosen = CASES[sys.argv[1]]
    print(json.dumps(_first_call(chosen.shrunken() if sys.argv[2:] else chosen)))
