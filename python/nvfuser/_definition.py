"""FusionDefinition: record ops once, then run them on any inputs that fit."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch

from . import _C, _reference
from ._active import activated
from ._C import DataType
from ._handles import Scalar, Tensor, handle_class, unwrapped
from ._ops import OPS, inputs
from ._ops.signatures import converted

_CPU = -1


def _device_index(device: int | str | torch.device) -> int:
    if isinstance(device, int) and device >= 0:
        return device
    place = torch.device(device)
    if place.type not in ("cuda", "cpu"):
        raise RuntimeError(f"device must be a CUDA device or the CPU, but got {place}")
    if place.type == "cpu":
        return _CPU
    return torch.cuda.current_device() if place.index is None and torch.cuda.is_available() else place.index or 0


class Operators:
    """`fd.ops`: each op adds to the definition that this belongs to."""

    def __init__(self, definition: FusionDefinition) -> None:
        self._definition = definition

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"there is no op named '{name}'", name=name, obj=self)
        return functools.update_wrapper(functools.partial(self._definition._build, OPS[name]), OPS[name])

    def __dir__(self) -> list[str]:
        return list(OPS)


class FusionDefinition:
    """A fusion, defined in a `with` block or by a subclass's `definition` method.

    CUDA tensors run through generated kernels. CPU tensors run on the reference evaluator, or with
    NVFUSER_ENABLE=emulate through those same kernels on the emulator.
    """

    def __init__(self) -> None:
        self.ops = Operators(self)
        self._fusion = _C.Fusion()
        self._options = _C.Options()
        self._executor: _C.Executor | None = None
        self._is_open = False
        self._indices = itertools.count()

    def __enter__(self) -> FusionDefinition:
        if self._is_open or self._executor is not None:
            raise RuntimeError("this FusionDefinition is defined already; make a new one")
        self._fusion = _C.Fusion()
        self._is_open = True
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._is_open = False
        if error is None:
            self._executor = _C.Executor(self._fusion, self._options)

    def definition(self) -> None:
        """Subclasses define the fusion here, in place of a `with` block. It runs at first use."""
        raise NotImplementedError(
            "this FusionDefinition is not defined: complete a `with` block, or override definition()"
        )

    def define_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        """Declare a tensor input, in one of two forms.

        `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`: a size of -1 is known at run
        time and 1 broadcasts. `stride_order[i]` is the rank of axis i in memory, where 0 is the fastest.
        `contiguity` is in memory order, outermost first: True is dense, False any stride, None stride 0.

        `(sizes=, strides=, dtype=Float, static_sizes=False, is_cpu=False)`: any tensor laid out like this one.
        """
        tensor: Tensor = self._build(inputs.define_tensor, *args, **kwargs)
        self._fusion.add_input(tensor._value)
        return tensor

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> Tensor:
        """Declare an input with the dtype and layout of `tensor`, and with `static_sizes` its sizes too."""
        return self.define_tensor(**inputs.declaration_of(tensor, static_sizes))

    def define_scalar(self, value: object = None, dtype: DataType | None = None) -> Scalar:
        """Make a constant or, without a value, declare a scalar input, by default Double."""
        scalar: Scalar = self._build(inputs.define_scalar, value, dtype)
        if scalar._value.value() is None:
            self._fusion.add_input(scalar._value)
        return scalar

    def add_output(self, output: Tensor | Scalar) -> None:
        """Return `output` from `execute`. A scalar comes back as a tensor of rank 0."""
        self._require_open("add_output")
        with activated(self._fusion):
            self._fusion.add_output(converted("add_output", "output", "Operand", unwrapped(output)))

    def execute(self, inputs: Sequence[Any], *, device: int | str | torch.device | None = None) -> list[torch.Tensor]:
        """Run on tensors and numbers, in the order that they were declared, on torch's current stream.

        `device` says where to run when no input does.
        """
        executor = self._executor or self._defined()
        outputs = executor.execute(inputs, None if device is None else _device_index(device))
        return _reference.evaluate(self._fusion, inputs) if outputs is None else outputs

    def compile_for(self, inputs: Sequence[Any], target: str = "sm_90") -> _C.Program:
        """Plan and compile for inputs like these, which may be CUDA, CPU or meta tensors. It needs no GPU."""
        return self._defined().compile_for(inputs, _C.Target(target))

    def last_cuda_code(self, intrinsic_code: bool = False) -> str:
        """The kernels of the latest call; with `intrinsic_code`, the device functions that they use too."""
        program = self._defined().last_program()
        if program is None:
            raise RuntimeError(
                "this fusion has not run as a kernel yet: execute it on CUDA tensors, or read compile_for(inputs)"
            )
        return "\n".join(kernel.source if intrinsic_code else kernel._text for kernel in program.kernels)

    def fusion_ir(self) -> str:
        """The definition's IR, as text."""
        self._defined()
        return str(self._fusion)

    def _defined(self) -> _C.Executor:
        if self._is_open:
            raise RuntimeError("this FusionDefinition is still being defined; leave its `with` block first")
        if self._executor is None:
            with self:
                self.definition()
        assert self._executor is not None
        return self._executor

    def _require_open(self, action: str) -> None:
        if not self._is_open:
            raise RuntimeError(f"{action}: a definition can be added to only inside its `with` block")

    def _build(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        self._require_open(function.__name__)
        with activated(self._fusion):
            result = function(*map(unwrapped, args), **{name: unwrapped(value) for name, value in kwargs.items()})
        return tuple(map(self._wrap, result)) if isinstance(result, tuple) else self._wrap(result)

    def _wrap(self, value: Any) -> Any:
        return None if value is None else handle_class(value)(self, next(self._indices), value)
