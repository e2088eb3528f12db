"""Checking and timing one case on one engine."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .algebra import as_list, define
from .cases import Case
from .checking import Expected
from .inputs import DEVICE
from .results import Row
from .timing import gpu_microseconds, host_microseconds, timed


def bytes_of(tensors: Sequence[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)


def measure_copy(case: Case) -> Row:
    if not case.times_gpu:
        return {}
    inputs = case.inputs()
    moved = bytes_of(inputs + as_list(case.eager(*inputs)))
    # Negation, because it is a kernel like the others, where a graph would make a true copy a memcpy node.
    source = torch.randn(moved // 8, device=DEVICE)
    return {"bytes": moved, "gpu_us": gpu_microseconds(torch.neg, [source], moved)[0]}


def measure_eager(case: Case) -> Row:
    # Unchecked, because it rounds after every op.
    return _measure(case, lambda _: case.eager, is_checked=False)


def _measure_compiled(backend: str, case: Case) -> Row:
    torch.compiler.reset()
    return _measure(case, lambda _: torch.compile(case.eager, backend=backend, dynamic=False, fullgraph=True))


measure_inductor = partial(_measure_compiled, "inductor")
measure_backend = partial(_measure_compiled, "nvfuser")


def measure_fuse(case: Case) -> Row:
    """Measure only host time, since the kernels of `fuse` are the backend's."""
    from nvfuser import fuse  # not at the top, where it would clash with upstream's package

    if not case.times_host:
        return {}
    fused = fuse(case.eager)
    row = _measure(case, lambda _: fused, times_gpu=False)
    row["host_us"], row["eager_host_us"] = host_microseconds([fused, case.eager], case.inputs())
    return row


def measure_fusion(package: ModuleType, case: Case) -> Row:
    formula = case.formula

    def build(inputs: list[Tensor]) -> Callable[..., Any]:
        fd = define(package, formula, inputs).fd
        return lambda *tensors: fd.execute(tensors)

    return _measure(case, build)


def _measure(
    case: Case, build: Callable[[list[Tensor]], Callable[..., Any]], *, is_checked: bool = True, times_gpu: bool = True
) -> Row:
    inputs = case.inputs()
    check = Expected(case, inputs).check if is_checked else lambda _: None

    def first_call() -> tuple[Callable[..., Any], list[Tensor]]:
        function = build(inputs)
        return function, as_list(function(*inputs))

    seconds, (function, outputs) = timed(first_call, waits=True)
    check(outputs)
    row: Row = {"bytes": bytes_of(inputs + outputs), "first_call_s": seconds}
    if case.times_host:
        (row["host_us"],) = host_microseconds([function], inputs)
    if case.times_gpu and times_gpu:
        row["gpu_us"], replayed = gpu_microseconds(function, inputs, row["bytes"])
        check(replayed)
    return row
