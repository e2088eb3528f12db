"""Signals, forks and exits."""

import json

import pytest
from support import run_python

from . import scenarios


@pytest.mark.parametrize(
    "chosen", [scenarios.ANYWHERE, pytest.param(scenarios.ON_A_GPU, marks=pytest.mark.gpu)], ids=["anywhere", "gpu"]
)
def test_each_scenario_exits_cleanly(chosen):
    names = [each.__name__ for each in chosen]
    finished = run_python(f"from safety import scenarios; scenarios.main({names})", OMP_NUM_THREADS="1")
    assert finished.returncode == 0, finished.stderr
    results = json.loads(finished.stdout)
    assert list(results) == names
    failures = [f"{name}: status {status}\n{text}" for name, (status, text) in results.items() if status != 0]
    assert not failures, "\n".join(failures)
