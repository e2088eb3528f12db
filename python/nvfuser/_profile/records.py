"""The parts of a step's profile. Times are in milliseconds."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Kind: TypeAlias = Literal["generated", "library", "eager", "unknown"]


@dataclass(eq=False)
class Row:
    """One generated kernel, or one call of a torch op with all the kernels that it launched."""

    name: str
    kind: Kind
    """`library` is a torch op within a compiled graph, `eager` is one outside, and `unknown` a kernel of no op."""
    phase: str = "forward"
    """It is forward, backward or optimizer."""
    module: str = ""
    file: str = ""
    line: int = 0
    other_sources: list[str] = field(default_factory=list)
    """A fused kernel's further modules and lines."""
    bytes: int = 0
    flops: int = 0
    """Those of matrix products, convolutions and attention."""
    floor_ms: float = 0.0
    """The longer of moving its bytes at the speed of a copy and doing its flops at the GPU's peak."""
    start_ms: float = 0.0
    time_ms: float = 0.0
    stream: int = 0
    kernels: list[str] = field(default_factory=list)
    """The names that the GPU reported."""
    reason: str = ""
    """Why a compiled graph leaves the op to torch."""

    @property
    def source(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


@dataclass
class Loss:
    """Time that one cause takes beyond the floor, and that its remedy might win back."""

    time_ms: float
    cause: str
    remedy: str
    rows: list[Row] = field(default_factory=list)
