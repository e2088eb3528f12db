"""Sorting the time that a step takes beyond its floor by cause, each with what to try."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from .._backend.common.report import GraphReport
from .._messages import counted, in_bytes
from .floors import LAUNCH_MS, Gpu
from .memory import Buffer
from .records import Loss, Row
from .tracing import Work

# A loss below this share of the step is not worth a line.
_LEAST_SHARE = 0.005

_COMPILE_IT = {
    "optimizer": 'Pass fused=True to the optimiser, or compile its step: torch.compile(step, backend="nvfuser").',
    "forward": 'Compile this code with backend="nvfuser". If you have, TORCH_LOGS=graph_breaks shows why it is not.',
    "backward": "Compile the forward code that these are the gradients of, and clear gradients by setting None.",
}


def _where(rows: Sequence[Row]) -> str:
    times: dict[str, float] = defaultdict(float)
    for row in rows:
        times[row.source.rpartition("/")[2] or row.module] += row.time_ms
    place = max(times, key=times.__getitem__)
    return f", {'above all ' if len(times) > 1 else ''}at {place}" if place else ""


def _is_unfused(work: Work) -> bool:
    return work.row.kind == "eager" and not work.row.flops and not _is_collective(work.row)


def _is_collective(row: Row) -> bool:
    return "c10d" in row.name or any("nccl" in each for each in row.kernels)


def _fused_bytes(stretch: Sequence[Work]) -> int:
    """What the ops would move as one kernel: each operand from before them, and each result that outlives them."""
    read: dict[Buffer, int] = {}
    written: dict[Buffer, int] = {}
    for work in stretch:
        read |= {buffer: size for buffer, size in work.read.items() if buffer not in written}
        written |= work.written
    after = stretch[-1].position + 1
    return sum(read.values()) + sum(size for buffer, size in written.items() if buffer.freed_before > after)


def _unfused(works: Sequence[Work], gpu: Gpu) -> Iterator[Loss]:
    stretches: dict[str, list[list[Work]]] = defaultdict(list)
    for phase, stretch in itertools.groupby(works, lambda each: each.row.phase if _is_unfused(each) else ""):
        stretches[phase].append(list(stretch))
    stretches.pop("", None)
    for phase, group in stretches.items():
        rows = [work.row for stretch in group for work in stretch]
        sizes = [*map(_fused_bytes, group)]
        lost = sum(row.time_ms for row in rows) - sum(gpu.usual_ms(size, 0, "float16") for size in sizes)
        part = "optimiser" if phase == "optimizer" else f"{phase} pass"
        cause = f"The {part} has {counted(len(rows), 'op')} outside compiled graphs{_where(rows)}. "
        cause += f"They move {in_bytes(sum(row.bytes for row in rows))}, and fused would move {in_bytes(sum(sizes))}."
        yield Loss(lost, cause, _COMPILE_IT[phase], rows)


def _diagnosis(work: Work, gpu: Gpu) -> tuple[str, str, float]:
    """What is wrong with work of this kind, what to try, and the time that it might then take."""
    row = work.row
    if _is_collective(row):
        return "Communication", "Overlap them with other work, or give each rank a larger batch.", row.floor_ms
    if row.flops and work.arithmetic in ("float32", "tf32"):
        remedy = "Use bfloat16, as by torch.autocast"
        remedy += ', or torch.set_float32_matmul_precision("high").' if work.arithmetic == "float32" else "."
        return f"Products in {work.arithmetic}", remedy, gpu.usual_ms(row.bytes // 2, row.flops, "float16")
    if row.floor_ms < LAUNCH_MS:
        return "Work too small to fill the GPU", "Use a larger batch.", row.floor_ms
    # No product reaches the nominal peak, so those are held to what a good one does.
    usual = gpu.usual_ms(row.bytes, row.flops, work.arithmetic)
    if row.kind == "generated":
        remedy = 'Try mode="max-autotune". `python -m nvfuser explain` shows the plan.'
        return f"{row.name} is slow for its size", remedy, usual
    if row.flops:
        return (
            f"{row.name} is slow for its size",
            "Make the sizes multiples of 64, or the batch larger.",
            usual,
        )
    reason = f", because {row.reason}" if row.reason else ""
    return (
        f"{row.name} is left to torch{reason}",
        "Write it with ops that fuse, so that its operands need not be stored.",
        0.0,
    )


def _of_rows(works: Sequence[Work], gpu: Gpu) -> Iterator[Loss]:
    losses: dict[str, Loss] = {}
    for work in (
        each for each in works if not _is_unfused(each) and (each.row.kind != "unknown" or _is_collective(each.row))
    ):
        cause, remedy, attainable = _diagnosis(work, gpu)
        loss = losses.setdefault(cause, Loss(0.0, cause, remedy))
        loss.time_ms += max(work.row.time_ms - attainable, 0)
        loss.rows.append(work.row)
    for loss in losses.values():
        loss.cause += f": {counted(len(loss.rows), 'call')}{_where(loss.rows)}."
        yield loss


def _idle(idle_ms: float, works: Sequence[Work], waits: Sequence[Row], graphs: Sequence[GraphReport]) -> Loss:
    remedies = []
    if waits:
        remedies.append(
            f"Read no value back within the step: the host waits {counted(len(waits), 'time')}{_where(waits)}."
        )
    if eager := sum(work.row.kind == "eager" for work in works):
        remedies.append(f"Compile the {counted(eager, 'op')} outside compiled graphs.")
    if (pieces := sum(each.kind != "backward" for each in graphs)) > 2:
        remedies.append(f"The step has {pieces} graphs; TORCH_LOGS=graph_breaks shows what cuts it.")
    remedies.append('Try mode="reduce-overhead", or a larger batch.')
    return Loss(idle_ms, "The GPU is idle, waiting for the host.", " ".join(remedies))


def _formulas(works: Sequence[Work], graphs: Sequence[GraphReport]) -> Iterator[Loss]:
    """The formula's two products move the scores, and the kernels between them move those about as much again."""
    reasons = {reason: None for graph in graphs for reason in graph.formulas}
    rows = [work.row for work in works if work.row.name == "aten.bmm"]
    if reasons and rows:
        cause = f"Attention runs as its formula, which stores every score, because {'; '.join(reasons)}."
        yield Loss(sum(row.time_ms for row in rows), cause, "Change that, so that a fused kernel takes it.", rows)


def losses_of(
    works: Sequence[Work], waits: Sequence[Row], graphs: Sequence[GraphReport], gpu: Gpu, step_ms: float, gpu_ms: float
) -> list[Loss]:
    formulas = list(_formulas(works, graphs))
    counted_already = {row for loss in formulas for row in loss.rows}
    others = [work for work in works if work.row not in counted_already]
    losses = [_idle(step_ms - gpu_ms, works, waits, graphs), *formulas, *_unfused(others, gpu), *_of_rows(others, gpu)]
    return sorted((each for each in losses if each.time_ms > _LEAST_SHARE * step_ms), key=lambda each: -each.time_ms)
