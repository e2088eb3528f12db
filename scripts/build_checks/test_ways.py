"""Each way to build gives a package that passes its self-test outside the checkout."""

import importlib.metadata
import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest
from project import TORCH, write

pytestmark = pytest.mark.whole

IN_PLACE = ["--no-deps", "--no-build-isolation"]


@pytest.fixture(autouse=True)
def _cheap_builds(project):
    project.variables["SKBUILD_CMAKE_DEFINE"] = "CMAKE_CXX_FLAGS_RELEASE=-O0"
    project.variables["TMPDIR"] = str(project.folder)  # where ccache makes paths relative
    if shutil.which("ccache"):
        project.variables["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
        project.variables.setdefault("CXX", "c++")  # pip would say g++, which ccache takes for another compiler
        project.variables["CCACHE_NOHASHDIR"] = "1"  # so that the builds with -g share objects too


@pytest.fixture
def python(project):
    """A new environment that borrows torch and the build tools, but not the checkout's nvfuser."""
    project.run(sys.executable, "-m", "venv", "--without-pip", "venv")
    packages = site_packages(project)
    for borrowed in {TORCH.parent, Path(sysconfig.get_path("platlib"))}:
        for entry in borrowed.iterdir():
            if not re.search("nvfuser|__pycache__", entry.name) and not (packages / entry.name).exists():
                (packages / entry.name).symlink_to(entry)
    return project.folder / "venv" / "bin" / "python"


def site_packages(project):
    return next(project.folder.glob("venv/lib/*/site-packages"))


def pip(project, python, *arguments, **variables):
    project.run(python, "-m", "pip", *arguments, **variables)


def install_the_wheel(project, python):
    (wheel,) = project.folder.glob("*.whl")
    pip(project, python, "install", "--no-deps", wheel)
    return wheel


def doctor(project, python):
    report = project.run(python, "-m", "nvfuser", "doctor")
    assert str(site_packages(project)) in report.splitlines()[0]
    assert re.search(r"Test on emulator: \d kernels match torch", report)
    return report


def sections_of_the_library(project):
    return project.run("readelf", "-S", site_packages(project) / "nvfuser" / "lib" / "libnvfuser_codegen.so")


def test_a_wheel_without_isolation(project, python):
    pip(project, python, "wheel", *IN_PLACE, project.source)
    install_the_wheel(project, python)
    doctor(project, python)
    assert "Nothing needs patching" in project.run(python.with_name("patch-nvfuser"))
    assert ".debug_info" not in sections_of_the_library(project)
    binaries = list((site_packages(project) / "nvfuser").rglob("*.so"))
    needed = re.findall(r"NEEDED.*\[(.*)\]", project.run("readelf", "-d", *binaries))
    assert "libnvfuser_codegen.so" in needed
    assert [name for name in needed if re.search("torch|c10|cuda|nvrtc|python", name)] == []


def test_a_wheel_with_isolation(project, python):
    pinned = write(project.folder / "constraints.txt", f"torch=={importlib.metadata.version('torch')}\n")
    pip(project, python, "wheel", "--no-deps", project.source, PIP_CONSTRAINT=pinned, PIP_BUILD_CONSTRAINT=pinned)
    install_the_wheel(project, python)
    doctor(project, python)


def test_from_the_sdist_without_nvcc(project, python):
    pack = "import os, scikit_build_core.build as b; os.chdir('source'); b.build_sdist('..')"
    project.run(python, "-c", pack)
    pip(project, python, "install", *IN_PLACE, *project.folder.glob("*.tar.gz"), CMAKE_CUDA_COMPILER="OFF")
    assert "none built ahead of time" in doctor(project, python)


def test_from_git(project, python):
    git = ["git", "-C", project.source, "-c", "user.name=check", "-c", "user.email=check@localhost"]
    for arguments in ["init"], ["add", "."], ["commit", "-m", "All"]:
        project.run(*git, *arguments)
    pip(project, python, "install", *IN_PLACE, f"git+{project.source.as_uri()}")
    assert f"+git{project.run(*git, 'rev-parse', 'HEAD')[:7]}" in doctor(project, python)


def test_with_uv(project, python):
    pip(project, python, "install", "uv")
    project.run(python, "-m", "uv", "pip", "install", "--no-cache", *IN_PLACE, project.source)
    doctor(project, python)


def test_an_editable_install_picks_up_edits(project, python):
    pip(project, python, "install", *IN_PLACE, "--config-settings=editable.rebuild=true", "--editable", project.source)
    probe = "import nvfuser; print('counts:', *nvfuser.stats())"
    assert "counts: kernel_launches" in project.run(python, "-c", probe)
    edited = project.source / "csrc" / "python" / "bind_runtime.cpp"
    edited.write_text(edited.read_text().replace('"kernel_launches"_a', '"edited"_a'))
    assert "counts: edited" in project.run(python, "-c", probe)


def test_a_debug_build(project, python):
    pip(project, python, "install", *IN_PLACE, "--config-settings=cmake.build-type=Debug", project.source)
    doctor(project, python)
    assert ".debug_info" in sections_of_the_library(project)


def test_without_cuda(project, python):
    pip(project, python, "install", *IN_PLACE, project.source, USE_CUDA=0)
    assert "built with USE_CUDA=0" in doctor(project, python)
    for_a_gpu = "from nvfuser._doctor import _sample; fd, x = _sample('cpu'); fd.compile_for([x], target='sm_90')"
    assert "built with USE_CUDA=0, so it cannot compile" in project.attempt(python, "-c", for_a_gpu).stdout


def test_plain_cmake(project):
    project.run("cmake", "-S", project.source, "--preset", "release", "-DCMAKE_CXX_FLAGS_RELEASE=-O0")
    project.run("env", "-C", project.source, "cmake", "--build", "--preset", "release")
    project.run("cmake", "--install", project.source / "build" / "release", "--prefix", "prefix")
    assert (project.folder / "prefix" / "nvfuser" / "include" / "nvfuser" / "ops" / "all_ops.h").exists()


@pytest.mark.parametrize("preset", ["debug", "sanitizers"])
def test_a_preset_passes_the_cpp_tests(project, preset):
    in_source = "env", "-C", project.source
    project.run(*in_source, "cmake", "--preset", preset)
    project.run(*in_source, "cmake", "--build", "--preset", preset)
    project.run(*in_source, "ctest", "--preset", preset, "--no-tests=error")
    library = project.run("readelf", "-dS", project.source / "build" / preset / "libnvfuser_codegen.so")
    assert ".debug_info" in library
    assert ("libasan" in library) == (preset == "sanitizers")


def test_as_a_subdirectory(project):
    # For a CUDA build of torch, find_package needs a whole toolkit.
    is_for_cuda = (TORCH / "lib" / "libtorch_cuda.so").exists()
    project.put_in_a_parent("" if is_for_cuda else f"find_package(Torch REQUIRED PATHS {TORCH})")
    project.configure()
    project.ninja("my_program")
    project.run(project.build / "my_program")
