"""Clocks for the GPU and the host."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .algebra import as_list
from .inputs import DEVICE

_Result = TypeVar("_Result")

_ROTATED_BYTES = 400 * 2**20  # several times the largest L2
_MOST_SETS = 64
_SETTLING_SECONDS = 0.05


def setting() -> str:
    """What the times are measured on."""
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'CPU (emulated)'}, torch {torch.__version__}"


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def timed(action: Callable[[], _Result], *, waits: bool = False) -> tuple[float, _Result]:
    """Seconds on the host, from an idle GPU until `action` returns or, if `waits`, until its kernels finish."""
    synchronize()
    start = time.perf_counter()
    result = action()
    if waits:
        synchronize()
    return time.perf_counter() - start, result


def host_microseconds(functions: Sequence[Callable[..., Any]], inputs: Sequence[Tensor]) -> list[float]:
    """The host's time for a warm call of each function.

    On a shared machine even a plain Python loop halves its speed, for milliseconds or seconds at a time. The functions
    alternate, so that such a spell treats them alike.
    """
    calls = 50 if DEVICE == "cuda" else 1  # too few to fill the launch queue
    bursts = 201 if DEVICE == "cuda" else 21  # a core that was idle is slow for its first 10 ms or so

    def burst(function: Callable[..., Any]) -> None:
        for _ in range(calls):
            function(*inputs)

    samples = [[timed(partial(burst, function))[0] for function in functions] for _ in range(bursts)]
    return [statistics.median(seconds) / calls * 1e6 for seconds in zip(*samples, strict=True)]


def gpu_microseconds(function: Callable[..., Any], inputs: Sequence[Tensor], moved: int) -> tuple[float, list[Tensor]]:
    """The time of a call that moves `moved` bytes, and the outputs of one more replay, made over NaNs."""
    if DEVICE != "cuda":
        seconds, outputs = timed(lambda: function(*inputs))
        return seconds * 1e6, as_list(outputs)
    count = min(max(_ROTATED_BYTES // moved + 1, 2), _MOST_SETS)
    copies = [[tensor.clone() for tensor in inputs] for _ in range(count)]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        # Kept, so that no call is given the memory of an earlier one.
        results = [as_list(function(*copy)) for copy in copies]
    # A capture returns torch's spare memory to the driver, which slows kernels by a tenth for about 1.5 ms a GiB.
    time.sleep(_SETTLING_SECONDS)
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    graph.replay()
    for mark in marks:
        graph.replay()
        graph.replay()
        mark.record()
    for output in results[-1]:
        output.fill_(torch.nan)
    graph.replay()
    synchronize()
    milliseconds = statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))
    return milliseconds * 1e3 / (2 * count), [output.clone() for output in results[-1]]


def microseconds_in_turns(calls: Sequence[Callable[[], Any]]) -> list[float]:
    """The GPU's time for each long call. They alternate, since a GPU at its power limit keeps changing its clock."""
    if DEVICE != "cuda":
        return [timed(call)[0] * 1e6 for call in calls]
    repeats, graphs = 8, []
    for call in calls:
        call()
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            for _ in range(repeats):
                call()
    time.sleep(_SETTLING_SECONDS)

    def milliseconds(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    samples = [[*map(milliseconds, graphs)] for _ in range(11)]
    return [statistics.median(each) * 1e3 / repeats for each in zip(*samples, strict=True)]
