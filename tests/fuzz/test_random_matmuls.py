"""Large products of random sizes and layouts, with random work around them, under random choices of the planner."""

import random
import re

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, plan_of, shrunken_target
from test_candidates import fixed

from nvfuser import _C, FusionDefinition

from .matmul_graphs import MatmulGraph

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")


def defined(seed, constraints=None):
    choose = random.Random(seed)
    with FusionDefinition() as fd:
        # With few SMs, a block takes several tiles.
        fd._options.target = shrunken_target(sm_count=choose.choice([1, 2, 2, 4]), bytes_per_second=10**10)
        fd._options.matmul_expr_eval = choose.random() < 0.1
        if constraints:
            fd._options.constraints = constraints
        graph = MatmulGraph(fd, choose)
        if choose.random() < 0.4:
            fd._options.spare_inputs = [each for each in range(len(graph.inputs)) if each not in graph.updated]
    return fd, graph


def check(seed):
    """Return the plan, once its results have proved right."""
    print(f"--fuzz-replay-matmul {seed}")
    fd, graph = defined(seed)
    candidates = fd._executor.candidates(graph.inputs, fd._options.target)
    if candidates and isinstance(candidates[0], _C.MatmulChoices):
        fd, graph = defined(seed, fixed(random.Random(seed).choice(candidates)))
    outputs = fd.execute(graph.inputs, device=DEVICE)
    print(plan_of(fd))
    for output, (expected, is_exact) in zip(outputs, graph.expected, strict=True):
        assert_close(output, expected, rtol=0 if is_exact else 1e-4, atol=0 if is_exact else 1e-4)
    for position, expected in graph.updated.items():
        assert_equal(graph.inputs[position], expected)
    return plan_of(fd)


def test_random_matmuls(matmul_seeds):
    plans = [check(seed) for seed in matmul_seeds]
    # About 88% have such a kernel and 60% an epilogue. The others are misaligned, or suit no tile or the cost rule.
    assert sum("nvfuser_matmul" in plan for plan in plans) >= len(plans) // 2
    assert sum(bool(re.search(r"nvfuser_matmul_(?!copy)", plan)) for plan in plans) >= len(plans) // 5
