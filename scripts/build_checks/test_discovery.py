"""Where Torch and CUDA are found, and what is said when they are not."""

import shutil
import sys
from pathlib import Path

from project import TORCH, program, toolkit, write


def torch_headers(dlpack_folder, fmt_folder):
    write(dlpack_folder / "ATen" / "dlpack.h", (TORCH / "include" / "ATen" / "dlpack.h").read_text())
    write(fmt_folder / "fmt" / "base.h", "")


def bare_python(project):
    """The option for a Python with no packages."""
    project.run(sys.executable, "-m", "venv", "--without-pip", "bare")
    return f"-DPython_EXECUTABLE={project.folder / 'bare' / 'bin' / 'python'}"


def test_cuda_is_looked_for_in_order(project):
    names = ["CUDA_HOME", "CUDA_PATH", "CUDA_ROOT", "CUDA_TOOLKIT_ROOT_DIR"]
    roots = {name: toolkit(project.folder / name) for name in names}
    roots["CONDA_PREFIX"] = toolkit(project.folder / "conda", "targets/x86_64-linux/include")
    behind_a_script = toolkit(project.folder / "on_path")
    program(project.folder / "scripts" / "nvcc", f'exec {behind_a_script}/bin/nvcc "$@"')
    from_pip = toolkit(project.folder / "packages" / "nvidia" / "cu13")
    others = {"PATH": f"{project.folder}/scripts:{project.variables['PATH']}", "PYTHONPATH": from_pip.parents[1]}

    def check(root):
        summary = project.configure(**roots, **others)
        assert all(Path(summary[name]).is_relative_to(root) for name in ("cuda.h", "nvrtc.h", "nvcc")), summary

    for name in list(roots):
        check(roots[name])
        del roots[name]
    check(behind_a_script)
    shutil.rmtree(behind_a_script)
    check(from_pip)


def test_missing_cuda_headers(project):
    old = project.folder / "old"
    write(old / "include" / "cuda.h", "#define CUDA_VERSION 11020\n")
    program(project.folder / "scripts" / "nvcc", "exit 1")
    usual = ";".join(map(str, ["/usr", "/opt/cuda", *Path("/usr/local").glob("cuda*")]))
    message = project.refusal(
        bare_python(project),
        f"-DCMAKE_IGNORE_PREFIX_PATH={usual}",
        CMAKE_PREFIX_PATH=TORCH,
        CUDA_HOME=old,
        CUDA_PATH="/absent",
        PATH=f"{project.folder}/scripts:{project.variables['PATH']}",
    )
    assert "pip install nvidia-cuda-runtime nvidia-cuda-nvrtc`, set CUDA_HOME, or build with USE_CUDA=0" in message
    assert f"Looked in: {old}/include (too old) /absent/include" in message


def test_an_nvcc_that_fails_is_passed_over_unless_it_was_named(project):
    root = toolkit(project.folder / "cuda")
    nvcc = program(root / "bin" / "nvcc", "echo unsupported GNU version; exit 1")
    assert project.configure(CUDA_HOME=root)["nvcc"].startswith("none")
    assert "unsupported GNU version" in project.refusal(f"-DCMAKE_CUDA_COMPILER={nvcc}")


def test_missing_torch(project):
    message = project.refusal(bare_python(project), CMAKE_PREFIX_PATH="/absent")
    assert "pip install 'torch>=2.10'`" in message
    assert "Looked in: /absent/include" in message


def test_the_prefix_path_comes_before_pythons_torch(project):
    other = project.folder / "libtorch"
    torch_headers(other / "include", other / "include")
    assert project.configure(USE_CUDA=0, CMAKE_PREFIX_PATH=other / "share" / "cmake")["Torch"] == f"{other}/include"
    write(other / "include" / "ATen" / "dlpack.h", "")
    assert "needs torch 2.10 or later" in project.refusal(f"-DCMAKE_PREFIX_PATH={other}")


def test_a_torch_that_is_installed_for_development(project):
    """Its Python is in the source tree. What was built is there too, or in a second folder of the package."""
    sources, built = project.folder / "pytorch" / "torch", project.folder / "built" / "torch"
    finder = f"""
import sys, importlib.util
class Finder:
    def find_spec(name, *rest):
        if name == "torch":
            folders = ["{sources}", "{built}"]
            return importlib.util.spec_from_file_location(name, "__init__.py", submodule_search_locations=folders)
sys.meta_path.insert(0, Finder)
"""
    write(project.folder / "hooks" / "sitecustomize.py", finder)
    for folder in built, sources:
        torch_headers(folder / "include", folder / "include")
        assert project.configure(USE_CUDA=0, PYTHONPATH=project.folder / "hooks")["Torch"] == f"{folder}/include"


def test_in_a_parent_that_builds_torch(project):
    tree = project.folder / "pytorch"
    write(tree / "CMakeLists.txt", "project(Torch CXX)")
    torch_headers(tree / "aten" / "src", tree / "third_party" / "fmt" / "include")
    project.put_in_a_parent("add_subdirectory(pytorch)")
    summary = project.configure(USE_CUDA=0)
    assert (summary["Torch"], summary["fmt"]) == (f"{tree}/aten/src", f"{tree}/third_party/fmt/include")


def test_in_a_parent_that_has_found_torch(project):
    found = project.folder / "libtorch"
    found.symlink_to(TORCH)
    project.put_in_a_parent(f"set(TORCH_INSTALL_PREFIX {found})")  # as find_package(Torch) does
    assert project.configure(USE_CUDA=0)["Torch"].endswith(f"{found}/include")
    command = project.command_for("user.cpp.o")
    assert [flag for flag in ("-Wall", "-O2", "csrc") if flag in command] == []
    project.run("sh", "-c", f"cd {project.build} && {command}")
