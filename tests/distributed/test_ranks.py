"""The cases of this folder, in groups of processes."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from .ranks import SECONDS, run_group


@pytest.mark.parametrize("count", [2, 4])
def test_gloo(count):
    assert "passed" in run_group(count)


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_with_one_rank():
    assert "passed" in run_group(1, "nccl")


def test_the_example_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "tensor_parallel.py"
    launch = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, example]
    variables = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            printed, _ = torchrun.communicate(timeout=SECONDS)
        finally:
            torchrun.terminate()  # which ends its ranks, as killing it would not
    assert torchrun.returncode == 0
    assert sorted(re.findall(r"has (\d+) of 101 rows, from [1-9] kernels", printed)) == ["50", "51"]
