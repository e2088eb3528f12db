"""A fusion's ops on whole tensors, with the sizes that the core has bound. No op is there only for its size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from .. import _C, _library
from .._C import DataType, TensorView
from .._support.dtypes import TO_TORCH
from .._support.op_tables import INDEXED, REDUCTIONS, SCATTERS
from .._support.values import identity
from .layouts import Layout, Shape

GATHERS = INDEXED - SCATTERS
ATTENTION = ("sdpfa_fwd", "sdpfa_bwd")


@dataclass(eq=False)
class Value:
    dtype: DataType
    shape: Shape
    is_tensor: bool = True
    number: Any = None
    """A scalar's value, if the signature settles it."""
    is_literal: bool = False

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * TO_TORCH[self.dtype].itemsize


@dataclass(eq=False)
class Op:
    name: str
    operands: list[Value]
    results: list[Value]
    attributes: list[int] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    """The sizes or bounds that it was given."""
    pinned: Layout | None = None
    """Set for a "pin", which passes its operand on in the layout that the user asked for."""

    def arguments(self) -> list[Any]:
        """A library call's operands, with None for each that is left out."""
        return _library.spread_arguments([*self.operands[:-1], self.operands[-1].number])


@dataclass
class Output:
    value: Value
    memory_order: list[int] | None = None
    written_input: int | None = None
    """The input that it is also written to, and is returned as."""


@dataclass
class Graph:
    inputs: list[Value]
    ops: list[Op]
    outputs: list[Output]
    updates: list[tuple[Value, int]]
    cpu_scalars: set[int]
    draws: int


def _split_operands(expr: _C.Expr) -> tuple[list[_C.Val], list[_C.Val]]:
    operands = expr.inputs()
    count = len(operands) - expr._size_operand_count()
    return operands[:count], operands[count:]


def _attention_settings(fusion: _C.Fusion) -> list[_C.Val]:
    """The dropout and causality of each attention. They decide how it can be sharded, though no shape."""
    settings = []
    for expr in fusion.exprs():
        if expr.op_name() in ATTENTION:
            *given, present = _split_operands(expr)[0]
            settings += _library.spread_arguments([*given, present.value()])[4:6]
    return [each for each in settings if each is not None and not each.is_tensor()]


def deciding_inputs(fusion: _C.Fusion) -> set[int]:
    """The positions of the scalars whose values a plan depends on."""
    flags = _C.decides_shapes(fusion, _attention_settings(fusion))
    return {position for position, decides in enumerate(flags) if decides}


def cpu_scalars(fusion: _C.Fusion) -> set[int]:
    return {i for i, val in enumerate(fusion.inputs()) if isinstance(val, TensorView) and val.is_cpu_scalar()}


def _before_rfactor(expr: _C.Expr) -> tuple[list[_C.Val], list[int]]:
    """A reduction's operand and axes. Each rank reduces its own part first anyway."""
    operand, axes = expr.input(0), expr.attributes()
    while isinstance(operand, TensorView) and operand._is_factored() and (first := operand.definition()) is not None:
        # A reduced axis that rfactor left whole is no reduction in the root domain.
        kept = operand.get_logical_domain()[: cast(TensorView, expr.output(0)).ndim]
        axes = [axis for axis, each in enumerate(operand.get_root_domain()) if each not in kept]
        operand = first.input(0)
    return [operand], axes


def _needed(ops: list[Op], roots: Sequence[Value]) -> list[Op]:
    wanted, kept = set(roots), []
    for op in reversed(ops):
        if wanted.intersection(op.results):
            kept.append(op)
            wanted.update(op.operands)
    return kept[::-1]


def graph_for(fusion: _C.Fusion, inputs: Sequence[Any], pins: Mapping[int, Layout]) -> Graph:
    """`inputs` stand for the whole tensors, so every rank refuses the same ones. `pins` are by tensor name."""
    binding = _C.bind(fusion, inputs, _attention_settings(fusion))
    for tensor in fusion.all_tvs():
        is_tiled = (definition := tensor.definition()) is not None and definition.op_name() == "tile_scales"
        if is_tiled or tensor.dtype() == DataType.Float4_e2m1fn:
            raise RuntimeError(f"{tensor}: a fusion with Float4 or tiled scales cannot be cut into shards or chunks")
    shapes, known = binding.sizes, binding.numbers
    values: dict[tuple[bool, int], Value] = {}
    ops: list[Op] = []

    def value_of(val: _C.Val) -> Value:
        if identity(val) not in values:
            values[identity(val)] = (
                Value(val.dtype(), tuple(shapes[val.name()]))
                if val.is_tensor()
                else Value(val.dtype(), (), False, known.get(val.name(), val.value()), not val.is_symbolic())
            )
        return values[identity(val)]

    def pin(val: _C.Val) -> None:
        if val.is_tensor() and val.name() in pins:
            loose = values.pop(identity(val))
            ops.append(Op("pin", [loose], [value_of(val)], pinned=pins[val.name()]))

    declared = [value_of(val) for val in fusion.inputs()]
    for val in fusion.inputs():
        pin(val)
    for expr in fusion.exprs():
        name, result, attributes = expr.op_name(), expr.output(0), expr.attributes()
        operands, sizes = _split_operands(expr)
        if name == "size" or (isinstance(result, TensorView) and result._is_factored()):
            continue
        if name in REDUCTIONS:
            operands, attributes = _before_rfactor(expr)
        if any(isinstance(each, TensorView) and each._is_factored() for each in operands):
            raise RuntimeError(f"{name}: on shards, only its own reduction can read the result of rfactor")
        numbers = [value_of(each).number for each in sizes]
        ops.append(Op(name, [*map(value_of, operands)], [*map(value_of, expr.outputs())], attributes, numbers))
        for each in expr.outputs():
            pin(each)

    positions = {identity(val): position for position, val in enumerate(fusion.inputs())}
    updates = [(value_of(val), positions[identity(target)]) for val, target in fusion.updates()]
    outputs = [*map(Output, map(value_of, fusion.outputs()), binding.memory_orders, binding.written_inputs)]
    roots = [output.value for output in outputs] + [value for value, _ in updates]
    return Graph(declared, _needed(ops, roots), outputs, updates, cpu_scalars(fusion), fusion.random_draws())
