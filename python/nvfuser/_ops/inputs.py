"""Declaring tensors and scalars. Nothing here makes them inputs of the fusion."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .. import _C
from .._C import DataType, TensorView, Val
from .._support.devices import is_cpu_scalar
from .._support.dtypes import FROM_TORCH
from .._support.layout import compute_tensor_descriptor
from .signatures import Sizes, checked, converted, op


@checked
def define_tensor(
    shape: Sequence[int] | None = None,
    contiguity: Sequence[bool | None] | bool = False,
    dtype: DataType = DataType.Float,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
    *,
    sizes: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    static_sizes: bool = False,
) -> TensorView:
    if shape is None and sizes is not None and strides is not None:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [size if static_sizes or size == 1 else -1 for size in sizes]
    elif shape is None or sizes is not None or strides is not None:
        raise TypeError("define_tensor: expected either shape, or both sizes and strides")
    if isinstance(contiguity, bool):
        contiguity = [contiguity] * len(shape)
    return _C.ops.tensor(shape, contiguity, dtype, is_cpu, stride_order)


def declaration_of(tensor: torch.Tensor, static_sizes: bool) -> dict[str, Any]:
    """The arguments of `define_tensor` for tensors like this one."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"from_pytorch: expected a torch tensor, but got {type(tensor).__name__}")
    if tensor.layout != torch.strided:
        raise ValueError(f"from_pytorch: expected a dense tensor, but got layout {tensor.layout}")
    if tensor.dtype not in FROM_TORCH:
        raise ValueError(f"from_pytorch: nvfuser has no data type for {tensor.dtype}")
    return {
        "sizes": list(tensor.shape),
        "strides": list(tensor.stride()),
        "dtype": FROM_TORCH[tensor.dtype],
        "static_sizes": static_sizes,
        "is_cpu": is_cpu_scalar(tensor),
    }


def define_scalar(value: object = None, dtype: DataType | None = None) -> Val:
    """A constant, or without a value an unknown scalar."""
    if isinstance(value, DataType) and dtype is None:
        value, dtype = None, value
    dtype = converted("define_scalar", "dtype", "DataType | None", dtype)
    if value is None:
        return _C.ops.scalar(DataType.Double if dtype is None else dtype)
    constant = _C.ops.constant(value, DataType.Null if dtype is None else dtype)
    if constant is None:
        raise TypeError(f"define_scalar: value must be a bool, int, float or complex, but got {type(value).__name__}")
    narrow_integers = (DataType.Int32, DataType.Short, DataType.Char, DataType.Byte)
    if isinstance(value, int) and dtype in narrow_integers and constant.value() != value:
        raise RuntimeError(f"define_scalar: {value} is out of range for dtype {dtype.name}")
    return constant


def define_vector(values: Sizes | int, dtype: DataType = DataType.Int) -> list[Val]:
    """These ints and scalars as a list of scalars, or this many unknown scalars."""
    if dtype != DataType.Int:
        raise RuntimeError(f"define_vector: dtype must be DataType.Int, but got {dtype}")
    if isinstance(values, int):
        if values < 0:
            raise RuntimeError(f"define_vector: size must not be negative, but got {values}")
        if values > _C.MOST_ARGUMENTS:
            raise RuntimeError(f"define_vector: a fusion has at most {_C.MOST_ARGUMENTS} inputs, but got {values}")
        return [_C.ops.scalar(dtype) for _ in range(values)]
    scalars = _C.ops.as_sizes("define_vector", "values", converted("define_vector", "values", "Sizes", values))
    for scalar in scalars:
        constant = scalar.value()
        if scalar.dtype() not in (DataType.Int, DataType.Int32) or (isinstance(constant, int) and constant < -1):
            raise RuntimeError(f"define_vector: expected integers of -1 or more, but got {scalar!r}")
    return scalars


@op
def at(arg: Sequence[Val], index: int) -> Val:
    """One element of a vector. A negative index counts from the end."""
    if not -len(arg) <= index < len(arg):
        raise RuntimeError(f"at: index {index} is out of range for a vector of size {len(arg)}")
    return arg[index]


@op
def tensor_sizes(arg: TensorView) -> list[Val]:
    """The size of every axis, as a list of scalars."""
    return arg.shape()
