"""One suite for both places that kernels run: the GPU where there is one, and otherwise the emulator."""

import os

import pytest
import torch
from torch._subclasses import FakeTensorMode

os.environ["NVFUSER_VERIFY"] = "1"  # each IR is checked after every pass

pytest.register_assert_rewrite("support")

from support import DEVICE  # noqa: E402


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, and is skipped without one")


def pytest_report_header():
    return f"kernels run on: {torch.cuda.get_device_name() if DEVICE == 'cuda' else 'the emulator'}"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE != "cuda":
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session", autouse=True)
def _private_environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NVFUSER_CACHE_DIR", str(tmp_path_factory.mktemp("kernel_cache")))
        patch.setenv("NVFUSER_ENABLE", "emulate" if DEVICE == "cpu" else "")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        patch.delenv("NVFUSER_DISABLE", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def _fake_tensors_start_on_the_main_thread():
    """A CUDA build of torch without a GPU keeps a pointer into the first thread that uses them, even after it ends."""
    with FakeTensorMode():
        pass


@pytest.fixture(autouse=True)
def _same_random_inputs():
    torch.manual_seed(0)


@pytest.fixture
def device():
    """Where to put tensors for them to run through generated kernels."""
    return DEVICE
