"""Which axis of each tensor is cut into chunks: those that the user bound, and those that follow."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import cast

from .._C import IterDomain, ParallelType, TensorView, Val
from .._distributed.graph import Graph, Op, Value
from .._distributed.layouts import Shard
from .._distributed.rules import Rule, rule_for

#: Whether it is a result, and its position.
Port = tuple[bool, int]


@dataclass(frozen=True)
class Cut(Shard):
    """Without a count, each position along the axis is a chunk."""

    count: int = 0


def _with_same_chunks(axis: Val, count: int, logical: list[int]) -> Val:
    """Go back along the outer axes of the even splits and merges that `transform_like` brings from a reshape."""
    while axis.name() not in logical and (step := axis.definition()) is not None and step.op_name() != "swizzle":
        whole = step.input(0) if step.op_name() == "split" else axis
        outer, inner, size = (cast(IterDomain, each).extent().value() for each in (step.outer(), step.inner(), whole))
        is_even = isinstance(outer, int) and isinstance(inner, int) and outer * inner == size and outer % count == 0
        if not is_even or axis is step.inner():
            break
        axis = step.input(0)
    return axis


def bound_cut(tensor: TensorView) -> Cut | None:
    """A reduced axis has no chunks in the tensor, so it cuts nothing."""
    loops = [each for each in tensor.get_loop_domain() if each.get_parallel_type() == ParallelType.stream]
    if len(loops) > 1:
        raise RuntimeError(f"{tensor}: two of its loops are bound to stream")
    if not loops or loops[0].is_reduction():
        return None
    (loop,), names = loops, [axis.name() for axis in tensor.dims()]
    if loop.name() in names:
        return Cut(names.index(loop.name()))
    split = loop.definition()
    if split is not None and split.op_name() == "split" and split.outer().name() == loop.name():
        count, sizes_inner = split.attributes()
        if not sizes_inner and (axis := _with_same_chunks(split.input(0), count, names)).name() in names:
            return Cut(names.index(axis.name()), count=count)
    raise RuntimeError(
        f"{tensor}: a loop on stream must be a logical axis, or the outer part of its split as outer_split makes it"
    )


def take_pins(graph: Graph) -> dict[Value, Cut]:
    """Remove the ops that carry the user's cuts, and return those."""
    pins = {op.results[0]: op for op in graph.ops if op.pinned is not None}

    def unpinned(value: Value) -> Value:
        return pins[value].operands[0] if value in pins else value

    graph.ops = [replace(op, operands=[*map(unpinned, op.operands)]) for op in graph.ops if op.pinned is None]
    graph.outputs = [replace(output, value=unpinned(output.value)) for output in graph.outputs]
    graph.updates = [(unpinned(value), position) for value, position in graph.updates]
    cuts = {}
    for value, op in pins.items():
        (cut,) = op.pinned or ()
        assert isinstance(cut, Cut)
        if 0 not in value.shape:
            cuts[op.operands[0]] = replace(cut, count=cut.count or value.shape[cut.axis])
    return cuts


def _value_at(op: Op, port: Port) -> Value:
    return (op.results if port[0] else op.operands)[port[1]]


def along_with(op: Op, rule: Rule, port: Port, cut: Cut) -> dict[Port, Cut]:
    """The cuts of all the op's values whose chunks go with these. It is empty if the op needs the whole axis."""
    label = rule.labels[port][cut.axis] if port in rule.labels else None
    if label is None or label in rule.shifted:
        return {}
    cuts = {
        each: replace(cut, axis=list(labels).index(label)) for each, labels in rule.labels.items() if label in labels
    }
    shapes = [(_value_at(op, each).shape, own.axis) for each, own in cuts.items()]
    sizes = {shape[axis] for shape, axis in shapes}
    # Axes of different sizes, as on the two sides of a reshape, have the same chunks only if those are even.
    if any(0 in shape for shape, _ in shapes) or (len(sizes) > 1 and any(size % cut.count for size in sizes)):
        return {}
    return cuts


def spread(graph: Graph, bound: dict[Value, Cut]) -> dict[Value, Cut]:
    """Forward to each result that has the axis, and then backward to operands. A value keeps its first cut."""
    cuts = dict(bound)

    def pass_on(op: Op, sources: list[Port], to_results: bool) -> None:
        for source in sources:
            if (cut := cuts.get(_value_at(op, source))) is None:
                continue
            for port, other in along_with(op, rule_for(op), source, cut).items():
                if port[0] == to_results:
                    cuts.setdefault(_value_at(op, port), other)

    for op in graph.ops:
        positions = list(range(len(op.operands)))
        if op.name in ("matmul", "linear"):  # the weight comes first
            positions[:2] = 1, 0
        pass_on(op, [(False, position) for position in positions], to_results=True)
    for op in reversed(graph.ops):
        pass_on(op, [(True, position) for position in range(len(op.results))], to_results=False)
    return cuts
