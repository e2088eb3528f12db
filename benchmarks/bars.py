"""The figures that sum up a run, each with the limit that the benchmark's output holds it to."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import geometric_mean, median

from .results import OURS, PEERS, Results


@dataclass(frozen=True)
class Bar:
    label: str
    figure: float | None
    limit: float
    has_failures: bool = False

    @property
    def verdict(self) -> str:
        if self.has_failures:
            return "FAIL (a case failed)"
        if self.figure is None:
            return "not measured"
        return "pass" if self.figure <= self.limit else "FAIL"


def allowance_used(results: Results) -> dict[str, float]:
    """For each case, what it allocates besides its outputs, over the larger of a tenth of its bytes and 8 MiB."""
    moved = results.figures("latency", "bytes")
    extra = results.figures("latency", "extra_bytes")
    return {name: extra[name] / max(moved[name] / 10, 8 * 2**20) for name in extra}


def worst(label: str, figures: dict[str, float], limit: float, has_failures: bool) -> Bar:
    if not figures:
        return Bar(f"{label}, worst case", None, limit, has_failures)
    name = max(figures, key=figures.__getitem__)
    return Bar(f"{label}, worst case ({name})", figures[name], limit, has_failures)


def _against_peers(results: Results) -> Iterator[Bar]:
    failures = results.failures(OURS)
    to_copy = list(results.ratios(OURS, "copy").values())
    yield Bar(
        f"GPU time / copy, geometric mean of {len(to_copy)}",
        geometric_mean(to_copy) if to_copy else None,
        1.2 if "H200" in results.gpu else 1.1,  # it has more bandwidth for the same arithmetic
        bool(failures),
    )
    yield worst("GPU time / fastest peer", results.ratios(OURS, *PEERS), 1.1, bool(failures))
    host = results.ratios(OURS, "upstream", key="host_us")
    for name in {**results.figures(OURS, "host_us"), **results.figures("upstream", "host_us")}:
        yield Bar(f"Host time / upstream's, {name}", host.get(name), 0.75, name in failures)
    ours, theirs = (results.figures(engine, "first_call_s") for engine in (OURS, "upstream"))
    shared = ours.keys() & theirs.keys()
    first = median(ours[name] for name in shared) / median(theirs[name] for name in shared) if shared else None
    yield Bar("Median first call with empty caches / upstream's", first, 0.45, bool(failures))


def _from_pytorch(results: Results) -> Iterator[Bar]:
    ratios = list(results.ratios("backend", OURS).values())
    mean = geometric_mean(ratios) if ratios else None
    yield Bar(
        "GPU time of the backend / FusionDefinition's, geometric mean", mean, 1.1, bool(results.failures("backend"))
    )
    fused, eager = (results.figures("fuse", key) for key in ("host_us", "eager_host_us"))
    host = {name: fused[name] / eager[name] for name in eager}
    yield worst("Host time of fuse / eager's", host, 1, bool(results.failures("fuse")))


_LATENCIES = [
    ("warm disk cache", "ms", "First call of a new process with a warm disk cache, ms", 10),
    ("new shape, layer norm", "ms", "New shape of a layer norm, ms", 0.25),
    ("new shape, ten kernels", "ms", "New shape of 200 ops in ten kernels, ms", 5),
    ("planning, one kernel", "growth", "Planning 10,000 ops / 1,000, one kernel", 15),
    ("planning, many kernels", "growth", "Planning 10,000 ops / 1,000, many kernels", 15),
]


def bars(results: Results) -> Iterator[Bar]:
    yield from _against_peers(results)
    failures = results.failures("latency")
    for name, key, label, limit in _LATENCIES:
        yield Bar(label, results.figures("latency", key).get(name), limit, failures.pop(name, None) is not None)
    yield worst("Memory beyond the outputs / allowance", allowance_used(results), 1, bool(failures))
    yield from _from_pytorch(results)
