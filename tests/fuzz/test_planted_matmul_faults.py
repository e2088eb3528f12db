"""The emulator's twins of Hopper's instructions notice when a large product's kernel misuses them."""

import pytest
from support import DEVICE, define
from test_candidates import fixed
from test_matmuls import FORCED, SMALL_GPU, check, matrix

from nvfuser import DataType

from .faulty_compiler import MATMUL_FAULTS
from .symptoms import symptoms_of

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


@pytest.fixture(scope="module")
def symptoms(tmp_path_factory):
    return symptoms_of(multiply, MATMUL_FAULTS, tmp_path_factory.mktemp("damaged_kernels"))


def test_the_kernel_is_right_without_a_fault():
    multiply()


@pytest.mark.parametrize("fault", MATMUL_FAULTS)
def test_a_planted_fault_is_caught(fault, symptoms):
    assert SYMPTOMS[fault] in symptoms[fault]
