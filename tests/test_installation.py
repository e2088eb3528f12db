"""Importing, finding NVRTC, `python -m nvfuser doctor` and `patch-nvfuser`."""

import importlib.metadata
import os
import subprocess
import sys

import pytest
from support import DEVICE, run_python

from nvfuser import _C
from nvfuser._tools.doctor import doctor


def fake_library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [*os.environ.get("CXX", "c++").split(), "-shared", "-fPIC", f"-Wl,-soname,{path.name}", "-xc++", "-"]
    subprocess.run([*command, "-o", path], input=f'extern "C" {{ {source} }}', text=True, check=True)
    return path


def test_importing_does_not_start_cuda_or_load_the_compiler_stack():
    result = run_python("""
        import sys, torch
        def cuda_libraries():
            return {line.split()[-1] for line in open("/proc/self/maps") if "libcuda." in line or "libnvrtc" in line}
        libraries, modules = cuda_libraries(), set(sys.modules)
        import nvfuser
        assert not torch.cuda.is_initialized()
        assert cuda_libraries() == libraries
        assert not {"torch._dynamo", "sympy"} & (set(sys.modules) - modules)
    """)
    assert result.returncode == 0, result.stderr


def test_torch_chooses_the_cpp_library():
    result = run_python("import sys, nvfuser; print(*(name for name in sys.modules if name.endswith('._C')))")
    loaded = result.stdout.split()
    assert loaded.index("torch._C") < loaded.index("nvfuser._C")


def test_the_doctor_reports_and_tests():
    result = subprocess.run([sys.executable, "-m", "nvfuser", "doctor"], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    report = {name: finding.strip() for name, _, finding in (line.partition(":") for line in result.stdout.split("\n"))}
    assert report["Cache"] == os.environ["NVFUSER_CACHE_DIR"]
    assert report["NVRTC"] == ", ".join(_C.nvrtc_library())
    assert report["Test on emulator"].endswith("kernels match torch")
    if DEVICE == "cuda":
        assert report["Test on GPU"].endswith("kernels match torch")
    else:
        assert report["Test of NVRTC"].endswith("kernels compile for sm_90")


def test_the_doctor_names_a_fault_and_its_remedy(monkeypatch, tmp_path, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert not doctor()
    report = capsys.readouterr().out
    assert "(Not a directory); set NVFUSER_CACHE_DIR" in report
    assert report.endswith("Failed: Cache\n")


def test_patch_nvfuser_has_nothing_to_do(capsys):
    (command,) = importlib.metadata.distribution("nvfuser").entry_points.select(name="patch-nvfuser")
    assert command.load()() is None
    assert "Nothing needs patching" in capsys.readouterr().out


@pytest.mark.skipif(DEVICE == "cuda", reason="the real driver would be loaded")
def test_nvrtc_is_sought_on_pythons_path_and_must_be_one_that_the_driver_can_run(tmp_path):
    packaged = tmp_path / "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
    packaged.parent.mkdir(parents=True)
    fake_library(packaged, "int nvrtcVersion(int* major, int* minor) { *major = 12; *minor = 0; return 0; }")
    driver = fake_library(tmp_path / "libcuda.so.1", "int cuDriverGetVersion(int* v) { *v = 11080; return 0; }")
    result = run_python(f"""
        import ctypes, sys, torch
        sys.path.append("{tmp_path}")
        from nvfuser import _C
        ctypes.CDLL("{driver}")
        print(_C.driver_version())
        _C.nvrtc_library()
    """)
    assert result.stdout == "11080\n"
    assert f"{packaged} (too new for the driver, which runs CUDA 11)" in result.stderr
