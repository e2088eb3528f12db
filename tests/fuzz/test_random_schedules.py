"""A random schedule gives the results of plain torch, or is refused for a reason that it states."""

import re
from collections import Counter
from random import Random

import pytest
from support import assert_equal, counting, needs_tma

from nvfuser_direct import FusionDefinition

from .exact_graphs import ExactGraph, ReshapedGraph
from .schedules import Refusal, Scheduler, refusing
from .tile_schedules import TiledGraph, TileScheduler

TENSOR = r"T\d+_\w+\[.*\]: "
AXIS = TENSOR + r"axis \d+ "
REASONS = {
    "other threads": AXIS + "is bound to .* from other threads",
    "other blocks": AXIS + "is bound to .* from other blocks|no axis is bound to .* from another block",
    "other iterations": AXIS + "shares its loop with",
    "two bindings": AXIS + r"is (not the only one bound|\w+, but a tensor that is inlined)",
    "threads": r"needs \d+ threads in a block.*" + AXIS,
    "registers": AXIS + ".*each thread (would )?hold over",
    "shared memory": AXIS + "makes it outgrow|" + TENSOR + "(its TMA tile outgrows|with it, the tiles and circular)",
    "partial results": r"axis \d+: with the partial results that threads exchange",
    "vector": AXIS + "is vectorized",
    "unrolling": AXIS + r"is \w+, so its extent may be at most",
    "inlining": AXIS + "cannot be inlined",
    "swizzle": "XOR swizzle needs",
    "allocation": AXIS + "of its allocation domain",
    "a tile's layout": TENSOR + "(its layout in shared memory|in shared memory each TMA tile)",
    "a tensor map's limits": TENSOR + ".*its tensor map has sizes",
    "no tensor map": TENSOR + "(its TMA (box|tile) (is cut|comes)|a split that makes two|a TMA copy can swizzle|the "
    "innermost dimension of a TMA|the element stride of a TMA store)",
    "a copy's sides": TENSOR
    + "(TMA (copies|cannot)|.*in place of its TMA store|load_matrix copies|axis . is bound to tma, but)",
    "a ring": TENSOR + ".*circular buffer",
    "loaders": TENSOR + ".*(warp specialisation adds|the warps that load it|num_registers)",
}
FEATURES = {
    "barrier": r"(block|role)_sync",
    "shared memory": "shared_memory<",
    "vector": "_vector<",
    "shuffle": "warp_reduce<",
    "TMA load": "copy_box<",
    "TMA store": "->store_box",
    "swizzled tile": r"(?s)TensorMap map.* \^ \(",
    "ring": r"slot\d+ = ",
    "loads ahead": "ahead_",
    "specialised warps": r"if \(thread < \d*(129|257|385|513)\)",
    "shared registers": r"set_registers<\d",
}


def check_schedule(seed, graph_type=ExactGraph, scheduler_type=Scheduler):
    """Return what became of it."""
    random = Random(seed)
    with FusionDefinition() as fd:
        graph = graph_type(fd, random)
        scheduler_type(fd.fusion, random).run()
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
    if scheduler_type is TileScheduler and seed % 10 == 0:  # on a GPU, it has been compiled already
        assert all(kernel.cubin for kernel in fd.compile_for(graph.inputs, target="sm_90").kernels)
    features = [name for name, text in FEATURES.items() if re.search(text, source)]
    return ["accepted", *(f"with {name}" for name in features + ["several kernels"] * (counts["kernel_launches"] > 1))]


def check_each(seeds, flag, request, capsys, *types):
    outcomes, failures = Counter(), []
    for seed in seeds:
        try:
            outcomes.update(check_schedule(seed, *types))
        except (AssertionError, RuntimeError) as failure:
            failures.append(f"{flag} {seed}: {failure}\n{capsys.readouterr().out}")
        capsys.readouterr()
    request.node.user_properties.append(("schedules", dict(outcomes)))
    if failures:
        pytest.fail("\n\n".join(failures), pytrace=False)
    return outcomes


def test_random_schedules(seeds, request, capsys):
    outcomes = check_each(seeds, "--fuzz-replay-schedule", request, capsys)
    # One batch in many may fall short by chance, so a longer run's share is read from its summary.
    assert seeds != range(100) or outcomes["accepted"] >= 50, outcomes


def test_random_schedules_of_reshapes(reshape_seeds, request, capsys):
    outcomes = check_each(reshape_seeds, "--fuzz-replay-reshapes", request, capsys, ReshapedGraph)
    assert reshape_seeds != range(30) or outcomes["accepted"] >= 15, outcomes


@needs_tma
def test_random_tile_schedules(tile_seeds, request, capsys):
    outcomes = check_each(tile_seeds, "--fuzz-replay-tiles", request, capsys, TiledGraph, TileScheduler)
    wanted = ["TMA load", "TMA store", "swizzled tile", "loads ahead", "specialised warps"]
    assert tile_seeds != range(50) or all(outcomes[f"with {name}"] for name in wanted), outcomes
