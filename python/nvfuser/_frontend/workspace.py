"""`fusions.json` in the cache folder, which every process loads at its start and any may save to."""

from __future__ import annotations

import itertools
import os
from pathlib import Path

from .. import _C
from .._define import serialization
from .._define.fusion import Fusion
from .._define.serialization import Saved
from .._messages import logger
from .._support.files import locked_folder, publish


def _path() -> Path | None:
    folder = _C.cache_directory()
    return Path(folder, "fusions.json") if folder else None


def _is_anothers(path: Path) -> bool:
    """Whether another user owns the file. As with cached kernels, only this user and root are trusted."""
    return not {path.lstat().st_uid, path.stat().st_uid if path.exists() else 0} <= {os.geteuid(), 0}


def _content(saved: Saved) -> str:
    return serialization.checksum(saved["calls"], sort_keys=True)


class Workspace:
    def __init__(self) -> None:
        # What this process has loaded or saved. If its cache has forgotten one of these since, the file may too.
        self._known: set[str] = set()

    def load(self) -> dict[int, Fusion]:
        path = _path()
        if path is None or not os.path.isfile(path) or _is_anothers(path):
            return {}
        saved = serialization.read(path)
        fusions = serialization.rebuilt(saved, path)
        self._known.update(map(_content, saved))
        return fusions

    def save(self, own: list[Saved], capacity: int) -> None:
        """Save the fusions. What other processes have saved meanwhile is kept, under new ids where theirs are taken."""
        path = _path()
        if path is None:
            raise FileNotFoundError("serialize: there is no cache folder; set NVFUSER_CACHE_DIR or HOME")
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with locked_folder(path.parent):
            if os.path.lexists(path) and _is_anothers(path):
                raise PermissionError(f"serialize: {path} belongs to another user; set NVFUSER_CACHE_DIR")
            present = serialization.replaceable(path)
            if present is None:
                kept = path.with_name(f"{path.name}.damaged")
                publish(path.read_bytes(), kept)
                logger.warning("%s cannot be read, so it is replaced; a copy is in %s", path, kept)
            contents = set(map(_content, own))
            accounted_for, taken = self._known | contents, {each["id"] for each in own}
            others = [each for each in present or () if _content(each) not in accounted_for]
            free = itertools.count(1 + max([-1, *(each["id"] for each in (*own, *others))]))
            others = [each | {"id": next(free)} if each["id"] in taken else each for each in others]
            serialization.write([*others, *own][-capacity:], path)
            self._known |= contents
