"""Cuts a definition where the planner does, into one definition for each step.

The core groups the fusion's values. A definition is made of recorded calls, so cuts fall only at their results: a
step that stores only values from inside one call, such as the mean inside `var`, joins the step that finishes the call.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from .. import _C
from .._support.values import identity
from .fusion import Fusion, declares_input
from .record import Call, Named, Ref


def input_refs(fusion: Fusion) -> list[Ref]:
    refs: list[Ref] = []
    for call in filter(declares_input, fusion._record()):
        is_vector = isinstance(call.result, Ref) and call.result.kind == "V"
        refs += [call.result] * call.args[0] if is_vector else call.results()
    return refs


def _needed(calls: list[Call], wanted: set[Ref], available: set[Ref]) -> tuple[list[Call], list[Ref]]:
    """The calls that make the wanted values, and the available values at which that search stops."""
    wanted = set(wanted)
    kept = []
    for call in reversed(calls):
        if any(ref in wanted and ref not in available for ref in call.results()):
            kept.append(call)
            wanted.update(call.operands())
    return kept[::-1], sorted(wanted & available, key=lambda ref: ref.index)


def _held_back(fusion: Fusion) -> set[Ref]:
    """The inputs that ops such as `batch_norm` update, and all that follows from them.

    Such a call writes whenever it is made, so only the last segment makes it.
    """
    held = {fusion._refs[identity(target)] for value, target in fusion.updates() if identity(value) not in fusion._refs}
    for call in fusion._record():
        if not held.isdisjoint(call.operands()):
            held.update(call.results())
    return held


def _may_view_written_input(fusion: Fusion, value: _C.Val) -> bool:
    while (expr := value.definition()) is not None:
        operands = [each for each in expr.inputs() if each.is_tensor()]
        if len(operands) != 1:
            return False
        value = operands[0]
    return any(identity(value) == identity(target) for _, target in fusion.updates())


def segments(fusion: Fusion, options: _C.Options, inputs: Sequence[Any]) -> list[tuple[Fusion, dict[int, int]]]:
    """Each segment, with the index in `fusion` of each of its inputs and outputs."""
    record, held = fusion._record(), _held_back(fusion)
    named = ((fusion._refs.get(identity(value)), value) for value in fusion.vals() if value.is_tensor())
    # A later segment would not know along which axis Float4 is packed.
    tensors = {ref: value for ref, value in named if ref is not None and value.dtype() != _C.DataType.Float4_e2m1fn}
    groups = _C.segment(fusion, inputs, options, {value.name() for value in tensors.values()})
    cuts = {identity(value): ref for ref, value in tensors.items() if ref not in held}
    stored = ([cuts[each] for each in map(identity, group) if each in cuts] for group in groups[:-1])
    passed_on = [refs for refs in stored if refs]
    if not passed_on:
        return []
    sizes = _C.bind(fusion, inputs).sizes
    available: set[Ref] = set()

    def start(wanted: set[Ref]) -> tuple[Fusion, dict[Ref, Named], dict[int, int]]:
        """A segment that computes these values, what it calls each value, and its inputs' original indices."""
        calls, taken = _needed(record, wanted, available)
        segment = Fusion()
        known = {}
        for ref in taken:
            shape = [1 if size == 1 else -1 for size in sizes[tensors[ref].name()]]
            known[ref] = segment._define_tensor(shape, dtype=tensors[ref].dtype())
        segment._replay(calls, known)
        declared = [ref for call in calls if declares_input(call) for ref in call.results()]
        return segment, known, {known[ref]._ref.index: ref.index for ref in taken + declared}

    made = []
    for refs in passed_on:
        segment, known, originals = start(set(refs))
        for ref in refs:
            is_copied = _may_view_written_input(fusion, tensors[ref])
            output = segment._apply("set", [known[ref]], {}) if is_copied else known[ref]
            segment._add_output(output)
            originals[output._ref.index] = ref.index
        made.append((segment, originals))
        available.update(refs)

    # The last segment writes inputs in place, and returns what no other has.
    outputs = [call for call in record if call.name == "add_output" and (call.kwargs or call.args[0] not in available)]
    returned = {ref for call in outputs for ref in call.operands()}
    segment, known, originals = start(returned | held)
    segment._replay(outputs, known)
    return [*made, (segment, originals | {known[ref]._ref.index: ref.index for ref in returned})]
