"""Turns each stage into the fusions and products that its trips run."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from .. import _C
from .._C import DataType
from .._define.fusion import Fusion, FusionGuard
from .._distributed import lowering, nodes
from .._distributed.graph import Graph, Op, Value
from .._distributed.layouts import Grid, Shape
from .._distributed.nodes import Kind, Node
from .._distributed.stages import declared, reached
from .._distributed.strategies import Choice
from .._runtime.executor_cache import LocalExecutorCache
from .._support.op_tables import RANDOM
from .cuts import Cut, Port
from .stages import Stage, views_of_inputs

_PRODUCTS = ("matmul", "linear")
_Divided: TypeAlias = tuple[Op, dict[Port, Cut]]


class Use(NamedTuple):
    """A value, or with a cut the current trip's chunk of it."""

    value: Value
    cut: Cut | None = None


@dataclass
class Fused:
    runner: LocalExecutorCache
    #: A number stands for itself. The chunks that it writes are among these.
    arguments: list[Use | Any]
    results: list[Value]


@dataclass
class Product:
    name: str
    operands: list[Use]
    result: Use
    shape: Shape


Part: TypeAlias = Fused | Product


@dataclass
class Step:
    """A stage, ready to run. Outside a loop it has one trip."""

    count: int
    trips: list[list[Part]]
    #: The loop's results that outlast it, each with its order in memory. They are allocated whole, ahead of it.
    allocated: Mapping[Value, Sequence[int]] = field(default_factory=dict)
    freed: list[Value] = field(default_factory=list)


def _uses(op: Op, division: dict[Port, Cut], of_results: bool) -> list[Use]:
    values = op.results if of_results else op.operands
    return [Use(value, division.get((of_results, position))) for position, value in enumerate(values)]


class _Builder:
    """One fusion, for one trip."""

    def __init__(self, plan: Planner, grid: Grid) -> None:
        self.plan, self.grid = plan, grid
        self.nodes: dict[Use, Node] = {}

    def given(self, use: Use) -> Node:
        shape = self.grid.local_shape(use.value.shape, (use.cut,))
        return Node(Kind.INPUT, use.value.dtype, shape, [], use, use.value.is_tensor)

    def node(self, use: Use) -> Node:
        value = use.value
        if use in self.nodes:
            return self.nodes[use]
        if value.is_literal:
            return Node(Kind.SCALAR, value.dtype, (), [], lambda: nodes.literal(value.number, value.dtype), False)
        if value in self.plan.scalar_ops:  # each fusion works out its own scalars
            self.add(self.plan.scalar_ops[value], {})
        elif value.is_tensor or value in self.plan.arguments:
            self.nodes[use] = self.given(use)
        else:
            self.nodes[use] = nodes.number(value.number, value.dtype)
        return self.nodes[use]

    def add(self, op: Op, division: dict[Port, Cut]) -> None:
        taken, made = _uses(op, division, False), _uses(op, division, True)
        operands = [*map(self.node, taken)]
        if op.name in RANDOM and op.attributes[0] >= 0:
            seed, offset = (self.node(Use(each)) for each in self.plan.arguments[-2:])
            operands = [seed, lowering.next_offset(offset, op.attributes[0])]
        layouts = [(use.cut,) for use in taken], [(use.cut,) for use in made]
        self.nodes.update(zip(made, lowering.lower_op(Choice(op, 1), operands, *layouts, self.grid), strict=True))

    def finish(self, returned: dict[Value, Node], written: Sequence[tuple[Node, Node]], first: Sequence[Node]) -> Fused:
        """`written` pairs values with their targets. The arguments start with `first`."""
        ordered = reached([*returned.values(), *itertools.chain(*written)])
        taken = list(dict.fromkeys([*first, *(node for node in ordered if node.kind in (Kind.INPUT, Kind.NUMBER))]))
        fusion = Fusion()
        with FusionGuard(fusion):
            values = {
                node: declared(fusion, node, node.kind == Kind.INPUT and node.detail.value in self.plan.cpu_scalars)
                for node in taken
            }
            for node in ordered:
                if node not in values:
                    values[node] = node.detail(*(values[each] for each in node.operands))
            for node in returned.values():
                _C.Fusion.add_output(fusion, values[node])
            for value, target in written:
                fusion.add_update(_C.ops.elementwise("set", [values[value]]), values[target])
        runner = LocalExecutorCache(fusion, _settings=self.plan.options)
        return Fused(runner, [node.detail for node in taken], list(returned))


class Planner:
    def __init__(self, graph: Graph, stages: list[Stage], options: _C.Options) -> None:
        self.graph, self.stages, self.options = graph, stages, options
        #: The inputs, and then a seed and an offset.
        self.arguments = [*graph.inputs, Value(DataType.Int, (), False), Value(DataType.Int, (), False)]
        self.cpu_scalars = {graph.inputs[position] for position in graph.cpu_scalars}
        self.scalar_ops = {op.results[0]: op for op in graph.ops if not op.results[0].is_tensor}
        self.orders = {each.value: each.memory_order for each in graph.outputs if each.written_input is None}
        self.views = views_of_inputs(graph)
        #: For each value, the last stage that needs it; for an output, one beyond those.
        self.last_use = {each: i for i, stage in enumerate(stages) for op, _ in stage.ops for each in op.operands}
        self.last_use |= {value: len(stages) - 1 for value, _ in graph.updates}
        self.last_use |= dict.fromkeys(self.orders, len(stages))

    def steps(self) -> list[Step]:
        steps = [self._loop(i) if stage.count else self._whole(i) for i, stage in enumerate(self.stages)]
        for value, position in self.last_use.items():
            if position < len(steps) and value.is_tensor and value not in self.graph.inputs:
                steps[position].freed.append(value)
        return steps

    def _outlasting(self, position: int) -> list[Value]:
        results = (each for op, _ in self.stages[position].ops for each in op.results)
        return [each for each in results if self.last_use.get(each, -1) > position]

    def _whole(self, position: int) -> Step:
        builder = _Builder(self, Grid((1,), (0,)))
        for op, division in self.stages[position].ops:
            builder.add(op, division)
        returned: dict[Value, Node] = {}
        for value in self._outlasting(position):
            node = builder.node(Use(value))
            # Distinct outputs share no memory, unless they view an input.
            is_shared = node.base.kind == Kind.INPUT or node in returned.values()
            if self.orders.get(value) is not None or (value in self.orders and is_shared and value not in self.views):
                node = nodes.copy(node, self.orders[value])
            returned[value] = node
        is_last = position == len(self.stages) - 1
        updates = self.graph.updates if is_last else []
        for value in self.orders if is_last else ():
            if not value.is_tensor:
                scalar = builder.node(Use(value))
                returned[value] = Node(Kind.CHEAP, value.dtype, (), [scalar], lambda x: _C.ops.full([], x, x.dtype()))
            elif updates and value in self.views:  # the fusion that writes an input copies what views it
                returned.setdefault(value, builder.node(Use(value)))
        # With every input, and in order, so that it sees all overlaps and its errors have the caller's numbers.
        inputs = [builder.node(Use(each)) for each in self.graph.inputs] if updates else []
        written = [(builder.node(Use(value)), inputs[target]) for value, target in updates]
        return Step(0, [[builder.finish(returned, written, inputs)] if returned or written else []])

    def _loop(self, position: int) -> Step:
        stage = self.stages[position]
        allocated = {each: self.orders.get(each) or range(len(each.shape)) for each in self._outlasting(position)}
        groups = _between_products(stage.ops)
        has_positions = any(op.name in RANDOM or op.name == "iota" for op, _ in stage.ops)
        made = [use for op, division in stage.ops for use in _uses(op, division, True)]
        alike: dict[object, list[Part]] = {}
        trips = []
        for trip in range(stage.trips):
            grid = Grid((stage.count,), (trip,))
            key = trip if has_positions else tuple(grid.local_shape(use.value.shape, (use.cut,)) for use in made)
            if key not in alike:
                alike[key] = [self._part(group, groups[i + 1 :], allocated, grid) for i, group in enumerate(groups)]
            trips.append(alike[key])
        return Step(stage.count, trips, allocated)

    def _part(self, ops: list[_Divided], later: list[list[_Divided]], whole: Collection[Value], grid: Grid) -> Part:
        made = [use for op, division in ops for use in _uses(op, division, True)]
        if ops[0][0].name in _PRODUCTS:
            operands = [use for use in _uses(*ops[0], False) if use.value.is_tensor]
            return Product(ops[0][0].name, operands, made[0], grid.local_shape(made[0].value.shape, (made[0].cut,)))
        builder = _Builder(self, grid)
        for op, division in ops:
            builder.add(op, division)
        wanted = {each for op, _ in itertools.chain(*later) for each in op.operands}.difference(whole)
        returned = {use.value: builder.node(use) for use in made if use.value in wanted}
        return builder.finish(
            returned, [(builder.node(use), builder.given(use)) for use in made if use.value in whole], []
        )


def _between_products(ops: list[_Divided]) -> list[list[_Divided]]:
    """Each product alone, and together the other ops that wait for as many products."""
    depths: dict[Value, int] = {}
    groups: dict[tuple[int, int], list[_Divided]] = defaultdict(list)
    for number, (op, division) in enumerate(ops):
        depth, is_product = max((depths.get(each, 0) for each in op.operands), default=0), op.name in _PRODUCTS
        groups[depth, number if is_product else -1].append((op, division))
        depths |= dict.fromkeys(op.results, depth + is_product)
    return [groups[key] for key in sorted(groups)]
