"""The process that compiles one job under each backend, waits until it has the machine alone, and measures it."""

from __future__ import annotations

import json
import math
import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ..inputs import DEVICE
from ..results import Row
from ..timing import setting, synchronize, timed
from .catalog import JOBS, Step

_WARMING_STEPS = 3  # CUDA graphs are recorded in the second, and an optimiser's state exists only after the first
_ROUNDS = 7
_STEPS_IN_A_ROUND = 4
_LISTED_KERNELS = 12


def busy_time(spans: Iterable[tuple[float, float]]) -> float:
    """For how long any of the spans lasts. A kernel may start while the one before it drains."""
    total, reached = 0.0, -math.inf
    for start, end in sorted(spans):
        total += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return total


def _on_the_gpu(step: Step) -> Row:
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_allocated()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        synchronize()
    peak = torch.cuda.max_memory_allocated() - held
    spans = defaultdict(list)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation:
            spans[event.name[:120]].append((event.time_range.start / 1e3, event.time_range.end / 1e3))
    every = [span for each in spans.values() for span in each]
    longest = sorted(((busy_time(each), len(each), name) for name, each in spans.items()), reverse=True)
    figures = {"gpu_ms": busy_time(every), "kernels": len(every), "peak_gib": peak / 2**30}
    return figures | {"longest_kernels": longest[:_LISTED_KERNELS]}


def _repeat(step: Step, count: int) -> None:
    for _ in range(count):
        step()


def _first_result(step: Step) -> Tensor:
    """It is kept on the host, since all the jobs share the GPU's memory."""
    result = torch.cat([each.detach().float().cpu().flatten() for each in step()])
    if not result.isfinite().all():
        raise ValueError("the result is not finite")
    return result


def _warm_up(name: str, backends: list[str], is_small: bool) -> tuple[dict[str, Step], dict[str, Row]]:
    torch.manual_seed(0)
    job = JOBS[name](is_small)
    expected = _first_result(job("eager"))
    steps, rows = {}, {}
    for backend in backends:
        try:
            step = job(backend)
            row: Row = {"distance": float(torch.dist(_first_result(step), expected) / expected.norm())}
            _repeat(step, 0 if is_small else _WARMING_STEPS)
            steps[backend], rows[backend] = step, row
        except Exception as error:
            traceback.print_exc(limit=-3)
            rows[backend] = {"failed": f"{type(error).__name__}: {error}"[:300]}
        torch.cuda.empty_cache()
    return steps, rows


def _measure(steps: dict[str, Step], rows: dict[str, Row], is_small: bool) -> None:
    """The backends alternate, so that a slow spell of the host treats them alike."""
    rounds, count = (1, 1) if is_small else (_ROUNDS, _STEPS_IN_A_ROUND)
    repeats = [partial(_repeat, step, count) for step in steps.values()]
    samples = [[timed(repeat, waits=True)[0] for repeat in repeats] for _ in range(rounds)]
    for (backend, step), seconds in zip(steps.items(), zip(*samples, strict=True), strict=True):
        rows[backend]["step_ms"] = statistics.median(seconds) / count * 1e3
        if DEVICE == "cuda":
            rows[backend] |= _on_the_gpu(step)


def _publish(path: Path, content: object) -> None:
    """The file appears whole, since the command polls for it."""
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(content))
    draft.rename(path)


def main(folder: str, name: str, backends: list[str], is_small: bool) -> None:
    if DEVICE != "cuda" and not is_small:
        sys.exit(f"{name}: there is no GPU; --small runs without one")
    steps, rows = _warm_up(name, backends, is_small)
    _publish(Path(folder, "compiled"), setting())
    if sys.stdin.readline():
        _measure(steps, rows, is_small)
        _publish(Path(folder, "measured"), rows)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
