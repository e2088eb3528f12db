"""Random sizes, and input tensors with random layouts and contents."""

import math
from typing import NamedTuple

import torch

from . import bounds
from .graph import TYPE_NAMES, shapes

FLOATS = [torch.float32] * 5 + [torch.bfloat16, torch.bfloat16, torch.float16, torch.float64]
OTHERS = [
    torch.int64,
    torch.int64,
    torch.int32,
    torch.int32,
    torch.bool,
    torch.bool,
    torch.int16,
    torch.int8,
    torch.uint8,
]
SHORT = [1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 12, 13, 16, 16, 24, 31, 32, 33, 40, 48, 64, 65]
LONG = [96, 127, 128, 130, 200, 256, 257, 384, 520, 777, 1000, 1024, 1031, 1536, 2052, 3001, 4096, 4104]
# Room after a tensor for another view of its storage to start later.
SPARE = 8


class View(NamedTuple):
    storage: torch.Tensor
    sizes: list[int]
    strides: list[int]
    offset: int

    def of(self, storage):
        return storage.as_strided(self.sizes, self.strides, self.offset)

    def __repr__(self):
        return f"sizes {self.sizes}, strides {self.strides}, offset {self.offset}"


def _similar(random, size):
    """A size as divisible as this one and of its magnitude, which is likely to get the same kernels."""
    step = 2 * math.gcd(size, 8)
    nearby = [size + step * distance for distance in range(-2, 3)]
    return random.choice(
        [n for n in nearby if n == size or (n > 1 and (n - 1).bit_length() == (size - 1).bit_length())]
    )


def random_axes(g, is_matrix):
    """The dims that a graph's inputs share. Only the last call may be unlike the first."""
    rank = g.random.choice([1, 2, 2, 2, 2, 3, 3, 3, 4])
    has_long, is_varied = g.chance(0.35), g.chance(0.2)

    if is_matrix:
        rank = 2

    def draw_shape():
        if is_matrix:
            length = g.random.choice(SHORT[-9:] + LONG[:13])
            return [length, g.random.choice([size for size in SHORT[3:] if size * length <= 9000][-10:])]
        shape = [g.random.choice(LONG if has_long else SHORT)]
        while len(shape) < rank:
            room = (9000 if has_long else 2500) // max(math.prod(shape), 1)
            shape.append(0 if g.chance(0.02) else g.random.choice([size for size in SHORT if size <= room]))
        return shape

    first = draw_shape()
    later = [[_similar(g.random, size) for size in first] for _ in range(g.calls - 1)]
    if is_varied:
        later[-1] = [g.random.choice([0, 1]) if g.chance(0.15) else size for size in draw_shape()]
    return g.random.sample(list(zip(first, *later, strict=True)), rank)


def random_type(g):
    return g.float_type if g.chance(0.7) else g.random.choice(FLOATS if g.chance(0.4) else OTHERS)


def _random_contents(g, dtype):
    is_coarse = g.chance(0.75)
    # Values of one sign expose a maximum or minimum that starts from 0.
    low, high = g.random.choice([(-8, 9)] * 4 + [(1, 9), (-8, 0)])
    if dtype in (torch.bool, torch.uint8):
        low, high = 0, 2 if dtype == torch.bool else 9

    def contents(count):
        values = torch.randint(low, high, [count], generator=g.generator)
        if dtype.is_floating_point:
            values = (values if is_coarse else values + torch.rand(count, generator=g.generator)) / 4
            if g.has_special_values:
                values[g.random.randrange(count)] = g.random.choice([math.nan, math.inf, -math.inf])
        return values.to(dtype)

    return contents


def _declare(g, dtype, views, order, contiguity):
    """`order` lists the axes from the fastest, and `contiguity` has an entry for each axis."""
    is_static = g.chance(0.2)
    dims = zip(*(view.sizes for view in views), strict=True)
    shape = [dim[0] if dim == g.one or (is_static and len(set(dim)) == 1) else -1 for dim in dims]
    code = f"fd.define_tensor({shape}, {[contiguity[axis] for axis in reversed(order)]}, {TYPE_NAMES[dtype]}"
    if order != sorted(order, reverse=True):
        code += f", stride_order={[order.index(axis) for axis in range(len(order))]}"
    calls = [bounds.exact(view.of(view.storage).double()) for view in views]
    return g.add(code + ")", dtype, calls, arguments=views)


def new_tensor(g, dims, dtype=None, contents=None):
    """A new input. `contents` has a tensor for each call; without it they are random, and elements may overlap."""
    g.require_small(dims)
    dtype = dtype or random_type(g)
    order = list(reversed(range(len(dims))))
    if g.chance(0.25):
        g.random.shuffle(order)
    kinds = ["dense"] * 16 + ["undeclared", "pitched", "pitched", "stepped"]
    if contents is None:
        kinds += ["expanded", "overlapping"]
    kinds = ["expanded" if dim == g.one else g.random.choice(kinds) for dim in dims]
    pitch = g.random.choice([1, 2, 3, 4, 8])
    offsets = [g.random.choice([0] * 8 + [1, 2, 3, 4])] * g.calls
    if g.chance(0.04):
        offsets[-1] += 1
    fill = _random_contents(g, dtype)

    views = []
    for call, sizes in enumerate(shapes(dims, g.calls)):
        strides, dense = [0] * len(dims), 1
        for axis in order:
            if kinds[axis] != "expanded":
                unusual = {"pitched": dense + pitch, "stepped": 2 * dense, "overlapping": max(dense // 2, 1)}
                strides[axis] = unusual.get(kinds[axis], dense)
                dense = strides[axis] * max(sizes[axis], 1)
        span = 1 + sum(stride * max(size - 1, 0) for size, stride in zip(sizes, strides, strict=True))
        bounds.require(span < 100_000)
        view = View(fill(offsets[call] + span + SPARE), sizes, strides, offsets[call])
        if contents is not None:
            view.of(view.storage).copy_(contents[call])
        views.append(view)
    return _declare(g, dtype, views, order, [{"dense": True, "expanded": None}.get(kind, False) for kind in kinds])


def another_view(g, x):
    """A new input in the storage of the input x: the same tensor, or a shifted or transposed one."""
    axes = g.random.sample(range(x.rank), x.rank) if g.chance(0.3) else range(x.rank)
    shift = g.random.choice([0, 0, 1, 4])
    views = [
        View(view.storage, [view.sizes[a] for a in axes], [view.strides[a] for a in axes], view.offset + shift)
        for view in x.arguments
    ]
    strides = views[0].strides
    order = sorted(range(x.rank), key=lambda axis: (strides[axis], -axis))
    return _declare(g, x.dtype, views, order, [False if stride else None for stride in strides])


def is_writable(x):
    """Whether each axis of the input x steps over all the faster ones."""
    for view in x.arguments:
        span = 1
        for stride, size in sorted(zip(view.strides, view.sizes, strict=True)):
            if size > 1 and stride < span:
                return False
            span += stride * max(size - 1, 0)
    return all(stride or size == 1 for v in x.arguments for size, stride in zip(v.sizes, v.strides, strict=True))
