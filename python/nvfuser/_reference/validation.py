"""Checks a run against expected outputs, or against the reference evaluator."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .._C import TensorView, Val
from .._library import PRODUCTS
from .._support import float4, scale_tiles
from .._support.devices import Device, device_of_run
from .._support.dtypes import TO_TORCH
from .._support.op_tables import ACCUMULATING, ADDING_SCATTERS, REDUCTIONS
from .._support.values import flattened, identity
from . import evaluator
from .error_scales import ErrorScales
from .rounding import RandomRounding

# The error allowed in a short chain of ops, by the narrowest type along it.
_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
_FLOAT8_TOLERANCE = 0.25
_SUMMING_OPS = {*ACCUMULATING, *ADDING_SCATTERS, *PRODUCTS}
# An element outside its tolerance is right if one of so many random roundings moves it by 1 / _MARGIN of its error.
_ROUNDINGS, _MARGIN = 32, 2


class _Reference:
    """Runs the reference evaluator aside, on the inputs and the random state that there were when this was made."""

    def __init__(self, fusion: _C.Fusion, inputs: Sequence[Any], device: Device = None) -> None:
        check_inputs(fusion, inputs)
        self.fusion = fusion
        self.device = device_of_run(fusion, inputs, device)
        positions = {identity(value): position for position, value in enumerate(fusion.inputs())}
        self.written = [positions[identity(target)] for _, target in fusion.updates()]
        # Any input may view one that is written.
        self._inputs = [_copied(each) if self.written else each for each in flattened(inputs)]
        is_cuda = self.device.type == "cuda"
        self._generator = torch.cuda.default_generators[self.device.index] if is_cuda else torch.default_generator
        self._state = self._generator.get_state()
        #: For each tensor of tiled scales that a run has made, where they lie in its storage.
        self.places: dict[tuple[bool, int], torch.Tensor] = {}

    def results(self, observe: evaluator.Observer | None = None) -> list[torch.Tensor]:
        """The outputs, and then the inputs that are written."""
        inputs = [_copied(each) if position in self.written else each for position, each in enumerate(self._inputs)]
        present = self._generator.get_state()
        self._generator.set_state(self._state)
        try:
            outputs = evaluator.evaluate(self.fusion, inputs, self.device, observe)
        finally:
            self._generator.set_state(present)
        return [*outputs, *(inputs[position] for position in self.written)]


def _copied(given: Any) -> Any:
    if not isinstance(given, torch.Tensor):
        return given
    copy = float4.copyable(given.detach()).clone()
    return copy.view(given.dtype) if given.dtype == float4.PACKED else copy


def check_inputs(fusion: _C.Fusion, inputs: Sequence[Any]) -> None:
    """The reference evaluator takes its inputs on trust, so let the core look at them first."""
    _C.bind(fusion, inputs)


def _terms_per_result(expr: _C.Expr, operand_sizes: list[int]) -> int:
    result = expr.output(0)
    if (
        isinstance(result, TensorView) and result._is_factored()
    ):  # at most, since it is the partial result of an rfactor
        axes = zip(operand_sizes, result.get_root_domain(), strict=True)
        return math.prod(size for size, axis in axes if axis.is_reduction())
    if expr.op_name() in REDUCTIONS:
        return math.prod(operand_sizes[axis] for axis in expr.attributes())
    return max(operand_sizes, default=1)


def _rounding_error(value: Val) -> float:
    dtype = TO_TORCH[value.dtype()]
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0
    return _TOLERANCES.get(dtype.to_real() if dtype.is_complex else dtype, _FLOAT8_TOLERANCE)


def _results_and_tolerances(reference: _Reference) -> tuple[list[torch.Tensor], list[tuple[float, float]]]:
    fusion = reference.fusion
    values = [*fusion.outputs(), *(value for value, _ in fusion.updates())]
    terms: dict[int, int] = {}
    scales = ErrorScales()

    def observe(expr: _C.Expr, operands: list[torch.Tensor], apply: Any) -> list[torch.Tensor]:
        results: list[torch.Tensor] = apply(operands)
        scales.observe(expr, operands, results)
        if expr.op_name() == "tile_scales":
            rows, columns = operands[0].shape
            reference.places[identity(expr.output(0))] = scale_tiles.places(
                rows, columns, operands[0].device, *operands[1:]
            )
        if expr.op_name() in _SUMMING_OPS:
            summed = operands[1] if expr.op_name() in ADDING_SCATTERS else operands[0]
            terms[expr.name()] = _terms_per_result(expr, list(summed.shape))
        return results

    results = reference.results(observe)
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
    return results, [
        ((rounding + summing) * scales.of(value), rounding)
        for value, (rounding, summing) in zip(values, bounds, strict=True)
    ]


def get_val_tolerances(fusion: _C.Fusion, args: Sequence[Any]) -> list[tuple[float, float]]:
    """One (atol, rtol) for each output, from the narrowest type, the longest sum and the magnitudes that lead to it."""
    return _results_and_tolerances(_Reference(fusion, args))[1][: len(fusion.outputs())]


class _Pair:
    """A result and what was expected, with the elements that still count as wrong."""

    def __init__(
        self, name: str, actual: torch.Tensor, expected: Any, places: torch.Tensor | None, atol: float, rtol: float
    ) -> None:
        expected = torch.as_tensor(expected, device=actual.device)
        if actual.shape != expected.shape:
            raise RuntimeError(f"validate: {name} has shape {list(actual.shape)}, but expected {list(expected.shape)}")
        self._name, self._places = name, places
        if actual.dtype == float4.PACKED and expected.dtype == torch.uint8:
            expected = expected.view(float4.PACKED)
        actual, expected = self._numbers(actual), self._numbers(expected)
        self._is_whole = not (actual.is_floating_point() or actual.is_complex())
        if actual.is_complex() or expected.is_complex():
            wide = torch.complex128
        else:
            wide = torch.int64 if self._is_whole and not expected.is_floating_point() else torch.float64
        self._atol, self._rtol = atol, rtol
        self._actual, self._expected = actual.detach().to(wide), expected.detach().to(wide)
        if wide == torch.int64:
            self.wrong = self._actual != self._expected
        else:
            self.wrong = ~torch.isclose(self._actual, self._expected, rtol, atol, equal_nan=True)

    def _numbers(self, x: torch.Tensor) -> torch.Tensor:
        """Float4 is unpacked, and tiled scales lose their padding, which is not written."""
        if x.dtype == float4.PACKED:
            return float4.unpacked(x, -1)
        if self._places is None or not self._places.numel():
            return x
        stored = scale_tiles.storage_from(x.detach())
        if len(stored) <= self._places.max():
            raise RuntimeError(f"validate: {self._name} holds tiles of scales, but a tensor's storage is too short")
        return stored.double()[self._places.to(x.device)]

    def allow(self, first: torch.Tensor, second: torch.Tensor) -> None:
        """These two results are both right, so a difference of their size is no fault."""
        first, second = (self._numbers(each).to(self._actual) for each in (first, second))
        is_at_limit = (first.isnan() != second.isnan()) | (first.isinf() != second.isinf())
        allowed = (first - second).abs() * (1 if self._is_whole else _MARGIN)
        self.wrong &= ~(((self._actual - self._expected).abs() <= allowed) | is_at_limit)

    def check(self) -> None:
        actual = self._actual.where(self.wrong, self._expected)
        try:
            torch.testing.assert_close(actual, self._expected, atol=self._atol, rtol=self._rtol, equal_nan=True)
        except AssertionError as error:
            raise RuntimeError(f"validate: {self._name} is wrong. {error}") from None


class Expectation:
    """What a run should give. Make it before the run, which may write inputs and draw random numbers."""

    def __init__(
        self, fusion: _C.Fusion, inputs: Sequence[Any], outputs: Sequence[Any] | None = None, device: Device = None
    ) -> None:
        self._reference = _Reference(fusion, inputs, device)
        self._results, self._tolerances = _results_and_tolerances(self._reference)
        count = len(fusion.outputs())
        self._outputs = self._results[:count] if outputs is None else outputs
        written = zip(self._reference.written, self._results[count:], strict=True) if outputs is None else ()
        self._written = [(position, flattened(inputs)[position], result) for position, result in written]

    def check(self, outputs: Sequence[torch.Tensor], written_inputs: bool = True) -> None:
        if len(outputs) != len(self._outputs):
            raise RuntimeError(f"validate: got {len(outputs)} outputs, but expected {len(self._outputs)}")
        places = [self._reference.places.get(identity(value)) for value in self._reference.fusion.outputs()]
        named = [(f"output {i}", *each) for i, each in enumerate(zip(outputs, self._outputs, places, strict=False))]
        if written_inputs:
            named += [(f"input {i}, written in place,", actual, result, None) for i, actual, result in self._written]
        pairs = [_Pair(*each, *tolerances) for each, tolerances in zip(named, self._tolerances, strict=False)]
        rounding = RandomRounding(self._reference.fusion, self._reference.device)
        for _ in range(_ROUNDINGS):
            if not any(pair.wrong.any() for pair in pairs):
                return
            for pair, first, second in zip(pairs, self._results, self._reference.results(rounding), strict=False):
                pair.allow(first, second)
        for pair in pairs:
            pair.check()


def validate_with_auto_inferred_outputs(
    fusion: _C.Fusion, fusion_outputs: Sequence[torch.Tensor], args: Sequence[Any]
) -> None:
    """Raise RuntimeError unless the reference evaluator, given `args` as they are now, agrees with these outputs."""
    Expectation(fusion, args).check(fusion_outputs, written_inputs=False)
