"""The emulator under AddressSanitizer, which sees the stray accesses that leave results right."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support import run_python


@pytest.fixture(scope="module")
def sanitized():
    """The environment of a process whose kernels run on the emulator, compiled with sanitizers."""
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(compiler[0]):
        pytest.skip("needs a C++ compiler")
    # Without libstdc++ loaded first, ASan cannot intercept C++ exceptions.
    libraries = [
        subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    if not all(Path(library).is_absolute() for library in libraries):
        pytest.skip("the C++ compiler has no libasan")
    return {
        "LD_PRELOAD": " ".join(libraries),
        "ASAN_OPTIONS": "detect_leaks=0",
        "NVFUSER_ENABLE": "emulate",
        "CUDA_VISIBLE_DEVICES": "",
    }


@pytest.fixture(scope="module")
def good_kernels_then_a_bad_read(sanitized):
    """One process for both, because importing torch under ASan is slow."""
    return run_python(
        """
        import torch
        from norms import softmax
        from safety.plan_kinds import CASES, LargeProduct, whole
        from support import assert_close, run, sample
        from test_normalizations import PLANS

        for name in ["rows_within_a_warp", "rows_persistent_in_a_cluster", "columns_streamed_by_a_grid"]:
            target, (rows, columns), axis, _ = PLANS[name]
            x = sample(rows, columns - 1)
            assert_close(run(lambda ops, x: softmax(ops, x, axis), [x], target=target), x.softmax(axis))
        x = sample(5, 12)
        padded = torch.nn.functional.pad(torch.cat([x, x]), [4, 3])
        assert_close(run(lambda ops, x: ops.pad(ops.cat([x, x]), [4, 3]), [x]), padded)
        # Some blocks have no last tile, and some have tiles that lie wholly beyond an edge.
        operands, choices = [whole(600, 8), whole(2, 8)], {"cluster_across": 2, "bands": 3}
        overhanging = LargeProduct("", lambda ops, x, w: ops.linear(x, w), operands, {"sm_count": 2}, choices)
        for case in CASES["matmul_in_a_cluster"], CASES["matmul_with_reductions"], overhanging:
            case.definition(inputs := case.inputs()).execute(inputs)
        print("good kernels passed", flush=True)

        x = sample(256)
        memory = torch.ones(255)  # behind a storage that claims one element more
        x.set_(torch._C._construct_storage_from_data_pointer(memory.data_ptr(), memory.device, x.nbytes))
        run(lambda ops, x: ops.neg(x), [x], kernel_lineinfo=True)
        """,
        **sanitized,
    )


def test_kernels_stay_inside_their_tensors(good_kernels_then_a_bad_read):
    assert "good kernels passed" in good_kernels_then_a_bad_read.stdout, good_kernels_then_a_bad_read.stderr


def test_a_read_past_the_storage_is_caught(good_kernels_then_a_bad_read):
    finished = good_kernels_then_a_bad_read
    assert "good kernels passed" in finished.stdout
    assert finished.returncode != 0
    assert "ERROR: AddressSanitizer" in finished.stderr
    assert "READ of size" in finished.stderr
    assert re.search(r"in nvfuser_pointwise_neg \S+\.cpp:\d+", finished.stderr)
