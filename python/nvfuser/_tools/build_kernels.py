"""`python -m nvfuser build`: running a script for GPUs that are not here, and packing the kernels that it needs."""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import _C
from .._messages import counted
from .._runtime.kernel_packs import Pack
from . import landlock


def _environment(scratch: Path) -> dict[str, str]:
    """The script's variables for a server do not apply yet, and torch's cache must not learn from an absent GPU."""
    disabled = [name for name in os.environ.get("NVFUSER_DISABLE", "").replace(",", " ").split() if name != "compile"]
    return os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "NVFUSER_KERNELS": "",
        "NVFUSER_DISABLE": ",".join(disabled),
        "TMPDIR": str(scratch),
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "torch"),
        "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    }


def _pack_for(gpu: str, script: Path, arguments: Sequence[str], writable: Sequence[Path]) -> Pack:
    """Each GPU takes a process, since even the trace depends on it."""
    with tempfile.TemporaryDirectory(prefix="nvfuser-build-") as scratch:
        part = Path(scratch, "part")
        folders = json.dumps([*map(str, writable)])
        command = [sys.executable, "-m", __name__, gpu, str(part), folders, str(script), *arguments]
        status = subprocess.run(command, env=_environment(Path(scratch)), check=False).returncode
        if status != 0 or not part.exists():
            raise RuntimeError(f"{script} did not finish for {gpu} (exit status {status}), so no pack is written")
        return Pack.from_bytes(part.read_bytes())


def _build(gpus: Sequence[str], output: Path, script: Path, arguments: Sequence[str], writable: Sequence[Path]) -> None:
    for gpu in gpus:
        _C.Target(gpu)
    if not script.is_file():
        raise RuntimeError(f"there is no file {script}")
    if output.is_dir() or not output.absolute().parent.is_dir() or (output.exists() and output.samefile(script)):
        raise RuntimeError(
            f"--output must name a file, other than the script, in a folder that exists, but is {output}"
        )
    for folder in writable:
        if not folder.is_dir():
            raise RuntimeError(f"--writable must name a folder that exists, but is {folder}")
    whole = Pack()
    for gpu in dict.fromkeys(gpus):
        part = _pack_for(gpu, script, arguments, writable)
        if not part.targets:
            raise RuntimeError(f"{script} ran no fusion on CUDA tensors in its own process, so no pack is written")
        print(f"{gpu}: {counted(part.kernel_count, 'kernel')}", flush=True)
        whole.targets += part.targets
        whole.entries |= part.entries
    whole.write(output)
    print(f"Wrote {counted(whole.kernel_count, 'kernel')} to {output}")


def build(
    gpus: Sequence[str],
    output: Path,
    script: Path,
    arguments: Sequence[str],
    writable: Sequence[Path],
    needs_landlock: bool,
) -> None:
    if needs_landlock and not landlock.is_available():
        sys.exit(
            "build: this system has no Landlock, so native code or a child process could write the pretended GPU's "
            "made-up values over your files. Pass --without-landlock if the script saves nothing in those ways"
        )
    try:
        _build(gpus, output, script, arguments, writable)
    except (OSError, RuntimeError) as error:
        sys.exit(f"build: {error}")


def _rehearse(gpu: str, part: str, writable: str, script: str, *arguments: str) -> None:
    """Run the script as `python SCRIPT ARGUMENTS` would."""
    from .absent_gpu import pretend  # it imports much of torch, which the other commands do not need

    pretend(gpu, [*map(Path, json.loads(writable))])
    sys.argv = [script, *arguments]
    sys.path[0] = str(Path(script).resolve().parent)
    try:
        runpy.run_path(script, run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    Pack.of_this_process().write(Path(part))


if __name__ == "__main__":
    _rehearse(*sys.argv[1:])
