"""The fuzzer notices when kernels are damaged on their way to the emulator's compiler."""

import os
import sys

import pytest
from support import DEVICE, run_python

from . import faulty_compiler
from .check import check_graph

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


@pytest.mark.skipif(DEVICE == "cuda", reason="only the emulator takes its compiler from CXX")
@pytest.mark.parametrize("fault", faulty_compiler.FAULTS)
def test_a_planted_fault_is_caught(fault, tmp_path):
    compiler = f"{sys.executable} -S {faulty_compiler.__file__} {fault} {os.environ.get('CXX') or 'c++'}"
    search = run_python(SEARCH, CXX=compiler, NVFUSER_CACHE_DIR=str(tmp_path))
    assert search.returncode == 0, search.stderr
    seed, _, report = search.stdout.partition(" ")
    assert report.startswith("Mismatch"), report or "no graph failed"
    check_graph(int(seed), 5)  # so the fault is the cause
