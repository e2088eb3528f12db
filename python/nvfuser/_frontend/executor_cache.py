"""FusionExecutorCache, which runs a fusion on one device, in chunks on several streams, or on the shards of a mesh."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TextIO

import torch

from .. import _C
from .._define.fusion import Fusion
from .._runtime.executor_cache import LocalExecutorCache
from .._runtime.watching import Watcher
from .._support.devices import Device
from .._support.meshes import Sharding
from .._upstream.options import switches

if TYPE_CHECKING:
    from .._distributed.runner import ShardedRunner
    from .._streams.runner import StreamRunner


class FusionExecutorCache(LocalExecutorCache):
    """Runs a copy of `fusion`, compiling for each new signature of inputs.

    Without `auto_schedule` it runs as it has been scheduled, and CPU tensors always run on the emulator.
    """

    def __init__(
        self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True, *, _settings: _C.Options | None = None
    ) -> None:
        if not isinstance(fusion, Fusion):
            raise TypeError(f"FusionExecutorCache: expected a Fusion, but got {type(fusion).__name__}")
        self._has_mesh = fusion._has_mesh()
        if self._has_mesh and not (auto_schedule and (_settings or _C.Options()).auto_schedule):
            raise RuntimeError(
                "a fusion on a device mesh is planned automatically, so it cannot run as it is scheduled"
            )
        super().__init__(fusion, fusion_id, auto_schedule, _settings=_settings)
        self._has_streams = not (self._has_mesh or self._is_as_scheduled) and _C.has_stream_loops(fusion)
        #: What makes it run as several fusions, in words; empty if it runs as one.
        self._division = (
            "on a device mesh" if self._has_mesh else "with loops over streams" if self._has_streams else ""
        )
        if self._division:
            self._plain = None

    def get_output_shardings(self) -> list[Sharding]:
        """How each output of the latest call lies over the mesh; empty if the fusion has none."""
        return self._sharded.output_shardings() if self._has_mesh else []

    @functools.cached_property
    def _sharded(self) -> ShardedRunner:
        from .._distributed.runner import ShardedRunner  # late, to keep `import nvfuser` quick

        return ShardedRunner(self._fusion, self._options)

    @functools.cached_property
    def _streamed(self) -> StreamRunner:
        from .._streams.runner import StreamRunner  # late, to keep `import nvfuser` quick

        return StreamRunner(self._fusion, self._executor)

    def _require_one_program(self) -> None:
        if self._division:
            raise RuntimeError(
                f"a fusion {self._division} runs as several; NVFUSER_DUMP=cuda_kernel prints their kernels"
            )

    def _last_program(self) -> _C.Program:
        self._require_one_program()
        return super()._last_program()

    def _program_for(self, inputs: Sequence[Any], device: Device) -> _C.Program:
        self._require_one_program()
        return super()._program_for(inputs, device)

    def _run_with_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        enable: Iterable[str],
        disable: Iterable[str],
        debug_output: TextIO | None = None,
        watcher: Watcher | None = None,
    ) -> list[torch.Tensor]:
        on, off = switches(enable or (), disable or ())
        if not self._division:
            return super()._run_with_options(inputs, device, on, off, debug_output, watcher)
        run = self._sharded.run_on_shards if self._has_mesh else self._streamed.run
        return run(inputs, device, lambda part, *call: part._run(*call, on, off, debug_output))
