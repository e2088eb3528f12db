"""What the FusionDefinition of `nvfuser` and that of `nvfuser_direct` have in common."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Iterable, Sequence
from types import TracebackType
from typing import Any, ClassVar, TextIO, TypeVar

import torch
from torch.compiler import is_dynamo_compiling

from .. import _C
from .._define import repro
from .._define.fusion import Fusion
from .._reference.validation import Expectation
from .._runtime import profiling
from .._runtime.options import DEFINITION_DUMP, sharing_key
from .._runtime.profiles import FusionProfile
from .._runtime.watching import Watcher, watchers
from .._support.devices import Device, device_index
from .._support.locks import Lock
from .._upstream.options import switches
from .caches import FusionCache
from .executor_cache import FusionExecutorCache
from .in_graphs import execute_in_graph, run_while_tracing, traced_definitions

_Self = TypeVar("_Self", bound="Definition")


def _break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=f"nvfuser: {reason}")


def _names(given: Iterable[str] | None) -> Iterable[str]:
    return given if isinstance(given, str) else tuple(sorted(given or ()))


class Definition:
    _module: ClassVar[str]

    def __init__(self) -> None:
        self.fake_inputs: list[Any] | None = None
        self._fusion = Fusion()
        self._options = _C.Options()
        self._runner: FusionExecutorCache | None = None
        # Set while every call runs `_runner`, as it does unless there is a `schedule` method.
        self._only_runner: FusionExecutorCache | None = None
        self._first_use = Lock()
        self._is_open = False
        self._is_defined = False
        self._is_dumped = False
        self._debug_output: str | None = None
        # The profile of the latest call, if it had one.
        self._profiles: list[FusionProfile] = []

    def __enter__(self: _Self) -> _Self:
        if self._is_open or self._is_defined:
            raise RuntimeError("this FusionDefinition is defined already; make a new one")
        self._fusion = Fusion()
        self._is_open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._is_open = False
        self._is_defined = error is None

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        override_user_schedule: bool = False,
        capture_debug_output: bool = False,
        print_repro: bool = False,
        profile: bool = False,
        save_repro_inputs: bool | None = False,
        autotune: bool = False,
        _enable_options: Iterable[str] = (),
        _disable_options: Iterable[str] = (),
    ) -> list[torch.Tensor]:
        """Run on tensors and numbers, in the order that they were declared, on torch's current stream.

        Under `torch.compile` the call is one op of the graph, unless it asks for a profile, a repro or debug output.

        Args:
            device: Where to run when no input says.
            override_user_schedule: Plan automatically, even if there is a `schedule` method.
            capture_debug_output: Keep what NVFUSER_DUMP asks for in `debug_output()`, and do not print it.
            print_repro: Print `repro_script_for(inputs)` first.
            profile: Time each kernel, wait for them, and keep the result in `profile()`.
            save_repro_inputs: Keep the inputs, without their data, in `fake_inputs`.
            autotune: Use the kernels that are measured to be quickest. The first such call on this GPU times them.
            _enable_options: Names as in NVFUSER_ENABLE, for this call.
            _disable_options: Names as in NVFUSER_DISABLE, for this call.
        """
        if is_dynamo_compiling():
            if capture_debug_output or print_repro or profile or save_repro_inputs:
                _break_graph("execute reports on a call only outside a graph")
            elif not self._join_graphs():
                _break_graph("a fusion on a device mesh cannot be part of a graph")
            else:
                return execute_in_graph(
                    self._graph_key,
                    inputs,
                    device=device,
                    override_user_schedule=override_user_schedule,
                    autotune=autotune,
                    _enable_options=_names(_enable_options),
                    _disable_options=_names(_disable_options),
                )
        runner = self._only_runner or self._runner_for(inputs, device, override_user_schedule)
        executor = runner._plain
        has_extras = capture_debug_output or print_repro or profile or save_repro_inputs or self._profiles
        if autotune:
            if not (has_extras or _enable_options or _disable_options or runner._division) and device is None:
                return runner._execute_with(inputs, None, autotune=True)
            _enable_options = "autotune", *switches(_enable_options or (), ())[0]
        if executor is None or has_extras or watchers or _enable_options or _disable_options:
            self._profiles.clear()
            watcher = self._profiler_for(runner) if profile else None
            if save_repro_inputs:
                self.fake_inputs = repro.without_data(inputs)
            if print_repro:
                print(self.repro_script_for(inputs))
            captured = io.StringIO() if capture_debug_output else None
            self._dump_definition(captured)
            results = runner._run(inputs, device, _enable_options, _disable_options, captured, watcher)
            if captured is not None:
                self._debug_output = captured.getvalue()
            return results
        index = device if device is None or (type(device) is int and device >= 0) else device_index(device)
        try:
            outputs = executor.execute(inputs, index)
        except repro.OUR_FAULTS as error:
            repro.add_script(error, runner._fusion, inputs)
            raise
        return runner._run_slowly(inputs, device) if outputs is None else outputs

    def compile_for(self, inputs: Sequence[Any], target: str = "sm_90") -> _C.Program:
        """Plan and compile for inputs like these, which may be CUDA, CPU or meta tensors. It needs no GPU.

        `str()` of the result explains each kernel, and `to_dot()` draws them.
        """
        if not isinstance(target, str):
            raise TypeError(f"compile_for: target must be a string such as 'sm_90', but got {target!r}")
        runner = self._runner_to_compile(inputs)
        if runner._has_streams:
            runner._require_one_program()
        self._dump_definition()
        program = runner._scripted(runner._executor.compile_for, inputs, _C.Target(target))
        print(program._dump_text, end="")
        return program

    @property
    def profiled(self) -> bool:
        """Whether the latest call had `profile=True`."""
        return bool(self._profiles)

    def profile(self) -> FusionProfile:
        """What was measured of the latest call, which must have had `profile=True`."""
        if not self._profiles:
            raise ValueError("profile: the latest call of execute did not have profile=True")
        return self._profiles[-1]

    def debug_output(self) -> str | None:
        """What the latest call with `capture_debug_output=True` captured."""
        return self._debug_output

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        """A script that defines this fusion and runs it on random inputs with the sizes and strides of these."""
        return repro.script(self._module, self._function_name(), repr(self), inputs)

    def last_repro_script(self) -> str:
        """The repro script of the latest call with `save_repro_inputs=True`."""
        if self.fake_inputs is None:
            raise RuntimeError("last_repro_script: no inputs were saved; execute with save_repro_inputs=True first")
        return self.repro_script_for(self.fake_inputs)

    def _function_name(self) -> str:
        raise NotImplementedError

    def _define(self) -> None:
        """Define the fusion at its first use, or say why it cannot run."""
        raise NotImplementedError

    def _runner_for(self, inputs: Sequence[Any], device: Device, override_user_schedule: bool) -> FusionExecutorCache:
        self._only_runner = self._ready()
        return self._only_runner

    def _runs_as_defined(self) -> bool:
        """Whether it runs as any equal definition would."""
        runner = self._ready()
        return not runner._is_as_scheduled and sharing_key(runner._options) is not None

    @functools.cached_property
    def _graph_key(self) -> str:
        """What a graph of `torch.compile` knows it by. Dynamo's guards ask other definitions for theirs."""
        runner = self._runner_for_shards()
        if not self._runs_as_defined():
            return os.urandom(16).hex()
        return f"{runner._fusion._digest().hex()} {sharing_key(runner._options)}"

    def _forget_runner(self) -> None:
        """For when something else decides what a call runs."""
        self._only_runner = None
        vars(self).pop("_graph_key", None)

    @run_while_tracing
    def _join_graphs(self) -> bool:
        """Make `_graph_key` lead to this fusion, if it can be an op."""
        runner = self._runner_for_shards()
        if runner._has_mesh:
            return False
        self._dump_definition()
        definition = self
        if self._runs_as_defined():  # equal definitions share the graph, and this one may change or die
            definition = Definition()
            definition._runner, definition._is_dumped = runner, True
        traced_definitions[self._graph_key] = runner._fusion, definition.execute, self._runs_as_defined()
        return True

    def _runner_for_shards(self) -> FusionExecutorCache:
        """The runner that has the mesh and the shardings, if there are any."""
        return self._ready()

    def _runner_to_compile(self, inputs: Sequence[Any]) -> FusionExecutorCache:
        raise NotImplementedError

    @property
    def _executor(self) -> _C.Executor:
        return self._ready()._executor

    def _ready(self) -> FusionExecutorCache:
        if self._runner is not None:
            return self._runner
        with self._first_use:
            if self._is_open:
                raise RuntimeError("this FusionDefinition is still being defined; leave its `with` block first")
            if self._runner is None:
                self._define()
            if self._runner is None:
                self._runner = FusionCache.get()._executor_for(self._fusion, self._options)
                self._fusion._has_run = True
            return self._runner

    def _profiler_for(self, runner: FusionExecutorCache) -> Watcher:
        if runner._division:
            raise RuntimeError(
                f"profile=True: a fusion {runner._division} runs as several; PythonProfiler profiles each"
            )
        if profiling.is_capturing():
            raise RuntimeError("profile=True: nothing runs while a CUDA graph is captured, so nothing can be timed")
        return profiling.profiler(self._profiles.append)

    def _dump_definition(self, file: TextIO | None = None) -> None:
        if not self._is_dumped and DEFINITION_DUMP in self._options.dump:
            print(repr(self), file=file)
            self._is_dumped = True

    def _require_open(self, action: str) -> Fusion:
        if not self._is_open:
            raise RuntimeError(f"{action}: a definition can be added to only inside its `with` block")
        return self._fusion

    def _validated(
        self, inputs: Sequence[Any], expected: Sequence[Any] | None, options: dict[str, Any]
    ) -> list[torch.Tensor]:
        if self._runner_for_shards()._has_mesh:
            raise RuntimeError("validate: the fusion is on a device mesh; validate a definition without one instead")
        expectation = Expectation(self._ready()._fusion, inputs, expected, options.get("device"))
        # Otherwise CPU tensors would run on the reference evaluator, and be compared with themselves.
        enabled, _ = switches(options.get("_enable_options") or (), ())
        outputs = self.execute(inputs, **{**options, "_enable_options": enabled | {"emulate"}})
        expectation.check(outputs)
        return outputs
