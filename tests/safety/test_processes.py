"""Signals, forks, exits and crashes."""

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


def test_no_call_crashes_the_process(is_soak):
    fusions = 4000 if is_soak else 200
    finished = run_python(f"from safety import odd_calls; odd_calls.main(0, {fusions})")
    last_line = finished.stdout.splitlines()[-1:]
    assert finished.returncode == 0, (last_line, finished.stderr)
    assert int(*last_line) > fusions, "too few of the calls did anything"


def test_none_and_objects_without_init_crash_nothing():
    finished = run_python("from safety import hollow_objects; hollow_objects.main()")
    last_line = finished.stdout.splitlines()[-1:]
    assert finished.returncode == 0, (last_line, finished.stderr)
    assert int(*last_line) > 2000
