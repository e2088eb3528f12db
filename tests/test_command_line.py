"""`python -m nvfuser explain` and `cache`. `doctor` is in test_installation.py."""

import os
import re
import subprocess
import sys
import textwrap

import torch
from support import define

import nvfuser


def command(*arguments, **variables):
    variables = {name: value for name, value in os.environ.items() if name != "NVFUSER_ENABLE"} | variables
    return subprocess.run(
        [sys.executable, "-m", "nvfuser", *arguments], env=variables, capture_output=True, text=True, check=False
    )


def test_a_repro_from_a_gpu_is_explained_anywhere(tmp_path):
    x = torch.empty(64, 100).t()
    script = tmp_path / "repro.py"
    repro = define(lambda ops, x, scale: ops.sum(ops.mul(x, scale), [1]), [x, 0.5]).repro_script_for([x, 0.5])
    again = "fd.execute(inputs, device='cuda:0', profile=True)\nimport sys\nprint(sys.argv[1:])\nsys.exit(3)"
    script.write_text(repro.replace("'cpu'", "'cuda:0'") + again)
    finished = command("explain", "--target", "sm_80", "--source", "--draw", tmp_path / "new", script, "--source", "x")
    assert finished.returncode == 3, finished.stderr
    assert finished.stdout.startswith("==== fusion 0, given float32[100, 64] with strides [1, 100], 0.5\n1 kernel\n")
    assert finished.stdout.count("====") == finished.stdout.count("__global__") == 1
    assert "at 2.04 TB/s" in finished.stdout
    assert finished.stdout.endswith("['--source', 'x']\n")
    assert (tmp_path / "new" / "1_fusion_0.dot").read_text().startswith("digraph")


def test_a_models_fusions_are_explained_without_graph_breaks(tmp_path):
    (tmp_path / "beside.py").write_text("WIDTH = 8")
    script = tmp_path / "train.py"
    script.write_text(
        textwrap.dedent("""
        import torch
        from beside import WIDTH

        class Model(torch.nn.Linear):
            def forward(self, x):
                return (x * self.bias).unflatten(1, (2, 4)).erf()

        torch.cuda.set_device(0)
        torch.set_default_device("cuda")
        torch.ones(1).to(0)
        torch.set_default_device(None)
        model = torch.compile(Model(WIDTH, WIDTH).to("cuda"), backend="nvfuser", fullgraph=True)
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.reset_peak_memory_stats()
        start.record()
        for _ in range(2):
            x = torch.randn(3, WIDTH, device=torch.cuda.current_device())
            with torch.cuda.nvtx.range("step"):
                result = model(x.cuda())
            result.sum().backward()
        end.record()
        torch.cuda.synchronize()
        assert (start.elapsed_time(end) > 0) == torch.cuda.is_available()
        torch.testing.assert_close(result.flatten(1), (x * model.bias).erf())
        """)
    )
    finished = command("explain", script)
    assert finished.returncode == 0, finished.stderr
    forward, backward = re.findall(r"^0: (\w+)", finished.stdout, re.MULTILINE)
    assert forward == "nvfuser_pointwise_mul_erf"
    assert backward.startswith("nvfuser_reduction_")


def test_explain_names_what_is_wrong(tmp_path):
    script = tmp_path / "empty.py"
    assert command("explain", script).stderr == f"explain: there is no file {script}\n"
    script.touch()
    assert "sm_90, sm_100, sm_120, but got 'H100'" in command("explain", "--target", "H100", script).stderr
    assert command("explain", script).stdout == f"{script} ran no fusion\n"


def test_clearing_the_cache_deletes_only_kernels(monkeypatch, tmp_path):
    folder = tmp_path / "cache"
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(folder))
    x = torch.empty(8)
    define(lambda ops, x: ops.exp(ops.segment_set(ops.sin(x))), [x]).compile_for([x])
    define(lambda ops, x: ops.exp(x), [x], kernel_lineinfo=True).compile_for([x])
    nvfuser.serialize()
    (folder / "mine.kernel").touch()
    contents = r"2 kernels and 1 files for debuggers, \d\.\d MB"
    assert re.fullmatch(rf"{folder}: {contents} of at most 1073\.7 MB\n", command("cache", "info").stdout)
    assert re.fullmatch(rf"{folder}: deleted {contents}\n", command("cache", "clear").stdout)
    assert {file.name for file in folder.iterdir()} == {"fusions.json", "kernels.usage", "mine.kernel"}
