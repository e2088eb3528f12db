"""Time training steps of whole models beside Inductor. A whole run rewrites them in docs/performance.md."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from .page import replace_results
from .supervisor import ROOT, environment_for
from .tables import table

MODELS = ["gpt2", "llama", "resnet50"]
BACKENDS = ["eager", "inductor", "nvfuser"]
_FIGURES = {
    "step_ms": ("Step, ms", 1),
    "cold_start_s": ("Cold start, s", 1),
    "warm_start_s": ("Warm start, s", 1),
    "peak_gib": ("Peak, GiB", 1),
    "gradient_error": ("Gradient error", 4),
}


def _measure(name: str, backend: str, is_small: bool) -> tuple[str, dict[str, float]]:
    row: dict[str, float] = {}
    with tempfile.TemporaryDirectory() as caches:
        for only_start in [False] if backend == "eager" else [False, True]:
            request = json.dumps({"name": name, "backend": backend, "is_small": is_small, "only_start": only_start})
            command = [sys.executable, "-m", f"{__package__}.training", request]
            run = subprocess.run(command, env=environment_for(Path(caches), backend), stdout=subprocess.PIPE, text=True)
            if run.returncode != 0:
                sys.exit(f"{name} under {backend}: exit status {run.returncode}")
            answer = json.loads(run.stdout.splitlines()[-1])
            row |= answer["row"]
    return answer["setting"], row


def _blocks(results: dict[str, Any]) -> list[str]:
    lines = [
        [
            f"{name}, {backend}",
            *(f"{row[key]:.{digits}f}" if key in row else "-" for key, (_, digits) in _FIGURES.items()),
        ]
        for name, rows in results["rows"].items()
        for backend, row in rows.items()
    ]
    pairs = [
        (rows["nvfuser"], rows["inductor"]) for rows in results["rows"].values() if {"nvfuser", "inductor"} <= set(rows)
    ]
    ratios = [[ours[key] / theirs[key] for ours, theirs in pairs if theirs[key]] for key in _FIGURES]
    for label, summary in ("geometric mean", geometric_mean), ("worst", max):
        lines.append([f"nvfuser / inductor, {label}", *(f"{summary(each):.2f}" if each else "-" for each in ratios)])
    return [f"Measured on {results['setting']}.", table(["", *(heading for heading, _ in _FIGURES.values())], lines)]


def parser_for(name: str, description: str | None) -> argparse.ArgumentParser:
    """The options of a command that compares backends."""
    parser = argparse.ArgumentParser(prog=f"python -m benchmarks.{name}", description=description)
    add = parser.add_argument
    add("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    add("--out", type=Path, default=ROOT / "build" / "benchmarks", metavar="DIR", help=f"where {name}.json goes")
    add("--report", type=Path, metavar="DIR", help=f"measure nothing, and write the page from DIR/{name}.json")
    add("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    add("--small", action="store_true", help="tiny models, to try the benchmark itself; needs no GPU")
    return parser


def main() -> None:
    parser = parser_for("models", __doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    options = parser.parse_args()
    saved = (options.report or options.out) / "models.json"
    if not options.report:
        options.out.mkdir(parents=True, exist_ok=True)
        measured: dict[str, Any] = {"rows": {name: {} for name in options.models}}
        for name in options.models:
            for backend in options.backends:
                measured["setting"], measured["rows"][name][backend] = _measure(name, backend, options.small)
                saved.write_text(json.dumps(measured, indent=1) + "\n")
    if not saved.exists():
        sys.exit(f"there is no {saved}")
    blocks = _blocks(json.loads(saved.read_text()))
    print(*blocks, sep="\n\n")
    if options.report or (options.models == MODELS and options.backends == BACKENDS and not options.small):
        replace_results(options.page, "benchmarks.models", blocks)


if __name__ == "__main__":
    main()
