"""One fusion, and the kernels that it has been compiled to."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TextIO, TypeVar

import torch

from .. import _C
from .._define import repro
from .._define.fusion import Fusion
from .._reference import evaluator
from .._support.devices import Device, device_index, target_for
from .gradients import GradientGuard
from .options import changed_fields
from .watching import Call, Watcher, watched, watchers

_Result = TypeVar("_Result")
_Tensor = TypeVar("_Tensor", bound=torch.Tensor)


def _cuda_text(program: _C.Program, intrinsic_code: bool) -> str:
    return "\n".join(kernel.source if intrinsic_code else kernel._text for kernel in program.kernels)


class LocalExecutorCache:
    """Runs a copy of `fusion` on one device, compiling for each new signature of inputs.

    Without `auto_schedule` it runs as it has been scheduled, and CPU tensors always run on the emulator.
    """

    def __init__(
        self, fusion: Fusion, fusion_id: int = 0, auto_schedule: bool = True, *, _settings: _C.Options | None = None
    ) -> None:
        self._fusion = Fusion(fusion)
        self._id = fusion_id
        options = _settings or _C.Options()
        self._is_as_scheduled = not (auto_schedule and options.auto_schedule)
        self._executors = _C.ExecutorCache(fusion, options, self._is_as_scheduled)
        self._executor = self._executors.usual()
        self._options = self._executor.options
        # Set while a call without options needs nothing but this executor.
        self._plain: _C.Executor | None = None if self._executor.dumps else self._executor
        self._unrun_program: _C.Program | None = None

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        _enable_options: Iterable[str] = (),
        _disable_options: Iterable[str] = (),
    ) -> list[torch.Tensor]:
        """Run on tensors and numbers, in the order that they were declared, on torch's current stream."""
        if self._plain is None or watchers or _enable_options or _disable_options:
            return self._run(inputs, device, _enable_options, _disable_options)
        try:
            outputs = self._plain.execute(inputs, None if device is None else device_index(device))
        except repro.OUR_FAULTS as error:
            repro.add_script(error, self._fusion, inputs)
            raise
        return self._run_slowly(inputs, device) if outputs is None else outputs

    def fusion(self) -> Fusion:
        """A copy of the fusion that this runs."""
        return Fusion(self._fusion)

    def is_compiled(self, inputs: Sequence[Any], device: Device = None) -> bool:
        """Whether a call with these inputs would find its kernels ready."""
        return self._executor.program_for(inputs, device_index(device)) is not None

    def get_cuda_kernel(self, inputs: Sequence[Any], intrinsic_code: bool = False, device: Device = None) -> str:
        """The kernels for these inputs; with `intrinsic_code`, the device functions that they use too."""
        return _cuda_text(self._program_for(inputs, device), intrinsic_code)

    def get_scheduled_ir(self, inputs: Sequence[Any], tensor_transforms: bool = False, device: Device = None) -> str:
        """The plan of each kernel for these inputs, in words."""
        return str(self._program_for(inputs, device))

    def get_most_recent_scheduled_ir(self, tensor_transforms: bool = False) -> str:
        """The plan of each kernel of the latest call, in words."""
        return str(self._last_program())

    def _last_cuda_code(self, intrinsic_code: bool) -> str:
        return _cuda_text(self._last_program(), intrinsic_code)

    def _last_program(self) -> _C.Program:
        program = self._unrun_program or self._executors.last_program()
        if program is None:
            raise RuntimeError(
                "this fusion has not run as a kernel yet: execute it on CUDA tensors, or read compile_for(inputs)"
            )
        return program

    def _scripted(self, action: Callable[..., _Result], inputs: Sequence[Any], *more: Any) -> _Result:
        """Run `action`, and add a repro script to an error that is our fault.

        Warm calls inline this, to save a frame.
        """
        try:
            return action(inputs, *more)
        except repro.OUR_FAULTS as error:
            repro.add_script(error, self._fusion, inputs)
            raise

    def _program_for(self, inputs: Sequence[Any], device: Device) -> _C.Program:
        ready = self._executor.program_for(inputs, device_index(device))
        return ready or self._scripted(self._executor.compile_for, inputs, target_for(inputs))

    def _prepare(
        self, inputs: Sequence[Any], constraints: _C.LaunchParams, params: _C.CompileParams | None = None
    ) -> None:
        executor = self._select(params)
        will_dump = executor.dumps and executor.program_for(inputs, None) is None
        self._scripted(executor.prepare, inputs, None, constraints)
        if will_dump and (program := executor.program_for(inputs, None)) is not None:
            print(program._dump_text, end="")

    def _select(self, params: _C.CompileParams | None, **fields: bool) -> _C.Executor:
        executor = self._executors.select(params, **fields)
        # A plain call does not select, so the first one after another executor has run must not be plain.
        self._plain = executor if executor is self._executor and not executor.dumps else None
        return executor

    def _execute_with(
        self, inputs: Sequence[Any], params: _C.CompileParams | None, **fields: bool
    ) -> list[torch.Tensor]:
        """As `execute`, with other compile parameters or options for this call."""
        executor = self._select(params, **fields)
        outputs = None if watchers or executor.dumps else self._scripted(executor.execute, inputs, None)
        return self._guarded(inputs, lambda: self._run_on(executor, inputs)) if outputs is None else outputs

    def _run_slowly(self, inputs: Sequence[Any], device: Device) -> list[torch.Tensor]:
        """Run what the core declines: calls that autograd watches, and CPU tensors that are not emulated."""
        # The reference evaluator would pass over a schedule.
        if self._is_as_scheduled:
            return self._run(inputs, device, (), ())

        def call() -> list[torch.Tensor]:
            outputs = self._scripted(self._executor.run, inputs, device_index(device), False, None)
            return evaluator.evaluate(self._fusion, inputs) if outputs is None else outputs

        return self._guarded(inputs, call)

    def _guarded(self, inputs: Sequence[Any], call: Callable[[], list[_Tensor]]) -> list[_Tensor]:
        return self._gradient_guard.run(inputs, call) if _C.autograd_is_watching(inputs) else call()

    @functools.cached_property
    def _gradient_guard(self) -> GradientGuard:
        return GradientGuard(self._fusion)

    def _run(self, inputs: Sequence[Any], *arguments: Any) -> list[torch.Tensor]:
        return self._guarded(inputs, lambda: self._run_with_options(inputs, *arguments))

    def _run_with_options(
        self,
        inputs: Sequence[Any],
        device: Device,
        enable: Iterable[str],
        disable: Iterable[str],
        debug_output: TextIO | None = None,
        watcher: Watcher | None = None,
    ) -> list[torch.Tensor]:
        on, off = frozenset(enable), frozenset(disable)
        executor = self._select(None, **changed_fields(on, off))
        return self._run_on(executor, inputs, device_index(device), on, off, debug_output, watcher)

    def _run_on(
        self,
        executor: _C.Executor,
        inputs: Sequence[Any],
        index: int | None = None,
        on: frozenset[str] = frozenset(),
        off: frozenset[str] = frozenset(),
        debug_output: TextIO | None = None,
        watcher: Watcher | None = None,
    ) -> list[torch.Tensor]:
        will_dump = executor.dumps and executor.program_for(inputs, index) is None
        call = Call(self._fusion, self._id, executor, inputs, index, on, off, self._is_as_scheduled)
        outputs = self._scripted(lambda _: watched(call, watcher), inputs)
        self._unrun_program = call.unrun_program
        if will_dump and (program := executor.program_for(inputs, index)) is not None:
            print(program._dump_text, end="", file=debug_output)
        return outputs
