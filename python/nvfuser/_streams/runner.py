"""A fusion's plans for recent signatures, and running their loops on streams."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _C, _library, _random
from .._define.fusion import Fusion
from .._distributed.graph import Graph, Value, deciding_inputs, graph_for
from .._distributed.layouts import chunks
from .._distributed.plans import Execute
from .._support.bounded import remember
from .._support.devices import CPU, Device, device_index, device_of_run
from .._support.dtypes import TO_TORCH
from .._support.values import flattened
from . import cuts, stages
from .parts import Fused, Part, Planner, Step, Use

_PLANS_KEPT = 256
#: Torch has no more streams than this to give, so later trips use those of earlier ones.
_MOST_STREAMS = 32


class _SideStreams(threading.local):
    """Each stream has its own cached memory and cuBLAS workspace, so calls reuse them. Threads do not: a capture in one
    would take in the other's work.
    """

    def __init__(self) -> None:
        self._streams: dict[tuple[torch.device, int], Any] = {}

    def of(self, device: torch.device, trip: int) -> Any:
        key = device, trip % _MOST_STREAMS
        if key not in self._streams:
            self._streams[key] = torch.cpu.Stream() if device.type == "cpu" else torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        return self._streams[key]


_side_streams = _SideStreams()


class _Plan(NamedTuple):
    graph: Graph
    arguments: list[Value]
    steps: list[Step]


class _Run:
    """The tensors of one call."""

    def __init__(self, whole: dict[Value, Any], device: torch.device, execute: Execute) -> None:
        self.whole, self.device, self.execute = whole, device, execute

    def step(self, step: Step) -> None:
        if step.count:
            self._loop(step)
        else:
            self.whole |= self._trip(step.trips[0], 0)
        for value in step.freed:
            self.whole.pop(value, None)

    def _loop(self, step: Step) -> None:
        """Torch's allocator gives memory back to the stream that it was allocated on, whoever else still uses it.

        So whatever two streams share is allocated on the caller's before the trips, and is held until that has been
        made to wait for them, also if one fails. All else is allocated and used on one trip's stream.
        """
        for value, order in step.allocated.items():
            dtype = TO_TORCH[value.dtype]
            self.whole[value] = torch.empty_permuted(value.shape, list(order), dtype=dtype, device=self.device)
        module = torch.get_device_module(self.device)
        caller, started = module.current_stream(self.device), []
        try:
            for trip, parts in enumerate(step.trips):
                stream = _side_streams.of(self.device, trip)
                if trip < _MOST_STREAMS:
                    stream.wait_stream(caller)
                    started.append(stream)
                with module.stream(stream):
                    self._trip(parts, trip)
        finally:
            for stream in started:
                caller.wait_stream(stream)

    def _trip(self, parts: list[Part], trip: int) -> dict[Value, Tensor]:
        made: dict[Value, Tensor] = {}

        def fetched(use: Use) -> Any:
            if use.value in made:
                return made[use.value]
            if use.cut is None:
                return self.whole[use.value]
            span = chunks(use.value.shape[use.cut.axis], use.cut.count)[trip]
            return self.whole[use.value].narrow(use.cut.axis, span.start, len(span))

        for part in parts:
            if isinstance(part, Fused):
                arguments = [fetched(each) if isinstance(each, Use) else each for each in part.arguments]
                made.update(zip(part.results, self.execute(part.runner, arguments, self.device), strict=True))
                continue
            if (value := part.result.value) not in self.whole:
                made[value] = torch.empty(part.shape, dtype=TO_TORCH[value.dtype], device=self.device)
            _library.multiply_into(fetched(part.result), part.name, [*map(fetched, part.operands)])
        return made


class StreamRunner:
    def __init__(self, fusion: Fusion, executor: _C.Executor) -> None:
        self._fusion, self._executor = fusion, executor
        self._pins = {each.name(): (cut,) for each in fusion.all_tvs() if (cut := cuts.bound_cut(each)) is not None}
        self._deciding = sorted(deciding_inputs(fusion))
        self._plans: dict[object, _Plan] = {}

    def run(self, inputs: Sequence[Any], device: Device, execute: Execute) -> list[Tensor]:
        signature = self._executor.signature_of(inputs, device_index(device))
        arguments = flattened(inputs)
        place = device_of_run(self._fusion, arguments, device)
        draws = self._fusion.random_draws()
        if draws and place.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError("a CUDA graph cannot capture the random numbers of a fusion with loops over streams")
        key = signature, *(arguments[each] for each in self._deciding if not isinstance(arguments[each], Tensor))
        if (plan := self._plans.get(key)) is None:
            plan = remember(self._plans, key, self._planned(arguments), _PLANS_KEPT)
        state = _random.next_state(CPU if place.type == "cpu" else place.index, draws) if draws else (0, 0)
        run = _Run(dict(zip(plan.arguments, [*arguments, *state], strict=True)), place, execute)
        for step in plan.steps:
            run.step(step)
        outputs = plan.graph.outputs
        return [
            run.whole[each.value] if each.written_input is None else arguments[each.written_input] for each in outputs
        ]

    def _planned(self, arguments: Sequence[Any]) -> _Plan:
        graph = graph_for(self._fusion, arguments, self._pins)
        spread = cuts.spread(graph, cuts.take_pins(graph))
        planner = Planner(graph, stages.arranged(graph, spread), self._executor.options)
        return _Plan(graph, planner.arguments, planner.steps())
