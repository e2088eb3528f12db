"""Time products of few rows beside cuBLAS and the time to read their weights, and rewrite that in the manual."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from nvfuser import _C, DataType, FusionDefinition

from .inputs import DEVICE
from .page import replace_results
from .supervisor import ROOT
from .tables import cell, table
from .timing import gpu_microseconds, setting

_GROUP = 128  # 4-bit weights that share a scale
_MOST_ERROR = 0.005  # of the result's length; rounding it to bfloat16 takes a third of that


@dataclass(frozen=True)
class Product:
    rows: int
    features: int
    depth: int
    bits: int = 16

    def __str__(self) -> str:
        return f"{'bfloat16' if self.bits == 16 else f'int{self.bits}'} {self.rows}x{self.features}x{self.depth}"

    def inputs(self) -> list[Tensor]:
        """The input and the weight, and for quantised weights a scale for each feature or group."""
        x = torch.randn(self.rows, self.depth, device=DEVICE).bfloat16()
        if self.bits == 16:
            return [x, torch.randn(self.features, self.depth, device=DEVICE).bfloat16()]
        packed = torch.randint(256, (self.features, self.depth * self.bits // 8), device=DEVICE, dtype=torch.uint8)
        scales = torch.rand(self.features, 1 if self.bits == 8 else self.depth // _GROUP, device=DEVICE).bfloat16()
        return [x, packed.view(torch.int8) if self.bits == 8 else packed, scales]

    def weight(self, packed: Tensor, scales: Tensor | None = None) -> Tensor:
        if scales is None:
            return packed
        whole = packed if self.bits == 8 else torch.stack((packed & 15, packed >> 4), -1).bfloat16() - 8
        return (whole.view(*scales.shape, -1) * scales[..., None]).flatten(1)

    def _defined_weight(self, ops: Any, packed: Any, scales: Any = None) -> Any:
        if scales is None:
            return packed
        if self.bits == 4:
            halves = ops.bitwise_and(packed, 15), ops.bitwise_right_shift(packed, 4)
            pairs = ops.cat([ops.broadcast(half, [False, False, True]) for half in halves], 2)
            packed = ops.sub(ops.cast(pairs, DataType.Float), 8)
        grouped = ops.reshape(packed, [self.features, -1, self.depth if self.bits == 8 else _GROUP])
        scaled = ops.mul(grouped, ops.broadcast(scales, [False, False, True]))
        return ops.reshape(ops.cast(scaled, DataType.BFloat16), [self.features, self.depth])

    def define(self, inputs: Sequence[Tensor], choices: Any = None) -> FusionDefinition:
        with FusionDefinition() as fd:
            if choices is not None:
                fd._options.constraints = _C.Constraints()
                fd._options.constraints.fix(choices)
            x, *stored = (fd.from_pytorch(each, static_sizes=True) for each in inputs)
            fd.add_output(fd.ops.linear(x, self._defined_weight(fd.ops, *stored)))
        return fd


# The attention output, the two sides of the feed-forward block and the head of models of 1 to 8 billion parameters.
_LAYERS = (2048, 2048), (8192, 2048), (2048, 8192), (4096, 14336), (128256, 2048)
PRODUCTS = [
    *(Product(rows, *layer) for rows in (1, 8, 32) for layer in _LAYERS),
    *(Product(rows, 11008, 4096, bits) for bits in (8, 4) for rows in (1, 8)),
]
_SMALL = [Product(2, 40, 256, bits) for bits in (16, 8, 4)]


def _microseconds(function: Callable[..., Any], inputs: Sequence[Tensor], expected: Tensor | None = None) -> float:
    microseconds, [result] = gpu_microseconds(function, inputs, sum(each.nbytes for each in inputs))
    if expected is not None and not torch.dist(result.float(), expected) <= _MOST_ERROR * expected.norm():
        raise ValueError("the result is wrong")
    return microseconds


def _measure(product: Product, bytes_in_microsecond: float, candidates: int) -> list[str]:
    inputs = product.inputs()
    dense = [inputs[0], product.weight(*inputs[1:])]
    expected = functional.linear(*(each.float() for each in dense))
    functional.linear(*dense)  # cuBLAS cannot start up during a capture
    proposed = product.define(inputs)
    proposed.execute(inputs)
    program = proposed._executor.last_program()
    is_generated = program is not None and "library call" not in str(program)
    target = _C.target_of(0 if DEVICE == "cuda" else -1)
    others = proposed._executor.candidates(inputs, target)[1:candidates] if is_generated else []
    definitions = [proposed, *(product.define(inputs, choices) for choices in others)]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda fd: fd.execute(inputs), definitions))
    times = [_microseconds(lambda *tensors, fd=fd: fd.execute(tensors), inputs, expected) for fd in definitions]
    for microseconds, choices in zip(times, ["the default", *others], strict=True) if others else ():
        print(f"{product}: {microseconds:.2f} µs for {choices}")
    floor = sum(each.nbytes for each in inputs) / bytes_in_microsecond
    figures = floor, _microseconds(functional.linear, dense), times[0], times[0] / floor
    return [str(product), *map(cell, figures), "generated" if is_generated else "cuBLAS"]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.products", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the products' names; the page is then left alone")
    parser.add_argument("--candidates", type=int, default=1, help="time this many of the planner's best choices")
    parser.add_argument("--small", action="store_true", help="tiny products, which run without a GPU")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    options = parser.parse_args(arguments)
    if DEVICE != "cuda" and not (options.small and _C.is_emulating()):
        sys.exit("there is no GPU; --small runs without one, under NVFUSER_ENABLE=emulate")
    data = torch.randn(2**10 if options.small else 2**27, device=DEVICE)
    speed = 2 * data.nbytes / _microseconds(torch.neg, [data])
    chosen = [each for each in (_SMALL if options.small else PRODUCTS) if re.search(options.only, str(each))]
    heading = ["Weights, rows x features x depth", "Floor, µs", "cuBLAS, µs", "Ours, µs", "Ours / floor", "Kernel"]
    blocks = [
        f"Measured on {setting()}.",
        table(heading, [_measure(each, speed, options.candidates) for each in chosen]),
    ]
    print(*blocks, sep="\n")
    if not options.small and not options.only:
        replace_results(options.page, "benchmarks.products", blocks)


if __name__ == "__main__":
    main()
