"""Runs a graph through generated kernels, and compares each element with the oracle's."""

import random
import re
from collections import Counter

import torch
from support import DEVICE, counting, plan_of, shrunken_target

from nvfuser import _C, DataType, FusionDefinition

from . import bounds
from .generator import generate
from .inputs import View

PLAN_KINDS = {
    "bundle": "independent tasks",
    "product": "features of depth",
    "product with a norm": "reduces the input for itself",
    "attention": "attention over",
    "attention on tensor cores": "at a time, on tensor cores",
    "pointwise": r"elements, in tiles",
    "one pass": r"in 1 pass",
    "several passes": r"in \d+ passes",
    "persistent": r"stay in registers",
    "staged": r"wait in shared memory",
    "streamed": r"are streamed",
    "read back": r"read back",
    "cluster": r"of a cluster",
    "grid": r"blocks of the grid",
    "peeled": r"are peeled",
    "general": r"is general",
    "table of pieces": r"from a table",
    "transposed": r"are transposed",
    "online": r"paired online",
    "partial sums": r"partial sums of the columns",
    "across rows": r"rows by \d+ threads? x \d+ steps? x (?!1 )\d+ lanes",
    "vectorised": r"x (?!1 )\d+ lanes",
    "unrolled": r"x (?!1 )\d+ steps",
}


class Mismatch(AssertionError):
    pass


def _compare(what, actual, expected, dtype):
    if (actual.dtype, actual.shape) != (dtype, expected.value.shape):
        raise Mismatch(f"{what} is {actual.dtype} {[*actual.shape]}, not {dtype} {[*expected.value.shape]}")
    actual = actual.cpu().double()
    wrong = bounds.distance(actual, expected.value) > expected.error
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            f"{what} is wrong in {int(wrong.sum())} of {wrong.numel()} elements: at {list(at)} it is "
            f"{actual[at].item()}, not {expected.value[at].item()} within {expected.error[at].item():.3g}"
        )


def _check_call(fd, call, inputs, outputs):
    given = [x.arguments[call] for x in inputs]
    views = {id(view.storage): view for view in given if isinstance(view, View)}
    storages = {key: view.storage.to(DEVICE, copy=True) for key, view in views.items()}
    arguments = [each.of(storages[id(each.storage)]) if isinstance(each, View) else each for each in given]
    results = fd.execute(arguments, device=DEVICE)

    returned = [x for x, target in outputs if target is None]
    written = {id(target): x for x, target in outputs if target is not None}
    for x, result in zip(returned, results, strict=True):
        _compare(f"{x} on call {call}", result, written.get(id(x), x).calls[call], x.dtype)
    # Whole storages, so that a write into a gap or into another input shows.
    expected = {key: bounds.exact(view.storage.to(torch.float64, copy=True)) for key, view in views.items()}
    for x, target in outputs:
        if target is not None:
            view = target.arguments[call]
            for whole, part in zip(expected[id(view.storage)], x.calls[call], strict=True):
                view.of(whole).copy_(part)
    for key, storage in storages.items():
        _compare(f"the storage of the input with {views[key]} after call {call}", storage, expected[key], storage.dtype)


def _defined(g, outputs):
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType, "shrunken_target": shrunken_target}
    exec(g.source(outputs), scope)
    return scope["fd"]


def _take_candidate(g, seed):
    """Have the planner take one of the choices that a tuner would try, in each kernel that has it."""
    given = [x.arguments[0] for x, _ in g.needed_for(g.outputs) if x.arguments]
    arguments = [each.of(each.storage) if isinstance(each, View) else each for each in given]
    fd = _defined(g, g.outputs)
    target = fd._options.target or _C.target_of(0 if DEVICE == "cuda" else -1)
    if names := [name for each in fd._executor.candidate_names(arguments, target) for name in each]:
        g.settings.append(f"constraints.candidate = {random.Random(seed).choice(names)!r}")


def _check(g, outputs):
    fd = _defined(g, outputs)
    inputs = [x for x, _ in g.needed_for(outputs) if x.arguments]
    reached = Counter(graphs=1, ops=len(g.needed_for(outputs)) - len(inputs), calls=g.calls)
    reached["in-place outputs"] = sum(target is not None for _, target in outputs)
    plans, replays = "", _C.replayed_lowerings()
    for call in range(g.calls):
        with counting() as counts:
            _check_call(fd, call, inputs, outputs)
        reached["launches"] += counts["kernel_launches"]
        reached["library calls"] += counts["library_calls"]
        reached["compiles"] += counts["emulator_compiles"] + counts["nvrtc_compiles"]
        plans += plan_of(fd)
    reached["replayed lowerings"] = _C.replayed_lowerings() - replays
    reached.update(f"plan: {kind}" for kind, pattern in PLAN_KINDS.items() if re.search(pattern, plans))
    return reached


def _report(g, outputs, error):
    lines = [f"{type(error).__name__}: {error}", g.source(outputs)]
    for call in range(g.calls):
        lines.append(f"# call {call}")
        lines += [f"#   {x}: {x.arguments[call]}" for x, _ in g.needed_for(outputs) if x.arguments]
    return "\n".join(lines)


def _reduced(g, error):
    """Report on the fewest outputs that still fail, or on one earlier value if that fails alone."""
    outputs = g.outputs
    for output in g.outputs:
        rest = [other for other in outputs if other is not output]
        if rest and (failure := _failure(g, rest)):
            outputs, error = rest, failure
    for x, _ in g.needed_for(outputs):
        if x.is_tensor and not x.arguments and (failure := _failure(g, [(x, None)])):
            return _report(g, [(x, None)], failure)
    return _report(g, outputs, error)


def _failure(g, outputs):
    try:
        _check(g, outputs)
    except Exception as error:
        return error
    return None


def check_graph(seed, op_count, *, shrink=False, starts_with_cat=False):
    """Return counts of what the graph reached. A refusal fails like a wrong result, since every graph is valid."""
    g = generate(seed, op_count, starts_with_cat=starts_with_cat)
    try:
        if seed % 3 == 2:
            _take_candidate(g, seed)
        return _check(g, g.outputs)
    except Exception as error:
        report = _reduced(g, error) if shrink else _report(g, g.outputs, error)
        replay = f"pytest tests/fuzz --fuzz-replay {seed}:{op_count} --fuzz-shrink"
        if starts_with_cat:
            replay = f"pytest tests/fuzz -k random_cats --fuzz-seed {seed // 10**7}"
        raise AssertionError(f"{report}\nReplay with: {replay}") from None
