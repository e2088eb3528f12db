"""`python -m nvfuser build`, which runs a script on a pretended GPU."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from support import run_python
from test_kernel_packs import without_nvrtc

from nvfuser._runtime.kernel_packs import Pack
from nvfuser._tools import landlock
from nvfuser._tools.build_kernels import build

TRANSFORMER = """
    import sys
    import torch
    import nvfuser
    from torch import nn
    from torch.nn import functional

    class Transformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.before, self.after = nn.Embedding(512, 128), nn.LayerNorm(128), nn.LayerNorm(128)
            self.qkv, self.up, self.down = nn.Linear(128, 384), nn.Linear(128, 512), nn.Linear(512, 128)

        def forward(self, tokens):
            x = self.embed(tokens)
            heads = self.qkv(self.before(x)).unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind()
            x = x + functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2)
            x = x + self.down(functional.gelu(self.up(self.after(x))))
            return functional.cross_entropy(functional.linear(x, self.embed.weight).flatten(0, 1), tokens.flatten())

    model, tokens = Transformer().cuda(), torch.randint(512, (4, 64), device="cuda")

    def results_of(function):
        model.zero_grad()
        with torch.no_grad(), torch.autocast("cuda", torch.float16):
            served = function(tokens)
        loss = function(tokens)
        loss.backward()
        return [served, loss, *(each.grad for each in model.parameters())]

    compiled = torch.compile(model, backend="nvfuser")
    for _ in range(5):  # later calls are planned and captured
        results = results_of(compiled)
    if sys.argv[1:] != ["--warm-up"]:
        torch.testing.assert_close(results, results_of(model), rtol=1e-2, atol=1e-2)
        print(nvfuser.stats()["nvrtc_compiles"], nvfuser.stats()["kernel_launches"] > 0)
"""


def run_build(folder, script, options, arguments=(), **environment):
    (folder / "script.py").write_text(textwrap.dedent(script))
    command = [
        sys.executable,
        "-m",
        "nvfuser",
        "build",
        "--without-landlock",
        "-o",
        "model.kernels",
        *options,
        "script.py",
        *arguments,
    ]
    search_path = [str(Path(each).resolve()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(search_path), **environment}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)


def transformer_pack(folder, target, **environment):
    finished = run_build(folder, TRANSFORMER, ["--target", target], ["--warm-up"], NVFUSER_ENABLE="", **environment)
    assert finished.returncode == 0, finished.stderr
    return folder / "model.kernels"


def test_a_transformer_is_built_even_under_the_servers_variables(tmp_path):
    path = transformer_pack(tmp_path, "L4", NVFUSER_DISABLE="compile")
    pack = Pack.from_bytes(path.read_bytes())
    assert [(target.architecture, target.sm_count) for target in pack.targets] == [(89, 58)]
    assert pack.kernel_count >= 10
    assert all(b"\nsm_89 " in entry and b"\x7fELF" in entry for entry in pack.entries.values())


def test_a_kernel_that_draws_can_be_dumped(tmp_path):
    script = """
        import torch, nvfuser
        nvfuser.fuse(lambda x: torch.nn.functional.dropout(x))(torch.ones(64, device="cuda"))
    """
    finished = run_build(tmp_path, script, ["--target", "H100"], NVFUSER_ENABLE="", NVFUSER_DUMP="segmented_fusion")
    assert "uniform" in finished.stdout, finished.stderr


@pytest.mark.gpu
def test_a_pack_built_without_the_gpu_serves_it_without_nvrtc(tmp_path):
    path = transformer_pack(tmp_path, "sm_{}{}".format(*torch.cuda.get_device_capability()))
    finished = run_python(
        TRANSFORMER,
        NVFUSER_KERNELS=str(path),
        NVFUSER_CACHE_DIR=str(tmp_path / "server"),
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "server's torch"),
        **without_nvrtc(tmp_path),
    )
    assert finished.stdout == "0 True\n", finished.stderr


SAVER = """
    import io, os, pathlib, shutil, subprocess, sys, tempfile
    import numpy, safetensors.torch, torch

    model = torch.nn.Linear(128, 128)
    model.load_state_dict(torch.load("real/model.pt"))
    weight = model.cuda().weight.detach()
    array = weight.cpu().numpy()
    scratch = pathlib.Path(tempfile.mkdtemp())
    (scratch / "zeros").write_bytes(array.tobytes())
    (scratch / "link").symlink_to(os.path.abspath("real/model.pt"))
    attempts = {
        "torch": lambda: torch.save(model.state_dict(), "real/model.pt"),
        "torch, to a new file": lambda: torch.save(weight, pathlib.Path("real/newer.pt")),
        "torch, to an open file": lambda: torch.save(weight, open("real/model.pt", "wb")),
        "torch, in its old format": lambda: torch.save(weight, "real/model.pt", _use_new_zipfile_serialization=False),
        "torch, for an upload": lambda: torch.save(weight, io.BytesIO()),
        "TorchScript": lambda: torch.jit._script.script(model).save("real/model.pt"),
        "safetensors": lambda: safetensors.torch.save_file({"weight": weight}, "real/model.pt"),
        "safetensors, for an upload": lambda: safetensors.torch.save_file({"weight": weight}, scratch / "upload"),
        "numpy": lambda: numpy.save("real/array.npy", array),
        "numpy, raw": lambda: array.tofile("real/array.npy"),
        "numpy, mapped": lambda: numpy.load("real/array.npy", mmap_mode="r+").fill(0),
        "a link": lambda: (scratch / "link").write_bytes(b""),
        "replacing": lambda: os.replace(scratch / "zeros", "real/model.pt"),
        "truncating": lambda: os.truncate("real/model.pt", 0),
        "making room": lambda: shutil.rmtree("real"),
        "a new folder": lambda: os.mkdir("real/step-2"),
    }
    for name, attempt in attempts.items():
        try:
            attempt()
        except PermissionError as error:
            remedy = str(error).split("`--writable ")[1].split("`")[0]
            assert os.path.isdir(remedy) and not remedy.startswith(tempfile.gettempdir()), (name, error)
        else:
            sys.exit(f"{name} was allowed")
    if sys.argv[1:] == ["--native"]:
        assert subprocess.run(["cp", scratch / "zeros", "real/model.pt"]).returncode != 0

    shutil.rmtree(scratch)
    os.makedirs("real", exist_ok=True)
    pathlib.Path(torch.hub.get_dir(), "download").touch()
    torch.save(weight, "logs/zeros.pt")
    torch.compile(lambda x: x * 2 + 1, backend="nvfuser")(weight)
"""


def contents_of(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def checkpoints(tmp_path, monkeypatch):
    numpy = pytest.importorskip("numpy")
    pytest.importorskip("safetensors")
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "huggingface"))
    for name in "real", "logs", "scratch":
        (tmp_path / name).mkdir()
    torch.save(torch.nn.Linear(128, 128).state_dict(), tmp_path / "real" / "model.pt")
    numpy.save(tmp_path / "real" / "array.npy", numpy.ones(8))
    return contents_of(tmp_path / "real")


def test_made_up_values_reach_only_the_folders_that_are_named(tmp_path, checkpoints):
    arguments = ["--native"] if landlock.is_available() else []
    finished = run_build(tmp_path, SAVER, ["--target", "H100", "--writable", "logs"], arguments)
    assert contents_of(tmp_path / "real") == checkpoints
    assert finished.returncode == 0, finished.stderr
    assert torch.load(tmp_path / "logs" / "zeros.pt", map_location="cpu").shape == (128, 128)


def test_without_landlock_the_usual_writers_are_still_refused(tmp_path, checkpoints):
    (tmp_path / "script.py").write_text(textwrap.dedent(SAVER))
    finished = run_python(
        f"""
        import os
        from nvfuser._tools import build_kernels
        from nvfuser._tools import landlock

        os.chdir({str(tmp_path)!r})
        landlock._CREATE_RULESET = -1
        build_kernels._rehearse("H100", "scratch/part", {json.dumps(["logs"])!r}, "script.py")
        """,
        CUDA_VISIBLE_DEVICES="",
        TMPDIR=str(tmp_path / "scratch"),
        TORCHINDUCTOR_CACHE_DIR=str(tmp_path / "scratch" / "torch"),
    )
    assert contents_of(tmp_path / "real") == checkpoints
    assert finished.returncode == 0, finished.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gpus": ["H100", "H1000"]}, "expected a target among .* but got 'H1000'"),
        ({"script": Path("absent.py")}, "there is no file absent.py"),
        ({"output": Path("script.py")}, "--output must name a file, other than the script"),
        ({"output": Path("absent/model.kernels")}, "in a folder that exists"),
        ({"writable": [Path("absent")]}, "--writable must name a folder that exists"),
        ({"needs_landlock": True}, "this system has no Landlock"),
        ({}, r"script.py did not finish for H100 \(exit status 3\), so no pack is written"),
    ],
)
def test_a_failed_build_leaves_the_old_pack(tmp_path, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(subprocess, "run", lambda command, **_: subprocess.CompletedProcess(command, 3))
    script, output = Path("script.py"), Path("model.kernels")
    script.touch()
    output.write_text("old")
    monkeypatch.setattr(landlock, "_CREATE_RULESET", -1)
    usual = {"gpus": ["H100"], "output": output, "script": script, "arguments": [], "writable": []}
    with pytest.raises(SystemExit, match=f"build: .*{message}"):
        build(**usual | {"needs_landlock": False} | change)
    assert contents_of(tmp_path) == {"script.py": b"", "model.kernels": b"old"}
