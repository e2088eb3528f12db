"""Runs a definition as the segments that `segment` has cut it into."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, TextIO

import torch

from .. import _C
from .._define.fusion import Fusion
from .._runtime.watching import Watcher
from .._support.devices import Device, device_of_run
from .._support.values import flattened
from .executor_cache import FusionExecutorCache


class Indexed(Protocol):
    """What this needs of a FusionDefinition."""

    original_indices: dict[int, int]

    def inputs(self) -> list[int]: ...
    def outputs(self) -> list[int]: ...
    def execute(self, inputs: Sequence[Any], *args: Any, **options: Any) -> list[torch.Tensor]: ...
    def last_cuda_code(self, intrinsic_code: bool = ...) -> str: ...


def _unit_axes(fusion: Fusion, inputs: Sequence[Any]) -> dict[int, list[bool]]:
    return {name: [size == 1 for size in sizes] for name, sizes in _C.bind(fusion, inputs).sizes.items()}


class SegmentedRunner(FusionExecutorCache):
    """Segments declare the axes of size 1 that they were cut for. A call that has others runs the whole fusion."""

    def __init__(
        self, runner: FusionExecutorCache, whole: Indexed, segments: Sequence[Indexed], inputs: Sequence[Any]
    ) -> None:
        super().__init__(runner._fusion, runner._id, _settings=runner._options)
        self._plain = None
        self._inputs, self._outputs, self._segments = whole.inputs(), whole.outputs(), list(segments)
        self._unit_axes = _unit_axes(self._fusion, inputs)
        self._ran_segments = False

    def _last_cuda_code(self, intrinsic_code: bool) -> str:
        if not self._ran_segments:
            return super()._last_cuda_code(intrinsic_code)
        return "\n".join(filter(None, (each.last_cuda_code(intrinsic_code) for each in self._segments)))

    def _run_with_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        enable: Iterable[str],
        disable: Iterable[str],
        debug_output: TextIO | None = None,
        watcher: Watcher | None = None,
    ) -> list[torch.Tensor]:
        # A profile or a captured dump describes one program.
        self._ran_segments = not (watcher or debug_output) and _unit_axes(self._fusion, inputs) == self._unit_axes
        if not self._ran_segments:
            outputs = super()._run_with_options(inputs, device, enable, disable, debug_output, watcher)
            self._plain = None
            return outputs
        place = device_of_run(self._fusion, inputs, device) if device is None else device
        options = {"device": place, "_enable_options": list(enable or ()), "_disable_options": list(disable or ())}
        # The elements of a vector have one index.
        values: dict[int, list[Any]] = defaultdict(list)
        for index, given in zip(self._inputs, flattened(inputs), strict=True):
            values[index].append(given)
        for segment in self._segments:
            original = segment.original_indices
            results = segment.execute([values[original[index]] for index in dict.fromkeys(segment.inputs())], **options)
            values |= {original[index]: [each] for index, each in zip(segment.outputs(), results, strict=True)}
        return [values[index][0] for index in self._outputs]
