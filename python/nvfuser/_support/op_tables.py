"""The core's tables of ops, which are in `csrc/ops`, and the sets of ops that their traits give."""

from __future__ import annotations

from .._C import ops

ELEMENTWISE = ops.elementwise_ops(False)
#: These include the ops that only builders and passes introduce.
ALL_ELEMENTWISE = ops.elementwise_ops(True)
#: Those that only builders introduce have no scan.
REDUCTIONS = ops.reduction_ops()
SCANS = {row.scan_name: row for row in REDUCTIONS.values() if row.scan_name}

# csrc/ops/traits.h says what each means.
MOVING = frozenset(ops.names_with(ops.Trait.Moves))
VIEWS = frozenset(ops.names_with(ops.Trait.View))
INDEXED = frozenset(ops.names_with(ops.Trait.Indexed))
ADDING_SCATTERS = INDEXED - MOVING
SCATTERS = ADDING_SCATTERS | {"scatter"}
PICKING = frozenset(ops.names_with(ops.Trait.Picks))
EXACT = MOVING | PICKING | frozenset(ops.names_with(ops.Trait.Exact))
PASSING_ERROR = MOVING | PICKING | frozenset(ops.names_with(ops.Trait.PassesError))
MAKING_ERROR_RELATIVE = frozenset(ops.names_with(ops.Trait.RelativeError))
ACCUMULATING = frozenset(ops.names_with(ops.Trait.Accumulates))
SUMMING = frozenset(ops.names_with(ops.Trait.Sums))
RANDOM = frozenset(ops.names_with(ops.Trait.Random))
