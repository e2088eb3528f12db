"""Grows a random graph, one step of a few ops at a time."""

import math
from contextlib import contextmanager
from dataclasses import replace
from random import Random

import torch

from . import arithmetic, bounds, inputs, movement
from .arithmetic import cast, elementwise, reduction, where
from .bounds import require
from .graph import TYPE_NAMES, Graph, product, shapes
from .movement import random_axis

NUMBERS = [0.5, -0.25, 2.0, 1.5, -1.0, 0.1, 1.0, 0.0, 1, 2, 3, -2, 0]


def _random_reduction(g, x, axes, keepdim):
    name = g.random.choice(["sum"] * 6 + ["max", "max", "min", "var", "mean", "prod"])
    if name == "prod" and g.chance(0.5):  # factors that can neither overflow nor vanish
        x = cast(g, where(g, _condition(g, x), g.constant(1), g.constant(-1)), g.float_type)
    return reduction(g, name, x, axes, keepdim)


def _conformed(g, x, dims, *, expands=False):
    """x, reduced, permuted and broadcast until it broadcasts to `dims`."""
    aligned = zip(reversed(x.dims), reversed(dims), strict=False)
    if x.dims == dims or (not expands and x.rank <= len(dims) and all(a in (b, g.one) for a, b in aligned)):
        return x
    places, spare = [], []
    for axis, dim in enumerate(x.dims):
        free = [place for place, other in enumerate(dims) if other == dim and place not in places]
        (places if free else spare).append(g.random.choice(free) if free else axis)
    if spare:
        x = _random_reduction(g, x, spare, False)
    x = movement.permute(g, x, sorted(range(x.rank), key=places.__getitem__))
    return movement.broadcast(g, x, dims, sorted(places), expands=expands or g.chance(0.3))


def _scalar(g):
    if g.chance(0.6):
        return g.constant(g.random.choice(NUMBERS))
    scalar = g.scalar_input(g.random.choices(NUMBERS[:8] if g.chance(0.7) else NUMBERS[8:], k=g.calls))
    return elementwise(g, "mul", scalar, g.constant(2)) if g.chance(0.2) else scalar


def _made(g, dims):
    dtype = g.random.choice([torch.int64, torch.int32, torch.float32])
    if dims and g.chance(0.6):
        return arithmetic.iota(g, g.random.choice(dims), dtype)
    fill = movement.number_for(g, dtype)
    calls = [bounds.exact(torch.full(shape, fill)) for shape in shapes(dims, g.calls)]
    return g.computed(f"full({g.sizes(dims)}, {fill}, {TYPE_NAMES[dtype]})", dtype, calls)


def _partner(g, x):
    """An operand that broadcasts to x. Loose ends come first, so that few ops are needed only as outputs."""
    loose = [other for other in g.unused() if other is not x]
    roll = g.random.random()
    if loose and g.chance(0.7):
        other = g.random.choice(loose)
    elif roll < 0.2:
        return _scalar(g)
    elif roll < 0.45:
        other = inputs.new_tensor(g, [g.one if g.chance(0.1) else dim for dim in x.dims if g.chance(0.75)])
    elif roll < 0.52:
        other = _made(g, x.dims)
    else:
        other = g.random.choice(g.tensors)
    return _conformed(g, other, x.dims)


def _condition(g, x):
    if x.dtype == torch.bool:
        return x
    return elementwise(g, g.random.choice(list(arithmetic.COMPARISONS)), x, _partner(g, x))


def _positive(g, x):
    return elementwise(g, "add", elementwise(g, "abs", x), g.constant(0.5 if x.dtype.is_floating_point else 1))


def unary(g, x):
    name = g.random.choice([*arithmetic.KEPT, "neg", "neg", "exp", "exp", "tanh", "sigmoid", "erf", "sin", "cos"])
    return elementwise(g, name, x)


def of_positive(g, x):
    return elementwise(g, g.random.choice(["sqrt", "rsqrt", "log", "reciprocal"]), _positive(g, x))


def binary(g, x):
    name = g.random.choice(["add", "add", "add", "sub", "sub", "mul", "mul", "mul", "maximum", "minimum"])
    return elementwise(g, name, *g.random.sample([x, _partner(g, x)], 2))


def divide(g, x):
    return elementwise(g, "truediv", x, _positive(g, _partner(g, x)))


def integer(g, x):
    name, other = g.random.choice(list(arithmetic.INTEGER)), _partner(g, x)
    x, other = (cast(g, each, torch.int32) if each.dtype.is_floating_point else each for each in (x, other))
    return elementwise(g, name, x, other if name.startswith("bitwise") else _positive(g, other))


def choose(g, x):
    return where(g, _condition(g, x), *g.random.sample([x, _partner(g, x)], 2))


def convert(g, x):
    return cast(g, x, inputs.random_type(g) if g.chance(0.5) else g.random.choice(inputs.FLOATS))


def _random_axes(g, x):
    """Often the axes of the graph's first reduction, since that is when reductions share a kernel."""
    require(x.rank > 0)
    axes = [axis for axis, dim in enumerate(x.dims) if dim in g.reduced]
    if not axes or g.chance(0.25):
        axes = sorted(g.random.sample(range(x.rank), g.random.choice([1, g.random.randint(1, x.rank)])))
    g.reduced = g.reduced or [x.dims[axis] for axis in axes]
    return axes


def reduce(g, x):
    return _random_reduction(g, x, _random_axes(g, x), g.chance(0.3))


def normalize(g, x):
    axes, keepdim = _random_axes(g, x), g.chance(0.5)
    total = _random_reduction(g, x, axes, keepdim)
    if g.chance(0.2):
        total = unary(g, total)
    if not keepdim:
        kept = [axis for axis in range(x.rank) if axis not in axes]
        total = movement.broadcast(g, total, x.dims, kept, expands=g.chance(0.5))
    return elementwise(g, g.random.choice(["sub", "sub", "add", "mul", "maximum"]), x, total)


def softmax(g, x):
    axes = _random_axes(g, x)
    weights = elementwise(g, "exp", elementwise(g, "sub", x, reduction(g, "max", x, axes, True)))
    return elementwise(g, "truediv", weights, reduction(g, "sum", weights, axes, True))


def standardize(g, x):
    axes = _random_axes(g, x)
    centred = elementwise(g, "sub", x, reduction(g, "mean", x, axes, True))
    return elementwise(g, "add", centred, reduction(g, "var", x, axes, True))


def both_ways(g, x):
    """Reduces along the rows and down the columns, as the backward of a norm does."""
    require(x.rank > 1)
    axes = list(range(x.rank))
    cut = g.random.randrange(1, x.rank)
    rows = elementwise(g, "sub", x, _random_reduction(g, x, axes[cut:], True))
    _random_reduction(g, g.random.choice([x, rows]), axes[:cut], False)
    return rows


def against_transposed(g, x):
    require(x.rank > 1)
    other = movement.permute(g, inputs.new_tensor(g, x.dims[::-1]), list(range(x.rank))[::-1])
    return elementwise(g, g.random.choice(["add", "maximum"]), x, other)


def scan(g, x):
    return arithmetic.scan(g, g.random.choice(["cumsum"] * 3 + ["cummax", "cummin", "cumprod"]), x, random_axis(g, x))


def matmul(g, x):
    require(x.rank > 0)
    x = cast(g, x, torch.float64 if x.dtype == torch.float64 else torch.float32)  # libraries differ on 16-bit sums
    dims = [x.dims[-1], g.random.choice(g.axes)][: g.random.choice([1, 2, 2])]
    g.require_small(x.dims[:-1] + dims[1:])
    other = (
        inputs.new_tensor(g, dims) if g.chance(0.5) else _conformed(g, g.random.choice(g.tensors), dims, expands=True)
    )
    return arithmetic.matmul(g, x, cast(g, other, x.dtype))


def _weight_for(g, x, features):
    weight = inputs.new_tensor(g, [features, x.dims[-1]], g.random.choice([x.dtype] * 3 + [torch.int8, torch.float32]))
    require(all(view.strides[-1] <= 1 for view in weight.arguments))
    if weight.dtype == torch.int8 and g.chance(0.5):
        scale = inputs.new_tensor(g, [features, g.one], x.dtype)
        weight = elementwise(g, "mul", cast(g, weight, x.dtype), scale)
    elif g.chance(0.15):
        weight = elementwise(g, "sub", weight, _random_reduction(g, weight, [g.random.randrange(2)], True))
    return cast(g, weight, x.dtype)


def few_row_product(g, x):
    """A product for the tensor cores, at times with a norm before it or a gate after it."""
    require(x.rank > 0 and min(product(x.dims, g.calls)) > 0 and max(product(x.dims[:-1], g.calls)) <= 64)
    x = movement.pad_to_multiple(g, x, 8)
    if g.chance(0.3):
        x = elementwise(g, "sub", x, _random_reduction(g, x, [x.rank - 1], True))
    x = cast(g, x, g.random.choice(bounds.NARROW))
    features = g.random.choice([*g.axes, (16,) * g.calls, (37,) * g.calls])
    require(min(features) > 0)
    result = arithmetic.linear(g, x, _weight_for(g, x, features))
    if g.chance(0.3):
        return elementwise(g, "mul", unary(g, result), arithmetic.linear(g, x, _weight_for(g, x, features)))
    return result


def _masked(g, scores):
    shown = inputs.new_tensor(g, [dim if g.chance(0.7) else g.one for dim in scores.dims], torch.bool)
    return where(g, shown, scores, replace(g.constant(-math.inf), code="float('-inf')"))


def attention(g, x):
    """x holds the queries. Later steps may use the scores or the weights too, which rules out attention's kernel."""
    require(0 < x.rank <= 3 and min(product(x.dims, g.calls)) > 0)
    dtype = g.random.choice([*bounds.NARROW, torch.float32])
    query = cast(g, movement.pad_to_multiple(g, x, 8) if g.chance(0.5) else x, dtype)
    *outer, depth = query.dims
    keys, width = ((g.random.choice(sizes),) * g.calls for sizes in ([2, 5, 19, 37, 70], [1, 3, 8, 8, 24]))
    heads = [dim if g.chance(0.5) else g.one for dim in outer]
    key, value = (inputs.new_tensor(g, [*heads, keys, last], dtype) for last in (depth, width))
    # A key that is hidden is not read, so a NaN in it would not spread.
    require(all(call.value.isfinite().all() for each in (query, key, value) for call in each.calls))
    along, rest = len(outer), list(range(len(outer)))
    rows = movement.broadcast(g, query, [*outer, keys, depth], [*rest, along + 1], expands=False)
    scores = reduction(g, "sum", elementwise(g, "mul", rows, key), [along + 1], False)
    for change in g.random.sample([unary, binary, _masked, _masked], g.random.randint(0, 2)):
        scores = change(g, scores)
    require(scores.dtype == torch.float32)
    raised = elementwise(g, "exp", elementwise(g, "sub", scores, reduction(g, "max", scores, [along], True)))
    # On tensor cores a weight keeps 15 bits.
    raised.calls = [bounds.approximated(call, torch.float32, 2**10) for call in raised.calls]
    weights = elementwise(g, "truediv", raised, reduction(g, "sum", raised, [along], True))
    weights = movement.broadcast(g, weights, [*outer, keys, width], [*rest, along], expands=False)
    return cast(g, reduction(g, "sum", elementwise(g, "mul", weights, value), [along], False), dtype)


def gather_computed(g, x):
    """Through an index that the graph computes itself."""
    axis = random_axis(g, x)
    require(min(x.dims[axis]) > 0)
    raw = cast(g, _conformed(g, g.random.choice(g.tensors), x.dims, expands=True), torch.int64)
    index = elementwise(g, "remainder", raw, g.scalar_input(x.dims[axis]))
    return g.moved(f"gather({x}, {index}, {axis})", lambda call, t: t.gather(axis, index.calls[call].value.long()), x)


ARITHMETIC = {unary: 8, of_positive: 2, binary: 22, divide: 2, integer: 2, choose: 4, convert: 5}
REDUCTIONS = {reduce: 5, normalize: 12, softmax: 1, scan: 2, matmul: 1, few_row_product: 4, attention: 12}
# With wide matrices and a tiny GPU, these reach the plans that random graphs seldom do.
AWKWARD = {both_ways: 10, against_transposed: 6, standardize: 6, softmax: 6, normalize: 6, movement.slice_: 2}
MOVES = {
    movement.permute: 5,
    movement.new_axis: 2,
    movement.expand: 2,
    movement.squeeze: 2,
    movement.split_axis: 3,
    movement.merge_axes: 3,
    movement.reshape_freely: 4,
    movement.slice_: 4,
    movement.pad: 3,
    movement.cat: 3,
    movement.select: 1,
    movement.gather: 3,
    movement.scatter: 1,
    movement.slice_scatter: 1,
    movement.scatter_add: 1,
    movement.copy: 1,
    gather_computed: 1,
}


@contextmanager
def _attempt(g):
    length = len(g.definitions)
    try:
        yield
    except bounds.Unsuitable:
        del g.definitions[length:]


def _random_settings(g, is_awkward):
    choice = g.random.choice
    if is_awkward or g.chance(0.75):
        threads = choice([32, 32, 64] if is_awkward else [32, 32, 64, 64, 128, 1024])
        yield (
            f"target = shrunken_target(sm_count={choice([1, 2, 4, 8])}, cluster_size={choice([1, 1, 2, 4, 8])}, "
            f"threads_per_block={threads}, threads_per_sm={threads * choice([1, 2])}, "
            f"shared_bytes_per_block={choice([8, 16, 48]) << 10})"
        )
    if g.chance(0.2):  # small tensors would seldom be unrolled
        yield f"constraints.unroll = {choice([2, 4])}"


def _add_inputs(g):
    first = inputs.new_tensor(g, g.axes)
    if g.chance(0.15):
        inputs.another_view(g, first)


def _add_updates(g):
    written = set()
    for target in g.tensors:
        storage = id(target.arguments[0].storage) if target.arguments else None
        if storage is None or storage in written or not inputs.is_writable(target) or g.chance(0.4):
            continue
        with _attempt(g):
            fitting = [x for x in g.tensors if x.dims == target.dims and not x.arguments] or g.unused()
            require(fitting)
            x = _conformed(g, g.random.choice(fitting[-3:]), target.dims, expands=True)
            if target.rank > 1 and g.chance(
                0.4
            ):  # a read of the target at other indices, which rules out writing it directly
                shuffled = movement.reshape(g, movement.permute(g, target), target.dims)
                x = elementwise(g, "maximum", x, shuffled)
            x = cast(g, x, target.dtype)
            require(all(x is not other for other, _ in g.outputs))
            g.outputs.append((x, target))
            written.add(storage)


def _scatter_in_place(g):
    """Writes parts of an input in turn, while other ops read it before, between and after those writes."""
    target = g.random.choice([x for x in g.tensors if x.arguments])
    require(inputs.is_writable(target))
    stages = [target]
    for _ in range(g.random.randint(1, 3)):
        write = g.random.choice(
            [movement.scatter, movement.slice_scatter, movement.slice_scatter, movement.scatter_add]
        )
        stages.append(write(g, stages[-1]))
        if g.chance(0.5):
            g.random.choice([reduce, binary, movement.slice_])(g, g.random.choice(stages))
    g.outputs.append((stages[-1], target))


def _add_outputs(g):
    if g.chance(0.1):
        with _attempt(g):
            _scatter_in_place(g)
    elif g.chance(0.25):
        _add_updates(g)
    updates = [x for x, _ in g.outputs]
    returned = [x for x in g.unused() if x not in updates or g.chance(0.3)]
    while g.chance(0.3):  # an intermediate, an input, or an output again
        returned.append(g.random.choice(g.tensors))
    g.outputs += [(x, None) for x in g.random.sample(returned, len(returned))]


def generate(seed, op_count, *, starts_with_cat=False):
    """A graph of about `op_count` ops, which depends on nothing but the arguments."""
    random = Random(f"{seed}:{op_count}")
    g = Graph(random, calls=3 if random.random() < 0.15 else 2)
    g.float_type = random.choice(inputs.FLOATS)
    g.has_special_values = g.chance(0.05)
    is_awkward = g.chance(0.25)
    g.settings = list(_random_settings(g, is_awkward))
    while not g.definitions:
        with _attempt(g):
            g.axes = inputs.random_axes(g, is_awkward)
            _add_inputs(g)
            if starts_with_cat:
                movement.long_cat(g, g.tensors[0], [unary, convert])
    op_count += g.op_count if starts_with_cat else 0

    # Leaving kinds of step out makes the others meet more often.
    steps = {
        step: weight for step, weight in (AWKWARD if is_awkward else REDUCTIONS | MOVES).items() if g.chance(0.6)
    } | ARITHMETIC
    while g.op_count < op_count:
        (step,) = random.choices(list(steps), list(steps.values()))
        with _attempt(g):
            x = g.tensors[-1] if g.chance(0.8) else random.choice(g.tensors)
            step(g, x if x.rank > 0 or g.chance(0.3) else random.choice(g.tensors))
            require(g.op_count <= op_count)
    _add_outputs(g)
    return g
