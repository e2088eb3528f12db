"""Kernel packs: files that take compiled kernels, and the tuner's records, to another machine.

A pack is a zip archive of the cache's entries and a manifest. An entry holds the whole source of its kernel and is used
only for that text, so a pack that does not fit a program can only lack kernels.
"""

from __future__ import annotations

import contextlib
import io
import json
import lzma
import os
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import torch

from .. import _C
from .._messages import logger
from .._support.files import publish
from ..nvfuser_version import __version__

_Name: TypeAlias = str | os.PathLike[str]

_FORMAT = 1
_MANIFEST = "nvfuser_kernels.json"
_FIGURES = (
    "architecture",
    "sm_count",
    "threads_per_sm",
    "threads_per_block",
    "shared_bytes_per_block",
    "cluster_size",
    "bytes_per_second",
)
# What `zipfile` and `json` raise for damaged bytes.
_DAMAGE = zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, ValueError, OverflowError


def _versions() -> dict[str, str]:
    return {"nvfuser": str(__version__), "torch": str(torch.__version__)}


def _target_of(figures: dict[str, int]) -> _C.Target:
    target = _C.Target("sm_90")
    for name in _FIGURES:
        if type(figures[name]) is not int or figures[name] < (name != "bytes_per_second"):
            raise ValueError(f"{name} is {figures[name]!r}")
        setattr(target, name, figures[name])
    return target


@dataclass
class Pack:
    targets: list[_C.Target] = field(default_factory=list)
    entries: dict[str, bytes] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=_versions)

    @staticmethod
    def of_this_process() -> Pack:
        targets, entries, dropped = _C.used_entries()
        if dropped:
            logger.warning("this process has used too many kernels to keep them all, so %d are not saved", dropped)
        return Pack(targets, entries)

    @staticmethod
    def from_bytes(content: bytes) -> Pack:
        """Raises ValueError with what is wrong."""
        if not content.startswith(b"PK"):
            pointer = content.startswith(b"version https://git-lfs")
            raise ValueError(
                "it is a pointer of Git LFS" if pointer else "it is not a kernel pack" if content else "it is empty"
            )
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                manifest = json.loads(archive.read(_MANIFEST)) if _MANIFEST in archive.namelist() else None
                if manifest is not None and manifest["format"] == _FORMAT:
                    entries = {name: archive.read(name) for name in manifest["entries"]}
                    return Pack([*map(_target_of, manifest["targets"])], entries, dict(manifest["versions"]))
        except (*_DAMAGE, KeyError, TypeError) as error:
            raise ValueError(f"it is damaged or cut short ({error}); copy it again, as a binary file") from error
        if manifest is None:
            raise ValueError("it is a zip archive, but not a kernel pack")
        raise ValueError(f"it has format {manifest['format']}, and this nvfuser reads {_FORMAT}; build it again")

    def to_bytes(self) -> bytes:
        """Equal packs give equal bytes, so that an image's layers stay the same."""
        targets = [{name: getattr(target, name) for name in _FIGURES} for target in self.targets]
        manifest = {"format": _FORMAT, "versions": self.versions, "targets": targets, "entries": sorted(self.entries)}
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, entry in (_MANIFEST, json.dumps(manifest, indent=1).encode()), *sorted(self.entries.items()):
                archive.writestr(zipfile.ZipInfo(name), entry, zipfile.ZIP_DEFLATED)
        return content.getvalue()

    @property
    def kernel_count(self) -> int:
        return sum(name.endswith(".kernel") for name in self.entries)

    def write(self, path: Path) -> None:
        """Unlike the cache's files, it is for others to read, so a new one has the usual permissions."""
        content, is_new = self.to_bytes(), not path.exists()
        path.touch()
        try:
            publish(content, path)
        except BaseException:
            with contextlib.suppress(OSError):
                if is_new:
                    path.unlink()
            raise

    def install(self, origin: str) -> None:
        ours = _versions()
        differences = (
            f"{name} {self.versions.get(name)}, but this is {name} {ours[name]}"
            for name in ours
            if self.versions.get(name) != ours[name]
        )
        _C.add_pack(origin.encode(errors="backslashreplace"), "; and ".join(differences), self.targets, self.entries)


def save_kernels(path: _Name) -> int:
    """Write every kernel that this process has used, with the tuner's choices, to a pack. Return how many there are."""
    pack = Pack.of_this_process()
    if not pack.kernel_count:
        raise RuntimeError("save_kernels: this process has used no kernel yet; call the model or the fusion first")
    pack.write(Path(path).expanduser())
    return pack.kernel_count


def load_kernels(path: _Name) -> int:
    """Take kernels from this pack in place of compiling them, and return how many it has.

    Call it before the model's first call. A pack holds code that will run, so load only one that you trust.
    """
    file = Path(path).expanduser()
    content = file.read_bytes()
    try:
        pack = Pack.from_bytes(content)
        pack.install(str(file.absolute()))
    except (ValueError, RuntimeError) as error:
        raise RuntimeError(f"cannot load kernels from {file}: {error}") from error
    return pack.kernel_count


def load_as_the_environment_asks() -> None:
    names = os.environ.get("NVFUSER_KERNELS", "")
    for name in [names] if os.path.isfile(names) else filter(None, names.split(os.pathsep)):
        try:
            load_kernels(name)
        except (OSError, RuntimeError) as error:
            raise RuntimeError(f"NVFUSER_KERNELS: {error}") from error
