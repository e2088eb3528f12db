"""How a tensor lies over the ranks of a mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Shard:
    """An axis is cut as `torch.chunk` would, but only at multiples of `unit`, as a reshape of uneven shards leaves it.

    Mesh dimensions that shard one axis cut it in their order, and have one unit.
    """

    axis: int
    unit: int = 1


@dataclass(frozen=True)
class Partial:
    """The tensor is the sum, avg, prod, max or min of what the ranks hold."""

    op: str


Placement: TypeAlias = Shard | Partial | None
"""None is replicated."""
Layout: TypeAlias = tuple[Placement, ...]
"""A placement for each dimension of the mesh."""


def chunks(length: int, count: int, unit: int = 1) -> list[range]:
    """The full chunks come first, then perhaps a short one, then empty ones."""
    step = -(-length // (count * unit)) * unit
    return [range(min(i * step, length), min((i + 1) * step, length)) for i in range(count)]


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def with_item(items: tuple[int, ...], position: int, item: int) -> tuple[int, ...]:
    return (*items[:position], item, *items[position + 1 :])


@dataclass(frozen=True)
class Grid:
    """A mesh's shape, and this rank's place in it."""

    sizes: tuple[int, ...]
    coordinate: tuple[int, ...]

    @property
    def replicated(self) -> Layout:
        return (None,) * len(self.sizes)

    def is_idle(self, dim: int) -> bool:
        return self.sizes[dim] == 1

    def without_idle(self, layout: Layout) -> Layout:
        return tuple(None if self.is_idle(dim) else placement for dim, placement in enumerate(layout))

    def span(self, shape: Shape, layout: Layout, axis: int) -> range:
        """What this rank holds of an axis. Given the start of a layout, what it shares with the ranks after that."""
        held = range(shape[axis])
        for dim, placement in enumerate(layout):
            if isinstance(placement, Shard) and placement.axis == axis:
                part = chunks(len(held), self.sizes[dim], placement.unit)[self.coordinate[dim]]
                held = range(held.start + part.start, held.start + part.stop)
        return held

    def local_shape(self, shape: Shape, layout: Layout) -> Shape:
        return tuple(len(self.span(shape, layout, axis)) for axis in range(len(shape)))
