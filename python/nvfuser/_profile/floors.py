"""The least time that some work can take on a GPU, and the time to expect where there is none to measure."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from .. import _C
from .._backend.common.settings import MATMUL_PRECISION
from .._backend.common.traffic import arguments_of

# For each architecture, the SMs of its best-known GPU, and that one's nominal dense TFLOP/s in each arithmetic.
_ARITHMETICS = "float16", "tf32", "float32", "float64"
_PEAKS = {
    75: (40, 65, 8.1, 8.1, 0.25),
    80: (108, 312, 156, 19.5, 19.5),
    86: (84, 150, 75, 37, 0.58),
    89: (142, 362, 183, 92, 1.4),
    90: (132, 989, 495, 67, 67),
    100: (148, 2250, 1100, 75, 37),
    120: (170, 210, 105, 105, 1.6),
}
# A plain copy reaches this share of the memory's peak.
_COPY_SHARE = 0.9
# An estimate takes this much of a copy's time and this share of the peak arithmetic, and adds the cost of a launch.
_USUAL_OVER_COPY, _USUAL_SHARE = 1.1, 0.65
LAUNCH_MS = 0.002


def flops_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> int:
    if not isinstance(op, torch._ops.OpOverload):
        return 0
    # Torch's counter lacks some of these kernels, and counts the half of the scores that a causal one skips.
    if op._opname.startswith("_scaled_dot_product"):
        given = arguments_of(op, args, kwargs)
        query, key, value = given["query"], given["key"], given["value"]
        scores = query.shape[:-1].numel() * key.shape[-2] // (2 if given.get("is_causal") else 1)
        return int(scores * (query.shape[-1] + value.shape[-1]) * (5 if "backward" in op._opname else 2))
    formula = flop_registry.get(op.overloadpacket)
    return int(formula(*args, **kwargs, out_val=result)) if formula else 0


def arithmetic_of(name: str, dtype: torch.dtype) -> str:
    if dtype != torch.float32:
        return "float8" if dtype.itemsize == 1 else "float16" if dtype.itemsize == 2 else "float64"
    if "convolution" in name:
        return "tf32" if torch._C._get_fp32_precision_getter("cuda", "conv") == "tf32" else "float32"
    return "tf32" if "attention" in name or MATMUL_PRECISION() == "tf32" else "float32"


@dataclass
class Gpu:
    name: str
    target: _C.Target

    def copy_ms(self, size: int) -> float:
        return 1e3 * size / (_COPY_SHARE * self.target.bytes_per_second)

    def arithmetic_ms(self, flops: int, arithmetic: str) -> float:
        if arithmetic == "float8":
            return self.arithmetic_ms(flops, "float16") / 2
        sms, *peaks = _PEAKS[min(_PEAKS, key=lambda each: abs(each - self.target.architecture))]
        return flops / (1e9 * peaks[_ARITHMETICS.index(arithmetic)] * self.target.sm_count / sms)

    def floor_ms(self, size: int, flops: int, arithmetic: str) -> float:
        return max(self.copy_ms(size), self.arithmetic_ms(flops, arithmetic))

    def usual_ms(self, size: int, flops: int, arithmetic: str) -> float:
        work = max(_USUAL_OVER_COPY * self.copy_ms(size), self.arithmetic_ms(flops, arithmetic) / _USUAL_SHARE)
        return LAUNCH_MS + work
