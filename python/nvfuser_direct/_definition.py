"""The FusionDefinition of `nvfuser_direct`."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Sequence
from types import TracebackType
from typing import Any, TypeVar, cast

import torch

from nvfuser import _C
from nvfuser._C import DataType, HeuristicParams, TensorView, Val
from nvfuser._define import printing, steps
from nvfuser._define.fusion import Fusion, FusionGuard, active_fusion
from nvfuser._define.record import unwrapped
from nvfuser._frontend.definition import Definition
from nvfuser._frontend.executor_cache import FusionExecutorCache
from nvfuser._ops.inputs import declaration_of
from nvfuser._reference.validation import Expectation
from nvfuser._support.devices import Device

from . import ops, schedule
from ._kernel_executor import KernelExecutor, as_scheduled

_Self = TypeVar("_Self", bound="FusionDefinition")


class FusionDefinition(Definition):
    """A fusion, defined in a `with` block.

    CUDA tensors run through generated kernels. CPU tensors run on the reference evaluator, or with
    NVFUSER_ENABLE=emulate through those same kernels on the emulator.
    """

    _module = "nvfuser_direct"
    ops = cast("ops._Operators", ops)
    sched = schedule
    #: What `manual_execute` runs. It exists once that has been called.
    ke: KernelExecutor
    _manual_params: HeuristicParams | None = None

    def __enter__(self: _Self) -> _Self:
        super().__enter__()
        self._guard = FusionGuard(self._fusion).__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._guard.__exit__(kind, error, None)
        del self._guard
        super().__exit__(kind, error, None)

    @property
    def fusion(self) -> Fusion:
        """The IR. Once the definition has run, changes to it have no effect."""
        # Programs delete `_fusion` once they have set `fec`.
        return self._fusion if hasattr(self, "_fusion") else self.fec.fusion()

    @property
    def fec(self) -> FusionExecutorCache:
        """What `execute` runs. It exists once the definition has run, or has been given one."""
        if self._runner is None:
            raise AttributeError("this FusionDefinition has no `fec` until it has run")
        return self._runner

    @fec.setter
    def fec(self, executor: FusionExecutorCache) -> None:
        if not isinstance(executor, FusionExecutorCache):
            raise TypeError(f"fec must be a FusionExecutorCache, but got {type(executor).__name__}")
        self._forget_runner()
        self._runner = self._only_runner = executor

    def define_tensor(self, *args: Any, **kwargs: Any) -> TensorView:
        """Declare a tensor input, with the arguments of `nvfuser.FusionDefinition.define_tensor`."""
        return cast(TensorView, self._require_open("define_tensor")._define_tensor(*args, **kwargs)._value)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        """Declare an input with the dtype and layout of `tensor`, and with `static_sizes` its sizes too."""
        return self.define_tensor(**declaration_of(tensor, static_sizes))

    def define_scalar(self, value: complex | DataType | None = None, dtype: DataType | None = None) -> Val:
        """Make a constant or, without a value, declare a scalar input, by default Double."""
        return cast(Val, self._require_open("define_scalar")._define_scalar(value, dtype)._value)

    def define_vector(self, size: int) -> list[Val]:
        """Declare `size` Int inputs, which `execute` takes one by one or as a list."""
        if not isinstance(size, int):
            raise TypeError(f"define_vector: size must be an int, but got {type(size).__name__}")
        return cast(list[Val], unwrapped(self._require_open("define_vector")._define_vector(size, as_vector=False)))

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Return `output` from `execute` or, with `alias_input`, write it into that input instead."""
        self._require_open("add_output").add_output(output, alias_input)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[Any] | None = None,
        device: Device = None,
        **kwargs: Any,
    ) -> list[torch.Tensor]:
        """Execute and return the outputs; raise RuntimeError unless they are these, or the reference evaluator's."""
        return self._validated(inputs, reference_outputs, {"device": device, **kwargs})

    def manual_execute(
        self, inputs: Sequence[Any], heuristic_params: HeuristicParams | None = None
    ) -> list[torch.Tensor]:
        """Run the fusion as it had been scheduled at the first call. CPU tensors run on the emulator.

        Args:
            heuristic_params: A built-in scheduler's parameters, to run it by from this call on.
        """
        if self._runner is not None:
            raise AssertionError("manual_execute: this FusionDefinition has run with execute; make another one")
        if not hasattr(self, "ke") or not (heuristic_params is None or heuristic_params == self._manual_params):
            self._require_defined()
            self._dump_definition()
            fusion = Fusion(self.fusion)
            if heuristic_params is not None:
                _C.apply_scheduler(fusion, heuristic_params)
            executor = KernelExecutor()
            executor._options = self._options
            executor.compile(fusion, inputs)
            self.ke, self._manual_params = executor, copy.copy(heuristic_params)
        return self.ke.run(inputs)

    def manual_validate(
        self, inputs: Sequence[Any], reference_outputs: Sequence[Any] | None = None
    ) -> list[torch.Tensor]:
        """As `validate`, with `manual_execute`."""
        self._require_defined()
        expectation = Expectation(self.fusion, inputs, reference_outputs)
        outputs = self.manual_execute(inputs)
        expectation.check(outputs)
        return outputs

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether there is a fusion to run, and if not, why."""
        if self._is_open:
            return False, "this FusionDefinition is still being defined; leave its `with` block first"
        if not self._is_defined:
            return False, "this FusionDefinition is not defined: complete a `with` block"
        if not (self.fusion.outputs() or self.fusion.updates()):
            return False, "this FusionDefinition has no outputs: call add_output in its `with` block"
        return True, None

    def __repr__(self) -> str:
        """A Python function that rebuilds this fusion exactly, with its sharding and its schedule by hand."""
        return printing.direct_source(self._function_name(), steps.whole_record(self.fusion))

    def _function_name(self) -> str:
        return "nvfuser_fusion"

    def _runner_to_compile(self, inputs: Sequence[Any]) -> FusionExecutorCache:
        if hasattr(self, "ke") and self.ke._runner is not None:
            return self.ke._runner
        if self._runner is not None or not _C.is_scheduled(self.fusion) or _C.has_stream_loops(self.fusion):
            return self._ready()
        self._require_defined()
        return as_scheduled(self.fusion, self._options)

    def _define(self) -> None:
        if hasattr(self, "ke"):
            raise AssertionError("execute: this FusionDefinition has run with manual_execute; make another one")
        self._require_defined()
        if _C.is_scheduled(self.fusion) and not (self.fusion._has_mesh() or _C.has_stream_loops(self.fusion)):
            warnings.warn("execute plans automatically; manual_execute follows this fusion's schedule", stacklevel=4)

    def _require_defined(self) -> None:
        is_valid, reason = self.validate_definition()
        if not is_valid:
            raise NotImplementedError(reason)


def define_tensor(*args: Any, **kwargs: Any) -> TensorView:
    """Declare a tensor in the active fusion. `Fusion.add_input` makes it an input."""
    return cast(TensorView, active_fusion("define_tensor")._define_tensor(*args, **kwargs, is_input=False)._value)


def define_scalar(value: complex | DataType | None = None, dtype: DataType | None = None) -> Val:
    """Make a constant in the active fusion or, without a value, a scalar for `Fusion.add_input`."""
    return cast(Val, active_fusion("define_scalar")._define_scalar(value, dtype, is_input=False)._value)


def translate_fusion(fusion: Fusion) -> str:
    """A Python function that rebuilds `fusion` in a FusionDefinition, as `repr` of one gives it."""
    return printing.direct_source("nvfuser_fusion", steps.whole_record(fusion))
