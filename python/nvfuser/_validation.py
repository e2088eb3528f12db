"""Checks a run against expected outputs, or against the reference evaluator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from . import _C, _reference
from ._C import TensorView, Val
from ._devices import Device, device_of_run
from ._dtypes import TO_TORCH
from ._error_scales import ErrorScales
from ._record import flattened, identity

# The error allowed in a short chain of ops, by the narrowest type along it.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_FLOAT8_TOLERANCE = 0.25
_SUMMING_OPS = {"sum", "prod", "cumsum", "cumprod", "matmul", "linear", "grouped_mm", "scaled_mm"}


def _evaluated_aside(
    fusion: _C.Fusion, copies: Sequence[Any], device: Device, observe: _reference.Observer | None = None
) -> list[torch.Tensor]:
    """The reference evaluator's outputs, with the random numbers that the next run will draw."""
    place = device_of_run(fusion, copies, device)
    with torch.random.fork_rng([place] if place.type == "cuda" else []):
        return _reference.evaluate(fusion, copies, place, observe)


def _with_copies_of_written(fusion: _C.Fusion, inputs: Sequence[Any]) -> list[Any]:
    written = {identity(target) for _, target in fusion.updates()}
    given = zip(fusion.inputs(), flattened(inputs), strict=True)
    return [each.detach().clone() if identity(value) in written else each for value, each in given]


def check_inputs(fusion: _C.Fusion, inputs: Sequence[Any]) -> None:
    """The reference evaluator takes its inputs on trust, so let the core look at them first."""
    _C.Executor(fusion, _C.Options()).partition(inputs)


def _terms_per_result(expr: _C.Expr, operand_sizes: list[int]) -> int:
    result = expr.output(0)
    if isinstance(result, TensorView) and result.has_root():  # at most, since it is the partial result of an rfactor
        axes = zip(operand_sizes, result.get_root_domain(), strict=True)
        return math.prod(size for size, axis in axes if axis.is_reduction())
    if expr.op_name() in ("sum", "prod"):
        return math.prod(operand_sizes[axis] for axis in expr.attributes())
    return max(operand_sizes, default=1)


def _rounding_error(value: Val) -> float:
    dtype = TO_TORCH[value.dtype()]
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return _TOLERANCES.get(dtype.to_real() if dtype.is_complex else dtype, _FLOAT8_TOLERANCE)


def _tolerances(fusion: _C.Fusion, values: Sequence[Val], inputs: Sequence[Any]) -> list[tuple[float, float]]:
    terms: dict[int, int] = {}
    scales = ErrorScales()

    def observe(expr: _C.Expr, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]) -> None:
        scales.observe(expr, operands, results)
        if expr.op_name() in _SUMMING_OPS:
            terms[expr.name()] = _terms_per_result(expr, list(operands[0].shape))

    _evaluated_aside(fusion, _with_copies_of_written(fusion, inputs), None, observe)
    errors: dict[tuple[bool, int], tuple[float, float]] = {}

    def error_of(value: Val) -> tuple[float, float]:
        """From rounding to its narrowest type, and from its longest sum."""
        rounding, summing = errors.get(identity(value), (0, 0))
        return max(rounding, _rounding_error(value)), summing

    for expr in fusion.exprs():
        rounding, summing = map(max, zip((0, 0), *map(error_of, expr.inputs()), strict=True))
        per_term = min(_rounding_error(expr.output(0)), _TOLERANCES[torch.float32]) / 16
        summing = max(summing, per_term * math.sqrt(terms.get(expr.name(), 0)))
        errors.update({identity(output): (rounding, summing) for output in expr.outputs()})
    bounds = [error_of(value) if _rounding_error(value) else (0.0, 0.0) for value in values]
    return [
        ((rounding + summing) * scales.of(value), rounding)
        for value, (rounding, summing) in zip(values, bounds, strict=True)
    ]


def get_val_tolerances(fusion: _C.Fusion, args: Sequence[Any]) -> list[tuple[float, float]]:
    """One (atol, rtol) for each output, from the narrowest type, the longest sum and the magnitudes that lead to it."""
    check_inputs(fusion, args)
    return _tolerances(fusion, fusion.outputs(), args)


def _compare(name: str, actual: torch.Tensor, expected: Any, atol: float, rtol: float) -> None:
    expected = torch.as_tensor(expected, device=actual.device)
    if actual.shape != expected.shape:
        raise RuntimeError(f"validate: {name} has shape {list(actual.shape)}, but expected {list(expected.shape)}")
    kinds = [(each.is_floating_point(), each.is_complex()) for each in (actual, expected)]
    wide = (
        torch.complex128 if any(kind[1] for kind in kinds) else torch.float64 if any(map(any, kinds)) else torch.int64
    )
    try:
        torch.testing.assert_close(actual.to(wide), expected.to(wide), atol=atol, rtol=rtol, equal_nan=True)
    except AssertionError as error:
        raise RuntimeError(f"validate: {name} is wrong. {error}") from None


class Expectation:
    """What a run should give. Make it before the run, which may write inputs and draw random numbers."""

    def __init__(
        self, fusion: _C.Fusion, inputs: Sequence[Any], outputs: Sequence[Any] | None = None, device: Device = None
    ) -> None:
        check_inputs(fusion, inputs)
        self._written: list[tuple[int, torch.Tensor, torch.Tensor]] = []
        checked = list(fusion.outputs())
        if outputs is None:
            given, copies = flattened(inputs), _with_copies_of_written(fusion, inputs)
            # Cloned, because a view of an input would follow what the run writes.
            outputs = [output.clone() for output in _evaluated_aside(fusion, copies, device)]
            positions = {identity(value): position for position, value in enumerate(fusion.inputs())}
            for value, target in fusion.updates():
                position = positions[identity(target)]
                self._written.append((position, given[position], copies[position]))
                checked.append(value)
        self._outputs = outputs
        self._tolerances = _tolerances(fusion, checked, inputs)

    def check(self, outputs: Sequence[torch.Tensor], written_inputs: bool = True) -> None:
        if len(outputs) != len(self._outputs):
            raise RuntimeError(f"validate: got {len(outputs)} outputs, but expected {len(self._outputs)}")
        pairs = [(f"output {i}", *pair) for i, pair in enumerate(zip(outputs, self._outputs, strict=True))]
        if written_inputs:
            pairs += [(f"input {i}, written in place,", actual, copy) for i, actual, copy in self._written]
        for (name, actual, expected), (atol, rtol) in zip(pairs, self._tolerances, strict=False):
            _compare(name, actual, expected, atol, rtol)


def validate_with_auto_inferred_outputs(
    fusion: _C.Fusion, fusion_outputs: Sequence[torch.Tensor], args: Sequence[Any]
) -> None:
    """Raise RuntimeError unless the reference evaluator, given `args` as they are now, agrees with these outputs."""
    Expectation(fusion, args).check(fusion_outputs, written_inputs=False)
