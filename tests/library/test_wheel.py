"""C++ that is built against the installed wheel: the examples, the executors' tests, the manual and the headers."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from support import DEVICE

ROOT = Path(__file__).resolve().parents[2]
COMPILER = os.environ.get("CXX", "c++")
TORCH_HEADERS = Path(torch.__file__).parent / "include"

HEADERS_WITHOUT_TORCH = [
    "fusion.h",
    "fusion_guard.h",
    "type.h",
    "ops/all_ops.h",
    "ops/arith.h",
    "ops/alias.h",
    "scheduler/tools/inlining.h",
    "id_model/id_model.h",
]
HEADERS_ON_TORCH = ["runtime/executor.h", "runtime/fusion_executor_cache.h", "scheduler/all_schedulers.h"]


def build_with_cmake(user, source):
    prefix = user.python("-c", "import nvfuser; print(nvfuser.utils.cmake_prefix_path)").strip()
    assert Path(prefix).is_relative_to(user.package)
    prefixes = f"-DCMAKE_PREFIX_PATH={prefix};{torch.utils.cmake_prefix_path}"
    user.run("cmake", "-S", source, "-B", "build", "-G", "Ninja", prefixes)
    user.run("cmake", "--build", "build")
    return user.folder / "build"


def check_syntax(user, files, *flags):
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{user.package / 'include'}"]
    return user.attempt(COMPILER, *strict, *flags, *files)


def including(user, *headers):
    file = user.folder / f"{headers[0].replace('/', '_')}.cpp"
    file.write_text("".join(f"#include <nvfuser/{header}>\n" for header in headers))
    return file


def test_cmake_program(user):
    source = shutil.copytree(ROOT / "examples" / "cmake_program", user.folder / "source")
    scratch = user.folder / "scratch"
    scratch.mkdir()
    output = user.run(build_with_cmake(user, source) / "rms_norm", TMPDIR=str(scratch))
    assert list(scratch.glob("nvfuser-*")) == []
    assert output.count("__global__") == 1
    assert f"On {DEVICE}, the result matches torch's." in output


def test_python_extension(user):
    source = shutil.copytree(ROOT / "examples" / "python_extension", user.folder / "source")
    assert f"On {DEVICE}, 1 kernel matches torch's sinh." in user.python(source / "run.py")


def test_executors(user):
    tests = len(re.findall(r"^TEST\(", Path(__file__).with_name("executors_test.cpp").read_text(), re.MULTILINE))
    assert f"{tests} passed, 0 failed" in user.run(build_with_cmake(user, Path(__file__).parent) / "executors_test")


def test_headers_stand_alone_without_torch(user):
    result = check_syntax(user, [including(user, header) for header in HEADERS_WITHOUT_TORCH], "-std=c++17")
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("standard", ["c++17", "c++20"])
def test_headers_and_manual_compile(user, standard):
    file = including(user, *HEADERS_ON_TORCH, *HEADERS_WITHOUT_TORCH)
    blocks = re.findall(r"^```cpp\n(.*?)^```", (ROOT / "docs" / "cpp.md").read_text(), re.MULTILINE | re.DOTALL)
    assert blocks
    file.write_text(file.read_text() + "".join(blocks))
    result = check_syntax(user, [file], f"-std={standard}", "-isystem", TORCH_HEADERS)
    assert result.returncode == 0, result.stderr


def test_the_old_string_abi_is_refused(user):
    result = check_syntax(user, [including(user, "fusion_guard.h")], "-D_GLIBCXX_USE_CXX11_ABI=0")
    assert "nvfuser needs _GLIBCXX_USE_CXX11_ABI=1" in result.stderr


def test_the_library_links_neither_torch_nor_python(user):
    symbols = user.run("nm", "--dynamic", "--demangle", user.package / "lib" / "libnvfuser_codegen.so")
    assert "nvfuser::HostExecutor::run" in symbols
    assert re.findall(r"\b(?:at|c10|torch)::\w+|\b_?Py[A-Z_]\w+", symbols) == []
    assert "std::filesystem::remove_all" not in symbols, "torch 2.11's libtorch exports one that crashes"
