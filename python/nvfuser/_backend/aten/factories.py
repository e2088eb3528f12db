"""Ops that make a tensor out of numbers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .pointwise import cheap, converted, widened
from .table import Kind, require, translates
from .terms import Operand, Term, ops


@cheap("full")
def _full(result: Tensor, size: list[Any], fill_value: Any, **_: Any) -> Term:
    return ops.full(size, converted(result.dtype, fill_value), result.dtype).to(result.dtype)


@cheap("scalar_tensor")
def _scalar_tensor(result: Tensor, value: Any, **_: Any) -> Term:
    return _full(result, [], value)


@cheap("zeros")
def _zeros(result: Tensor, size: list[Any], **_: Any) -> Term:
    return _full(result, size, 0)


@cheap("ones")
def _ones(result: Tensor, size: list[Any], **_: Any) -> Term:
    return _full(result, size, 1)


def _is_integer(number: Any) -> bool:
    return isinstance(number.example if isinstance(number, Operand) else number, int | torch.SymInt)


@cheap("prims::iota")
def _iota(result: Tensor, length: Any, *, start: Any, step: Any, **_: Any) -> Term:
    is_whole = _is_integer(start) and _is_integer(step)
    require(is_whole or result.dtype.is_floating_point, "it counts integers in fractions")
    dtype = torch.int64 if is_whole else torch.float64
    return ops.iota(length, widened(dtype, start), widened(dtype, step), dtype).rounded_to(result.dtype)


@cheap("arange.start arange.start_step")
def _arange(result: Tensor, start: Any, end: Any, step: Any = 1, **_: Any) -> Term:
    length = result.shape[0]
    if not isinstance(length, int):
        require(_is_integer(start) and _is_integer(end) and isinstance(step, int), "its length varies by fractions")
        length = ops.div(ops.sub(end, start) + (step - 1 if step > 0 else step + 1), step)
    return _iota(result, length, start=start, step=step)


@cheap("arange")
def _arange_from_zero(result: Tensor, end: Any, **_: Any) -> Term:
    return _arange(result, 0, end)


@translates(Kind.ONCE, "rand")
def _rand(result: Tensor, size: list[Any], **_: Any) -> Term:
    return ops.uniform(0.0, 1.0, size, dtype=result.dtype).to(result.dtype)


@translates(Kind.ONCE, "randn")
def _randn(result: Tensor, size: list[Any], **_: Any) -> Term:
    return ops.normal(0.0, 1.0, size, dtype=result.dtype).to(result.dtype)
