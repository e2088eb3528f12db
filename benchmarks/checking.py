"""Comparing results with PyTorch in float32."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .algebra import as_list
from .cases import Case

# Shares of the element and of the whole output's RMS, whose sum is the error allowed.
_ALLOWED = {torch.bfloat16: (1.1e-2, 3e-3), torch.float32: (1e-4, 1e-5)}


class WrongResult(Exception):
    pass


class Expected:
    def __init__(self, case: Case, inputs: Sequence[Tensor]) -> None:
        widened = [each.float() if each.dtype == torch.bfloat16 else each for each in inputs]
        self._forms = [(each.dtype, each.shape) for each in as_list(case.eager(*inputs))]
        self._values = as_list(case.eager(*widened))
        self._second_draw = as_list(case.eager(*widened)) if case.is_random else None

    def check(self, outputs: Sequence[Tensor]) -> None:
        forms = [(each.dtype, each.shape) for each in outputs]
        if forms != self._forms:
            raise WrongResult(f"the outputs are {forms}, not {self._forms}")
        for index, (output, exact) in enumerate(zip(outputs, self._values, strict=True)):
            error = (output - exact).abs()
            if self._second_draw:
                # A random result should be as far from one draw as another draw is, to within sampling noise.
                distance = error.norm() / (self._second_draw[index] - exact).norm()
                is_right = abs(distance - 1) < max(0.03, 25 / exact.numel() ** 0.5)
            else:
                of_element, of_rms = _ALLOWED[output.dtype]
                is_right = (error <= of_element * exact.abs() + of_rms * exact.square().mean().sqrt()).all()
            if not is_right:
                raise WrongResult(f"output {index} is off by up to {error.max().item():.3g}")
