"""Building C++ against the library that this package holds."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from . import _C

__all__ = ["build_shared", "cmake_prefix_path", "include_paths", "library_paths"]

# In an editable install, what is built lies apart from the Python sources.
_ROOT = Path(_C.__file__).parent

# For each mode, the flags of the host compiler and of nvcc. They follow Python's own, which ask for -g.
_FLAGS = {
    "release": (["-O2", "-g0"], ["-O2"]),
    "debug": (["-O0", "-g", "-UNDEBUG"], ["-O0", "-g", "-G"]),
}
_ABI_FLAG = "-D_GLIBCXX_USE_CXX11_ABI=1"
_SUFFIXES = (".cc", ".cpp", ".cu")

cmake_prefix_path: str = str(_ROOT / "share" / "cmake")
"""Where `find_package(Nvfuser)` finds the target `nvfuser_codegen`."""


def include_paths() -> list[str]:
    """The folders that give `<nvfuser/fusion.h>` and `<fusion.h>`. Torch's are not among them."""
    return [str(_ROOT / "include"), str(_ROOT / "include" / "nvfuser")]


def library_paths() -> list[str]:
    """The folder that holds `libnvfuser_codegen.so`."""
    return [str(_ROOT / "lib")]


def _checked_sources(src_files: Sequence[str | os.PathLike[str]]) -> list[Path]:
    if isinstance(src_files, str | os.PathLike):
        raise TypeError(f"build_shared: src_files must be a list of paths, but got {src_files!r}")
    sources = [Path(file).expanduser().absolute() for file in src_files]
    if not sources:
        raise ValueError("build_shared: expected at least one source file")
    for source in sources:
        if source.suffix not in _SUFFIXES:
            raise ValueError(f"build_shared: expected files that end in {', '.join(_SUFFIXES)}, but got {source}")
        if not source.is_file():
            raise FileNotFoundError(f"build_shared: there is no file {source}")
    return sources


def _require_cuda(cuda_home: str | None) -> None:
    if torch.version.cuda is None:
        raise RuntimeError(f"build_shared: a .cu file needs a CUDA build of torch, but this is {torch.__version__}")
    if cuda_home is None:
        raise RuntimeError("build_shared: a .cu file needs nvcc; put it on PATH, or set CUDA_HOME")
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
        raise RuntimeError("build_shared: there is no GPU to build for; set TORCH_CUDA_ARCH_LIST, as in '9.0'")


def _uniquely_named(sources: list[Path], folder: Path) -> list[str]:
    """A source with a unique name that includes each of these.

    Objects are named after the stems of their sources, so `kernel.cc` and `kernel.cu` would collide.
    """
    files = [folder / f"{number}_{source.name}" for number, source in enumerate(sources)]
    for file, source in zip(files, sources, strict=True):
        file.write_text(f'#include "{source}"\n')
    return [str(file) for file in files]


def _build(name: str, sources: list[Path], mode: str, folder: Path) -> Path:
    # These take most of a second to import.
    import setuptools  # type: ignore[import-untyped,unused-ignore]
    from torch.utils import cpp_extension

    has_cuda = any(source.suffix == ".cu" for source in sources)
    if has_cuda:
        _require_cuda(cpp_extension.CUDA_HOME)
    host_flags, device_flags = _FLAGS[mode]
    describe: Any = cpp_extension.CUDAExtension if has_cuda else cpp_extension.CppExtension
    extension = describe(
        name,
        _uniquely_named(sources, folder),
        include_dirs=include_paths(),
        library_dirs=library_paths(),
        libraries=["nvfuser_codegen", "dl"],
        extra_compile_args={"cxx": [*host_flags, _ABI_FLAG], "nvcc": [*device_flags, _ABI_FLAG]},
    )
    extension.runtime_library_dirs = list(extension.library_dirs)
    distribution = setuptools.Distribution({"ext_modules": [extension]})
    command: Any = cpp_extension.BuildExtension(distribution, use_ninja=shutil.which("ninja") is not None)
    command.build_temp = command.build_lib = str(folder)
    command.ensure_finalized()
    command.run()
    return Path(command.get_ext_fullpath(name))


def build_shared(
    src_files: Sequence[str | os.PathLike[str]], target: str | os.PathLike[str], mode: str = "release"
) -> Path:
    """Build `.cc`, `.cpp` and `.cu` files into a Python extension that uses torch and nvfuser, and return its path.

    `target` is the file to write, with `.so` added if it has no suffix. Its name up to the first dot names the module,
    and is `TORCH_EXTENSION_NAME` in the sources. The mode "debug" has debug information, for device code too.
    """
    if mode not in _FLAGS:
        raise ValueError(f"build_shared: mode must be 'release' or 'debug', but got {mode!r}")
    sources = _checked_sources(src_files)
    path = Path(target).expanduser().absolute()
    path = path if path.suffix else path.with_suffix(".so")
    name = path.name.partition(".")[0]
    if not name.isidentifier() or path.suffix != ".so":
        raise ValueError(f"build_shared: target must be a module's name, with or without .so, but got {path.name!r}")
    if not torch.compiled_with_cxx11_abi():
        raise RuntimeError("build_shared: nvfuser needs _GLIBCXX_USE_CXX11_ABI=1, but this torch was built with 0")
    path.parent.mkdir(parents=True, exist_ok=True)
    # Beside the target, so that it is replaced in one step: a process may have the old one loaded.
    with tempfile.TemporaryDirectory(prefix=f".{name}-", dir=path.parent) as folder:
        _build(name, sources, mode, Path(folder)).replace(path)
    return path
