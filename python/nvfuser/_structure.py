"""When two fusions are the same, and so may share kernels."""

from __future__ import annotations

import hashlib
import struct
from typing import TYPE_CHECKING

from . import _C
from ._record import declaration, identity

if TYPE_CHECKING:
    from ._fusion import Fusion


def _derivation(axis: _C.Val, roots: list[int]) -> object:
    """The splits and merges that lead from the root axes with these names to this one."""
    step = axis.definition()
    if step is None or axis.name() in roots:
        return roots.index(axis.name())
    place = [each.name() for each in step.outputs()].index(axis.name())
    return step.op_name(), step.attributes(), place, [_derivation(each, roots) for each in step.inputs()]


def _sharding(fusion: Fusion, tensor: _C.TensorView) -> object:
    roots = [axis.name() for axis in tensor.get_logical_domain()]
    loops = [(axis.get_parallel_type().name, _derivation(axis, roots)) for axis in tensor.get_loop_domain()]
    return fusion._meshes.get(tensor.name()), loops


def digest(fusion: Fusion) -> bytes:
    """A hash of all that a run depends on. Names, dead code and the way that the calls were spelled are left out."""
    numbers: dict[tuple[bool, int], int] = {}

    def named(value: _C.Val) -> object:
        constant = value.value()
        if constant is None:
            return numbers.setdefault(identity(value), len(numbers))
        # By bits, since NaNs of either sign print alike.
        bits = constant if isinstance(constant, int) else struct.pack("dd", constant.real, constant.imag)
        return value.dtype().value, bits

    def defined(value: _C.Val) -> object:
        if isinstance(value, _C.TensorView) and value.has_root():  # the partial result of an rfactor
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
    if fusion._has_mesh():
        parts.append([(named(tensor), _sharding(fusion, tensor)) for tensor in fusion.all_tvs()])
    return hashlib.sha256(repr(parts).encode()).digest()
