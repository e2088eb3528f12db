"""From one layout to another. Packing and unpacking are nodes, so they fuse with their neighbours."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from .. import _C
from .._C import DataType
from .._ops.building import apply, as_type, compute_type, is_floating, is_integer
from .._support.op_tables import ACCUMULATING, PICKING, REDUCTIONS
from . import nodes
from .collectives import Collective
from .layouts import Grid, Layout, Partial, Placement, Shape, Shard, chunks, overlap, with_item
from .nodes import Kind, Node

# What both gloo and NCCL reduce.
_WIDE = (DataType.Double, DataType.Float, DataType.Int, DataType.Int32)
_SUMMED = (*_WIDE, DataType.Half, DataType.BFloat16, DataType.ComplexFloat, DataType.ComplexDouble)


def _collective(x: Node, name: str, dim: int, shape: Shape, **options: Any) -> Node:
    return Node(Kind.COLLECTIVE, x.dtype, shape, [x], Collective(name, dim, shape, **options))


def _around(shape: Shape, axis: int) -> tuple[int, int]:
    return math.prod(shape[:axis]), math.prod(shape[axis + 1 :])


def _swapped(x: Node, sizes: tuple[int, int, int]) -> Node:
    """`x` reshaped to these sizes, with its first two axes swapped."""
    return nodes.permute(nodes.reshape(x, sizes), [1, 0, 2])


def _stacked(x: Node, axis: int, parts: Sequence[range]) -> Node:
    """Each rank's part after the one before, all padded to one length."""
    (outer, inner), length = _around(x.shape, axis), len(parts[0])
    x = nodes.padded(x, axis, len(parts) * length)
    return x if outer == 1 else nodes.copy(_swapped(x, (outer, len(parts), length * inner)))


def _from_stack(x: Node, name: str, dim: int, part: Shape, axis: int, parts: Sequence[range]) -> Node:
    """Receives a padded part from each rank, and joins them."""
    (outer, inner), joined = _around(part, axis), with_item(part, axis, len(parts) * part[axis])
    x = _collective(x, name, dim, joined)
    if outer != 1:
        x = nodes.reshape(_swapped(x, (len(parts), outer, part[axis] * inner)), joined)
    return nodes.narrow(x, axis, range(parts[-1].stop))


def exchanged(x: Node, axis: int, held: Sequence[range], wanted: Sequence[range], dim: int, grid: Grid) -> Node:
    """Each rank sends what it holds of an axis to the ranks that want it, and to no other."""
    if all(overlap(own, kept) == own for own, kept in zip(held, wanted, strict=True)):
        return x
    rank, (outer, inner) = grid.coordinate[dim], _around(x.shape, axis)
    received, sent = [len(overlap(each, wanted[rank])) for each in held], [len(overlap(held[rank], w)) for w in wanted]
    splits = tuple([rows * outer * inner for rows in each] for each in (received, sent))
    shape = with_item(x.shape, axis, sum(received))
    if outer == 1:
        return _collective(x, "all_to_all", dim, shape, splits=splits)
    x = _collective(nodes.copy(_swapped(x, (outer, x.shape[axis], inner))), "all_to_all", dim, shape, splits=splits)
    return nodes.reshape(_swapped(x, (sum(received), outer, inner)), shape)


def _extremum(x: Node, op: str, dim: int) -> Node:
    """Backends may drop a NaN, so a flag travels beside each element."""

    def flagged(value: Any) -> Any:
        is_nan = apply("isnan", value)
        halves: Any = [apply("where", is_nan, 0, value), apply("where", is_nan, 1 if op == "max" else -1, 0)]
        is_new = [True] + [False] * value.ndim
        return _C.ops.cat([_C.ops.broadcast(as_type(each, value.dtype()), is_new) for each in halves], 0)

    def restored(pair: Any) -> Any:
        value, flag = (_C.ops.select(pair, 0, half) for half in nodes.literals([0, 1]))
        return apply("where", apply("ne", flag, 0), nodes.literal(math.nan, value.dtype()), value)

    pair = nodes.like(x, Kind.EXPENSIVE, flagged, shape=(2, *x.shape))
    return nodes.like(_collective(pair, "all_reduce", dim, pair.shape, op=op), Kind.CHEAP, restored, shape=x.shape)


def _reduced(x: Node, op: str, dim: int, ranks: int) -> Node:
    if x.dtype in (_SUMMED if op == "sum" else _WIDE):
        is_extremum = op in PICKING and is_floating(x.dtype)
        return _extremum(x, op, dim) if is_extremum else _collective(x, "all_reduce", dim, x.shape, op=op)
    dtype = x.dtype if op in ACCUMULATING else DataType.Null
    everyones = _collective(x, "all_gather", dim, (ranks, *x.shape))
    return nodes.like(everyones, Kind.EXPENSIVE, lambda x: _C.ops.reduction(op, x, [0], False, dtype), shape=x.shape)


def as_partial(x: Node, op: str, dim: int, grid: Grid) -> Node:
    """The first rank keeps a replicated tensor, and the others the identity. That of a sum is -0.0."""
    is_kept = op not in ACCUMULATING or grid.coordinate[dim] == 0
    return x if is_kept else nodes.filled(x, REDUCTIONS[op].identity_in(DataType.Int).real or -0.0, x.shape)


def _moved_along(x: Node, shape: Shape, layout: Layout, dim: int, target: Shard | None, grid: Grid) -> Node:
    """No later dimension shards an axis that this touches."""
    source, rank, ranks = layout[dim], grid.coordinate[dim], grid.sizes[dim]
    if source == Partial("avg"):  # summed in a wider type, since the sum may overflow where the average does not
        dtype, summed = x.dtype, (*layout[:dim], Partial("sum"), *layout[dim + 1 :])
        x = nodes.cast(x, DataType.Int if is_integer(dtype) else compute_type(dtype))
        x = _moved_along(x, shape, summed, dim, target, grid)
        return nodes.cast(nodes.like(x, Kind.EXPENSIVE, lambda x: apply("div", x, ranks)), dtype)

    def parts_of(shard: Shard) -> list[range]:
        return chunks(len(grid.span(shape, layout[:dim], shard.axis)), ranks, shard.unit)

    if isinstance(source, Partial):
        if target is not None and source.op == "sum" and x.dtype in _SUMMED:
            parts = parts_of(target)
            part = with_item(x.shape, target.axis, len(parts[0]))
            x = _collective(_stacked(x, target.axis, parts), "reduce_scatter", dim, part)
            return nodes.narrow(x, target.axis, range(len(parts[rank])))
        x = _reduced(x, source.op, dim, ranks)
    if not isinstance(source, Shard):
        return x if target is None else nodes.narrow(x, target.axis, parts_of(target)[rank])
    held = parts_of(source)
    if target is not None and target.axis == source.axis:
        return exchanged(x, source.axis, held, parts_of(target), dim, grid)
    x = nodes.padded(x, source.axis, len(held[0]))
    if target is None:
        return _from_stack(x, "all_gather", dim, x.shape, source.axis, held)
    parts = parts_of(target)
    part = with_item(x.shape, target.axis, len(parts[0]))
    x = _from_stack(_stacked(x, target.axis, parts), "all_to_all", dim, part, source.axis, held)
    return nodes.narrow(x, target.axis, range(len(parts[rank])))


def _axes(*placements: Placement) -> set[int]:
    return {each.axis for each in placements if isinstance(each, Shard)}


def _simplified(layout: Layout, shape: Shape, grid: Grid) -> Layout:
    """Even shards are the same in any unit."""

    def is_even(shard: Shard) -> bool:
        ranks = math.prod(size for size, each in zip(grid.sizes, layout, strict=True) if each == shard)
        return shape[shard.axis] % (ranks * shard.unit) == 0

    return tuple(Shard(each.axis) if isinstance(each, Shard) and is_even(each) else each for each in layout)


def moved(x: Node, shape: Shape, dtype: DataType, source: Layout, target: Layout, grid: Grid) -> Node:
    """`x` is this rank's part of a tensor of this shape and dtype. While it is partial, its own may be wider."""
    layout, wanted = list(_simplified(source, shape, grid)), _simplified(target, shape, grid)

    def move(dim: int, placement: Placement) -> None:
        nonlocal x
        reached = None if isinstance(placement, Partial) else placement
        if layout[dim] != placement:
            x, layout[dim] = _moved_along(x, shape, tuple(layout), dim, reached, grid), reached
            x = x if any(isinstance(each, Partial) for each in layout) else nodes.cast(x, dtype)

    # A dimension cuts what those before it have left it, so it lets go of any axis that they cut anew.
    cut_anew: set[int] = set()
    nested = []
    for dim, (held, new) in enumerate(zip(layout, wanted, strict=True)):
        nested += [dim] * bool(_axes(held) & cut_anew)
        cut_anew |= _axes(held, new) if held != new or dim in nested else set()
    for dim in reversed(nested):
        move(dim, None)
    order = list(range(len(layout)))
    touched = [_axes(layout[dim], wanted[dim]) for dim in order]
    if sum(map(len, touched)) == len(set().union(*touched)):  # then what shrinks the tensor goes first
        order.sort(key=lambda dim: (isinstance(layout[dim], Shard), wanted[dim] is None, layout[dim] is not None))
    for dim in order:
        move(dim, wanted[dim])
    for dim, placement in enumerate(wanted):
        if isinstance(placement, Partial) and layout[dim] is None:
            x = as_partial(x, placement.op, dim, grid)
    return x
