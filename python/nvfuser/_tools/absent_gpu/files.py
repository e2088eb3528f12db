"""Keeping the absent GPU's made-up values out of the user's files.

Refusing to save tensors would not be enough, since a script empties a file when it opens it, and deletes old
checkpoints to make room. So the files are read-only to it. Landlock enforces that for any code. The checks in Python
say why a write is refused, and stand in where there is no Landlock.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from ... import _C
from .. import landlock

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event that changes a folder, the places among its arguments of each name and of that name's `dir_fd`.
_NAMES_IN = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.symlink": [(1, 2)],
    "os.link": [(0, 2), (1, 3)],
    "os.rename": [(0, 2), (1, 3)],
}


def _download_folders() -> list[Path]:
    """Where models are downloaded to. Importing Hugging Face's settings would fix them before the script sets any."""

    def named(variable: str, default: Path) -> Path:
        return Path(os.environ.get(variable) or default).expanduser()

    folders = [Path(torch.hub.get_dir())]
    if importlib.util.find_spec("huggingface_hub"):
        home = named("HF_HOME", named("XDG_CACHE_HOME", Path(os.path.expanduser("~/.cache"))) / "huggingface")
        folders += [named(f"HF_{name.upper()}_CACHE", home / name) for name in ("hub", "xet", "modules")]
    return folders


def _refusal(action: str, remedy: str) -> PermissionError:
    return PermissionError(
        f"`nvfuser build` does not let the script {action}, because the values on its pretended GPU are made up. "
        f"Leave this step out, or pass `--writable {remedy}` if nothing of value can be lost"
    )


def _require_in(folders: Sequence[Path], path: Path, action: str = "change") -> None:
    if not any(map(path.is_relative_to, folders)):
        scratch = _real(tempfile.gettempdir())  # it has another name in each build
        lasting = (each for each in path.parents if os.path.isdir(each) and not each.is_relative_to(scratch))
        raise _refusal(f"{action} {path}", str(next(lasting, "/")))


def _real(name: Any) -> Path:
    return Path(os.path.realpath(os.fsdecode(name)))


def _entry(name: Any, dir_fd: int | None) -> Path:
    """Unlike `_real`, this does not follow a link at the end, since removing a link leaves its target alone."""
    path = Path("" if dir_fd is None or dir_fd < 0 else f"/proc/self/fd/{dir_fd}", os.fsdecode(name))
    return _real(path.parent) / path.name


def _audit(folders: Sequence[Path], event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.truncate" or (event == "open" and arguments[2] & _WRITING):
        name = arguments[0]
        # A descriptor was checked when it was opened, and a pipe or a terminal keeps nothing.
        if not isinstance(name, int) and (os.path.isfile(name) or not os.path.exists(name)):
            _require_in(folders, _real(name))
    for name, dir_fd in _NAMES_IN.get(event, ()):
        path = _entry(arguments[name], arguments[dir_fd])
        if event != "os.mkdir" or not os.path.lexists(path):
            _require_in(folders, path)


def _checked(save: Callable[..., Any], writable: Sequence[Path]) -> Callable[..., Any]:
    """Even a checkpoint in a temporary file or in memory is refused, since that is how one is uploaded."""

    def checked(saved: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
        name = filename if isinstance(filename, (str, os.PathLike)) else getattr(filename, "name", None)
        if isinstance(name, (str, os.PathLike)):
            _require_in(writable, _real(name), "save a checkpoint to")
        elif Path("/") not in writable:
            raise _refusal("save a checkpoint to a stream", "/")
        return save(saved, filename, *args, **kwargs)

    return checked


def _check_checkpoints(writable: Sequence[Path]) -> None:
    """These write from C++ and Rust, where no audit hook sees them."""
    savers: list[tuple[Any, str]] = [
        (torch._C.PyTorchFileWriter, "__init__"),
        (torch._C.ScriptModule, "save"),
        (torch._C.ScriptFunction, "save"),
    ]
    if importlib.util.find_spec("safetensors"):
        savers.append((importlib.import_module("safetensors"), "serialize_file"))
    for owner, name in savers:
        setattr(owner, name, _checked(getattr(owner, name), writable))


def protect(writable: Sequence[Path]) -> None:
    """From now on the process changes only these folders, the temporary one, and those of downloads and kernels."""
    from torch._dynamo.eval_frame import skip_code  # `pretend` must come before Dynamo is imported

    writable = [*map(_real, writable)]
    downloads, kernels = _download_folders(), [Path(folder)] if (folder := _C.cache_directory()) else []
    for each in *downloads, *kernels:
        with contextlib.suppress(OSError):  # whoever needs the folder will complain
            each.mkdir(0o700 if each in kernels else 0o777, parents=True, exist_ok=True)
    # Multiprocessing keeps its locks and shared tensors in /dev/shm.
    folders = [*writable, *map(_real, [tempfile.gettempdir(), "/dev", *downloads])]
    if landlock.is_available():  # otherwise the user has passed --without-landlock
        landlock.write_only_in([*folders, *kernels])
    _check_checkpoints(writable)
    skip_code(_audit.__code__)  # it is also called inside compiled functions
    sys.addaudithook(functools.partial(_audit, folders))
