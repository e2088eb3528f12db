"""Each op of the whole graph, as this rank runs it on its shards."""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import _C, _library
from .._C import DataType
from .._ops.building import apply, compute_type
from .._support.op_tables import ACCUMULATING, ADDING_SCATTERS, PICKING, RANDOM, REDUCTIONS, SCANS
from . import moves, nodes
from .graph import ATTENTION, GATHERS, Graph, Op, Value
from .layouts import Grid, Layout, Partial, Placement, Shape, Shard, chunks, overlap
from .nodes import Kind, Node, literal, literals
from .rules import ELEMENTWISE
from .strategies import Choice, Sharded

_EXACT = {"cast", "set", "add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "where"}
_EXACT |= {"eq", "ne", "lt", "le", "gt", "ge", "logical_not", "logical_and", "logical_or"}


_PRODUCTS = ("matmul", "linear", "grouped_mm")


def _is_partial(layout: Layout) -> bool:
    return any(isinstance(each, Partial) for each in layout)


def _accumulated_in(dtype: DataType, layout: Layout) -> DataType:
    """The parts of a narrow sum or product stay in Float until the ranks have combined them."""
    accumulates = any(isinstance(each, Partial) and each.op not in PICKING for each in layout)
    return compute_type(dtype) if accumulates else dtype


@dataclass
class _Call:
    """An op, with this rank's parts of its operands."""

    choice: Choice
    operands: list[Node]
    given: Sequence[Layout]
    made: Sequence[Layout]
    grid: Grid

    @property
    def op(self) -> Op:
        return self.choice.op

    def shape(self, position: int = 0) -> Shape:
        return self.grid.local_shape(self.op.results[position].shape, self.made[position])

    def span(self, axis: int) -> range:
        return self.grid.span(self.op.results[0].shape, self.made[0], axis)

    def held(self, axis: int) -> range:
        return self.grid.span(self.op.operands[0].shape, self.given[0], axis)

    def node(self, kind: Kind, make: Callable[..., Any], operands: Sequence[Node] | None = None) -> Node:
        result = self.op.results[0]
        kind, operands = kind if result.is_tensor else Kind.SCALAR, self.operands if operands is None else operands
        dtype = operands[0].dtype if self.given and _is_partial(self.given[0]) else result.dtype  # it may be widened
        return Node(kind, dtype, self.shape(), operands, make, result.is_tensor, self.op.name == "mul")

    def shifts(self) -> dict[int, int]:
        """For each sharded axis along which elements move, the mesh dimension."""
        sharded = ((each.axis, dim) for dim, each in enumerate(self.made[0]) if isinstance(each, Shard))
        return {axis: dim for axis, dim in sharded if axis in self.choice.rule.shifted}

    def shifted(self, x: Node, axis: int, held: Sequence[range]) -> Node:
        """`held` says which of the result's positions each rank has."""
        dim = self.shifts()[axis]
        wanted = chunks(self.op.results[0].shape[axis], self.grid.sizes[dim])
        return moves.exchanged(x, axis, held, wanted, dim, self.grid)

    def parts(self, axis: int, operand: int = 0, offset: int = 0) -> list[range]:
        parts = chunks(self.op.operands[operand].shape[axis], self.grid.sizes[self.shifts()[axis]])
        return [range(each.start + offset, each.stop + offset) for each in parts]


def _unchanged(call: _Call) -> Node:
    """An op that does to a shard what it does to the whole."""
    name, axes, shape, dtype = call.op.name, call.op.attributes, call.shape(), call.op.results[0].dtype
    make: Any
    if name in ELEMENTWISE:
        make = functools.partial(_C.ops.cast, dtype) if name == "cast" else functools.partial(apply, name)
        return call.node(Kind.CHEAP if name in _EXACT else Kind.EXPENSIVE, make)
    if name in REDUCTIONS:
        wanted = dtype if name in ACCUMULATING else DataType.Null
        return call.node(Kind.EAGER, lambda x: _C.ops.reduction(name, x, axes, False, wanted))
    if name in SCANS:
        return call.node(Kind.EXPENSIVE, lambda x: _C.ops.scan(name, x, axes[0]))
    if name in ADDING_SCATTERS:
        is_reproducible = name != "scatter_add"
        return call.node(
            Kind.EXPENSIVE, lambda x, at, source: _C.ops.scatter_add(x, axes[0], at, source, is_reproducible)
        )
    kind, make = {
        "broadcast": (Kind.VIEW, lambda x: _C.ops.broadcast(x, [*map(bool, axes)])),
        "expand": (Kind.VIEW, lambda x: _C.ops.expand(x, literals(shape))),
        "broadcast_in_dim": (Kind.VIEW, lambda x: _C.ops.expand(x, literals(shape))),
        "permute": (Kind.VIEW, lambda x: _C.ops.permute(x, axes)),
        "squeeze": (Kind.VIEW, lambda x: _C.ops.squeeze(x, axes, False)),
        "reshape": (Kind.VIEW, lambda x: _C.ops.reshape(x, literals(shape))),
        "full": (Kind.CHEAP, lambda value: _C.ops.full(literals(shape), value, dtype)),
        "scatter": (Kind.EXPENSIVE, lambda x, index, source: _C.ops.scatter(x, axes[0], index, source)),
    }[name]
    return call.node(kind, make)


def _iota(call: _Call) -> Node:
    span = call.span(0)
    start = nodes.number(span.start)
    return call.node(Kind.CHEAP, lambda start: _C.ops.iota(literal(len(span)), start, None, DataType.Int), [start])


def _random(call: _Call) -> Node:
    """A part of the whole draw, which is all that a kernel computes of it."""
    (result,), draw = call.op.results, _C.ops.uniform if call.op.name == "random_uniform" else _C.ops.normal
    spans = [call.span(axis) for axis in range(len(result.shape))]

    def make(seed: Any, offset: Any) -> Any:
        whole = draw(literals(result.shape), literal(0), literal(1), result.dtype, seed, offset)
        return nodes.add_slice(whole, spans)

    return call.node(Kind.EXPENSIVE, make)


def _slice(call: _Call) -> Node:
    (x,), bounds, shape = call.operands, call.op.sizes, call.op.operands[0].shape
    taken = [range(size)[slice(*bounds[axis :: len(shape)])] for axis, size in enumerate(shape)]
    spans = [taken[axis] if axis in call.choice.rule.shifted else range(size) for axis, size in enumerate(x.shape)]
    held = {}
    for axis, dim in call.shifts().items():
        whole, parts = taken[axis], call.parts(axis)
        counts = [
            [len(range(whole.start, min(end, whole.stop), whole.step)) for end in (p.start, p.stop)] for p in parts
        ]
        held[axis] = list(itertools.starmap(range, counts))
        rank = call.grid.coordinate[dim]
        own, first = whole[slice(*counts[rank])], parts[rank].start
        spans[axis] = range(own.start - first, own.stop - first, own.step)
    x = nodes.sliced(x, spans)
    for axis, parts in held.items():
        x = call.shifted(x, axis, parts)
    return x


def _pad(call: _Call) -> Node:
    (x, fill), widths = call.operands, list(call.op.sizes)
    for axis, dim in call.shifts().items():
        pair = 2 * (len(x.shape) - 1 - axis)
        parts, rank = call.parts(axis, offset=widths[pair]), call.grid.coordinate[dim]
        held = [overlap(each, range(call.op.results[0].shape[axis])) for each in parts]
        kept = range(held[rank].start - parts[rank].start, held[rank].stop - parts[rank].start)
        x, span = call.shifted(nodes.narrow(x, axis, kept), axis, held), call.span(axis)
        before = min(max(widths[pair] - span.start, 0), len(span))
        widths[pair : pair + 2] = before, len(span) - before - x.shape[axis]
    return call.node(Kind.CHEAP, lambda x, fill: _C.ops.pad(x, literals(widths), fill), [x, fill])


def _cat(call: _Call) -> Node:
    (axis,), pieces = call.op.attributes, call.operands
    if axis in call.shifts():
        offsets = list(itertools.accumulate((each.shape[axis] for each in call.op.operands), initial=0))
        pieces = [call.shifted(x, axis, call.parts(axis, i, offsets[i])) for i, x in enumerate(pieces)]
    return call.node(Kind.CHEAP, lambda *pieces: _C.ops.cat(pieces, axis), pieces)


def _select(call: _Call) -> Node:
    (x,), (axis,) = call.operands, call.op.attributes
    position, held = call.op.sizes[0] % call.op.operands[0].shape[axis], call.held(axis)
    if position not in held:
        return nodes.filled(x, -0.0, call.shape())
    return call.node(Kind.VIEW, lambda x: _C.ops.select(x, axis, literal(position - held.start)))


def _gather(call: _Call) -> Node:
    (axis,), shape, dtype = call.op.attributes, call.shape(), call.op.results[0].dtype
    held, length = call.held(axis), call.op.operands[0].shape[axis]
    if len(held) == length:
        return call.node(Kind.EXPENSIVE, lambda x, index: _C.ops.gather(x, axis, index))
    if not held:
        return call.node(Kind.CHEAP, lambda *_: _C.ops.full(literals(shape), literal(-0.0, dtype), dtype))

    def make(x: Any, index: Any, start: Any, stop: Any, length: Any) -> Any:
        def within(low: Any, high: Any) -> Any:
            return apply("logical_and", apply("ge", index, low), apply("lt", index, high))

        # An index outside the whole tensor stays outside this part, so that it is still caught.
        is_elsewhere = apply("logical_and", within(0, length), apply("logical_not", within(start, stop)))
        place: Any = apply("where", is_elsewhere, 0, apply("sub", index, start))
        return apply("where", is_elsewhere, literal(-0.0, dtype), _C.ops.gather(x, axis, place))

    return call.node(Kind.EXPENSIVE, make, [*call.operands, *map(nodes.number, (held.start, held.stop, length))])


def _library_call(call: _Call) -> list[Node]:
    op, operands = call.op, call.operands
    wanted = [_accumulated_in(each.dtype, layout) for each, layout in zip(op.results, call.made, strict=True)]
    dtypes = wanted if op.name in _PRODUCTS else [each.dtype for each in op.results]
    described = [(call.shape(i), dtype, op.attributes[1 + i]) for i, dtype in enumerate(dtypes)]
    for dim, placement in enumerate(call.made[0]):
        if op.name == "linear" and len(op.arguments()) == 3 and isinstance(placement, Partial):
            operands[2] = moves.as_partial(operands[2], "sum", dim, call.grid)
    has_no_queries = op.name in ATTENTION and 0 in operands[0].shape

    def make(*values: Any) -> list[_C.TensorView]:
        if has_no_queries:
            return [_C.ops.full(literals(shape), literal(0), dtype) for shape, dtype, _ in described]
        return _C.ops.library(op.name, values, [(literals(shape), *rest) for shape, *rest in described])  # type: ignore[misc]

    whole = Node(Kind.EAGER, DataType.Bool, (), operands, make)
    return [
        nodes.cast(Node(Kind.EAGER, dtype, shape, [whole], lambda results, i=i: results[i]), wanted[i])
        for i, (shape, dtype, _) in enumerate(described)
    ]


_LOWERINGS: dict[str, Callable[[_Call], Node]] = {
    **dict.fromkeys(RANDOM, _random),
    **dict.fromkeys(GATHERS, _gather),
    "pin": lambda call: call.operands[0],
    "iota": _iota,
    "slice": _slice,
    "pad": _pad,
    "cat": _cat,
    "select": _select,
}


def lower_op(
    choice: Choice, operands: list[Node], given: Sequence[Layout], made: Sequence[Layout], grid: Grid
) -> list[Node]:
    """This rank's part of each result, from its parts of the operands. `given` and `made` are their layouts."""
    call, name = _Call(choice, operands, given, made, grid), choice.op.name
    return _library_call(call) if name in _library.FUNCTIONS else [_LOWERINGS.get(name, _unchanged)(call)]


@dataclass
class Local:
    inputs: list[Node]
    """The arguments, and then a seed and an offset."""
    outputs: list[Node]
    updates: list[tuple[Node, Node]]


class _Lowering:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        #: For each value, the layouts that it has been brought to. The first is its own.
        self.versions: dict[Value, dict[Layout, Node]] = {}
        self.asked: dict[Value, set[tuple[int, Placement]]] = defaultdict(set)

    def define(self, value: Value, layout: Layout, node: Node) -> None:
        self.versions[value] = {self.grid.without_idle(layout): node}

    def get(self, value: Value, layout: Layout) -> Node:
        if value.is_literal:
            return Node(Kind.SCALAR, value.dtype, (), [], lambda: literal(value.number, value.dtype), is_tensor=False)
        if value not in self.versions:
            self.define(value, layout, nodes.number(value.number, value.dtype))
        versions, layout = self.versions[value], self.grid.without_idle(layout)
        own = next(iter(versions))
        # Where it is gathered for one user, the others cut their shards from that.
        via = tuple(
            None if layout[dim] not in (held, None) and (dim, None) in self.asked[value] else held
            for dim, held in enumerate(own)
        )
        for source, target in ((own, via), (via, layout)):
            if target not in versions:
                versions[target] = moves.moved(versions[source], value.shape, value.dtype, source, target, self.grid)
        return versions[layout]


def next_offset(offset: Node, draw: int) -> Node:
    return nodes.like(offset, Kind.SCALAR, functools.partial(apply, "add"), nodes.number(draw))


def lower(graph: Graph, layouts: Sequence[Layout], sharded: Sharded, grid: Grid) -> Local:
    lowering = _Lowering(grid)
    inputs = []
    for position, (value, layout) in enumerate(zip(graph.inputs, layouts, strict=True)):
        inputs.append(
            Node(Kind.INPUT, value.dtype, grid.local_shape(value.shape, layout), [], position, value.is_tensor)
        )
        lowering.define(value, layout, nodes.cast(inputs[-1], _accumulated_in(value.dtype, grid.without_idle(layout))))
    seed, offset = (Node(Kind.INPUT, DataType.Int, (), [], len(inputs) + i, is_tensor=False) for i in range(2))

    asks = [list(zip(each.op.operands, each.layouts(False), strict=True)) for each in sharded.choices]
    returned = list(zip((each.value for each in graph.outputs), sharded.outputs, strict=True))
    written = [(value, layouts[position]) for value, position in graph.updates]
    for value, layout in itertools.chain(*asks, returned, written):
        lowering.asked[value].update(enumerate(layout))

    for choice, wanted in zip(sharded.choices, asks, strict=True):
        op, operands = choice.op, list(itertools.starmap(lowering.get, wanted))
        if op.name in RANDOM and op.attributes[0] >= 0:
            operands = [seed, next_offset(offset, op.attributes[0])]
        given, made = ([*map(grid.without_idle, choice.layouts(is_result))] for is_result in (False, True))
        for value, layout, node in zip(op.results, made, lower_op(choice, operands, given, made, grid), strict=True):
            lowering.define(value, layout, node)

    outputs: dict[Value, Node] = {}
    taken: set[Node] = set()
    for output, (value, layout) in zip(graph.outputs, returned, strict=True):
        if output.written_input is None and value not in outputs:
            node = lowering.get(value, layout)
            if not node.is_tensor:
                node = Node(Kind.CHEAP, node.dtype, (), [node], lambda x: _C.ops.full([], x, x.dtype()))
            # Distinct outputs share no memory, unless they view an input.
            memory = node.base if node.base.kind == Kind.COLLECTIVE else node
            if output.memory_order is not None or (memory in taken and node.base.kind != Kind.INPUT):
                node = nodes.copy(node, output.memory_order)
            elif node.base.kind == Kind.INPUT and graph.updates:
                node = nodes.like(node, Kind.VIEW, lambda x: x)  # for the stage that writes, which may have to copy it
            outputs[value] = node
            taken.add(memory)
    updates = [(nodes.cast(lowering.get(value, layouts[i]), value.dtype), inputs[i]) for value, i in graph.updates]
    kept = [outputs[each.value] for each in graph.outputs if each.written_input is None]
    return Local([*inputs, seed, offset], kept, updates)
