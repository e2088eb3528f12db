"""Describes a call that torch runs. `nvfuser._library` is the other end."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .. import _C
from .._C import DataType, TensorView, Val
from .building import value_of
from .signatures import Operand


class Result(NamedTuple):
    sizes: Sequence[Val]
    dtype: DataType
    like: int = -1  # the argument whose memory order torch gives it, or -1 for row-major


def library_call(name: str, arguments: Sequence[Operand | None], *results: Result) -> list[TensorView]:
    """Add an op that torch runs.

    The IR has no None, so a last operand holds one bit for each argument, set if it is there.
    """
    present = [position for position, each in enumerate(arguments) if each is not None]
    operands = [value_of(each) for each in arguments if each is not None]
    described = [(list(sizes), dtype, -1 if like < 0 else present.index(like)) for sizes, dtype, like in results]
    return _C.ops.library(name, [*operands, value_of(sum(1 << position for position in present))], described)
