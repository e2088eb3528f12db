"""The fuzzer notices when kernels are damaged on their way to the emulator's compiler."""

import pytest
from support import DEVICE, run_python

from . import faulty_compiler
from .check import check_graph
from .test_random_schedules import check_schedule

SEARCH = """
    import torch
    from fuzz.check import check_graph

    torch.set_num_threads(1)
    for seed in range(300):
        try:
            check_graph(seed, 5)
        except AssertionError as failure:
            print(seed, failure)
            break
"""


SEARCH_SCHEDULES = """
    import contextlib
    from fuzz.test_random_schedules import check_schedule

    for seed in range(300):
        try:
            with contextlib.redirect_stdout(None):
                check_schedule(seed)
        except AssertionError as failure:
            print(seed, failure)
            break
"""

pytestmark = pytest.mark.skipif(DEVICE == "cuda", reason="only the emulator takes its compiler from CXX")


def first_failure(script, fault, cache):
    search = run_python(script, CXX=faulty_compiler.command_with(fault), NVFUSER_CACHE_DIR=str(cache))
    assert search.returncode == 0, search.stderr
    return search.stdout.partition(" ")[::2]


def test_a_missing_barrier_in_a_schedule_is_caught(tmp_path):
    seed, report = first_failure(SEARCH_SCHEDULES, "missing_barrier", tmp_path)
    assert "not equal" in report, report or "no schedule failed"
    check_schedule(int(seed))


@pytest.mark.parametrize("fault", faulty_compiler.FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    seed, report = first_failure(SEARCH, fault, tmp_path)
    assert report.startswith("Mismatch"), report or "no graph failed"
    check_graph(int(seed), 5)  # so the fault is the cause
