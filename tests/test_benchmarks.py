"""The benchmark's fusions mean what their PyTorch forms mean, and its command survives bad cases."""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from support import HAS_TMA

import nvfuser

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))

from benchmarks import engines, latency  # noqa: E402
from benchmarks.algebra import as_list  # noqa: E402
from benchmarks.bars import bars  # noqa: E402
from benchmarks.cases import CASES  # noqa: E402
from benchmarks.checking import Expected, WrongResult  # noqa: E402
from benchmarks.kinds import KINDS, drawn  # noqa: E402
from benchmarks.results import Results, Run  # noqa: E402

WORKLOADS = {name.split()[0]: case.shrunken() for name, case in CASES.items()}


def benchmark(*arguments, module="benchmarks", **environment):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True, check=False)


def test_the_count_of_cases():
    assert sum(case.times_gpu for case in CASES.values()) == 47
    assert sum(case.times_host for case in CASES.values()) == 3


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_fusion_matches_its_pytorch_form(name):
    assert engines.measure_fusion(nvfuser, WORKLOADS[name])["bytes"] > 0


@pytest.mark.parametrize("engine", ["backend", "fuse"])
def test_the_pytorch_form_runs_as_kernels(engine):
    before = nvfuser.stats()["kernel_launches"]
    assert getattr(engines, f"measure_{engine}")(CASES["rms_norm 16x4096"].shrunken())["host_us"] > 0
    assert nvfuser.stats()["kernel_launches"] > before


def test_models_are_measured_and_reported(tmp_path):
    page = tmp_path / "performance.md"
    page.write_bytes((ROOT / "docs" / page.name).read_bytes())
    run = benchmark(
        "--small", "--models", "llama", "--backends", "nvfuser", "--out", tmp_path, module="benchmarks.models"
    )
    assert run.returncode == 0, run.stderr
    assert 0 < json.loads((tmp_path / "models.json").read_text())["rows"]["llama"]["nvfuser"]["gradient_error"] < 0.05
    assert benchmark("--report", tmp_path, "--page", page, module="benchmarks.models").returncode == 0
    assert "| llama, nvfuser |" in page.read_text()


def test_products_are_measured_with_their_candidates():
    run = benchmark("--small", "--candidates", 2, module="benchmarks.products")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count("| generated |") == run.stdout.count("for ProductChoices(") == 3


def test_epilogues_are_measured():
    run = benchmark("--small", module="benchmarks.epilogues")
    assert run.returncode == 0, run.stderr
    assert "| residual 72x64x64 |" in run.stdout


def test_a_sweep_compares_the_default_with_the_tuned_choice(tmp_path):
    options = "--small", "--shapes", 1, "--only", "bias_gelu", "--without-inductor", "--out", tmp_path
    run = benchmark(*options, module="benchmarks.sweep")
    assert run.returncode == 0, run.stderr
    (row,) = json.loads((tmp_path / "sweep.json").read_text())["rows"].values()
    assert "nvfuser_pointwise" in row["choices"][0]
    assert "| Default / tuned, geometric mean of 1 |" in run.stdout


def test_every_kind_of_the_sweep_takes_the_shapes_that_it_draws():
    for name, shape in drawn(2 * len(KINDS), 0, list(KINDS), (2**8, 2**18)):
        outputs = as_list(KINDS[name].function(*KINDS[name].inputs(shape)))
        assert outputs[0].isfinite().all(), (name, shape)


def test_hand_schedules_are_measured():
    run = benchmark("--small", module="benchmarks.schedules")
    assert run.returncode == 0, run.stderr
    assert run.stdout.count(" 12x72 |") == (6 if HAS_TMA else 4)
    assert run.stdout.count("(a copy)") == HAS_TMA


@pytest.mark.parametrize("name", ["softmax", "dropout_add_layer_norm"])
@pytest.mark.parametrize("spoil", [lambda y: y * 1.5, lambda y: y * torch.nan, torch.Tensor.float])
def test_a_wrong_result_is_caught(name, spoil):
    case = WORKLOADS[name]
    inputs = case.inputs()
    with pytest.raises(WrongResult):
        Expected(case, inputs).check([spoil(case.eager(*inputs))])


LATENCIES = latency.measurements({"layer_norm 8192x4096": WORKLOADS["layer_norm"]}, is_small=True)


@pytest.mark.parametrize("name", LATENCIES)
def test_a_latency_is_measured_under_its_conditions(name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert all(figure >= 0 for figure in LATENCIES[name]().values())


FAULTY_PEER = """
import os
from nvfuser import DataType, FusionDefinition as Sound

class FusionDefinition(Sound):
    def execute(self, inputs):
        if len(inputs) == 2:
            os._exit(7)
        if len(inputs) == 4:
            raise ValueError("refused")
        return super().execute(inputs)
"""


def test_a_failure_or_a_crash_loses_one_case(tmp_path):
    (tmp_path / "peer.py").write_text(FAULTY_PEER)
    options = "--small", "--engines", "upstream", "--upstream", "peer", "--only", "adamw|^add_rms|^rms_norm 16x"
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    assert benchmark(*options, "--out", tmp_path, PYTHONPATH=path).returncode == 1
    results = Results.load(tmp_path)
    assert results.failures("upstream") == {
        "adamw 4096x4096": "ValueError: refused",
        "rms_norm 16x4096": "exit status 7",
    }
    assert list(results.figures("upstream")) == ["add_rms_norm 8192x4096"]


def made_up_results():
    def run(*times):
        rows = {name: {"gpu_us": t, "host_us": t, "first_call_s": t} for name, t in zip("ab", times, strict=True)}
        return Run("NVIDIA H100", {"torch": "2.11"}, rows)

    return Results({"copy": run(10, 10), "nvfuser": run(8, 12.5), "inductor": run(20, 10), "upstream": run(40, 10)})


def test_bars_follow_the_figures():
    results = made_up_results()
    assert [(bar.figure, bar.verdict) for bar in bars(results)][:6] == [
        (pytest.approx(1), "pass"),
        (1.25, "FAIL"),
        (0.2, "pass"),
        (1.25, "FAIL"),
        (0.41, "pass"),
        (None, "not measured"),
    ]
    results.rows("nvfuser")["b"] = {"failed": "wrong"}
    assert next(bars(results)).verdict.startswith("FAIL")


def test_the_page_is_written_from_json_alone(tmp_path):
    for engine, run in made_up_results().runs.items():
        run.save(tmp_path, engine)
    page = tmp_path / "performance.md"
    page.write_bytes((ROOT / "docs" / page.name).read_bytes())
    texts = []
    for _ in range(2):
        assert benchmark("--report", tmp_path, "--page", page).returncode == 0
        texts.append(page.read_text())
    assert texts[0] == texts[1]
    assert "| GPU time / fastest peer, worst case (b) | 1.25 |\n" in texts[0]
    assert "FAIL" not in texts[0]
    assert all(
        part in texts[0] for part in ("NVIDIA H100, torch 2.11", "| b | 10.0 | 10.0 | 10.0 | 12.5 |", "## Method")
    )
    ElementTree.parse(page.with_suffix(".svg"))
