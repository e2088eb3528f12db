"""A fusion for one signature of whole tensors: every size is a number, and no op is there only for its size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _C, _library
from .._C import DataType, TensorView
from .._reference.evaluator import scalar_tensor
from .._reference.ops import compute
from .._support.dtypes import TO_TORCH
from .._support.values import identity
from .layouts import Layout, Shape

REDUCTIONS = ("sum", "prod", "max", "min")
GATHERS = ("gather", "index_select", "take_along_axis")
RANDOM = ("random_uniform", "random_normal")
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


def _dropout_and_causality(expr: _C.Expr) -> list[_C.Val]:
    *given, present = _split_operands(expr)[0]
    return [each for each in _library.spread_arguments([*given, present.value()])[4:6] if each is not None]


def deciding_scalars(fusion: _C.Fusion) -> set[tuple[bool, int]]:
    """The scalars whose values a plan depends on."""
    deciding: set[tuple[bool, int]] = set()
    for expr in reversed(fusion.exprs()):
        read = expr.inputs() if identity(expr.output(0)) in deciding else _split_operands(expr)[1]
        read += _dropout_and_causality(expr) if expr.op_name() in ATTENTION else []
        deciding.update(identity(each) for each in read if not each.is_tensor())
    return deciding


def cpu_scalars(fusion: _C.Fusion) -> set[int]:
    return {i for i, val in enumerate(fusion.inputs()) if isinstance(val, TensorView) and val.is_cpu_scalar()}


def _computed(op: Op) -> Any:
    operands = [scalar_tensor(each.number, each.dtype, torch.device("cpu")) for each in op.operands]
    return compute(op.name, op.attributes, operands, TO_TORCH[op.results[0].dtype]).item()


def _before_rfactor(expr: _C.Expr) -> tuple[list[_C.Val], list[int]]:
    """A reduction's operand and axes. Each rank reduces its own part first anyway."""
    operand, axes = expr.input(0), expr.attributes()
    while isinstance(operand, TensorView) and operand.has_root() and (first := operand.definition()) is not None:
        axes = [axis for axis, each in enumerate(operand.get_root_domain()) if each.is_reduction()]
        operand = first.input(0)
    return [operand], axes


def _needed(ops: list[Op], roots: Sequence[Value]) -> list[Op]:
    wanted, kept = set(roots), []
    for op in reversed(ops):
        if wanted.intersection(op.results):
            kept.append(op)
            wanted.update(op.operands)
    return kept[::-1]


def bind(fusion: _C.Fusion, inputs: Sequence[Any], pins: Mapping[int, Layout]) -> Graph:
    """`inputs` stand for the whole tensors, so every rank refuses the same ones. `pins` are by tensor name."""
    shapes, deciding = _C.sizes_of_tensors(fusion, inputs), deciding_scalars(fusion)
    values: dict[tuple[bool, int], Value] = {}
    ops: list[Op] = []

    def value_of(val: _C.Val) -> Value:
        if identity(val) not in values:
            shape = tuple(shapes[val.name()]) if val.is_tensor() else ()
            values[identity(val)] = Value(val.dtype(), shape, val.is_tensor(), val.value(), not val.is_symbolic())
        return values[identity(val)]

    def pin(val: _C.Val) -> None:
        if val.is_tensor() and val.name() in pins:
            loose = values.pop(identity(val))
            ops.append(Op("pin", [loose], [value_of(val)], pinned=pins[val.name()]))

    declared = [value_of(val) for val in fusion.inputs()]
    for val, given in zip(fusion.inputs(), inputs, strict=True):
        if identity(val) in deciding:
            value_of(val).number = given
        pin(val)
    for expr in fusion.exprs():
        name, result, attributes = expr.op_name(), expr.output(0), expr.attributes()
        operands, sizes = _split_operands(expr)
        if isinstance(result, TensorView) and result.has_root():
            continue
        if name == "size":
            value_of(result).number = value_of(operands[0]).shape[attributes[0]]
            continue
        if name in REDUCTIONS:
            operands, attributes = _before_rfactor(expr)
        if any(isinstance(each, TensorView) and each.has_root() for each in operands):
            raise RuntimeError(f"{name}: on shards, only its own reduction can read the result of rfactor")
        numbers = [value_of(each).number for each in sizes]
        ops.append(Op(name, [*map(value_of, operands)], [*map(value_of, expr.outputs())], attributes, numbers))
        if identity(result) in deciding:
            value_of(result).number = _computed(ops[-1])
        for each in expr.outputs():
            pin(each)

    positions = {identity(val): position for position, val in enumerate(fusion.inputs())}
    updates = [(value_of(val), positions[identity(target)]) for val, target in fusion.updates()]
    written = {value: position for value, position in reversed(updates) if value.dtype == declared[position].dtype}
    outputs = [Output(value_of(val), written_input=written.get(value_of(val))) for val in fusion.outputs()]
    targets = {identity(target) for _, target in fusion.updates()}
    for output, val in zip(outputs, fusion.outputs(), strict=True):
        if identity(val) in targets:
            output.written_input = positions[identity(val)]
        if isinstance(val, TensorView) and val.has_allocation() and identity(val) not in positions:
            output.memory_order = val.memory_order()
    roots = [output.value for output in outputs] + [value for value, _ in updates]
    return Graph(declared, _needed(ops, roots), outputs, updates, cpu_scalars(fusion), fusion.random_draws())
