"""Checking many calls against eager in one trace, since tracing is what takes the time."""

import itertools
import warnings
from dataclasses import dataclass, replace

import torch
from support import DEVICE, assert_close
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import nvfuser

from .comparing import long_strides, outcome

TOLERANCES = {torch.float64: 1e-6, torch.float32: 2e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2}


@dataclass
class Call:
    """An expression of the tensors `x` and `y` and the axis `d`. It takes the gradients that `x` and `y` ask for."""

    expression: str
    x: torch.Tensor
    y: torch.Tensor
    d: int = 0

    def __call__(self, x, y):
        scope = {"torch": torch, "F": functional, "aten": torch.ops.aten, "inf": torch.inf, "nan": torch.nan}
        # A view alone would need no kernel.
        return [each.clone() for each in tree_leaves(eval(self.expression, scope | {"x": x, "y": y, "d": self.d}))]

    def __str__(self):
        return (
            f"{self.expression} of {self.x.dtype}{list(self.x.shape)}, {self.y.dtype}{list(self.y.shape)}, d={self.d}"
        )


def _is_taken(call):
    """The CPU is asked first, since a bad index on a GPU would cost the context."""
    on_cpu = replace(call, x=call.x.cpu(), y=call.y.cpu())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for each in [on_cpu, call] if call.x.is_cuda else [call]:
                _outcome([each], lambda function: function)
    except (RuntimeError, IndexError, ValueError, TypeError, ZeroDivisionError):
        return False
    return True


def taken_by_eager(calls):
    """Those that it does not refuse. A call loses its gradients if they alone are refused, as for many mixed dtypes."""
    choices = ((call, replace(call, x=call.x.detach(), y=call.y.detach())) for call in calls)
    return [call for each in choices if (call := next(filter(_is_taken, each), None))]


def _outcome(calls, wrap):
    """For each call, its results and then its gradients."""
    counts = []

    def function(*tensors):
        results = [call(*tensors[2 * place : 2 * place + 2]) for place, call in enumerate(calls)]
        counts[:] = map(len, results)
        return results

    results, gradients, _ = outcome(wrap(function), [each for call in calls for each in (call.x, call.y)])
    results, gradients = iter(results), iter(gradients)
    return [
        (
            list(itertools.islice(results, count)),
            list(itertools.islice(gradients, call.x.requires_grad + call.y.requires_grad)),
        )
        for call, count in zip(calls, counts, strict=True)
    ]


def _compare(call, actual, expected, checks_signs):
    floats = [each.dtype for each in (call.x, call.y, *expected[0]) if each.is_floating_point()]
    tolerance = max((TOLERANCES[each] for each in floats), default=0)
    assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert long_strides(ours) == long_strides(theirs), "the strides differ"
        if checks_signs and ours.is_floating_point():
            is_wrong = (theirs == 0) & (ours == 0) & (ours.signbit() != theirs.signbit())
            assert not is_wrong.any(), f"zeros have the wrong sign at {is_wrong.nonzero().tolist()[:8]}"


def faults_of(calls, *, checks_signs=False):
    """How `fuse` differs from eager in shapes, dtypes, strides, values and gradients."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of means and variances of too few elements
        expected = _outcome(calls, lambda function: function)
        try:
            actual = _outcome(calls, nvfuser.fuse)
        except Exception as error:
            if len(calls) == 1:
                return [f"{calls[0]}: {error!r}"]
            halves = calls[: len(calls) // 2], calls[len(calls) // 2 :]
            return next(filter(None, (faults_of(half, checks_signs=checks_signs) for half in halves)), [repr(error)])
    faults = []
    for call, ours, theirs in zip(calls, actual, expected, strict=True):
        try:
            _compare(call, ours, theirs, checks_signs)
        except AssertionError as error:
            faults.append(f"{call}: {' '.join(str(error).split())}")
    return faults


def operand(shape, dtype, requires_grad=True):
    """Multiples of 1/8 that are seldom equal, and never 0."""
    steps = torch.randperm(max(torch.Size(shape).numel(), 24))[: torch.Size(shape).numel()].view(shape) - 12
    steps = (steps + (steps >= 0)).to(DEVICE)
    if dtype.is_floating_point:
        return (steps / 8).to(dtype).requires_grad_(requires_grad)
    return steps > 0 if dtype == torch.bool else steps.to(dtype)
