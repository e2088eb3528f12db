"""Cuts a definition where the planner does, into one definition for each step.

Cuts fall between recorded calls. A step that stores only values from inside one call, such as the mean inside
`var`, joins the step that finishes the call.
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


def _needed(calls: list[Call], roots: list[Call], available: set[Ref]) -> tuple[list[Call], list[Ref]]:
    """The calls that `roots` depend on, and the available values at which that search stops."""
    wanted = {ref for root in roots for ref in root.operands()}
    kept = []
    for call in reversed(calls):
        if any(ref in wanted and ref not in available for ref in call.results()):
            kept.append(call)
            wanted.update(call.operands())
    return kept[::-1], sorted(wanted & available, key=lambda ref: ref.index)


def _roots_of_steps(fusion: Fusion, stored: list[list[Ref]]) -> list[list[Call]]:
    """Each step's `add_output` calls. The last step writes inputs in place, and returns what no kernel stores."""
    steps = [[Call("add_output", [ref]) for ref in refs] for refs in stored]
    outputs = [call for call in fusion._record() if call.name == "add_output"]
    covered = {ref for refs in stored for ref in refs}
    steps[-1] += [call for call in outputs if call.kwargs or call.args[0] not in covered]
    return [roots for roots in steps if roots]


def segments(fusion: Fusion, options: _C.Options, inputs: Sequence[Any]) -> list[tuple[Fusion, dict[int, int]]]:
    """Each segment, with the index in `fusion` of each of its inputs and outputs."""
    partition = _C.Executor(fusion, options).partition(inputs)
    if len(partition) < 2:
        return []
    tensors = {
        ref: value for value in fusion.vals() if value.is_tensor() and (ref := fusion._refs.get(identity(value)))
    }
    by_name = {value.name(): ref for ref, value in tensors.items() if value.definition() is not None}
    stored = [[by_name.pop(name) for name in names if name in by_name] for names in partition]
    cuts = [ref for refs in stored for ref in refs]
    sizes_by_name = _C.sizes_of_tensors(fusion, inputs)
    sizes = {ref: sizes_by_name[tensors[ref].name()] for ref in cuts}

    made = []
    available: set[Ref] = set()
    for roots in _roots_of_steps(fusion, stored):
        calls, taken = _needed(fusion._record(), roots, available)
        segment = Fusion()
        known: dict[Ref, Named] = {}
        for ref in taken:
            known[ref] = segment._define_tensor(
                [1 if size == 1 else -1 for size in sizes[ref]], dtype=tensors[ref].dtype()
            )
        originals = {named._ref.index: ref.index for ref, named in known.items()}
        segment._replay([*calls, *roots], known)
        declared = [ref for call in calls if declares_input(call) for ref in call.results()]
        returned = [ref for root in roots for ref in root.operands()]
        made.append((segment, originals | {known[ref]._ref.index: ref.index for ref in declared + returned}))
        available.update(ref for ref in returned if ref in sizes)
    return made
