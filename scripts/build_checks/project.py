"""Configuring and building a copy of the checkout, and mocks for what a machine may lack."""

import importlib.util
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TORCH = Path(importlib.util.find_spec("torch").origin).parent
SETTINGS = re.compile(
    r"(CMAKE_(?!BUILD_PARALLEL)|CUDA|SKBUILD_|USE_|NVFUSER_).*|CONDA_PREFIX|MAX_JOBS|BUILD_TEST|TORCH_CUDA_ARCH_LIST"
)
NVCC = """
case "$*" in
  --dryrun*) echo '#$ _HERE_={folder}' >&2 ;;
  --list-gpu-code) echo sm_75 sm_80 sm_86 sm_87 sm_89 sm_90 sm_100 sm_120 ;;
  *) for output; do :; done; echo built > "$output" ;;
esac
"""
PARENT = """
cmake_minimum_required(VERSION 3.26)
project(parent LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
add_custom_target(_C)
{torch}
add_executable(my_program user.cpp)
{from_the_manual}
"""
USER = """
#include <nvfuser/fusion.h>
#include <nvfuser/ops/all_ops.h>
static_assert(__cplusplus == 201703L);
int main() {
  nvfuser::Fusion fusion;
  nvfuser::FusionGuard guard(&fusion);
  auto* x = nvfuser::TensorViewBuilder().ndims(2).build();
  fusion.addInput(x);
  fusion.addOutput(nvfuser::sum(x, {1}));
  return fusion.outputs().size() != 1;
}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def program(path, script):
    write(path, f"#!/bin/sh\n{script}\n").chmod(0o755)
    return path


def toolkit(root, include="include"):
    """Enough of one to configure with."""
    write(root / include / "cuda.h", "CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH\n")
    write(root / include / "nvrtc.h", "nvrtcGetCUBIN\n")
    program(root / "bin" / "nvcc", NVCC.format(folder=root / "bin"))
    return root


def summary_of(output):
    return dict(re.findall(r"^ {5}(\w[\w .+]*): +(.*)$", output.partition("-- nvfuser ")[2], re.MULTILINE))


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.source = folder / "source"
        self.build = self.source / "build" / "check"
        for name in "cmake", "csrc", "include", "python", "tests/cpp":
            shutil.copytree(ROOT / name, self.source / name, ignore=shutil.ignore_patterns("__pycache__"))
        for name in "CMakeLists.txt", "CMakePresets.json", "pyproject.toml", "README.md", ".gitignore":
            shutil.copy(ROOT / name, self.source)
        self.variables = {name: value for name, value in os.environ.items() if not SETTINGS.fullmatch(name)}
        self.variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self.variables["CCACHE_BASEDIR"] = str(folder)

    def attempt(self, *command, **variables):
        variables = self.variables | {name: str(value) for name, value in variables.items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        return subprocess.run(command, cwd=self.folder, env=variables, text=True, check=False, **pipes)

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout
        return result.stdout

    def cmake(self, *options):
        python = f"-DPython_EXECUTABLE={sys.executable}"
        return "cmake", "-G", "Ninja", "-S", self.source, "-B", self.build, python, *options

    def configure(self, *options, **variables):
        """Return the summary."""
        return summary_of(self.run(*self.cmake(*options), **variables))

    def refusal(self, *options, **variables):
        """Return the output of a configuration that must fail, unwrapped."""
        result = self.attempt(*self.cmake(*options), **variables)
        assert result.returncode != 0, result.stdout
        return " ".join(result.stdout.split())

    def ninja(self, *arguments):
        return self.run("ninja", "-C", self.build, *arguments)

    def step_for(self, ending):
        """The step of the build whose output has this ending."""
        steps = json.loads(self.ninja("-t", "compdb"))
        return next(step for step in steps if step["output"].endswith(ending) and step["command"])

    def command_for(self, ending):
        return self.step_for(ending)["command"]

    def put_in_a_parent(self, torch):
        """`torch` is the CMake with which the parent finds or builds Torch."""
        block = (ROOT / "docs" / "building.md").read_text().partition("```cmake")[2].partition("```")[0]
        (self.folder / "nvfuser").symlink_to(self.source)
        write(self.folder / "CMakeLists.txt", PARENT.format(torch=torch, from_the_manual=block))
        write(self.folder / "user.cpp", USER)
        self.source = self.folder
