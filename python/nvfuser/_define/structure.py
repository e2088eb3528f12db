"""When two fusions are the same, and so may share kernels."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Mapping

from .. import _C
from .._support.meshes import DeviceMesh
from .._support.values import identity
from .record import declaration


def _derivation(axis: _C.Val, roots: list[int]) -> object:
    """The splits and merges that lead from the root axes with these names to this one."""
    step = axis.definition()
    if step is None or axis.name() in roots:
        return roots.index(axis.name())
    place = [each.name() for each in step.outputs()].index(axis.name())
    return step.op_name(), step.attributes(), place, [_derivation(each, roots) for each in step.inputs()]


def _sharding(meshes: Mapping[int, DeviceMesh], tensor: _C.TensorView) -> object:
    roots = [axis.name() for axis in tensor.get_logical_domain()]
    loops = [(axis.get_parallel_type().name, _derivation(axis, roots)) for axis in tensor.get_loop_domain()]
    return meshes.get(tensor.name()), loops


def digest(fusion: _C.Fusion, meshes: Mapping[int, DeviceMesh] | None) -> bytes:
    """A hash of all that a run depends on. Names, dead code and the way that the calls were spelled are left out.

    `meshes` has the mesh of each tensor by its name, and is None unless the fusion is sharded or on streams.
    """
    numbers: dict[tuple[bool, int], int] = {}

    def named(value: _C.Val) -> object:
        constant = value.value()
        if constant is None:
            return numbers.setdefault(identity(value), len(numbers))
        # Constants are compared by their bits, since NaNs of either sign print alike.
        bits = constant if isinstance(constant, int) else struct.pack("dd", constant.real, constant.imag)
        return value.dtype().value, bits

    def defined(value: _C.Val) -> object:
        if isinstance(value, _C.TensorView) and value._is_factored():  # the partial result of an rfactor
            roots = [axis.name() for axis in value.get_root_domain()]
            return named(value), [_derivation(axis, roots) for axis in value.get_logical_domain()]
        if isinstance(value, _C.TensorView) and (value.has_allocation() or value.definition() is None):
            return named(value), declaration(value)
        return named(value), value.dtype().value

    parts = [
        [defined(value) for value in fusion.inputs()],
        [
            (expr.op_name(), expr.attributes(), [*map(named, expr.inputs())], [*map(defined, expr.outputs())])
            for expr in fusion.exprs()
        ],
        [named(value) for value in fusion.outputs()],
        [(named(value), named(target)) for value, target in fusion.updates()],
        fusion.random_draws(),
    ]
    if meshes is not None:
        parts.append([(named(tensor), _sharding(meshes, tensor)) for tensor in fusion.all_tvs()])
    return hashlib.sha256(repr(parts).encode()).digest()
