"""The emulator's twins of Hopper's instructions notice when a large product's kernel misuses them."""

import json
import os

import pytest
from support import DEVICE, define, run_python
from test_candidates import fixed
from test_matmuls import FORCED, SMALL_GPU, check, matrix

from nvfuser import DataType

from .faulty_compiler import MATMUL_FAULTS, command_with

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="only the emulator takes its compiler from CXX")

WRONG = "Tensor-likes are not equal"
SYMPTOMS = {
    "missing_fence": "a wgmma uses registers with no fence before it",
    "early_release": WRONG,
    "sums_not_waited_for": WRONG,
    "wrong_swizzle_in_descriptor": WRONG,
    "wrong_swizzle_in_staged_tile": WRONG,
    "leaves_its_cluster_early": "a block that has left",
    "too_many_registers": "others never reach",
}


def with_maxima(ops, x, w):
    y = ops.linear(x, w)
    return y, ops.max(ops.reshape(ops.cast(y, DataType.Float), [128, -1, 64]), [2])


def multiply():
    """The rings wrap around. The second block of each cluster has no rows to store, so it gets ahead of the first."""
    inputs = [matrix(128, 136), matrix(768, 136)]
    candidates = define(with_maxima, inputs, **FORCED)._executor.candidates(inputs, SMALL_GPU)
    choices = next(each for each in candidates if (each.columns, each.cluster_down) == (64, 2))
    plan = check(with_maxima, inputs, options=FORCED | {"constraints": fixed(choices)})
    assert "6 tiles of 128 x 64, in 3 steps through 8 stages" in plan


def symptom_of(fault):
    os.environ["CXX"] = command_with(fault)
    try:
        multiply()
    except (AssertionError, RuntimeError) as failure:
        return str(failure)
    return "it went unnoticed"


@pytest.fixture(scope="module")
def symptoms(tmp_path_factory):
    """A process keeps the kernels that it has loaded, so each fault gets a fork of one that has loaded none."""
    finished = run_python(
        """
        import json, multiprocessing
        from fuzz.test_planted_matmul_faults import MATMUL_FAULTS, symptom_of

        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            print(json.dumps({fault: pool.apply(symptom_of, [fault]) for fault in MATMUL_FAULTS}))
        """,
        NVFUSER_CACHE_DIR=str(tmp_path_factory.mktemp("damaged_kernels")),
        OMP_NUM_THREADS="1",
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)


def test_the_kernel_is_right_without_a_fault():
    multiply()


@pytest.mark.parametrize("fault", MATMUL_FAULTS)
def test_a_planted_fault_is_caught(fault, symptoms):
    assert SYMPTOMS[fault] in symptoms[fault]
