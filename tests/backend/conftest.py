"""Each test starts with nothing traced. The flag exists when pytest is given this folder."""

import pytest
import torch
from support import DEVICE

from nvfuser import _C
from nvfuser._backend.running import recording


def pytest_addoption(parser):
    parser.addoption("--all-samples", action="store_true", help="check each op on all its samples, in more dtypes")


@pytest.fixture(scope="session", autouse=True)
def _private_graph_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path_factory.mktemp("graph_cache")))
        yield


@pytest.fixture(autouse=True)
def _nothing_traced():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def on_reference(monkeypatch):
    """With no GPU, graphs are fused as ever, but the reference evaluator runs the fusions, which is quicker."""
    if DEVICE == "cpu":
        monkeypatch.setenv("NVFUSER_ENABLE", "")
        monkeypatch.setattr(_C, "is_emulating", lambda: True)


@pytest.fixture
def recordings(monkeypatch):
    """What each graph did in its second call, however few its steps."""
    made, run = [], recording.Recording.run
    monkeypatch.setattr(recording.Recording, "run", lambda self, *given: made.append(self) or run(self, *given))
    monkeypatch.setattr("nvfuser._backend.running.planned._LEAST_STEPS", 1)
    return made
