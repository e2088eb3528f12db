"""The cases: each workload with its inputs, at the sizes of real models."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from . import eager, fusions
from . import inputs as make
from .fusions import Shape
from .inputs import full, per_channel, positive


@dataclass(frozen=True)
class Case:
    name: str
    workload: str
    makers: tuple[Callable[..., Tensor], ...]
    shape: Shape
    small_shape: Shape

    @property
    def eager(self) -> Callable[..., Any]:
        return getattr(eager, self.workload)

    @property
    def formula(self) -> Callable[..., Any]:
        formula = getattr(fusions, self.workload)
        return partial(formula, shape=self.shape) if "shape" in inspect.signature(formula).parameters else formula

    @property
    def is_random(self) -> bool:
        return "dropout" in self.workload

    @property
    def times_host(self) -> bool:
        return self.name in HOST_CASES

    @property
    def times_gpu(self) -> bool:
        """Whether its GPU time is measured. A copy is no floor for a workload that needs many passes."""
        return self.workload != "sinkhorn"

    def inputs(self) -> list[Tensor]:
        return [maker(*self.shape) for maker in self.makers]

    def shrunken(self) -> Case:
        return replace(self, shape=self.small_shape)


def _cases(
    workload: str, makers: list[Callable[..., Tensor]], *shapes: Shape, small: Shape = (12, 72), suffix: str = ""
) -> list[Case]:
    return [
        Case(f"{workload}{suffix} {'x'.join(map(str, shape))}", workload, tuple(makers), shape, small)
        for shape in shapes
    ]


_HIDDEN = (32768, 768), (8192, 4096), (4096, 18432)
_IMAGES = (128, 256, 28, 28), (128, 512, 7, 7)
_AFFINE = per_channel, per_channel

HOST_CASES = "swiglu 16x14336", "rms_norm 16x4096", "sinkhorn 512x512"

_ALL = [
    *_cases("bias_gelu", [full, per_channel], (8192, 3072), (4096, 16384)),
    *_cases("swiglu", [full, full], (4096, 14336), (16, 14336)),
    *_cases("adamw", [positive] * 4, (4096, 4096)),
    *_cases("transpose_add", [full, make.transposed], (8192, 8192), (5001, 7003)),
    *_cases("rope", [full, make.per_position, make.per_position], (2, 32, 4096, 128), small=(2, 3, 5, 16)),
    *_cases("sum_rows", [full], (16384, 4096), (1048576, 64), (16, 4194304)),
    *_cases("sum_columns", [full], (16384, 4096), (1048576, 64)),
    *_cases("bias_relu_backward", [full, full, per_channel], (8192, 4096)),
    *_cases("rms_norm", [full, per_channel], *_HIDDEN, (262144, 128), (16, 4096)),
    *_cases("add_rms_norm", [full, full, per_channel], (8192, 4096)),
    *_cases("layer_norm", [full, *_AFFINE], *_HIDDEN, (8192, 4099)),
    *_cases("dropout_add_layer_norm", [full, full, *_AFFINE], (8192, 4096), small=(64, 512)),
    *_cases("softmax", [full], (32768, 1024), (4096, 32768), (1024, 131072), (2048, 50257), (8, 131072)),
    *_cases("masked_softmax", [make.scores, make.mask], (8, 12, 1024), small=(2, 3, 16)),
    *_cases("softmax_backward", [full, full], (32768, 1024), (1024, 65536)),
    *_cases("layer_norm_backward", [full, full, per_channel, make.row_means, make.row_scales], *_HIDDEN),
    *_cases("rms_norm_backward", [full, full, per_channel, make.row_scales], *_HIDDEN[:2]),
    *_cases("batch_norm", [full, *_AFFINE], *_IMAGES, small=(4, 8, 3, 3), suffix="_nchw"),
    *_cases("batch_norm", [make.channels_last, *_AFFINE], *_IMAGES, small=(4, 8, 3, 3), suffix="_nhwc"),
    *_cases("group_norm_silu", [full, *_AFFINE], (16, 320, 64, 64), small=(2, 64, 4, 4)),
    *_cases("cross_entropy", [full, make.labels], (4096, 50257), (2048, 128256)),
    *_cases("cross_entropy_gradient", [full, make.labels], (2048, 128256)),
    *_cases("embedding_rms_norm", [full, make.tokens, per_channel], (16384, 2048)),
    *_cases("sinkhorn", [positive], (512, 512)),
]
CASES = {case.name: case for case in _ALL}
