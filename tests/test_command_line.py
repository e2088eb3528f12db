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


def test_without_a_gpu_the_cpu_stands_in(tmp_path):
    script = tmp_path / "mixed.py"
    script.write_text(
        textwrap.dedent("""
        import io, nvfuser, torch

        saved = io.BytesIO()
        torch.save(torch.randn(8, 8, pin_memory=True).pin_memory(), saved)
        with torch.cuda.device(0):
            x = torch.load(io.BytesIO(saved.getvalue()), map_location="cuda")
        layer = torch.compile(lambda x: (x @ x).relu(), backend="nvfuser")
        with torch.autocast("cuda"):
            assert layer(x).dtype == torch.float16
        inside = torch.autocast("cuda", torch.bfloat16)(lambda x: (x @ x).tanh())
        assert torch.compile(inside, backend="nvfuser", fullgraph=True)(x).dtype == torch.bfloat16

        count = torch.zeros((), device="cuda")
        with nvfuser.FusionDefinition() as fd:
            given = fd.from_pytorch(count)
            fd.add_output(given + 1, alias_input=given)
        fd.execute([count])
        assert count == 1 and "__global__" in fd.last_cuda_code()
        assert nvfuser.stats()["kernel_launches"] == 0
        fd.validate([count])
        assert nvfuser.stats()["kernel_launches"] == 1
        print("finished")
        torch.Generator(device="cuda").manual_seed(0), torch.cuda.get_device_name()
        """)
    )
    finished = command("explain", script, CUDA_VISIBLE_DEVICES="", NVFUSER_DUMP="cuda_kernel")
    assert finished.stdout.endswith("finished\n"), finished.stderr
    assert "given float16[8, 8]" in finished.stdout
    assert "==== cuda_kernel ====" in finished.stdout
    assert "there is no GPU, and the CPU may be unable" in finished.stderr.splitlines()[-1]


def test_a_repro_for_meta_tensors_runs_on_a_gpu():
    x = torch.empty(4, device="meta")
    assert "device='cuda:0'" in define(lambda ops, x: ops.neg(x), [x]).repro_script_for([x])


def test_misspelt_switches_are_named():
    switches = {"NVFUSER_ENABLE": "id_model,emulat", "NVFUSER_DISABLE": "fma fmaa", "NVFUSER_DUMP": "ptx,cuda_kernl"}
    warned = re.findall(r"(\w+): '(\w+)' has no effect", command("--help", **switches).stderr)
    assert warned == list(zip(switches, ["emulat", "fmaa", "cuda_kernl"], strict=True))


def test_a_file_is_no_cache(tmp_path):
    (tmp_path / "file").touch()
    assert "is a file, so no kernel is kept" in command("cache", "info", NVFUSER_CACHE_DIR=tmp_path / "file").stderr


def test_explain_names_what_is_wrong(tmp_path):
    script = tmp_path / "empty.py"
    assert command("explain", script).stderr == f"explain: there is no file {script}\n"
    script.touch()
    assert "but got 'H1000'" in command("explain", "--target", "H1000", script).stderr
    assert command("explain", script).stdout == f"{script} ran no fusion in its own process\n"


def test_clearing_the_cache_deletes_only_kernels(monkeypatch, tmp_path):
    folder = tmp_path / "cache"
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(folder))
    x = torch.empty(8)
    define(lambda ops, x: ops.exp(ops.segment_set(ops.sin(x))), [x]).compile_for([x])
    define(lambda ops, x: ops.exp(x), [x], kernel_lineinfo=True).compile_for([x])
    nvfuser.serialize()
    (folder / "mine.kernel").touch()
    contents = r"2 kernels and 1 file for debuggers, \d\.\d MB"
    assert re.fullmatch(rf"{folder}: {contents} of at most 1073\.7 MB\n", command("cache", "info").stdout)
    assert re.fullmatch(rf"{folder}: deleted {contents}\n", command("cache", "clear").stdout)
    assert {file.name for file in folder.iterdir()} == {"fusions.json", "kernels.usage", "mine.kernel"}


def test_a_scripts_step_is_profiled(tmp_path):
    script, page = tmp_path / "train.py", tmp_path / "step.html"
    script.write_text(
        textwrap.dedent("""
            import sys
            import torch

            model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.GELU()).cuda()
            fast = torch.compile(model, backend="nvfuser")
            for _ in range(int(sys.argv[1])):
                fast(torch.randn(32, 64, device="cuda")).sum().backward()
            print("the end")
        """)
    )
    result = command("profile", "--html", page, "--stop", script, "30")
    assert result.returncode == 0, result.stderr
    assert re.search(r"generated +forward .* Sequential\.1 +train\.py:8", result.stdout)
    assert "the end" not in result.stdout
    assert "Sequential.1" in page.read_text(encoding="utf-8")


def test_profile_names_what_is_wrong(tmp_path):
    script = tmp_path / "short.py"
    script.write_text("print('no step')")
    assert "ended too soon" in command("profile", script).stderr
    assert "cannot write" in command("profile", "--html", script, script).stderr
    assert script.read_text() == "print('no step')"
