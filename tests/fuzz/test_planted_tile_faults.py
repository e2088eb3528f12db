"""The emulator's twins of TMA notice when a kernel leaves out a fence, a barrier or a wait."""

import pytest
from support import DEVICE, assert_equal
from test_schedules import scheduled
from tiling import numbered, through_a_ring

from nvfuser_direct import ParallelType, schedule

from .faulty_compiler import TILE_FAULTS
from .symptoms import symptoms_of

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="only the emulator takes its compiler from CXX")

WRONG = "Tensor-likes are not equal"
SYMPTOMS = {
    "no_proxy_fence": "written after the last proxy fence",
    "no_barrier_before_store": "shared memory changes while a TMA store reads it",
    "store_not_drained": "shared memory changes while a TMA store reads it",
    "leaves_before_store": "leaves before its TMA store has read shared memory",
    "load_not_waited_for": "a block leaves before a TMA load has landed|" + WRONG + "|more arrivals|never reach",
    "slot_not_waited_for": WRONG + "|more arrivals|never reach",
    "barrier_with_loaders": "others never reach",
}


def add():
    x, y = numbered(2, 2000), numbered(2, 2000).flip(1)
    body = through_a_ring(lambda load: schedule.warp_specialize(load, 2, 1, ParallelType.block_y))
    assert_equal(scheduled(body, [x, y]).manual_execute([x, y]), x + y)


@pytest.fixture(scope="module")
def symptoms(tmp_path_factory):
    return symptoms_of(add, TILE_FAULTS, tmp_path_factory.mktemp("damaged_kernels"))


def test_the_kernel_is_right_without_a_fault():
    add()


@pytest.mark.parametrize("fault", TILE_FAULTS)
def test_a_planted_fault_is_caught(fault, symptoms):
    assert any(symptom in symptoms[fault] for symptom in SYMPTOMS[fault].split("|")), symptoms[fault]
