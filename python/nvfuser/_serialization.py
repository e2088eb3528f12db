"""Saves fusions as JSON. Loading calls ops by name, with the checks that any call gets, and runs no code."""

from __future__ import annotations

import contextlib
import glob
import hashlib
import json
import os
import struct
import tempfile
import time
from pathlib import Path
from typing import Any

from ._C import DataType
from ._fusion import Fusion
from ._record import Call, Ref, mapped

FORMAT = 1
_ABANDONED_AFTER_SECONDS = 3600


def _encoded(item: Any) -> Any:
    if isinstance(item, Ref):
        return {item.kind: item.index}
    if isinstance(item, DataType):
        return {"dtype": item.name}
    if isinstance(item, float):  # by bits: JSON has no NaN or infinity
        return {"float": struct.pack(">d", item).hex()}
    if isinstance(item, complex):
        return {"complex": struct.pack(">dd", item.real, item.imag).hex()}
    return item


def _decoded(item: Any) -> Any:
    if not isinstance(item, dict):
        return item
    ((tag, content),) = item.items()
    if tag == "dtype":
        return DataType.__members__[content]
    if tag == "float":
        return struct.unpack(">d", bytes.fromhex(content))[0]
    if tag == "complex":
        return complex(*struct.unpack(">dd", bytes.fromhex(content)))
    return Ref(tag, content)


def _converted(convert: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
    named = {key: mapped(convert, each) for key, each in kwargs.items()}
    return [name, mapped(convert, args), named, mapped(convert, result)]


def _checksum(fusions: object) -> str:
    return hashlib.sha256(json.dumps(fusions, separators=(",", ":")).encode()).hexdigest()


def _publish(text: str, path: Path) -> None:
    """Written aside, so that another process never reads half of it, in a file that only this user can open."""
    prefix = f"{path.name}.partial-"
    for left in path.parent.glob(glob.escape(prefix) + "[a-z0-9_]" * 8):  # as mkstemp names them
        with contextlib.suppress(OSError):
            if left.lstat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                left.unlink()
    descriptor, aside = tempfile.mkstemp(prefix=prefix, dir=path.parent)
    try:
        with open(descriptor, "w") as file:
            file.write(text)
        os.replace(aside, path)
    finally:
        Path(aside).unlink(missing_ok=True)


def save(fusions: dict[int, Fusion], path: Path) -> None:
    listed = [
        {"id": fusion_id, "calls": [_converted(_encoded, c.name, c.args, c.kwargs, c.result) for c in fusion._record()]}
        for fusion_id, fusion in fusions.items()
    ]
    _publish(json.dumps({"format": FORMAT, "sha256": _checksum(listed), "fusions": listed}) + "\n", path)


def load(path: Path) -> dict[int, Fusion]:
    try:
        saved = json.loads(path.read_bytes())
        if saved["format"] != FORMAT:
            raise ValueError(f"it has format {saved['format']!r}, but this version reads format {FORMAT}")
        if saved["sha256"] != _checksum(saved["fusions"]):
            raise ValueError("it is damaged: its checksum does not match")
        fusions = {}
        for each in saved["fusions"]:
            fusions[int(each["id"])] = fusion = Fusion()
            fusion._replay((Call(*_converted(_decoded, *call)) for call in each["calls"]), {})
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error) as error:
        raise RuntimeError(f"cannot load fusions from {path}: {type(error).__name__}: {error}") from error
    return fusions
