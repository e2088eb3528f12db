"""The reference evaluator: a fusion run with torch ops, one IR node at a time. Scalars are tensors of rank 0."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .. import _C, _library, _random
from .._support import float4
from .._support.devices import CPU
from .._support.dtypes import NUMBER_TYPES, TO_TORCH
from .._support.op_tables import RANDOM, VIEWS
from .._support.values import flattened
from .ops import compute, convert, home_of_scalars
from .partials import with_logical_axes

# Gives each expression's results, from its operands and the function that computes it.
Observer = Callable[[_C.Expr, list[Tensor], Callable[[list[Tensor]], list[Tensor]]], list[Tensor]]


def scalar_tensor(number: complex, dtype: _C.DataType, device: torch.device) -> Tensor:
    widest = NUMBER_TYPES.get(type(number))
    exact = torch.tensor(number, dtype=None if widest is None else TO_TORCH[widest], device=home_of_scalars(device))
    return convert(exact, TO_TORCH[dtype])


def _is_packed(value: _C.Val) -> TypeGuard[_C.TensorView]:
    return isinstance(value, _C.TensorView) and value.dtype() == _C.DataType.Float4_e2m1fn


def _as_stored(value: _C.Val, x: Tensor) -> Tensor:
    """As the caller and torch's kernels have it."""
    return float4.packed(x, value._packed_axis()) if _is_packed(value) else x


def _call_library(expr: _C.Expr, operands: list[Tensor]) -> list[Tensor]:
    count = expr.attributes()[0]
    arguments = [
        _as_stored(value, x) if value.is_tensor() else x.item()
        for value, x in zip(expr.inputs()[:count], operands, strict=False)
    ]
    sizes = map(int, operands[count:])
    layouts = [
        ([next(sizes) for _ in range(result.ndim)], None, TO_TORCH[result.dtype()])
        for result in expr.outputs()
        if isinstance(result, _C.TensorView)
    ]
    return _library.call(expr.op_name(), arguments, layouts)


def _apply(expr: _C.Expr, operands: list[Tensor], random_state: Sequence[Tensor]) -> list[Tensor]:
    name, attributes = expr.op_name(), expr.attributes()
    if name in _library.FUNCTIONS:
        return _call_library(expr, operands)
    if name in RANDOM and attributes[0] >= 0:
        operands = [random_state[0], random_state[1] + attributes[0], *operands[2:]]
    result = expr.output(0)
    if isinstance(result, _C.TensorView) and result._is_factored():
        operands = [with_logical_axes(operands[0], result, name)]
    return [compute(name, attributes, operands, TO_TORCH[result.dtype()])]


def _only_views_input(value: _C.Val) -> bool:
    while (definition := value.definition()) is not None and definition.op_name() in VIEWS:
        value = definition.inputs()[0]
    return definition is None and value.is_tensor()


def _memory_of(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


def _as_output(value: _C.Val, result: Tensor, written: Sequence[Tensor]) -> Tensor:
    if (definition := value.definition()) is not None and definition.op_name() == "tile_scales":
        return result  # with all of its storage
    result = _as_stored(value, result)
    if _only_views_input(value) and _memory_of(result) not in map(_memory_of, written):
        return result if value.definition() is None else result.detach()
    if isinstance(value, _C.TensorView) and value.has_allocation():
        laid_out = torch.empty_permuted(result.shape, value.memory_order(), dtype=result.dtype, device=result.device)
        float4.copyable(laid_out).copy_(float4.copyable(result))
        return laid_out
    return result if _is_packed(value) else result.clone()


def _compute(
    fusion: _C.Fusion, given: dict[_C.Val, Tensor], device: torch.device, observe: Observer | None
) -> dict[_C.Val, Tensor]:
    """The values of the outputs and updates. Others are freed at their last use."""
    known = dict(given)

    def result_of(value: _C.Val) -> Tensor:
        constant = value.value()
        return known[value] if constant is None else scalar_tensor(constant, value.dtype(), device)

    draws = fusion.random_draws()
    reserved = _random.next_state(device.index if device.type == "cuda" else CPU, draws) if draws else ()
    random_state = [torch.as_tensor(each, device=device) for each in reserved]
    exprs = fusion.exprs()
    wanted = [*fusion.outputs(), *(value for value, _ in fusion.updates())]
    uses_left = Counter([*wanted, *(value for expr in exprs for value in expr.inputs())])
    for expr in exprs:
        operands = [result_of(value) for value in expr.inputs()]
        apply = functools.partial(_apply, expr, random_state=random_state)
        results = observe(expr, operands, apply) if observe else apply(operands)
        for value, result in zip(expr.outputs(), results, strict=True):
            # A tensor that is made of scalars alone is where they are.
            known[value] = result.to(device) if device.type == "meta" and value.is_tensor() else result
        for value in expr.inputs():
            uses_left[value] -= 1
            if not uses_left[value]:
                known.pop(value, None)
    return {value: result_of(value) for value in wanted}


@torch.no_grad()
def evaluate(
    fusion: _C.Fusion,
    inputs: Sequence[Any],
    default_device: torch.device | None = None,
    observe: Observer | None = None,
) -> list[Tensor]:
    """Run a fusion on inputs that the core has checked, on their GPU if any, else on `default_device` or the CPU."""
    arguments = flattened(inputs)
    device = next(
        (each.device for each in arguments if isinstance(each, Tensor) and not each.is_cpu),
        default_device or torch.device("cpu"),
    )
    given = {
        value: each.to(device) if isinstance(each, Tensor) else scalar_tensor(each, value.dtype(), device)
        for value, each in zip(fusion.inputs(), arguments, strict=True)
    }
    unpacked = {value: float4.unpacked(x, value._packed_axis()) for value, x in given.items() if _is_packed(value)}
    results = _compute(fusion, given | unpacked, device, observe)
    updates = [(value, given[target]) for value, target in fusion.updates()]
    written = [target for _, target in updates]
    outputs = {value: _as_output(value, results[value], written) for value in fusion.outputs()}
    # A value may view an input that is written, so all are copied before any write.
    new_values = [
        _as_stored(target, convert(results[value], given[target].dtype).clone()) for value, target in fusion.updates()
    ]
    for target, new_value in zip(written, new_values, strict=True):
        float4.copyable(target).copy_(float4.copyable(new_value))
    outputs |= {value: target for value, target in reversed(updates) if target.dtype == TO_TORCH[value.dtype()]}
    outputs |= {target: given[target] for _, target in fusion.updates()}
    return [outputs[value] for value in fusion.outputs()]
