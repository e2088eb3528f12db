"""Makes `.venv`, then installs and builds whatever is missing or out of date. The other scripts start here."""

from __future__ import annotations

import functools
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PYTHON = VENV / "bin" / "python"
BUILD = ROOT / "build" / "dev"
# Puts the folder of a torch that is reused on the path, after the packages of `.venv` itself.
BORROWED = "installed-torch.pth"
CORES = len(os.sched_getaffinity(0))


def succeeds(*command: str | Path) -> bool:
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def run(*command: str | Path, quiet: bool = False) -> None:
    """Run a command in the checkout, and exit if it fails. A quiet one prints only then."""
    result = subprocess.run(command, cwd=ROOT, text=True, stdout=subprocess.PIPE if quiet else None, check=False)
    if result.returncode:
        sys.exit(f"{result.stdout or ''}failed: {' '.join(map(str, command))}")


def _ask(python: str | Path, code: str) -> str:
    return subprocess.run([python, "-c", code], capture_output=True, text=True, check=False).stdout.strip()


def _folder_of(package: str, python: str | Path = PYTHON) -> str:
    return _ask(python, f"import importlib.util as u; print(u.find_spec('{package}').submodule_search_locations[0])")


def _site_packages() -> Path:
    return Path(_ask(PYTHON, "import sysconfig; print(sysconfig.get_path('platlib'))"))


def _pip_install(*arguments: str | Path) -> None:
    print("Installing", *arguments, flush=True)
    run(PYTHON, "-m", "pip", "install", "--quiet", *arguments)


def _once(name: str, key: str, action: Callable[[], None]) -> None:
    """Do `action` unless it has succeeded in this `.venv` with the same key."""
    stamp = VENV / f"{name}.stamp"
    digest = hashlib.sha256(key.encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        action()
        stamp.write_text(digest)


def _install_torch(requirement: str) -> None:
    if not requirement and not _folder_of("torch"):
        if installed := _folder_of("torch", sys.executable):
            print("Using the torch in", installed, flush=True)
            (_site_packages() / BORROWED).write_text(f"{Path(installed).parent}\n")
        else:
            requirement = "torch>=2.10"
    if requirement:
        _pip_install(requirement)
    # A CUDA build of torch brings NVRTC and the CUDA headers with it.
    if _ask(PYTHON, "import torch; print(torch.version.cuda)") == "None":
        _pip_install("nvidia-cuda-nvrtc==13.0.*", "nvidia-cuda-runtime==13.0.*")


def _install_tools(listed: Path) -> None:
    borrowed = _site_packages() / BORROWED
    if borrowed.exists():
        # A tool that pip found beside a borrowed torch would have no command in `.venv`. What the tools depend on
        # comes once that torch is in sight again, or pip would install a second one.
        hidden = borrowed.replace(borrowed.with_suffix(".hidden"))
        try:
            _pip_install("--no-deps", "-r", listed)
        finally:
            hidden.replace(borrowed)
    _pip_install("-r", listed)


def _install_package() -> None:
    print("Building nvfuser; the first time takes a few minutes", flush=True)
    settings = {"BUILD_TEST": "ON", "CMAKE_EXPORT_COMPILE_COMMANDS": "ON"}
    if shutil.which("ccache"):
        settings["CMAKE_CXX_COMPILER_LAUNCHER"] = "ccache"
    if os.environ.get("CI"):
        settings["NVFUSER_WERROR"] = "ON"
    defines = [f"--config-settings=cmake.define.{name}={value}" for name, value in settings.items()]
    options = ["--quiet", "--no-build-isolation", "--no-deps", f"--config-settings=build-dir={BUILD}", *defines]
    run(PYTHON, "-m", "pip", "install", *options, "--editable", ROOT)


def prepare(*requirement_files: str) -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"nvfuser needs Python 3.10 or later, but {sys.executable} is {sys.version.split()[0]}")
    if not os.environ.get("CXX") and not any(map(shutil.which, ("c++", "g++", "clang++"))):
        sys.exit("nvfuser needs a C++20 compiler, but there is none on PATH; install g++ or set CXX")
    if not (VENV / "bin" / "pip").exists():
        run(sys.executable, "-m", "venv", VENV)
    os.environ["PATH"] = f"{VENV / 'bin'}{os.pathsep}{os.environ.get('PATH', '')}"
    os.environ.setdefault("CCACHE_BASEDIR", str(ROOT))
    # Each compiler takes up to a gigabyte, and ninja's default is more of them than there are cores.
    os.environ.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(CORES))

    requirement = os.environ.get("NVFUSER_TORCH", "")
    _once("torch", requirement, lambda: _install_torch(requirement))
    for name in ("requirements.txt", *requirement_files):
        listed = ROOT / "scripts" / name
        _once(name, listed.read_text(), functools.partial(_install_tools, listed))

    if not (BUILD / "build.ninja").exists():
        (VENV / "package.stamp").unlink(missing_ok=True)
    _once("package", f"{ROOT} {(ROOT / 'pyproject.toml').read_text()}", _install_package)
    run("cmake", "--build", BUILD, quiet=True)
    run("cmake", "--install", BUILD, "--prefix", _site_packages(), quiet=True)


if __name__ == "__main__":
    prepare()
