"""Time the planner's choice beside the tuner's and Inductor's on random shapes, to show where a threshold is wrong."""

from __future__ import annotations

import argparse
import json
import logging
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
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


def _engines(kind: str, with_inductor: bool) -> dict[str, Callable[..., Any]]:
    function = KINDS[kind].function
    torch.compiler.reset()
    ours = {"default": nvfuser.fuse(function), "tuned": nvfuser.fuse(function, autotune=True)}
    return ours | ({"inductor": torch.compile(function, dynamic=False, fullgraph=True)} if with_inductor else {})


def _compile(kind: str, shape: Shape, with_inductor: bool) -> None:
    """Fill the caches on disk. What fails here fails again when it is measured."""
    with suppress(Exception):
        for function in _engines(kind, with_inductor).values():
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
    log, logger = BufferingHandler(10**6), logging.getLogger("nvfuser")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [log], False
    inputs = KINDS[kind].inputs(shape)
    expected = as_list(KINDS[kind].function(*(x.float() if x.dtype == torch.bfloat16 else x for x in inputs)))
    row: Row = {}
    for engine, function in _engines(kind, with_inductor).items():
        row["bytes"] = bytes_of(inputs + as_list(function(*inputs)))
        row[engine], outputs = gpu_microseconds(function, inputs, row["bytes"])
        if "dropout" not in kind:
            _check(outputs, expected)
    row["copy"], _ = gpu_microseconds(torch.neg, [torch.randn(row["bytes"] // 8, device=DEVICE)], row["bytes"])
    row["choices"] = [message for each in log.buffer if (message := each.getMessage()).startswith("tuned")]
    return row


def _in_processes(count: int) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(count, multiprocessing.get_context("spawn"))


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
    with _in_processes(min(len(os.sched_getaffinity(0)), len(cases))) as pool:
        for case in cases if DEVICE == "cuda" else ():
            pool.submit(_compile, *case, with_inductor)
    rows: dict[str, Row] = {}
    for kind, shape in cases:
        name = f"{kind} {'x'.join(map(str, shape))}"
        try:
            rows[name] = _measure(kind, shape, with_inductor)
        except Exception as error:
            rows[name] = {"failed": f"{type(error).__name__}: {error}"[:300]}
        print(name, json.dumps(rows[name]), flush=True)
        saved.write_text(json.dumps({"setting": setting(), "rows": rows}, indent=1), encoding="utf-8")
    return rows


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep", description=__doc__)
    parser.add_argument("--shapes", type=int, default=10 * len(KINDS), help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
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
