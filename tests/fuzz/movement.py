"""Adds ops that move elements to a graph. Each public function picks its own random parameters."""

import torch

from .bounds import UNDERFLOW, Bounded, converted, require, roundoff, size_of
from .graph import Code, product, shapes
from .inputs import new_tensor


def random_axis(g, x):
    require(x.rank > 0)
    return g.random.randrange(x.rank)


def number_for(g, dtype):
    if dtype == torch.bool:
        return g.chance(0.5)
    return g.random.choice([-1.5, 0.0, 0.25, 2.0] if dtype.is_floating_point else [0, 1, 3])


def replaced(items, position, *new):
    return [*items[:position], *new, *items[position + 1 :]]


def permute(g, x, order=None):
    if order is None:
        require(x.rank > 1)
        order = g.random.sample(range(x.rank), x.rank)
    return x if order == sorted(order) else g.moved(f"permute({x}, {order})", lambda _, t: t.permute(order), x)


def broadcast(g, x, dims, kept, *, expands):
    """Make the axes of x into the axes `kept` of `dims`."""
    flags = [axis not in kept for axis in range(len(dims))]
    index = tuple(None if flag else slice(None) for flag in flags)
    if not expands:
        return g.moved(f"broadcast({x}, {flags})", lambda _, t: t[index], x) if any(flags) else x
    g.require_small(dims)
    code = f"broadcast_in_dim({x}, {g.sizes(dims)}, {kept})"
    return g.moved(code, lambda call, t: t[index].expand(shapes(dims, g.calls)[call]), x)


def new_axis(g, x):
    axis = g.random.randint(0, x.rank)
    dims = [*x.dims[:axis], g.random.choice([*g.axes, (2,) * g.calls, (3,) * g.calls]), *x.dims[axis:]]
    return broadcast(g, x, dims, [each for each in range(len(dims)) if each != axis], expands=g.chance(0.7))


def expand(g, x):
    require(g.one in x.dims)
    axis, dim = x.dims.index(g.one), g.random.choice(g.axes)
    code = f"expand({x}, {replaced([-1] * x.rank, axis, g.integer(dim))})"
    return g.moved(code, lambda call, t: t.expand(replaced(t.shape, axis, dim[call])), x)


def squeeze(g, x):
    axes = [axis for axis, dim in enumerate(x.dims) if dim == g.one]
    require(axes)
    return g.moved(f"squeeze({x}, {axes})", lambda _, t: t.squeeze(axes), x)


def reshape(g, x, dims):
    sizes = [None] * len(dims)
    if dims and 0 not in product(dims, g.calls) and g.chance(0.6):
        sizes[g.random.choice([axis for axis, dim in enumerate(dims) if dim not in x.dims] or [0])] = Code(-1)
    sizes = [size or g.integer(dim) for size, dim in zip(sizes, dims, strict=True)]
    return g.moved(f"reshape({x}, {sizes})", lambda call, t: t.reshape(shapes(dims, g.calls)[call]), x)


def split_axis(g, x):
    axis = random_axis(g, x)
    factors = [factor for factor in (2, 3, 4, 5, 8, 16) if all(size % factor == 0 for size in x.dims[axis])] or [1]
    factor = g.random.choice(factors)
    parts = [(factor,) * g.calls, tuple(size // factor for size in x.dims[axis])]
    return reshape(g, x, replaced(x.dims, axis, *g.random.sample(parts, 2)))


def merge_axes(g, x):
    require(x.rank > 1)
    first, last = sorted(g.random.sample(range(x.rank), 2))
    return reshape(g, x, [*x.dims[:first], product(x.dims[first : last + 1], g.calls), *x.dims[last + 1 :]])


def reshape_freely(g, x):
    """To the shape of an earlier tensor, or to its own sizes in another order: often without common factors."""
    count = product(x.dims, g.calls)
    choices = [other.dims for other in g.tensors if product(other.dims, g.calls) == count]
    choices = [dims for dims in [*choices, g.random.sample(x.dims, x.rank)] if dims != x.dims]
    require(choices)
    return reshape(g, x, g.random.choice(choices))


def slice_(g, x):
    chosen, ranges = random_axis(g, x), []
    for axis, dim in enumerate(x.dims):
        start, cut, step = 0, 0, 1
        if axis == chosen or g.chance(0.2):
            start, cut = (g.random.choice([n for n in (0, 0, 1, 2, 3, 4, 8) if 2 * n <= dim[0]]) for _ in range(2))
            step = g.random.choice([1, 1, 1, 2, 3])
        ends = [max(size - cut, start) for size in dim]
        ranges.append((start, [max(ends)] * g.calls if g.chance(0.2) else ends, step))
    starts, ends, steps = (list(each) for each in zip(*ranges, strict=True))
    code = f"slice({x}, {starts}, {g.sizes(ends)}, {steps})"
    return g.moved(code, lambda call, t: t[tuple(slice(a, b[call], step) for a, b, step in ranges)], x)


def pad(g, x):
    widths = [g.random.choice([0, 0, 0, 1, 1, 2, 3, 4, 8, -1, -2]) for _ in range(2 * random_axis(g, x) + 2)]
    fill = number_for(g, x.dtype)

    def padded(tensor, value):
        for pair in range(len(widths) // 2):
            before, after = (max(-width, 0) for width in widths[2 * pair : 2 * pair + 2])
            require(before + after <= tensor.shape[-1 - pair])
            tensor = tensor.narrow(-1 - pair, before, tensor.shape[-1 - pair] - before - after)
        return torch.constant_pad_nd(tensor, [max(width, 0) for width in widths], value)

    calls = [call._replace(value=padded(call.value, fill), error=padded(call.error, 0)) for call in x.calls]
    return g.computed(f"pad({x}, {widths}, {fill})", x.dtype, calls)


def pad_to_multiple(g, x, multiple):
    """Pads the last axis with zeros."""
    widths = [-size % multiple for size in x.dims[-1]]
    if not any(widths):
        return x
    code = f"pad({x}, [0, {g.integer(widths)}], {type(number_for(g, x.dtype))(0)})"
    return g.moved(code, lambda call, t: torch.constant_pad_nd(t, [0, widths[call]]), x)


def cat(g, x):
    axis = random_axis(g, x)
    rest = replaced(x.dims, axis)
    fitting = [t for t in g.tensors if (t.dtype, t.rank) == (x.dtype, x.rank) and replaced(t.dims, axis) == rest]
    pieces = [x, *g.random.choices(fitting, k=g.random.choice([1, 1, 2]))]
    if g.chance(0.3):
        pieces[-1] = new_tensor(g, replaced(x.dims, axis, (g.random.choice([0, 1, 3, 4, 8]),) * g.calls), x.dtype)
    g.random.shuffle(pieces)
    return g.moved(f"cat({pieces}, {axis})", lambda _, *tensors: torch.cat(tensors, axis), *pieces)


def long_cat(g, x, steps):
    """Many new inputs and x. Runs of them go through the same one of `steps`, which each add a value."""
    axis = random_axis(g, x)
    sizes = g.random.choice([[1], [1, 2, 3], [4, 8], [16, 32], [33, 47], [0, 5, 40]])
    growth = g.random.choice([0, 0, 1, 8])
    pieces = [x]
    for _ in range(g.random.choice([3, 4, 6, 9, 17, 20, 35])):
        size = g.random.choice(sizes)
        pieces.append(new_tensor(g, replaced(x.dims, axis, tuple(size + growth * i for i in range(g.calls))), x.dtype))
    g.random.shuffle(pieces)
    if g.chance(0.4):
        step, seed = g.random.choice(steps), g.random.random()
        for position in range(g.random.choice([0, 0, 1, 5]), len(pieces)):
            g.random.seed(seed)
            step(g, pieces[position])
            pieces[position] = g.tensors[-1]
        require(len({(each.dtype, *replaced(each.dims, axis)) for each in pieces}) == 1)
    return g.moved(f"cat({pieces}, {axis})", lambda _, *tensors: torch.cat(tensors, axis), *pieces)


def select(g, x):
    axis = random_axis(g, x)
    require(min(x.dims[axis]) > 0)
    positions = [g.random.randrange(min(x.dims[axis]))] * g.calls
    if g.chance(0.3):
        positions = [size - 1 for size in x.dims[axis]]
    code = f"select({x}, {g.integer(positions)}, {axis})"
    return g.moved(code, lambda call, t: t.select(axis, positions[call]), x)


def _index_type(g):
    return g.random.choice([torch.int64, torch.int64, torch.int32])


def gather(g, x):
    name = g.random.choice(["gather", "take_along_axis", "index_select"])
    axis = random_axis(g, x)
    picked = g.random.choice([*g.axes, x.dims[axis], g.one, (4,) * g.calls])
    dims = replaced([g.one if g.chance(0.15) else dim for dim in x.dims], axis, picked)
    dims = [picked] if name == "index_select" else dims
    require(all(min(dim) > 0 for dim in x.dims))
    g.require_small(dims)
    g.require_small(replaced(x.dims, axis, picked))
    picks = [
        torch.randint(size, shape, generator=g.generator)
        for size, shape in zip(x.dims[axis], shapes(dims, g.calls), strict=True)
    ]
    index = new_tensor(g, dims, _index_type(g), picks)

    def move(call, tensor):
        if name == "take_along_axis":
            return tensor.take_along_dim(picks[call], axis)
        return getattr(tensor, name)(axis, picks[call])

    return g.moved(f"{name}({x}, {index}, {axis})", move, x)


def scatter(g, x):
    axis = random_axis(g, x)
    dims = x.dims if g.chance(0.4) else replaced(x.dims, axis, tuple((size + 1) // 2 for size in x.dims[axis]))
    # Parts of permutations, since a repeated index may take either value.
    places = [
        torch.rand(call.value.shape, generator=g.generator).argsort(axis).narrow(axis, 0, count)
        for call, count in zip(x.calls, dims[axis], strict=True)
    ]
    index = new_tensor(g, dims, _index_type(g), places)
    fitting = [t for t in g.tensors if (t.dtype, t.dims) == (x.dtype, dims)]
    if g.chance(0.25):
        source = g.constant(number_for(g, x.dtype))
    else:
        source = g.random.choice(fitting) if fitting else new_tensor(g, dims, x.dtype)

    def move(call, tensor, values):
        return tensor.scatter(axis, places[call], values.expand(places[call].shape))

    return g.moved(f"scatter({x}, {index}, {source}, {axis})", move, x, source)


def slice_scatter(g, x):
    """Overwrites a slice with a new tensor, with itself after more writes, or with the slice next to it."""
    axis = random_axis(g, x)
    start, step = g.random.choice([0, 1, 1, 2, 4]), g.random.choice([1, 1, 1, 2, 3])
    ends = [size - g.random.choice([0, 1, 3]) for size in x.dims[axis]]
    require(min(ends) > start)

    def part(shift):
        starts, steps = (replaced([other] * x.rank, axis, own) for other, own in ((0, start - shift), (1, step)))
        code = f"slice({x}, {starts}, {g.sizes(replaced(x.dims, axis, [end - shift for end in ends]))}, {steps})"
        return g.moved(
            code, lambda call, t: t[(slice(None),) * axis + (slice(start - shift, ends[call] - shift, step),)], x
        )

    source = part(g.random.choice([0, 0, min(start, 1)]))
    roll = g.random.random()
    if roll < 0.3:
        source = new_tensor(g, source.dims, x.dtype)
    elif roll < 0.8:
        source = g.random.choice([slice_scatter, scatter])(g, source)
    code = f"slice_scatter({x}, {source}, {axis}, {start}, {g.integer(ends)}, {step})"
    return g.moved(code, lambda call, t, new: t.slice_scatter(new, axis, start, ends[call], step), x, source)


def scatter_add(g, x):
    axis = random_axis(g, x)
    require(min(x.dims[axis]) > 0 and x.dtype != torch.bool)
    fitting = [t for t in g.tensors if (t.dtype, t.dims) == (x.dtype, x.dims)]
    count = (g.random.choice([1, 2, 7, 40]),) * g.calls
    source = g.random.choice(fitting) if g.chance(0.4) else new_tensor(g, replaced(x.dims, axis, count), x.dtype)
    places = [
        torch.randint(extent, call.value.shape, generator=g.generator)
        for call, extent in zip(source.calls, x.dims[axis], strict=True)
    ]
    index = new_tensor(g, source.dims, _index_type(g), places)

    def added(base, at, terms):
        total = Bounded(*(ours.scatter_add(axis, at, theirs) for ours, theirs in zip(base, terms, strict=True)))
        if not x.dtype.is_floating_point:
            return total
        size = size_of(base.value).scatter_add(axis, at, size_of(terms.value)) + total.error
        slack = (at.shape[axis] + 1) * roundoff(x.dtype) * size + UNDERFLOW
        return converted(Bounded(total.value, (total.error + slack).masked_fill(~total.value.isfinite(), 0)), x.dtype)

    calls = list(map(added, x.calls, places, source.calls))
    return g.computed(f"scatter_add({x}, {index}, {source}, {axis}, {g.chance(0.5)})", x.dtype, calls)


def copy(g, x):
    order = g.random.sample(range(x.rank), x.rank)
    code = g.random.choice([f"segment_set({x})", f"set({x})", f"stride_order({x}, {order})"])
    return g.moved(code, lambda _, t: t, x)
