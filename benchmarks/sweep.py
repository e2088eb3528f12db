"""Time the planner's choice beside the tuner's and Inductor's on random shapes, to show where a threshold is wrong."""

from __future__ import annotations

import argparse
import functools
import itertools
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack, suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch

import nvfuser

from .algebra import as_list
from .bars import Bar, worst
from .engines import bytes_of
from .fusions import Shape
from .inputs import DEVICE
from .kinds import KINDS, drawn
from .page import replace_results
from .results import Row
from .supervisor import ROOT, environment_for
from .tables import bars_table, cell, figures_table, table
from .timing import gpu_microseconds, setting

_MOST_ERROR = 0.01  # of a result's length


def _tuned(kind: str) -> Callable[..., Any]:
    return nvfuser.fuse(KINDS[kind].function, autotune=True)


@functools.cache
def _untuned(kind: str, shape: Shape, with_inductor: bool) -> dict[str, Callable[..., Any]]:
    """A worker keeps these, so that it need not trace them again when its turn on the GPU comes."""
    function = KINDS[kind].function
    torch._dynamo.config.recompile_limit += 1
    inductor = {"inductor": torch.compile(function, dynamic=False, fullgraph=True)} if with_inductor else {}
    return {"default": nvfuser.fuse(function), **inductor}


def _compile(kind: str, shape: Shape, with_inductor: bool) -> None:
    """What fails here fails again when it is measured."""
    with suppress(Exception):
        for function in _tuned(kind), *_untuned(kind, shape, with_inductor).values():
            function(*KINDS[kind].inputs(shape))
    torch.cuda.empty_cache()


def _check(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> None:
    for output, exact in zip(outputs, expected, strict=True):
        if not torch.dist(output.float(), exact.float()) <= _MOST_ERROR * exact.float().norm():
            raise ValueError("the result is wrong")


def _measure(kind: str, shape: Shape, with_inductor: bool) -> Row:
    # The records so far were made on a shared GPU, or for another size of the same class.
    for record in Path(os.environ["NVFUSER_CACHE_DIR"]).glob("*.tuned"):
        record.unlink()
    nvfuser.FusionCache.reset()
    log, logger = BufferingHandler(10**6), logging.getLogger("nvfuser")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [log], False
    inputs = KINDS[kind].inputs(shape)
    expected = as_list(KINDS[kind].function(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs)))
    row: Row = {}
    for engine, function in (_untuned(kind, shape, with_inductor) | {"tuned": _tuned(kind)}).items():
        row["bytes"] = bytes_of(inputs + as_list(function(*inputs)))
        row[engine], outputs = gpu_microseconds(function, inputs, row["bytes"])
        if "dropout" not in kind:
            _check(outputs, expected)
    row["copy"], _ = gpu_microseconds(torch.neg, [torch.randn(row["bytes"] // 8, device=DEVICE)], row["bytes"])
    row["choices"] = [message for each in log.buffer if (message := each.getMessage()).startswith("tuned")]
    del inputs, expected, outputs
    torch.cuda.empty_cache()  # the other workers need that memory
    return row


def _ratios(rows: dict[str, Row], engine: str, to: str) -> dict[str, float]:
    return {name: row[engine] / row[to] for name, row in rows.items() if to in row}


def _bars(rows: dict[str, Row]) -> list[Bar]:
    failed = any("failed" in row for row in rows.values())
    to_tuned = _ratios(rows, "default", "tuned")
    mean = geometric_mean(to_tuned.values()) if to_tuned else None
    return [
        Bar(f"Default / tuned, geometric mean of {len(to_tuned)}", mean, 1.03, failed),
        worst("Default / tuned", to_tuned, 1.15, failed),
        worst("Default / Inductor's", _ratios(rows, "default", "inductor"), 1.1, failed),
    ]


def _kinds_table(rows: dict[str, Row]) -> str:
    def line(kind: str) -> list[str]:
        own = {name: row for name, row in rows.items() if name.split()[0] == kind}
        ratios = (_ratios(own, "default", to).values() for to in ("copy", "tuned", "inductor"))
        return [kind, *(f"{cell(geometric_mean(each))} ({cell(max(each))})" if each else "-" for each in ratios)]

    heading = ["Default's time, mean (worst)", "/ copy", "/ tuned", "/ Inductor's"]
    return table(heading, map(line, dict.fromkeys(name.split()[0] for name in rows)))


def _sweep(cases: list[tuple[str, Shape]], with_inductor: bool, saved: Path) -> dict[str, Row]:
    """All compile at once, and are then measured one at a time."""
    rows: dict[str, Row] = {}
    with ExitStack() as stack:
        count, spawn = min(len(os.sched_getaffinity(0)), len(cases)), multiprocessing.get_context("spawn")
        workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in range(count)]
        owned = list(zip(itertools.cycle(workers), cases))
        wait([worker.submit(_compile, *case, with_inductor) for worker, case in owned])
        for worker, (kind, shape) in owned:
            name = f"{kind} {'x'.join(map(str, shape))}"
            try:
                rows[name] = worker.submit(_measure, kind, shape, with_inductor).result()
            except Exception as error:
                rows[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}
            print(name, json.dumps(rows[name]), flush=True)
            saved.write_text(json.dumps({"setting": setting(), "rows": rows}, indent=1), encoding="utf-8")
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--shapes", type=int, default=10 * len(KINDS), help="how many to draw")
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--only", default="", help="a pattern for the kinds' names; the page is then left alone")
    parser.add_argument("--without-inductor", action="store_true", help="the page is then left alone")
    parser.add_argument("--small", action="store_true", help="tiny tensors, which run without a GPU")
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "benchmarks", help="the folder for sweep.json")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    options = parser.parse_args(arguments)
    if DEVICE != "cuda" and not options.small:
        sys.exit("there is no GPU; --small runs without one")
    kinds = [name for name in KINDS if re.search(options.only, name)]
    if not kinds or options.shapes < 1:
        sys.exit(f"there is nothing to measure; the kinds are {', '.join(KINDS)}")
    cases = drawn(options.shapes, options.seed, kinds, (2**8, 2**10) if options.small else (2**20, 2**26))
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        os.environ.update(environment_for(Path(scratch), "nvfuser"), TORCHINDUCTOR_COMPILE_THREADS="1")
        rows = _sweep(cases, not options.without_inductor, options.out / "sweep.json")
    print(_kinds_table(rows), bars_table(_bars(rows)), sep="\n\n")
    if any("failed" in row for row in rows.values()):
        sys.exit(1)
    if not (options.small or options.only or options.without_inductor):
        blocks = [f"Measured on {setting()}.", figures_table(_bars(rows)), _kinds_table(rows)]
        replace_results(options.page, "benchmarks.sweep", blocks)


if __name__ == "__main__":
    main()
