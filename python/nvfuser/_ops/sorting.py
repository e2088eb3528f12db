"""Sorting, which torch runs."""

from __future__ import annotations

from .._C import DataType, TensorView
from .._support.dtypes import TO_TORCH
from .building import as_type, is_complex, is_integer, require, sizes_of, value_of, widened, wrapped_axis
from .library import Result, library_call
from .signatures import ScalarLike, op


def _sortable(op_name: str, arg: TensorView) -> TensorView:
    """Torch does not sort float8, nor take the top of Bool."""
    dtype = arg.dtype()
    require(not is_complex(dtype), f"{op_name}: complex numbers have no order, but got {dtype.name}")
    if dtype == DataType.Bool:
        return as_type(arg, DataType.Byte)
    return widened(arg) if TO_TORCH[dtype].itemsize == 1 else arg


@op
def argsort(arg: TensorView, dim: int, descending: bool = False, stable: bool = False) -> TensorView:
    """The Int indices that sort an axis. NaN counts as the largest value."""
    x, axis = _sortable("argsort", arg), wrapped_axis("argsort", dim, arg.ndim)
    return library_call("argsort", [x, axis, descending, stable], Result(sizes_of(arg), DataType.Int, like=0))[0]


@op
def topk(
    arg: TensorView, k: ScalarLike, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, TensorView]:
    """The `k` largest or smallest values along an axis and their Int indices, in order only if `sorted`."""
    x, count, axis = _sortable("topk", arg), value_of(k), wrapped_axis("topk", dim, arg.ndim)
    require(is_integer(count.dtype()), f"topk: k must be an integer, but got {count.dtype().name}")
    sizes = sizes_of(x)
    wanted, available = count.value(), sizes[axis].value() if sizes else 1
    if isinstance(wanted, int):
        require(wanted >= 0, f"topk: k must not be negative, but got {wanted}")
        require(
            not isinstance(available, int) or wanted <= available, f"topk: k is {wanted}, but there are {available}"
        )
    sizes = [count if position == axis else size for position, size in enumerate(sizes)]
    values, indices = library_call(
        "topk", [x, count, axis, largest, sorted], Result(sizes, x.dtype()), Result(sizes, DataType.Int)
    )
    return as_type(values, arg.dtype()), indices
