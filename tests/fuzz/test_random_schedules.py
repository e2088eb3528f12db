"""A random schedule gives the results of plain torch, or is refused for a reason that it states."""

import re
from collections import Counter
from random import Random

import pytest
from support import assert_equal, counting

from nvfuser_direct import FusionDefinition

from .exact_graphs import ExactGraph
from .schedules import Refusal, Scheduler, refusing

AXIS = r"T\d+_\w+\[.*\]: axis \d+ "
REASONS = {
    "other threads": AXIS + "is bound to .* from other threads",
    "other blocks": AXIS + "is bound to .* from other blocks|no axis is bound to .* from another block",
    "other iterations": AXIS + "shares its loop with",
    "two bindings": AXIS + r"is (not the only one bound|\w+, but a tensor that is inlined)",
    "threads": r"needs \d+ threads in a block.*" + AXIS,
    "registers": AXIS + ".*each thread (would )?hold over",
    "shared memory": AXIS + "makes it outgrow",
    "vector": AXIS + "is vectorized",
    "unrolling": AXIS + r"is \w+, so its extent may be at most",
    "inlining": AXIS + "cannot be inlined",
    "swizzle": "XOR swizzle needs",
    "allocation": AXIS + "of its allocation domain",
}
FEATURES = {"barrier": "block_sync", "shared memory": "shared_memory<", "vector": "_vector<", "shuffle": "warp_reduce<"}


def check_schedule(seed):
    """Return what became of it."""
    random = Random(seed)
    with FusionDefinition() as fd:
        graph = ExactGraph(fd, random)
        Scheduler(fd.fusion, random).run()
    try:
        with counting() as counts:
            outputs = refusing(fd.manual_execute, graph.inputs)
    except Refusal as refusal:
        reasons = [f"refused for {name}" for name, words in REASONS.items() if re.search(words, str(refusal))]
        if not reasons:
            raise AssertionError(f"no stated reason: {refusal}") from None
        return reasons[:1]
    finally:
        print(seed, fd.fusion.print_transforms())
    source = fd.ke._runner.get_cuda_kernel(graph.inputs)
    print(source)
    assert_equal(outputs, graph.expected)
    for tensor, expected in graph.updated:
        assert_equal(tensor, expected)
    features = [name for name, text in FEATURES.items() if text in source]
    return ["accepted", *(f"with {name}" for name in features + ["several kernels"] * (counts["kernel_launches"] > 1))]


def test_random_schedules(seeds, request, capsys):
    outcomes, failures = Counter(), []
    for seed in seeds:
        try:
            outcomes.update(check_schedule(seed))
        except (AssertionError, RuntimeError) as failure:
            failures.append(f"--fuzz-replay-schedule {seed}: {failure}\n{capsys.readouterr().out}")
        capsys.readouterr()
    request.node.user_properties.append(("schedules", dict(outcomes)))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    # One batch in many may fall short by chance, so a longer run's share is read from its summary.
    assert seeds != range(100) or outcomes["accepted"] >= 50, outcomes
