"""Elementwise ops, casts and reductions."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence

from .. import _C
from .._C import DataType, TensorView, Val
from .._messages import counted
from .._support.op_tables import ACCUMULATING, ELEMENTWISE, SCANS
from .building import is_complex, value_of
from .signatures import OPS, Axes, Operand, converted, op


def _elementwise(name: str, arity: int, description: str) -> Callable[..., Val]:
    labels = [f"operand {i}" for i in range(arity)]

    def call(*operands: Operand) -> Val:
        if len(operands) != arity:
            raise TypeError(f"{name}: expected {counted(arity, 'operand')}, but got {len(operands)}")
        values = [converted(name, labels[i], "Operand", operand) for i, operand in enumerate(operands)]
        return _C.ops.elementwise(name, values)

    call.__name__ = call.__qualname__ = name
    call.__doc__ = description
    return call


OPS.update({name: _elementwise(name, row.arity, row.description) for name, row in ELEMENTWISE.items()})


@op
def cast(arg: Operand, dtype: DataType) -> Val:
    """Convert to `dtype`, rounding as torch's `.to(dtype)` does. Complex to real warns, and keeps the real part."""
    value = value_of(arg)
    result = _C.ops.cast(dtype, value)
    if is_complex(value.dtype()) and not is_complex(dtype) and dtype != DataType.Bool:
        warnings.warn("Casting complex values to real discards the imaginary part", stacklevel=2)
    return result


def reduction_arguments(
    name: str, arg: TensorView, dims: Axes | DataType | None, dim: Axes | None, dtype: DataType
) -> tuple[Sequence[int], DataType]:
    """The axes and dtype that `(arg, dtype)`, `(arg, dim, ...)` or `(arg, dims, ...)` asks for."""
    if isinstance(dims, DataType):
        if dtype != DataType.Null:
            raise TypeError(f"{name}: expected one dtype, but got {dims.name} and {dtype.name}")
        return reduction_arguments(name, arg, None, dim, dims)
    if dims is not None and dim is not None:
        raise TypeError(f"{name}: expected dim or dims, but got both")
    axes = next(each for each in (dims, dim, range(arg.ndim)) if each is not None)
    return [axes] if isinstance(axes, int) else axes, dtype


def _reduction(name: str, noun: str) -> Callable[..., TensorView]:
    def reduce(
        arg: TensorView,
        dims: Axes | DataType | None = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: Axes | None = None,
    ) -> TensorView:
        axes, dtype = reduction_arguments(name, arg, dims, dim, dtype)
        return _C.ops.reduction(name, arg, axes, keepdim, dtype)

    reduce.__name__ = reduce.__qualname__ = name
    typing = " Bool and integers give Int; `dtype` casts the operand first." if name in ACCUMULATING else ""
    reduce.__doc__ = (
        f"{noun} along axes.{typing} Without `dims` or `dim`, over all axes, and then `dtype` may come second."
    )
    return op(reduce)


for _row in SCANS.values():
    _reduction(_row.name, _row.noun)


@op
def var(arg: TensorView, dims: Axes, correction: int = 1, keepdim: bool = False) -> TensorView:
    """The variance along axes, dividing by max(N - correction, 0)."""
    return _C.ops.var(arg, dims, correction, keepdim)


@op
def var_mean(arg: TensorView, dims: Axes, correction: int = 1, keepdim: bool = False) -> tuple[TensorView, TensorView]:
    """The variance, as `var` gives it, and the mean."""
    return _C.ops.var_mean(arg, dims, correction, keepdim)
