"""The jobs' figures as a table, and the ratios that sum them up, each with its limit."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import geometric_mean
from typing import TypeAlias

from ..bars import Bar, worst
from ..results import OURS, Row
from ..tables import cell, table

Rows: TypeAlias = dict[str, dict[str, Row]]
"""By job and then by backend."""

_COLUMNS = {
    "step_ms": ("Step, ms", 2),
    "gpu_ms": ("GPU time, ms", 2),
    "kernels": ("Kernels", 0),
    "peak_gib": ("Peak, GiB", 2),
    "distance": ("Distance from eager", 4),
}
# A step that only updates in place, or that replays a CUDA graph, allocates too little for a ratio to mean anything.
_LEAST_PEAK_GIB = 0.1


def failures(rows: Rows) -> dict[str, str]:
    return {f"{job}, {name}": row["failed"] for job in rows for name, row in rows[job].items() if "failed" in row}


def jobs_table(rows: Rows) -> str:
    lines = (
        [f"{job}, {backend}", *("failed" if "failed" in row else cell(row.get(k), n) for k, (_, n) in _COLUMNS.items())]
        for job in rows
        for backend, row in rows[job].items()
    )
    return table(["", *(heading for heading, _ in _COLUMNS.values())], lines)


def steps_of(rows: Rows) -> dict[str, dict[str, float]]:
    """The step times of the jobs that both nvfuser and Inductor ran."""
    both = _ratios(rows, "step_ms", "inductor")
    return {job: {backend: rows[job][backend]["step_ms"] for backend in (OURS, "inductor")} for job in both}


def _ratios(rows: Rows, key: str, peer: str, peers_key: str | None = None, least: float = 0) -> dict[str, float]:
    pairs = {job: (row.get(OURS, {}).get(key), row.get(peer, {}).get(peers_key or key)) for job, row in rows.items()}
    return {job: ours / theirs for job, (ours, theirs) in pairs.items() if ours and theirs and theirs > least}


def bars(rows: Rows) -> Iterator[Bar]:
    has_failures = bool(failures(rows))

    def mean(label: str, ratios: dict[str, float], limit: float) -> Bar:
        return Bar(f"{label}, geometric mean", geometric_mean(ratios.values()) if ratios else None, limit, has_failures)

    decoding = {job: row for job, row in rows.items() if job.startswith("decode")}
    rows = {job: row for job, row in rows.items() if job not in decoding}
    steps = _ratios(rows, "step_ms", "inductor")
    yield mean("Step / Inductor's", steps, 0.75)
    yield worst("Step / Inductor's", steps, 1.0, has_failures)
    yield mean("GPU time / Inductor's", _ratios(rows, "gpu_ms", "inductor"), 0.87)
    yield mean("Step / own GPU time", _ratios(rows, "step_ms", OURS, "gpu_ms"), 1.3)
    yield worst("Peak / Inductor's", _ratios(rows, "peak_gib", "inductor", least=_LEAST_PEAK_GIB), 1.03, has_failures)
    optimizing = {job: row for job, row in rows.items() if job.startswith("optimize")}
    for label, key, limit in ("step", "step_ms", 1.2), ("GPU time", "gpu_ms", 0.95):
        ratio = max(_ratios(optimizing, key, "eager").values(), default=None)
        yield Bar(f"Optimiser {label} / eager's fused one", ratio, limit, has_failures)
    yield worst("Decoding step / Inductor's", _ratios(decoding, "step_ms", "inductor"), 0.6, has_failures)
