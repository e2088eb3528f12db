"""The tester's flags, and its summary. The flags exist when pytest is given this folder."""

from collections import Counter

import pytest
import torch
from support import DEVICE

from nvfuser import _C

QUICK_SHARE = 20
BATCH = 10


def pytest_addoption(parser):
    group = parser.getgroup("programs")
    group.addoption("--programs", type=int, metavar="N", help="run N random programs, and no other test")
    group.addoption("--programs-seed", type=int, default=0, metavar="S", help="which random programs to run")
    group.addoption("--programs-replay", metavar="SEED,...", help="run the programs that failures name")
    group.addoption(
        "--programs-on-reference",
        action="store_true",
        help="without a GPU, run fusions on the reference evaluator, which is quicker than compiling for the emulator",
    )


def pytest_generate_tests(metafunc):
    if "program_seeds" in metafunc.fixturenames:
        first = metafunc.config.getoption("programs_seed") * 10**7
        seeds = range(first, first + (metafunc.config.getoption("programs") or QUICK_SHARE))
        if replay := metafunc.config.getoption("programs_replay"):
            seeds = [int(seed) for seed in replay.split(",")]
        batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
        metafunc.parametrize("program_seeds", batches, ids=lambda batch: str(batch[0]))


def pytest_collection_modifyitems(config, items):
    if config.getoption("programs") or config.getoption("programs_replay"):
        items[:] = [item for item in items if "program_seeds" in item.fixturenames]


@pytest.fixture(autouse=True)
def _one_thread():
    """The tensors are small, and the other cores have workers of their own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def on_reference(monkeypatch):
    """The backend is told that CPU tensors have kernels, but `execute` is not."""
    if DEVICE == "cpu":
        monkeypatch.setenv("NVFUSER_ENABLE", "")
        monkeypatch.setattr(_C, "is_emulating", lambda: True)


def pytest_terminal_summary(terminalreporter):
    counts, failed = Counter(), []
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            counts.update(dict(report.user_properties).get("programs", {}))
            failed += dict(report.user_properties).get("failed programs", [])
    if counts or failed:
        terminalreporter.section("random programs")
        for name, count in sorted(counts.items()):
            terminalreporter.line(f"{count:6} {name}")
        if failed:
            terminalreporter.line(f"{len(failed):6} failed: --programs-replay {','.join(map(str, sorted(failed)))}")
