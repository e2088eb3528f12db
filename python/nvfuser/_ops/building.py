"""Shorthand for writing an op in terms of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeVar

from .. import _C
from .._C import DataType, TensorView, Val
from .._support.dtypes import TO_TORCH
from .signatures import Operand, converted

_Value = TypeVar("_Value", bound=Val)


def value_of(operand: Operand) -> Val:
    value: Val = converted("constant", "value", "Operand", operand)
    return value


def apply(name: str, *operands: Operand) -> Val:
    return _C.ops.elementwise(name, [value_of(operand) for operand in operands])


def apply_to_tensor(name: str, *operands: Operand) -> TensorView:
    """As `apply`, where some operand is a tensor."""
    result = apply(name, *operands)
    assert isinstance(result, TensorView)
    return result


def as_type(value: _Value, dtype: DataType) -> _Value:
    result = value if value.dtype() == dtype else _C.ops.cast(dtype, value)
    assert isinstance(result, type(value))
    return result


def is_floating(dtype: DataType) -> bool:
    return dtype != DataType.Null and TO_TORCH[dtype].is_floating_point


def is_complex(dtype: DataType) -> bool:
    return dtype != DataType.Null and TO_TORCH[dtype].is_complex


def is_integer(dtype: DataType) -> bool:
    return not (is_floating(dtype) or is_complex(dtype) or dtype in (DataType.Bool, DataType.Null))


def compute_type(dtype: DataType) -> DataType:
    return DataType.Float if is_floating(dtype) and dtype != DataType.Double else dtype


def widened(value: _Value) -> _Value:
    return as_type(value, compute_type(value.dtype()))


def sizes_of(tensor: TensorView) -> list[Val]:
    return [_C.ops.size(tensor, axis) for axis in range(tensor.ndim)]


def total(tensor: TensorView, axes: Sequence[int], keepdim: bool) -> TensorView:
    return _C.ops.reduction("sum", tensor, axes, keepdim, DataType.Null)


def require(condition: bool, message: str) -> None:
    if not condition:
        raise RuntimeError(message)


def require_floating(op_name: str, dtype: DataType) -> None:
    require(is_floating(dtype), f"{op_name}: expected a floating dtype, but got {dtype.name}")


def require_same_dtype(op_name: str, *tensors: TensorView | None) -> None:
    names = [tensor.dtype().name for tensor in tensors if tensor is not None]
    require(len(set(names)) == 1, f"{op_name}: expected operands of one dtype, but got {', '.join(names)}")


def require_same_size(op_name: str, what: str, a: Val, b: Val) -> None:
    """Refuse two constant sizes that differ. Sizes that are not constants are checked at run time."""
    sizes = a.value(), b.value()
    require(
        None in sizes or sizes[0] == sizes[1], f"{op_name}: {what} must be equal, but got {sizes[0]} and {sizes[1]}"
    )


def wrapped_axis(op_name: str, axis: int, rank: int) -> int:
    """As in torch, a tensor of rank 0 answers to 0 and -1."""
    limit = max(rank, 1)
    require(-limit <= axis < limit, f"{op_name}: axis {axis} is out of range for a tensor of rank {rank}")
    return axis % limit
