"""Each setting changes the commands of the build. These configure, and compile next to nothing."""

import sys

import pytest
from project import program, summary_of, toolkit

CORE = "csrc/ir/fusion.cpp.o"


def test_the_defaults(project):
    summary = project.configure()
    assert (summary["Build type"], summary["C++ tests"]) == ("Release", "OFF")
    assert {"-O2", "-std=gnu++20", "-Winvalid-pch"} <= set(project.command_for(CORE).split())
    assert "nvfuser_tests" not in project.ninja("-t", "targets")


def test_pip_passes_on_each_setting_and_then_forgets_it(project):
    def configure(**variables):
        only_configure = ["build.targets=rebuild_cache", "install.components=none", f"build-dir={project.build}"]
        options = ["-v", "--no-deps", "--no-build-isolation", *(f"--config-settings={each}" for each in only_configure)]
        output = project.run(sys.executable, "-m", "pip", "wheel", *options, project.source, **variables)
        return summary_of(output.replace("\n  ", "\n"))

    nvcc = toolkit(project.folder / "cuda") / "bin" / "nvcc"
    launcher = program(project.folder / "launcher", 'exec "$@"')
    configure(
        MAX_JOBS=1,
        CMAKE_BUILD_TYPE="Debug",
        CMAKE_CXX_STANDARD=23,
        CMAKE_CXX_COMPILER_LAUNCHER=launcher,
        CMAKE_CUDA_COMPILER_LAUNCHER=launcher,
        CMAKE_CUDA_COMPILER=nvcc,
        TORCH_CUDA_ARCH_LIST="8.0;9.0a",
        USE_PRECOMPILED_HEADERS=1,
        BUILD_TEST=1,
    )
    core, kernel = project.command_for(CORE), project.command_for("strided_copy.fatbin")
    assert core.startswith(f"{launcher} ")
    assert {"-g", "-std=gnu++23", "-Winvalid-pch"} <= set(core.split())
    assert f"{launcher} {nvcc} " in kernel
    assert "arch=compute_80,code=sm_80 -gencode=arch=compute_90a,code=sm_90a --" in kernel
    assert "pool nvfuser_jobs\n  depth = 1" in (project.build / "CMakeFiles" / "rules.ninja").read_text()
    assert "pool = nvfuser_jobs" in (project.build / "build.ninja").read_text()
    assert "nvfuser_tests" in project.ninja("-t", "targets")

    assert "CUDA" in configure(USE_CUDA=0)
    assert configure(CMAKE_CUDA_COMPILER=nvcc, CUDA_COMPUTE_CAP=89)["Architectures"] == "sm_89, from CUDA_COMPUTE_CAP"
    assert {"-O2", "-std=gnu++20"} <= set(project.command_for(CORE).split())
    assert "nvfuser_jobs" not in (project.build / "build.ninja").read_text()


def test_without_cuda_or_precompiled_headers_as_cpp_17(project):
    project.configure(USE_CUDA=0, USE_PRECOMPILED_HEADERS="off", CMAKE_CXX_STANDARD=17)
    commands = project.ninja("-t", "commands")
    assert [word for word in ("nvcc", "gpu.cpp", "nvrtc_compiler.cpp", "pch") if word in commands] == []
    assert [header.name for header in (project.build / "generated").glob("*.h")] == []
    assert "-std=gnu++20" in project.command_for(CORE)
    project.ninja(project.step_for("without_cuda.cpp.o")["output"])


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("USE_CUDA", "nope", "USE_CUDA must be 1 or 0"),
        ("MAX_JOBS", "0", "MAX_JOBS must be a whole number above 0"),
        ("CMAKE_BUILD_TYPE", "Relase", "must be Release, Debug"),
        ("CMAKE_CXX_STANDARD", "14", "must be 17, 20"),
        ("CMAKE_CUDA_COMPILER", "/absent/nvcc", "/absent/nvcc, which is no program"),
    ],
)
def test_a_bad_value_is_refused(project, name, value, message):
    assert message in project.refusal(**{name: value})


@pytest.mark.parametrize(
    ("preset", "flag"), [("release", "-O2"), ("debug", "-g"), ("sanitizers", "-fsanitize=address,undefined")]
)
def test_presets(project, preset, flag):
    project.run("cmake", "-S", project.source, "--preset", preset, CMAKE_CUDA_COMPILER="OFF")
    project.build = project.source / "build" / preset
    assert flag in project.command_for(CORE).split()
