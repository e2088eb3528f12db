"""All that a rank works out once for a signature of inputs, and how it then runs that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _C, _random
from .._define.fusion import Fusion
from .._runtime.executor_cache import LocalExecutorCache
from .._support.dtypes import TO_TORCH
from .._support.op_tables import RANDOM
from . import graph, lowering, stages, strategies
from .collectives import gather_numbers
from .layouts import Grid, Layout, Shape
from .rules import has_dropout

Execute: TypeAlias = Callable[[LocalExecutorCache, list[Any], torch.device], list[Tensor]]


class Whole(NamedTuple):
    """A tensor argument, as every rank sees it."""

    shape: Shape
    dtype: torch.dtype
    layout: Layout


class Result(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    layout: Layout
    written_input: int | None


@dataclass
class Plan:
    program: stages.Program
    local_shapes: list[tuple[int, Shape]]
    """The position and local shape of each argument that is on the device."""
    outputs: list[Result]
    draws: int
    has_dropout: bool
    shares_draws_on: list[int]
    """The mesh dimensions along which ranks must draw the same random numbers."""

    def run(
        self, arguments: list[Any], device: torch.device, group: Callable[[int], Any], execute: Execute
    ) -> list[Tensor]:
        for position, shape in self.local_shapes:
            if arguments[position].shape != shape:
                raise RuntimeError(
                    f"input {position}: expected this rank's shard to have sizes {list(shape)}, as torch.chunk cuts, "
                    f"but got {list(arguments[position].shape)}"
                )
            if arguments[position].device != device:
                raise RuntimeError(f"input {position} is on {arguments[position].device}, but this rank is on {device}")
        _C.check_inputs(arguments)  # torch may copy or send one before any fusion reads it
        seed, offset = self._random_state(device, group) if self.draws or self.has_dropout else (0, 0)
        slots: list[Any] = [*arguments, seed, offset, *self.program.slots]
        with _generator_at(seed, offset + self.draws, device) if self.has_dropout else nullcontext():
            for stage in self.program.stages:
                _run_stage(stage, slots, device, group, execute)
        results = (slots[slot] for slot in self.program.outputs)
        return [next(results) if each.written_input is None else arguments[each.written_input] for each in self.outputs]

    def absent_outputs(self, device: torch.device) -> list[Tensor]:
        """For a rank outside the mesh."""
        return [torch.empty(0, dtype=each.dtype, device=device) for each in self.outputs]

    def _random_state(self, device: torch.device, group: Callable[[int], Any]) -> Sequence[int]:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture the random numbers of a sharded fusion")
        state: Any = _random.next_state(-1 if device.type == "cpu" else device.index, self.draws + self.has_dropout)
        for dim in self.shares_draws_on:
            state = gather_numbers(state, device, group(dim))[0]
        return list(state)


def _run_stage(
    stage: stages.Stage, slots: list[Any], device: torch.device, group: Callable[[int], Any], execute: Execute
) -> None:
    if stage.runner is not None:
        results = execute(stage.runner, [slots[slot] for slot in stage.inputs], device)
        for slot, result in zip(stage.outputs, results, strict=True):
            slots[slot] = result
    started = []
    for collective, operand, is_spare, slot in stage.collectives:
        slots[slot], work = collective.start(slots[operand], is_spare, group(collective.dim))
        started.append(work)
    for work in filter(None, started):
        work.wait()
    for slot in stage.freed:
        slots[slot] = None


@contextmanager
def _generator_at(seed: int, offset: int, device: torch.device) -> Iterator[None]:
    """Attention takes its state from torch's generator, which for a while is the same on every rank."""
    generator = torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]
    state = generator.get_state()
    generator.manual_seed((seed * 0x9E3779B97F4A7C15 + offset + 1) % 2**63)
    try:
        yield
    finally:
        generator.set_state(state)


def _example_input(declared: _C.Val | None, whole: Whole) -> Tensor:
    """A meta tensor like the whole argument, with the strides that were declared, since a shard may have any."""
    if not isinstance(declared, _C.TensorView) or declared.ndim != len(whole.shape):
        return torch.empty(whole.shape, dtype=whole.dtype, device="meta")
    sizes = [1 if axis.is_broadcast() else size for axis, size in zip(declared.dims(), whole.shape, strict=True)]
    return torch.empty_permuted(sizes, declared.memory_order(), dtype=whole.dtype, device="meta").expand(whole.shape)


def make_plan(
    fusion: Fusion, pins: Mapping[int, Layout], options: _C.Options, grid: Grid, signature: Sequence[Any]
) -> Plan:
    """`signature` has a Whole for each tensor, and a type and a number for each scalar."""
    declared = dict(enumerate(fusion.inputs()))
    given = [
        _example_input(declared.get(i), each) if isinstance(each, Whole) else each[1]
        for i, each in enumerate(signature)
    ]
    whole = graph.graph_for(fusion, given, pins)
    layouts = [each.layout if isinstance(each, Whole) else grid.replicated for each in signature]
    sharded = strategies.shard(whole, layouts, grid)
    local = lowering.lower(whole, layouts, sharded, grid)
    drawing = [
        choice
        for choice in sharded.choices
        if has_dropout(choice.op) or (choice.op.name in RANDOM and choice.op.attributes[0] >= 0)
    ]
    shared = {dim for choice in drawing for dim, each in enumerate(choice.strategies) if each is None}
    return Plan(
        stages.cut(local, whole.cpu_scalars, options),
        [(node.detail, node.shape) for node in local.inputs if node.is_tensor and node.detail not in whole.cpu_scalars],
        [
            Result(each.value.shape, TO_TORCH[each.value.dtype], layout, each.written_input)
            for each, layout in zip(whole.outputs, sharded.outputs, strict=True)
        ],
        whole.draws,
        any(has_dropout(choice.op) for choice in drawing),
        sorted(dim for dim in shared if not grid.is_idle(dim)),
    )
