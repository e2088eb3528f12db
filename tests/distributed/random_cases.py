"""The fuzzer's graphs, on inputs that are placed at random. NVFUSER_TEST_GRAPHS=FIRST:LAST runs other seeds."""

import itertools
import os
import random

import torch
from fuzz import bounds
from fuzz.check import _compare
from fuzz.generator import generate
from fuzz.inputs import View
from support import DEVICE, counting, shrunken_target
from torch.distributed.tensor import Partial, Shard

from nvfuser import DataType, FusionDefinition
from nvfuser_direct import execute_with_dtensors

from .placing import R, assert_holds, line, part_of, placed, ranks, square, without_kernels
from .ranks import on_ranks


def _placements(chooser, whole, mesh):
    choices = [R, *2 * [Shard(axis) for axis in range(whole.ndim)]]
    choices += [Partial()] * (whole.dtype in (torch.float32, torch.float64, torch.int64))
    return [chooser.choice(choices) for _ in range(mesh.ndim)]


def _check(what, actual, expected, dtype):
    if any(each.is_partial() for each in actual.placements):
        actual = actual.redistribute(placements=[R if each.is_partial() else each for each in actual.placements])
    assert actual.shape == expected.value.shape
    own = bounds.Bounded(*(part_of(each, actual.device_mesh, actual.placements) for each in expected))
    _compare(f"{what}, placed as {actual.placements},", actual.to_local(), own, dtype)


def _check_graph(seed, op_count):
    g, chooser = generate(seed, op_count), random.Random(seed)
    scope = {"FusionDefinition": FusionDefinition, "DataType": DataType, "shrunken_target": shrunken_target}
    exec(g.source(g.outputs), scope)
    inputs = [x for x, _ in g.needed_for(g.outputs) if x.arguments]
    for call in range(g.calls):
        mesh = chooser.choice([line(), square()])
        given = {x: x.arguments[call] for x in inputs}
        for x, view in given.items():
            if isinstance(view, View):
                whole = view.of(view.storage).to(DEVICE)
                given[x] = placed(whole, *_placements(chooser, whole, mesh), mesh=mesh)
        tensors = {x: each for x, each in given.items() if torch.is_tensor(each)}
        try:
            results = execute_with_dtensors(scope["fd"], list(given.values())) if tensors else []
            written = {target: x for x, target in g.outputs}
            for x, result in zip((x for x, target in g.outputs if target is None), results, strict=bool(tensors)):
                _check(x, result, written.get(x, x).calls[call], x.dtype)
            for x, tensor in tensors.items():
                _check(f"input {x}", tensor, written.get(x, x).calls[call], x.dtype)
        except Exception as error:
            layouts = {x: (list(each.shape), each.placements) for x, each in tensors.items()}
            raise AssertionError(f"seed {seed}, call {call}, on {mesh}: {layouts}\n{g.source(g.outputs)}") from error


def _seeds(default):
    given = os.environ.get("NVFUSER_TEST_GRAPHS")
    return range(*map(int, given.split(":"))) if given else default


@on_ranks(1, 2, 4)
def random_graphs_on_the_reference_evaluator():
    with without_kernels():
        for seed in _seeds(range(100 * ranks(), 100 * ranks() + (30 if DEVICE == "cpu" else 10))):
            _check_graph(seed, 3 + seed % 20)


@on_ranks(1, 2)
def random_graphs_through_kernels():
    with counting() as counts:
        for seed in _seeds(range(3)):
            _check_graph(seed, 3 + seed % 20)
    assert counts["kernel_launches"] > 0


@on_ranks(4)
def every_layout_to_every_other():
    """Writing one tensor into another takes it from its layout to that one's."""
    whole = torch.arange(15.0, device=DEVICE).view(5, 3)
    with FusionDefinition() as fd:
        source, target = fd.from_pytorch(whole), fd.from_pytorch(whole)
        fd.add_output(source, alias_input=target)
    layouts = list(itertools.product([R, 0, 1, Partial()], repeat=2))
    with without_kernels():
        for before, after in itertools.product(layouts, repeat=2):
            written = placed(whole * 0, *after)
            execute_with_dtensors(fd, [placed(whole, *before), written])
            assert_holds(written, whole)
