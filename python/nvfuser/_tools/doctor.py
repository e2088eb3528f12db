"""Reports what nvfuser finds on this machine, and tests it. A check returns its finding, or raises with the remedy."""

from __future__ import annotations

import platform
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from .. import _C
from .._frontend.fusion_definition import FusionDefinition
from ..nvfuser_version import version


def _package() -> str:
    return f"{version()}, {Path(_C.__file__).parent}{'' if _C.is_built_with_cuda() else ', built with USE_CUDA=0'}"


def _driver() -> str:
    major, minor = divmod(_C.driver_version() // 10, 100)
    if not major:
        return "none; to run on a GPU, install NVIDIA's driver"
    if torch.version.cuda and int(torch.version.cuda.split(".")[0]) > major:
        raise RuntimeError(
            f"it runs CUDA {major}.{minor}, but torch needs {torch.version.cuda}; "
            f"update the driver, or install a torch for CUDA {major}"
        )
    return f"runs CUDA {major}.{minor}"


def _gpus() -> str:
    if not torch.version.cuda:
        return "none that this torch can use; to run on one, install a CUDA build of torch"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count() if torch.cuda.is_available() else 0))
    return ", ".join(f"{gpu.name} (sm_{gpu.major}{gpu.minor})" for gpu in gpus) or "none that torch can see"


def _nvrtc() -> str:
    try:
        return ", ".join(_C.nvrtc_library())
    except RuntimeError as error:
        if torch.cuda.is_available():
            raise
        return f"none, which only GPUs and compile_for need. {error}"


def _cache() -> str:
    folder = _C.cache_directory()
    if not folder:
        raise RuntimeError("there is no home folder to keep kernels in; set NVFUSER_CACHE_DIR")
    try:
        Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise RuntimeError(f"cannot write to {folder} ({error.strerror}); set NVFUSER_CACHE_DIR") from error
    return folder


def _sample(device: str) -> tuple[FusionDefinition, torch.Tensor]:
    """A softmax and a transpose in place, which between them use generated kernels and the fixed copy kernel."""
    x = torch.linspace(-4, 4, 96 * 96, device=device).sin().view(96, 96)
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        raised = fd.ops.exp(given)
        fd.add_output(fd.ops.div(raised, fd.ops.sum(raised, [1], keepdim=True)))
        fd.add_output(fd.ops.permute(given, [1, 0]), alias_input=given)
    return fd, x


def _compare(device: str, run: Callable[[FusionDefinition, list[torch.Tensor]], Sequence[torch.Tensor] | None]) -> str:
    fd, x = _sample(device)
    expected = [x.softmax(1), x.t().clone()]
    before = _C.stats()["kernel_launches"]
    torch.testing.assert_close([*(run(fd, [x]) or []), x], expected)
    launches = _C.stats()["kernel_launches"] - before
    return f"{launches} kernels match torch" if launches else "matches torch"


def _test_device(device: str) -> str:
    return _compare(device, lambda fd, inputs: fd.execute(inputs))


def _test_emulator() -> str:
    try:
        return _compare("cpu", lambda fd, inputs: _C.Executor(fd._fusion, _C.Options()).run(inputs, None, True, None))
    except RuntimeError as error:
        if "needs a C++ compiler" not in str(error):
            raise
        return f"not run: {error}"


def _test_compiling() -> str:
    try:
        _C.nvrtc_library()
    except RuntimeError:
        return "not run: it needs NVRTC"
    fd, x = _sample("cpu")
    return f"{len(fd.compile_for([x], target='sm_90').kernels)} kernels compile for sm_90"


def doctor() -> bool:
    """Print the report, and return whether all is well."""
    checks: dict[str, Callable[[], str]] = {
        "nvfuser": _package,
        "Python": platform.python_version,
        "torch": lambda: f"{torch.__version__}, {Path(torch.__file__).parent}",
    }
    if _C.is_built_with_cuda():
        checks["Driver"] = _driver
        checks["GPUs"] = _gpus
        checks["NVRTC"] = _nvrtc
        checks["Fixed kernels"] = lambda: _C.embedded_architectures() or "none built ahead of time; NVRTC compiles them"
    checks["Cache"] = _cache
    checks["Test on CPU"] = lambda: _test_device("cpu")
    checks["Test on emulator"] = _test_emulator
    if _C.is_built_with_cuda() and torch.cuda.is_available():
        checks["Test on GPU"] = lambda: _test_device("cuda")
    elif _C.is_built_with_cuda():
        checks["Test of NVRTC"] = _test_compiling

    failed = []
    for name, check in checks.items():
        try:
            finding = check()
        except Exception as error:
            finding = f"FAILED: {error}"
            failed.append(name)
        print(f"{name + ':':18}{finding}", flush=True)
    print(f"Failed: {', '.join(failed)}" if failed else "No faults found.")
    return not failed
