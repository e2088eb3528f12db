"""A fusion as a custom op of torch, through which `execute` stays inside a graph of `torch.compile`.

An op's name is a hash of all that it depends on, so no cache that is keyed by a graph can confuse two fusions.
"""

from __future__ import annotations

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, FunctionalTensorMode

from .. import _C
from .._define.fusion import Fusion
from .._messages import counted
from .._runtime.gradients import NO_BACKWARD, GradientGuard
from .._support.bounded import remember
from .._support.devices import device_of_run
from .._support.dtypes import TO_TORCH
from .._support.float4 import copyable
from .._support.locks import Lock
from ..nvfuser_version import __version__
from .input_views import InputView, input_view
from .results import memory_orders, shapes_of_outputs
from .traced_writes import functionalize, storage_of

_MOST_LAYOUTS = 256

_lock = Lock()
_library = torch.library.Library("nvfuser", "FRAGMENT")  # type: ignore[no-untyped-call]
_ops: dict[str, FusionOp] = {}


@torch.library.custom_op("nvfuser::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor) -> Tensor:
    """A compiled backward pass runs even for a result that the loss does not use, with a gradient of zeros."""
    if (gradient != 0).any():
        raise RuntimeError(NO_BACKWARD)
    return gradient.new_zeros(())


_refuse_gradient.register_fake(lambda gradient: gradient.new_empty(()))


class _Execute(torch.autograd.Function):
    """Torch traces the backward pass whether or not it will be run, so this raises only when that runs."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, *sources: Tensor) -> Tensor:
        context.sources = [(each.shape, each.device, each.dtype) for each in sources]
        return tensor.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        zero = _refuse_gradient(gradient.abs() if gradient.is_complex() else gradient)
        return None, *(zero.to(device, dtype).expand(shape) for shape, device, dtype in context.sources)


def _with_history(tensor: Tensor, is_written: bool, sources: Iterable[Tensor]) -> Any:
    if is_written and isinstance(tensor, FunctionalTensor):
        return tensor  # AOTAutograd gives even a leaf a history, but Dynamo has seen that this needs none
    if is_written:
        raise RuntimeError(
            "execute: under torch.compile, an input that is written cannot come to need a gradient; call execute "
            "under torch.no_grad(), or in an autograd.Function"
        )
    return _Execute.apply(tensor, *sources)  # type: ignore[no-untyped-call]


def _sources_of_outputs(fusion: Fusion) -> list[int | None]:
    """For each output, the input that `execute` returns for it, if there is one."""
    inputs = {value: place for place, value in enumerate(fusion.inputs()) if value.is_tensor()}
    written = {value: inputs[target] for value, target in fusion.updates()[::-1] if value.dtype() == target.dtype()}
    targets = {target: inputs[target] for _, target in fusion.updates()}
    places: dict[_C.Val, int] = inputs | written | targets
    return [places.get(each) for each in fusion.outputs()]


class FusionOp:
    """Torch lets an op return no alias, so it leaves out the outputs that are inputs, repeats or views of inputs.

    The kind of each input is "tensor", "number", or "float" for one that comes as a tensor of rank 0.
    """

    def __init__(
        self,
        name: str,
        fusion: Fusion,
        execute: Callable[..., list[Tensor]],
        returns_views: bool,
        kinds: Sequence[str],
        device: Any,
    ) -> None:
        self.name = name
        self.execute = execute
        self.draws = fusion.random_draws() > 0
        self._fusion, self._kinds, self._device = fusion, kinds, device
        self._guard = GradientGuard(fusion, _with_history)
        self._orders: dict[Hashable, list[list[int] | None]] = {}
        targets = {target for _, target in fusion.updates()}
        self._written = [place for place, value in enumerate(fusion.inputs()) if value in targets]
        outputs = list(zip(fusion.outputs(), _sources_of_outputs(fusion), strict=True))
        made = {value: number for number, (value, source) in enumerate(outputs) if source is None}
        views = {value: view for value in made if returns_views and (view := input_view(fusion, value))}
        self._own = [number for value, number in made.items() if value not in views]
        """The outputs that the op returns."""
        self.views = {f"{name}_view{made[value]}": view for value, view in views.items()}
        """By its name, each further op that returns a view of an input. Torch traces through those."""
        order = {value: place for place, value in enumerate(sorted(made, key=views.__contains__), len(kinds))}
        self.places = [order[value] if source is None else source for value, source in outputs]
        """For each output, its place among the inputs followed by the op's results and the views."""

    def register(self) -> None:
        def declared(aliases: dict[int, str]) -> list[str]:
            return [
                f"Scalar x{place}" if kind == "number" else f"Tensor{aliases.get(place, '')} x{place}"
                for place, kind in enumerate(self._kinds)
            ]

        for name, view in self.views.items():
            _library.define(f"{name}({', '.join(declared({view.source: '(a)'}))}) -> Tensor(a)")  # type: ignore[no-untyped-call]
            _library.impl(name, functools.partial(self._take_view, view), "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
        # Torch merges equal calls, even of an op that draws. It never merges calls of `empty`, so each call gets one.
        arguments = [*declared({place: f"(a{place}!)" for place in self._written}), *["Tensor unique"] * self.draws]
        # With exact strides, Inductor reads from the wrong offset when it copies a tensor that is to be written.
        layout = torch.Tag.needs_fixed_stride_order if self._written else torch.Tag.needs_exact_strides
        tags = [layout, *[torch.Tag.nondeterministic_seeded] * self.draws]
        results = ", ".join(["Tensor"] * len(self._own))
        _library.define(f"{self.name}({', '.join(arguments)}) -> ({results})", tags=tags)  # type: ignore[no-untyped-call]
        _library.impl(self.name, self._run, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
        _library.impl(self.name, self._run_under_autograd, "Autograd")  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"nvfuser::{self.name}", self._describe, lib=_library)
        self._op = getattr(torch.ops.nvfuser, self.name).default
        if self._written:
            rule = functools.partial(functionalize, self._written)
            torch.library.register_torch_dispatch(self._op, FunctionalTensorMode, rule, lib=_library)

    def _without_floats(self, given: Sequence[Any]) -> list[Any]:
        """A float that comes as a tensor decides no size."""
        return [1.0 if kind == "float" else each for kind, each in zip(self._kinds, given, strict=False)]

    def _take_view(self, view: InputView, *given: Any) -> Tensor:
        x = given[view.source]
        if any(storage_of(x) == storage_of(given[place]) for place in self._written):
            x = x.clone()  # an output shows what the input was before the call
        elif x.requires_grad and not torch.is_grad_enabled():
            x = x.detach()
        return view.take(x, self._fusion, self._without_floats(given))

    def _returned(self, results: list[Tensor]) -> Any:
        return results[0] if len(results) == 1 else tuple(results) or None

    def _describe(self, *given: Any) -> Any:
        fusion, inputs = self._fusion, self._without_floats(given)
        shapes, orders = shapes_of_outputs(fusion, inputs), memory_orders(fusion, inputs)
        device, outputs = device_of_run(fusion, inputs, self._device), fusion.outputs()
        made = [
            torch.empty_permuted(shapes[i], orders[i], dtype=TO_TORCH[outputs[i].dtype()], device=device)
            for i in self._own
        ]
        return self._returned(made)

    def _run(self, *given: Any) -> Any:
        inputs = [each.item() if kind == "float" else each for kind, each in zip(self._kinds, given, strict=False)]
        tensors = [each for each in inputs if isinstance(each, Tensor)]
        outputs = self.execute(inputs)
        key = tuple([(each.shape, each.stride()) for each in tensors])
        if (orders := self._orders.get(key)) is None:
            found = [None if each == sorted(each) else each for each in memory_orders(self._fusion, inputs)]
            orders = remember(self._orders, key, found, _MOST_LAYOUTS)
        storages, results = set(map(storage_of, tensors)), []
        for number in self._own:
            x, order = outputs[number], orders[number]
            is_laid_out = (x if order is None else x.permute(order)).is_contiguous() and not x.storage_offset()
            if not is_laid_out or storage_of(x) in storages:
                x = _copied(x, order)
            storages.add(storage_of(x))
            results.append(x)
        return self._returned(results)

    def _run_under_autograd(self, *given: Any) -> Any:
        inputs = list(given[: len(self._kinds)])

        def call() -> list[Any]:
            with torch._C._AutoDispatchBelowAutograd():
                results = self._op(*given)
            return [results] if isinstance(results, Tensor) else list(results or ())

        def call_as_execute() -> list[Any]:
            # The guard leaves an input as it is, so each stands for its views.
            tensors = [*inputs, *call(), *(inputs[view.source] for view in self.views.values())]
            return [tensors[place] for place in self.places]

        if self._written:
            torch.autograd.graph.increment_version([given[place] for place in self._written])
        if not (torch.is_grad_enabled() and any(isinstance(each, Tensor) and each.requires_grad for each in inputs)):
            return self._returned(call())
        outputs = self._guard.run(inputs, call_as_execute)
        return self._returned([outputs[number] for number in self._own])


def _copied(x: Tensor, order: list[int] | None) -> Tensor:
    copy = torch.empty_permuted(x.shape, order or list(range(x.ndim)), dtype=x.dtype, device=x.device)
    copyable(copy).copy_(copyable(x))
    return copy


def op_for(
    key: str,
    fusion: Fusion,
    execute: Callable[..., list[Tensor]],
    returns_views: bool,
    kinds: Sequence[str],
    options: dict[str, Any],
) -> FusionOp:
    """`key` is the same only for definitions of which any may run in another's place."""
    if len(kinds) != (count := len(fusion.inputs())):
        raise RuntimeError(f"expected {counted(count, 'input')}, but got {len(kinds)}")
    name = "fusion_" + hashlib.sha256(repr((str(__version__), key, kinds, options)).encode()).hexdigest()[:32]
    execute = functools.partial(execute, **options)
    with _lock:
        if name not in _ops:
            op = FusionOp(name, fusion, execute, returns_views, kinds, options["device"])
            op.register()
            _ops[name] = op
        _ops[name].execute = execute
        return _ops[name]
