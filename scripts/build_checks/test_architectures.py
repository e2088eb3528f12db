"""What nvcc builds the fixed kernels for, and when."""

import os
import shutil
import subprocess
import sys
import time

import pytest
from project import ROOT, program, toolkit


def choose(folder, arch_list="", compute_cap="", gpus=""):
    program(toolkit(folder) / "bin" / "nvidia-smi", f"printf '{gpus}'")
    command = [sys.executable, ROOT / "cmake" / "cuda_architectures.py", folder / "bin/nvcc", arch_list, compute_cap]
    result = subprocess.run(command, env={"PATH": str(folder / "bin")}, capture_output=True, text=True, check=False)
    return " ".join(result.stdout.strip().split(";")[1:]), result


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"arch_list": "8.0;9.0"}, "sm_80 sm_90"),
        ({"arch_list": " 8.0  8.6, 9.0+PTX;"}, "sm_80 sm_86 sm_90 compute_90"),
        ({"arch_list": '"9.0a 12.0 +ptx"'}, "sm_90a sm_120 compute_120"),
        ({"arch_list": "Hopper;9.0;ampere"}, "sm_90 compute_90 sm_80 sm_86 compute_86"),
        ({"arch_list": "10.0", "compute_cap": "90", "gpus": "8.0\n"}, "sm_100"),
        ({"compute_cap": "90", "gpus": "8.0\n"}, "sm_90"),
        ({"arch_list": "native", "compute_cap": "90", "gpus": "8.0\n"}, "sm_80"),
        ({"arch_list": "Ampere+Tegra\r\n"}, "sm_87"),
        ({"compute_cap": "9.0"}, "sm_90"),
        ({"compute_cap": "sm_120"}, "sm_120"),
        ({"gpus": "9.0\n8.6\n9.0\n"}, "sm_86 sm_90"),
        ({"arch_list": " "}, "sm_75 sm_80 sm_90 sm_100 sm_120 compute_120"),
    ],
)
def test_choices(tmp_path, given, expected):
    codes, result = choose(tmp_path, **given)
    assert (codes, result.stderr) == (expected, "")


def test_a_gpu_that_is_newer_than_nvcc_gets_ptx(tmp_path):
    codes, result = choose(tmp_path, gpus="13.0\n")
    assert codes == "compute_120"
    assert "does not know the GPU's sm_130" in result.stderr


@pytest.mark.parametrize("word", ["13.0", "7.0", "9", "8.0a", "Hoper", "9.0+"])
def test_what_cannot_be_built_is_refused(tmp_path, word):
    _, result = choose(tmp_path, f"8.0;{word}")
    assert result.returncode != 0
    assert f"asks for '{word}', which this nvcc cannot build. The choices are 7.5, 8.0, 8.6" in result.stderr


def test_native_needs_a_gpu(tmp_path):
    assert "asks for 'native', but no GPU" in choose(tmp_path, "native")[1].stderr


def test_a_refusal_stops_the_configuration(project):
    assert "The choices are" in project.refusal(CUDA_HOME=toolkit(project.folder / "cuda"), CUDA_COMPUTE_CAP=70)


def test_a_kernel_is_rebuilt_when_it_or_its_headers_change(project):
    if not shutil.which("nvcc"):
        project.variables["CUDA_HOME"] = str(toolkit(project.folder / "cuda"))
    project.configure(TORCH_CUDA_ARCH_LIST="9.0")
    fatbin = "generated/strided_copy.fatbin"
    assert "strided_copy.cu for sm_90" in project.ninja(fatbin)
    for name, is_used in ("reduction.cuh", False), ("hardware.cuh", True), ("strided_copy.cu", True):
        time.sleep(0.05)  # the times of files advance in ticks
        os.utime(project.source / "csrc" / "device" / name)
        assert ("strided_copy.cu for" in project.ninja(fatbin)) == is_used
    project.configure()
    assert "no work to do" in project.ninja(fatbin)


def test_with_no_nvcc_an_empty_fatbin_is_embedded(project):
    assert project.configure(CMAKE_CUDA_COMPILER="OFF")["nvcc"].startswith("none")
    project.ninja("generated/strided_copy.fatbin.inc")
    assert (project.build / "generated" / "strided_copy.fatbin.inc").read_text() == ""
