"""Fusion: the IR, with a record of the calls that made it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from types import TracebackType
from typing import Any, cast

from .. import _C
from .._C import DataType, TensorView, Val
from .._ops import OPS, inputs
from .._ops.signatures import SEQUENCES, converted
from .._support import active
from .._support.meshes import DeviceMesh
from .._support.values import identity, leaves, mapped
from .record import Call, Named, Ref, declaration, literal, unwrapped, without_steps
from .structure import digest

#: For some ops, a function of a call's arguments that says how many indices to skip before numbering its results.
SKIPPED_INDICES: dict[str, Callable[[Sequence[Any], dict[str, Any]], int]] = {}


class Fusion(_C.Fusion):
    """A graph of ops. `==` compares structure: declared inputs, the ops that results need, and constants."""

    def __init__(self, original: Fusion | None = None, /) -> None:
        """An empty fusion, or a copy of `original`."""
        if original is None:
            super().__init__()
        else:
            super().__init__(original)
        self._calls: list[Call] = list(original._calls) if original else []
        self._refs: dict[tuple[bool, int], Ref] = dict(original._refs) if original else {}
        self._not_added: dict[Ref, Call] = dict(original._not_added) if original else {}
        self._next_index: int = original._next_index if original else 0
        self._has_run = False
        self._is_recorded: bool = original._is_recorded if original else True
        #: Each tensor's mesh, by the tensor's name.
        self._meshes: dict[int, DeviceMesh] = dict(original._meshes) if original else {}

    def add_input(self, input: Val) -> None:
        """Make the result of the module's `define_tensor` or `define_scalar` the next input."""
        super().add_input(converted("add_input", "input", "Operand", input))
        call = self._not_added.pop(self._refs.get(identity(input), Ref("S", -1)), None)
        if call is None:
            self._is_recorded = False
        else:  # it may have been used already
            self._calls = sorted([*self._calls, call], key=lambda each: not declares_input(each))

    def add_output(self, output: Val, alias_input: Val | None = None) -> None:
        """Return `output` from every run or, with `alias_input`, write it into that input instead."""
        self._add_output(output, alias_input)

    def print_kernel(self, compile_params: _C.CompileParams | None = None) -> str:
        """The CUDA of its own schedule if it has one, or else of the planner, for inputs that it makes up."""
        return _C.kernel_text(self, compile_params or _C.CompileParams())

    def __eq__(self, other: object) -> bool:
        return self._digest() == other._digest() if isinstance(other, Fusion) else NotImplemented

    def _set_device_mesh(self, tensor: TensorView, mesh: DeviceMesh) -> None:
        if not isinstance(mesh, DeviceMesh):
            raise TypeError(f"set_device_mesh: expected an nvfuser DeviceMesh, but got {type(mesh)}")
        if self._has_run:
            raise RuntimeError("set_device_mesh: this definition has been used already; annotate it before that")
        self._meshes[tensor.name()] = mesh

    def _digest(self) -> bytes:
        return digest(self, self._meshes if self._has_mesh() or _C.has_stream_loops(self) else None)

    def _has_mesh(self) -> bool:
        return bool(self._meshes) or _C.is_sharded(self)

    # Each method below takes IR values or Named ones, records its call, and returns Named values.

    def _define_tensor(self, *args: Any, is_input: bool = True, **kwargs: Any) -> Named:
        with active.Activation(self):
            tensor = inputs.define_tensor(*args, **kwargs)
        declared = declaration(tensor)
        if not (len(args) > 4 or kwargs.get("stride_order") or kwargs.get("strides")):
            del declared["stride_order"]
        return self._declare("define_tensor", [], declared, tensor, is_input)

    def _define_scalar(self, value: object = None, dtype: DataType | None = None, *, is_input: bool = True) -> Named:
        with active.Activation(self):
            scalar = inputs.define_scalar(value, dtype)
        if scalar.is_symbolic():
            return self._declare("define_scalar", [None], {"dtype": scalar.dtype()}, scalar, is_input)
        named: Named = self._append("define_scalar", [scalar.value()], {"dtype": scalar.dtype()}, scalar)
        return named

    def _define_vector(self, values: Any, dtype: DataType = DataType.Int, *, as_vector: bool = True) -> Any:
        with active.Activation(self):
            scalars = inputs.define_vector(unwrapped(values), dtype)
        if not isinstance(values, int):
            return self._append("define_vector", [values], {"dtype": dtype}, scalars, as_vector)
        for scalar in scalars:
            super().add_input(scalar)
        return self._append("define_vector", [values], {}, scalars, as_vector)

    def _add_output(self, output: Any, alias_input: Any = None, stride_order: Sequence[int] | None = None) -> None:
        with active.Activation(self):
            value = converted("add_output", "output", "Operand", unwrapped(output))
            if alias_input is not None and stride_order is not None:
                raise TypeError("add_output: expected alias_input or stride_order, but got both")
            if alias_input is not None:
                converted("add_output", "an output with alias_input", "TensorView", value)
                target = converted("add_output", "alias_input", "TensorView", unwrapped(alias_input))
                if target.is_cpu_scalar():
                    raise RuntimeError(
                        "add_output: alias_input is a CPU scalar, which kernels get by value and cannot write; declare "
                        "it with define_tensor([], dtype=...), and keep it on the device of the other tensors"
                    )
                self.add_update(value, target)
            elif stride_order is not None:
                if min(converted("add_output", "stride_order", "Sequence[int]", stride_order), default=0) < 0:
                    raise RuntimeError(f"add_output: stride_order must not be negative, but got {stride_order}")
                super().add_output(OPS["stride_order"](value, stride_order))
            else:
                super().add_output(value)
        options = {"alias_input": alias_input, "stride_order": stride_order}
        self._append("add_output", [output], {name: each for name, each in options.items() if each is not None}, None)

    def _apply(self, op: str, args: Sequence[Any], kwargs: dict[str, Any], as_vector: bool = False) -> Any:
        with active.Activation(self):
            result = OPS[op](*unwrapped(args), **{name: unwrapped(each) for name, each in kwargs.items()})
        if op in SKIPPED_INDICES:
            self._next_index += SKIPPED_INDICES[op](args, kwargs)
        return self._append(op, args, kwargs, result, as_vector)

    def _replay(self, calls: Iterable[Call], known: dict[Ref, Named]) -> None:
        """Make these calls again. `known` holds what their Refs stand for here, and gains their results."""

        def resolved(nested: Any) -> Any:
            return mapped(lambda item: known[item] if isinstance(item, Ref) else item, nested)

        for call in calls:
            args, kwargs = resolved(call.args), {name: resolved(each) for name, each in call.kwargs.items()}
            as_vector = isinstance(call.result, Ref) and call.result.kind == "V"
            if call.name == "define_vector":
                result = self._define_vector(*args, **kwargs, as_vector=as_vector)
            elif call.name in ("define_tensor", "define_scalar", "add_output"):
                result = getattr(self, f"_{call.name}")(*args, **kwargs)
            else:
                result = self._apply(call.name, args, kwargs, as_vector)
            known.update(zip(call.results(), leaves(result, Named), strict=True))

    def _record(self, *, with_steps: bool = False) -> list[Call]:
        if not self._is_recorded:
            raise RuntimeError("this fusion uses values taken from inside its IR, so no Python calls rebuild it")
        return self._calls if with_steps else without_steps(self._calls)

    def _declare(self, name: str, args: list[Any], kwargs: dict[str, Any], value: Val, is_input: bool) -> Named:
        named: Named = self._append(name, args, kwargs, value)
        if is_input:
            super().add_input(value)
        else:
            self._not_added[named._ref] = self._calls.pop()
        return named

    def _append(
        self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: Any, as_vector: bool = False
    ) -> Any:
        arguments = self._described(args), {key: self._described(each) for key, each in kwargs.items()}
        named = self._named(result) if as_vector else mapped(self._named, result)
        self._calls.append(Call(name, *arguments, mapped(lambda each: each and each._ref, named)))
        return named

    def _named(self, value: Val | list[Val] | None) -> Named | None:
        if value is None:
            return None
        ref = Ref("T" if isinstance(value, TensorView) else "S" if isinstance(value, Val) else "V", self._next_index)
        self._next_index += 1
        if isinstance(value, Val):
            self._refs.setdefault(identity(value), ref)
        return Named(ref, value)

    def _described(self, given: Any) -> Any:
        if isinstance(given, Named):
            return given._ref
        if isinstance(given, SEQUENCES):
            return [self._described(item) for item in given]
        if not isinstance(given, Val):
            return literal(given)
        if identity(given) not in self._refs:  # TensorView.size() and shape() make scalars without a call here
            expr = given.definition()
            if not given.is_symbolic():
                self._append("define_scalar", [given.value()], {"dtype": given.dtype()}, given)
            elif expr is not None and expr.op_name() == "size":
                self._append("size", [expr.input(0), expr.attributes()[0]], {}, given)
            else:
                self._is_recorded = False
        return self._refs.get(identity(given))


def declares_input(call: Call) -> bool:
    if call.name == "define_scalar":
        return call.args[0] is None
    return call.name == "define_tensor" or (call.name == "define_vector" and isinstance(call.args[0], int))


def active_fusion(action: str) -> Fusion:
    return cast(Fusion, active.active_fusion(action))


class FusionGuard:
    """Inside its `with` block, this thread's ops add to `fusion`. Guards nest."""

    def __init__(self, fusion: Fusion) -> None:
        if not isinstance(fusion, Fusion):
            raise TypeError(f"FusionGuard: expected a Fusion, but got {type(fusion).__name__}")
        self._fusion = fusion
        self._entered: list[active.Activation] = []

    def __enter__(self) -> FusionGuard:
        self._entered.append(active.Activation(self._fusion))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        self._entered.pop().__exit__(None, None, None)
