"""Ops that pick or place elements by an index."""

from __future__ import annotations

import math

from .. import _C
from .._C import DataType, TensorView, Val
from .building import (
    apply,
    apply_to_tensor,
    as_type,
    is_integer,
    require,
    require_floating,
    sizes_of,
    total,
    value_of,
    widened,
)
from .signatures import Operand, ScalarLike, op


@op
def select(arg: TensorView, index: ScalarLike, dim: int) -> TensorView:
    """The slice at one index of an axis, without that axis."""
    return _C.ops.select(arg, dim, index)


@op
def scatter(arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
    """As `torch.scatter`: a copy of `arg` with `src`, a tensor or a scalar, written at `index` along an axis."""
    return _C.ops.scatter(arg, dim, index, src)


@op
def scatter_add(arg: TensorView, index: TensorView, src: Operand, dim: int, reproducible: bool = False) -> TensorView:
    """As `torch.scatter_add`: a copy of `arg` with `src`, a tensor or a scalar, added at `index` along an axis.

    Floats are added in any order, so the last bits may differ between runs, unless `reproducible` is set or torch is in
    its deterministic mode.
    """
    return _C.ops.scatter_add(arg, dim, index, src, reproducible)


def _from_the_front(bound: ScalarLike | None, default: ScalarLike, size: Val) -> Val:
    """`slice` refuses a constant bound that is negative, though it counts any other from the end."""
    value = value_of(default if bound is None else bound)
    require(is_integer(value.dtype()), f"slice_scatter: bounds must be integers, but got {value.dtype().name}")
    return apply("where", apply("lt", value, 0), apply("maximum", apply("add", value, size), 0), value)


@op
def slice_scatter(
    arg: TensorView,
    src: TensorView,
    dim: int = 0,
    start: ScalarLike | None = None,
    end: ScalarLike | None = None,
    step: ScalarLike = 1,
) -> TensorView:
    """As `torch.slice_scatter`: a copy of `arg` with `src` in place of a slice along an axis. `src` may broadcast."""
    rank = arg.ndim
    require(-rank <= dim < rank, f"slice_scatter: axis {dim} is out of range for a tensor of rank {rank}")
    require(src.ndim == rank, f"slice_scatter: expected src of the operand's rank {rank}, but got rank {src.ndim}")
    require(
        src.dtype() == arg.dtype(),
        f"slice_scatter: expected src of the operand's dtype {arg.dtype().name}, but got {src.dtype().name}",
    )
    sizes = sizes_of(arg)
    first, last = _from_the_front(start, 0, sizes[dim]), _from_the_front(end, sizes[dim], sizes[dim])
    bounds = first, apply("maximum", first, last), value_of(step)
    places = _C.ops.slice(_C.ops.iota(sizes[dim], None, None, DataType.Int), [bounds], False)
    sizes[dim] = _C.ops.size(places, 0)
    return _C.ops.scatter(arg, dim, _C.ops.broadcast_in_dim(places, sizes, [dim % rank]), _C.ops.expand(src, sizes))


@op
def triu(arg: TensorView, diagonal: ScalarLike = 0) -> TensorView:
    """Zero what lies below a diagonal of the last two axes; 0 is the main one, and 1 the next above it."""
    require(arg.ndim >= 2, f"triu: expected a tensor of rank 2 or more, but got rank {arg.ndim}")
    dtype = value_of(diagonal).dtype()
    require(is_integer(dtype), f"triu: diagonal must be an integer, but got {dtype.name}")
    row, column = (_C.ops.iota(_C.ops.size(arg, axis), None, None, DataType.Int) for axis in (-2, -1))
    is_kept = apply("ge", apply("sub", column, _C.ops.broadcast(row, [False, True])), diagonal)
    return apply_to_tensor("where", is_kept, arg, False)


def _within_norm(rows: TensorView, max_norm: ScalarLike, norm_type: ScalarLike) -> TensorView:
    x = widened(rows)
    size, order = apply_to_tensor("abs", x), value_of(norm_type).value()
    if order == 2:
        norm = apply("sqrt", total(apply_to_tensor("mul", x, x), [-1], True))
    elif order in (math.inf, -math.inf):
        norm = _C.ops.reduction("max" if order == math.inf else "min", size, [-1], True, DataType.Null)
    elif order == 0:
        norm = total(as_type(apply_to_tensor("ne", x, 0), x.dtype()), [-1], True)
    else:
        norm = apply("pow", total(apply_to_tensor("pow", size, norm_type), [-1], True), apply("reciprocal", norm_type))
    scale = apply("where", apply("gt", norm, max_norm), apply("div", max_norm, apply("add", norm, 1e-7)), 1)
    return as_type(apply_to_tensor("mul", x, scale), rows.dtype())


@op
def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: ScalarLike | None = None,
    max_norm: ScalarLike | None = None,
    norm_type: ScalarLike | None = None,
    scale_grad_by_freq: ScalarLike | None = None,
    sparse: ScalarLike | None = None,
) -> TensorView:
    """As `torch.nn.functional.embedding`: the rows of `weight` that `input` names.

    `max_norm` scales longer rows down to it, as in torch also in `weight` itself if that is an input.
    `padding_idx`, `scale_grad_by_freq` and `sparse` matter only to gradients.
    """
    require(weight.ndim == 2, f"embedding_fwd: expected a weight of rank 2, but got rank {weight.ndim}")
    require(is_integer(input.dtype()), f"embedding_fwd: input must hold integers, but got {input.dtype().name}")
    target = weight if max_norm is not None and any(each is weight for each in weight._fusion().inputs()) else None
    weight = weight if target is None else _C.ops.latest_value(target)
    sizes, (count, width) = sizes_of(input), sizes_of(weight)
    if input.ndim:
        table = _C.ops.expand(weight, [*sizes[:-1], count, width])
        rows = _C.ops.gather(table, -2, _C.ops.broadcast_in_dim(input, [*sizes, width], range(input.ndim)))
    else:
        rows = _C.ops.squeeze(_C.ops.index_select(weight, 0, input), [0], False)
    if max_norm is None:
        return rows
    require_floating("embedding_fwd with max_norm", weight.dtype())
    norm_type = 2.0 if norm_type is None else norm_type
    if target is not None:
        unused = _C.ops.full([count], value_of(False), DataType.Bool)
        is_used = _C.ops.scatter(unused, 0, _C.ops.reshape(input, [value_of(-1)]), value_of(True))
        shortened = _within_norm(weight, max_norm, norm_type)
        updated = apply_to_tensor("where", _C.ops.broadcast(is_used, [False, True]), shortened, weight)
        _C.ops.update_input(updated, target)
    return _within_norm(rows, max_norm, norm_type)
