"""Time large products with the work around them, beside the bare products in cuBLAS, and rewrite that in the manual."""

from __future__ import annotations

import argparse
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import nvfuser

from . import eager
from .algebra import as_list
from .inputs import DEVICE
from .page import replace_results
from .supervisor import ROOT
from .tables import cell, table
from .timing import microseconds_in_turns, setting

_HEAD = 128
_MOST_ERROR = 1.1  # of eager's


def bias_gelu(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return functional.gelu(functional.linear(x, weight, bias))


def residual(x: Tensor, weight: Tensor, skipped: Tensor) -> Tensor:
    return skipped + functional.linear(x, weight)


def gate(x: Tensor, first: Tensor, second: Tensor) -> Tensor:
    return eager.swiglu(functional.linear(x, first), functional.linear(x, second))


def rotary(x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return eager.rope(functional.linear(x, weight).unflatten(1, (-1, _HEAD)), cos, sin)


def relu_backward(grad: Tensor, weight: Tensor, activation: Tensor) -> tuple[Tensor, ...]:
    passed = torch.where(activation > 0, functional.linear(grad, weight), 0)
    return passed, passed.sum(0)


def loss(x: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return eager.cross_entropy(functional.linear(x, weight), labels)


@dataclass(frozen=True)
class Case:
    function: Callable[..., Any]
    rows: int
    columns: int
    depth: int
    others: tuple[str, ...]
    """What each argument after the first weight is."""

    def __str__(self) -> str:
        return f"{self.function.__name__} {self.rows}x{self.columns}x{self.depth}"

    def inputs(self) -> list[Tensor]:
        shapes = {
            "input": (self.rows, self.depth),
            "weight": (self.columns, self.depth),
            "bias": (self.columns,),
            "side": (self.rows, self.columns),
            "table": (self.rows, 1, _HEAD),
        }

        def made(role: str) -> Tensor:
            if role == "labels":
                return torch.randint(self.columns, (self.rows,), device=DEVICE)
            return (torch.randn(shapes[role], device=DEVICE) * (self.depth**-0.5 if role == "weight" else 1)).bfloat16()

        return [*map(made, ("input", "weight", *self.others))]

    def bare_products(self, x: Tensor, *others: Tensor) -> list[Tensor]:
        return [x @ weight.T for weight in others[: 1 + self.others.count("weight")]]


CASES = [
    Case(bias_gelu, 25216, 1536, 384, ("bias",)),
    Case(bias_gelu, 8192, 4096, 1024, ("bias",)),
    Case(residual, 16384, 512, 2048, ("side",)),
    Case(residual, 4096, 4096, 11008, ("side",)),
    Case(gate, 4096, 11008, 4096, ("weight",)),
    Case(rotary, 8192, 4096, 4096, ("table", "table")),
    Case(relu_backward, 16384, 2048, 512, ("side",)),
    Case(loss, 4096, 50304, 768, ("labels",)),
]
_SMALL = [Case(residual, 72, 64, 64, ("side",))]
_ENGINES = "cuBLAS alone", "Inductor", "Ours with cuBLAS", "Ours"


def _with_library(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """The switch is read when a fusion is defined, which is in the first call."""
    before, fused = os.environ.get("NVFUSER_DISABLE", ""), nvfuser.fuse(function)
    os.environ["NVFUSER_DISABLE"] = f"{before},fuse_matmul"
    try:
        fused(*inputs)
    finally:
        os.environ["NVFUSER_DISABLE"] = before
    return fused


def _measure(case: Case) -> list[float]:
    inputs = case.inputs()
    exact = as_list(case.function(*(x.float() if x.is_floating_point() else x for x in inputs)))

    def error_of(function: Callable[..., Any]) -> float:
        pairs = zip(as_list(function(*inputs)), exact, strict=True)
        return max((torch.dist(result.float(), wanted) / wanted.norm()).item() for result, wanted in pairs)

    torch.compiler.reset()
    inductor = torch.compile(case.function, backend="inductor" if DEVICE == "cuda" else "eager", dynamic=False)
    engines = [inductor, _with_library(case.function, inputs), nvfuser.fuse(case.function)]
    if not max([*map(error_of, engines)][1:]) <= _MOST_ERROR * error_of(case.function):
        raise ValueError(f"{case}: the result is further from the exact one than eager's")
    return microseconds_in_turns([partial(each, *inputs) for each in (case.bare_products, *engines)])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.epilogues", description=__doc__)
    parser.add_argument("--only", default="", help="a pattern for the cases' names; the page is then left alone")
    parser.add_argument("--small", action="store_true", help="a tiny case, which runs without a GPU")
    parser.add_argument("--page", type=Path, default=ROOT / "docs" / "performance.md", help="the page to write")
    options = parser.parse_args(arguments)
    if DEVICE != "cuda" and not options.small:
        sys.exit("there is no GPU; --small runs without one")
    times = {
        str(case): _measure(case) for case in (_SMALL if options.small else CASES) if re.search(options.only, str(case))
    }
    if not times:
        sys.exit(f"no case matches {options.only!r}")
    rows = [[name, *(cell(each, 1) for each in row), cell(row[-1] / row[0])] for name, row in times.items()]
    means = (cell(geometric_mean(row[at] / row[0] for row in times.values())) for at in range(len(_ENGINES)))
    heading = ["Rows x columns x depth", *(f"{engine}, µs" for engine in _ENGINES), "Ours / cuBLAS alone"]
    blocks = [f"Measured on {setting()}.", table(heading, [*rows, ["Over cuBLAS alone, geometric mean", *means, ""]])]
    print(*blocks, sep="\n")
    if not options.small and not options.only:
        replace_results(options.page, "benchmarks.epilogues", blocks)


if __name__ == "__main__":
    main()
