"""KernelExecutor: runs a fusion as it has been scheduled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nvfuser import _C
from nvfuser._C import CompileParams, LaunchParams, SchedulerType
from nvfuser._define.fusion import Fusion
from nvfuser._frontend.executor_cache import FusionExecutorCache

from . import schedule


def as_scheduled(fusion: Fusion, options: _C.Options, params: CompileParams | None = None) -> FusionExecutorCache:
    options = _C.Options(options)
    if params is not None:
        options.compile_params = params
    return FusionExecutorCache(fusion, auto_schedule=False, _settings=options)


class KernelExecutor:
    """Runs a fusion as it has been scheduled, by hand or by `schedule.schedule`. CPU tensors run on the emulator."""

    def __init__(self) -> None:
        self._options = _C.Options()
        self._runner: FusionExecutorCache | None = None
        self._constraints: LaunchParams | None = None

    def compile(
        self,
        fusion: Fusion,
        args: Sequence[Any] = (),
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
        scheduler_type: SchedulerType = SchedulerType.none,
    ) -> None:
        """Copy `fusion`. Its kernel is compiled now if there are `args`, and again for any that need another.

        Args:
            launch_constraints: A launch of other sizes is refused, now and in each run that brings none of its own.
            scheduler_type: A built-in scheduler to apply for `args`, unless it has been applied already.
        """
        if not isinstance(fusion, Fusion):
            raise TypeError(f"KernelExecutor.compile: expected a Fusion, but got {type(fusion).__name__}")
        applied = _C.applied_scheduler(fusion)
        if scheduler_type != SchedulerType.none:
            fusion = Fusion(fusion)
            schedule.schedule(fusion, scheduler_type, applied or args)
        runner = as_scheduled(fusion, self._options, compile_params)
        constraints = LaunchParams() if launch_constraints is None else LaunchParams(launch_constraints)
        if len(args) > 0 or not fusion.inputs():
            runner._prepare(args, constraints)
        self._runner = runner
        self._constraints = None if constraints == LaunchParams() else constraints

    def is_compiled(self) -> bool:
        return self._runner is not None

    def is_programmatic_dependent_launch_enabled(self) -> bool:
        """Whether the kernel that was last compiled or run may start before the one ahead of it has ended."""
        program = None if self._runner is None else self._runner._executors.last_program()
        return program is not None and any(kernel._starts_early for kernel in program.kernels)

    def run(
        self,
        args: Sequence[Any],
        launch_constraints: LaunchParams | None = None,
        compile_params: CompileParams | None = None,
    ) -> list[torch.Tensor]:
        """Run on torch's current stream. The last two, unless they are the defaults, replace those of `compile`."""
        runner = self._runner
        if runner is None:
            raise RuntimeError("KernelExecutor.run: call compile first")
        if launch_constraints is None or launch_constraints == LaunchParams():
            launch_constraints = self._constraints
        if launch_constraints is not None:
            runner._prepare(args, launch_constraints, compile_params)
        return runner.execute(args) if compile_params is None else runner._execute_with(args, compile_params)
