"""C++ that is built against the installed wheel: the examples, the executors' tests, the manual and the headers."""

import importlib.metadata
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
from manual import ROOT, blocks_of
from support import DEVICE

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

MORE_FUNCTIONS = """
  module.def("first", [](const at::Tensor& x) { return compile_sinh().run({x})[0]; });
  module.def("all", [](const at::Tensor& x) { return compile_sinh().run({x}); });
"""
MORE_CALLS = """
torch.testing.assert_close([fused_sinh.first(x), fused_sinh.all(x)], [x.sinh(), [x.sinh()]])
with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
    for given in x, mode.from_tensor(x)[1:]:
        try:
            fused_sinh.sinh(given)
        except RuntimeError as error:
            print(error)
"""

MANUALS_MAIN = """
#include <ATen/ATen.h>
int main() {{
{statements}
  const at::Tensor ones = at::ones({{3, 8}});
  NVF_CHECK(half_sum(ones).equal(at::full({{3}}, 4.0)) && half_sum_by_pairs(ones).equal(half_sum(ones)));
}}
"""
MANUALS_PROJECT = """
cmake_minimum_required(VERSION 3.18)
project(manual LANGUAGES CXX)
add_executable(program main.cpp)
"""


def configure(user, source, *settings):
    prefix = user.python("-c", "import nvfuser; print(nvfuser.utils.cmake_prefix_path)").strip()
    assert Path(prefix).is_relative_to(user.package)
    prefixes = f"-DCMAKE_PREFIX_PATH={prefix};{torch.utils.cmake_prefix_path}"
    user.run("cmake", "-S", source, "-B", "build", "-G", "Ninja", prefixes, *settings)


def configure_tests(user):
    configure(user, Path(__file__).parent, f"-DEXPECTED_VERSION={importlib.metadata.version('nvfuser')}")


def build(user, program):
    user.run("cmake", "--build", "build", "--target", program)
    return user.folder / "build" / program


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
    configure(user, source)
    output = user.run(build(user, "rms_norm"), TMPDIR=str(scratch))
    assert list(scratch.glob("nvfuser-*")) == []
    assert output.count("__global__") == 1
    assert f"On {DEVICE}, the result matches torch's." in output


def test_python_extension(user):
    source = shutil.copytree(ROOT / "examples" / "python_extension", user.folder / "source")
    # One build serves for the example and for what it does not show.
    with (source / "run.py").open("a") as script:
        script.write(MORE_CALLS)
    text = (source / "sinh.cc").read_text()
    (source / "sinh.cc").write_text(text.replace("  module.def(", MORE_FUNCTIONS + "  module.def(", 1))
    output = user.python(source / "run.py")
    assert f"On {DEVICE}, 1 kernel matches torch's sinh." in output
    assert "torch made a tensor with no data" in output
    assert "input 0: expected a tensor with data" in output


def test_executors(user):
    sources = (Path(__file__).with_name(name).read_text() for name in ("executors_test.cpp", "gradients_test.cpp"))
    tests = len(re.findall(r"^TEST\(", "".join(sources), re.MULTILINE))
    configure_tests(user)
    assert f"{tests} passed, 0 failed" in user.run(build(user, "executors_test"))


@pytest.mark.gpu
def test_graph_capture(user):
    configure_tests(user)
    if "graph_capture_test" not in (user.folder / "build" / "build.ninja").read_text():
        pytest.skip("needs CUDA's headers")
    assert "1 passed, 0 failed" in user.run(build(user, "graph_capture_test"))


def test_headers_stand_alone_without_torch(user):
    result = check_syntax(user, [including(user, header) for header in HEADERS_WITHOUT_TORCH], "-std=c++17")
    assert result.returncode == 0, result.stderr


def test_headers_compile_strictly(user):
    file = including(user, *HEADERS_ON_TORCH, *HEADERS_WITHOUT_TORCH)
    for standard in "c++17", "c++20":
        result = check_syntax(user, [file], f"-std={standard}", "-isystem", TORCH_HEADERS)
        assert result.returncode == 0, result.stderr


def test_the_manual_runs(user):
    def joined(page, language):
        return "".join(block.text for block in blocks_of(ROOT / "docs" / page, language))

    main = MANUALS_MAIN.format(statements=joined("cpp-fusion.md", "cpp"))
    (user.folder / "main.cpp").write_text(joined("cpp.md", "cpp") + main)
    (user.folder / "CMakeLists.txt").write_text(MANUALS_PROJECT + joined("cpp.md", "cmake"))
    configure(user, user.folder)
    user.run(build(user, "program"))


def test_the_old_string_abi_is_refused(user):
    result = check_syntax(user, [including(user, "fusion_guard.h")], "-D_GLIBCXX_USE_CXX11_ABI=0")
    assert "nvfuser needs _GLIBCXX_USE_CXX11_ABI=1" in result.stderr


def test_the_library_links_neither_torch_nor_python(user):
    symbols = user.run("nm", "--dynamic", "--demangle", user.package / "lib" / "libnvfuser_codegen.so")
    assert "nvfuser::HostExecutor::run" in symbols
    assert re.findall(r"\b(?:at|c10|torch)::\w+|\b_?Py[A-Z_]\w+", symbols) == []
    assert "std::filesystem::remove_all" not in symbols, "torch 2.11's libtorch exports one that crashes"
