"""The benchmark of whole jobs measures one, survives a bad one, and judges by its bars."""

import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks.chart import headline  # noqa: E402
from benchmarks.jobs.report import bars, steps_of  # noqa: E402
from benchmarks.jobs.worker import busy_time  # noqa: E402


def jobs(*arguments):
    command = [sys.executable, "-m", "benchmarks.jobs", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def test_a_job_is_measured_and_reported(tmp_path):
    page = tmp_path / "performance.md"
    page.write_bytes((ROOT / "docs" / page.name).read_bytes())
    run = jobs("--small", "--jobs", "infer distilbert_b1", "--backends", "eager", "nvfuser", "--out", tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr
    row = json.loads((tmp_path / "jobs.json").read_text())["rows"]["infer distilbert_b1"]
    assert row["eager"]["distance"] == 0 < row["nvfuser"]["distance"] < 0.05
    assert row["nvfuser"]["step_ms"] > 0
    assert jobs("--report", tmp_path, "--page", page).returncode == 0
    assert "| infer distilbert_b1, nvfuser |" in page.read_text()


def test_a_job_that_takes_too_long_fails_the_run(tmp_path):
    run = jobs("--small", "--jobs", "train bart", "--timeout", 0, "--out", tmp_path)
    assert run.returncode == 1
    assert "train bart, nvfuser: not compiled in time" in run.stdout
    assert "pass" not in run.stdout


def test_overlapping_kernels_count_once():
    assert busy_time([(10, 11), (0, 4), (3, 6), (1, 2)]) == 7


def test_the_chart_shows_the_jobs_that_both_backends_ran():
    rows = {
        "a & b": {"inductor": {"step_ms": 8}, "nvfuser": {"step_ms": 2}},
        "c": {"inductor": {"failed": "no"}, "nvfuser": {"step_ms": 2}},
    }
    picture = ElementTree.fromstring(headline(steps_of(rows), "a GPU"))
    assert {"a & b", "2 ms, 0.25 of that", "c"} & set(picture.itertext()) == {"a & b", "2 ms, 0.25 of that"}
    _, theirs, ours = picture.findall("{*}rect")
    assert int(theirs.get("width")) == 4 * int(ours.get("width"))


def test_the_bars_follow_the_figures():
    def row(step, gpu, peak):
        return {"step_ms": step, "gpu_ms": gpu, "peak_gib": peak}

    rows = {
        "train a": {"inductor": row(40, 20, 4), "nvfuser": row(10, 10, 5)},
        "optimize b": {"eager": row(4, 1, 0), "inductor": row(4, 0.5, 0.01), "nvfuser": row(4, 1, 0.05)},
        "decode c": {"inductor": row(8, 8, 0), "nvfuser": row(4, 1, 0)},
    }
    assert [(bar.figure, bar.verdict) for bar in bars(rows)] == [
        (pytest.approx(0.5), "pass"),
        (1, "pass"),
        (pytest.approx(1), "FAIL"),
        (pytest.approx(2), "FAIL"),
        (1.25, "FAIL"),
        (1, "pass"),
        (1, "FAIL"),
        (0.5, "pass"),
    ]
