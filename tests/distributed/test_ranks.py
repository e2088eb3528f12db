"""The cases of this folder, in groups of processes."""

import pytest
import torch.distributed as dist

from .ranks import run_group


@pytest.mark.parametrize("count", [2, 4])
def test_gloo(count):
    assert "passed" in run_group(count)


@pytest.mark.gpu
@pytest.mark.skipif(not dist.is_nccl_available(), reason="this torch has no NCCL")
def test_nccl_with_one_rank():
    assert "passed" in run_group(1, "nccl")
