"""Fusions as JSON. Loading calls ops by name, with the checks that any call gets, and runs no code."""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

from .._C import DataType
from .._messages import logger
from .._ops import OPS
from .._support.files import publish
from .._support.meshes import DeviceMesh
from .._support.values import mapped
from . import steps
from .fusion import Fusion
from .record import Call, Place, Ref

FORMAT = 1
#: The id and the calls of a fusion, as the file has them.
Saved: TypeAlias = dict[str, Any]

_DECLARATIONS = ("define_tensor", "define_scalar", "define_vector", "add_output")
_DECLARED_ORDER = ("shape", "contiguity", "dtype", "is_cpu", "alias_input", "stride_order")
# How much text is hashed, at most, in search of the order that keys once had.
_SEARCHED_BYTES = 20_000_000
_NONSENSE = ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, struct.error


class NewerFileError(RuntimeError):
    """A newer version wrote the file."""


def _encoded(item: Any) -> Any:
    if isinstance(item, Ref):
        return {item.kind: item.index}
    if isinstance(item, DataType):
        return {"dtype": item.name}
    if isinstance(item, float):  # by bits: JSON has no NaN or infinity
        return {"float": struct.pack(">d", item).hex()}
    if isinstance(item, complex):
        return {"complex": struct.pack(">dd", item.real, item.imag).hex()}
    if isinstance(item, Place):
        return {"place": [_encoded(item.start), *map(list, item.hops)]}
    if isinstance(item, DeviceMesh):
        return {"mesh": item._as_tensor().tolist()}
    if isinstance(item, dict):
        return {"pairs": [*map(list, item.items())]}
    if isinstance(item, set):
        return {"set": sorted(map(_encoded, item), key=str)}
    return {type(item).__name__: item.name} if type(item) in steps.ENUMS.values() else item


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
    if tag == "place":
        return Place(_decoded(content[0]), tuple(map(tuple, content[1:])))
    if tag == "mesh":
        return DeviceMesh(content)
    if tag == "pairs":
        return dict(content)
    if tag == "set":
        return set(map(_decoded, content))
    return steps.ENUMS[tag].__members__[content] if tag in steps.ENUMS else Ref(tag, content)


def _converted(convert: Any, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> list[Any]:
    named = {key: mapped(convert, each) for key, each in kwargs.items()}
    return [name, mapped(convert, args), named, mapped(convert, result)]


def checksum(content: object, *, sort_keys: bool = False) -> str:
    return hashlib.sha256(json.dumps(content, separators=(",", ":"), sort_keys=sort_keys).encode()).hexdigest()


def _unsorted(fusions: list[Saved]) -> tuple[Iterator[list[Saved]], int]:
    """Each order that the keys may have had before they were sorted, and how many there are.

    Only the keywords of ops are in doubt, since they were written as their caller gave them.
    """
    restored: list[Saved] = [{"id": each["id"], "calls": [*map(list, each["calls"])]} for each in fusions]
    in_doubt = []
    for call in (call for each in restored for call in each["calls"]):
        name, _, kwargs, _ = call
        order = _DECLARED_ORDER if name in _DECLARATIONS else [*getattr(OPS.get(name), "__annotations__", ())]
        call[2] = {key: kwargs[key] for key in order if key in kwargs} | kwargs
        if name not in _DECLARATIONS and len(kwargs) > 1:
            in_doubt.append(call)
    counts = [math.factorial(len(call[2])) for call in in_doubt]

    def orders() -> Iterator[list[Saved]]:
        likeliest = [list(call[2].items()) for call in in_doubt]
        for number in itertools.count():
            for call, items, count in zip(in_doubt, likeliest, counts, strict=True):
                number, chosen = divmod(number, count)
                call[2] = dict(next(itertools.islice(itertools.permutations(items), chosen, None)))
            yield restored

    return orders(), math.prod(counts)


def _verify(document: dict[str, Any], path: Path) -> None:
    """`sha256` follows the order of keys, which formatters change. Older files have no `sorted_sha256`."""
    fusions = document["fusions"]
    if "sorted_sha256" in document:
        if document["sorted_sha256"] == checksum(fusions, sort_keys=True):
            return
    elif document["sha256"] == checksum(fusions):
        return
    elif any(list(each) != ["id", "calls"] for each in fusions):
        orders, count = _unsorted(fusions)
        affordable = 1 + _SEARCHED_BYTES // len(json.dumps(fusions))
        if document["sha256"] in map(checksum, itertools.islice(orders, min(count, affordable))):
            return
        if count > affordable:
            logger.warning("%s cannot be checked for damage, since its keys were reordered; save it again", path)
            return
    raise ValueError("it is damaged: its checksum does not match")


def _parsed(path: Path) -> list[Saved]:
    text = path.read_bytes()
    try:
        document = json.loads(text)
    except ValueError as error:
        raise ValueError(f"it is truncated or is not JSON ({error if text.strip() else 'it is empty'})") from error
    version = document.get("format") if isinstance(document, dict) else None
    if not isinstance(version, int | float):
        raise ValueError("serialize did not write it: it has no format number")
    if version != FORMAT:
        kind = NewerFileError if version > FORMAT else ValueError
        raise kind(f"it has format {version}, but this version reads format {FORMAT}")
    if missing := {"fusions", "sha256"} - document.keys():
        raise ValueError(f"it is damaged: it has no {min(missing)!r}")
    _verify(document, path)
    fusions: list[Saved] = document["fusions"]
    used = {call[0] for each in fusions for call in each["calls"]}
    if unknown := used.difference(OPS, _DECLARATIONS, steps.NAMES):
        raise NewerFileError(f"it calls {min(map(repr, unknown))}, which this version does not have")
    return fusions


def _refusal(error: Exception, path: Path) -> RuntimeError:
    kind = NewerFileError if isinstance(error, NewerFileError) else RuntimeError
    is_worded = isinstance(error, RuntimeError | ValueError)
    return kind(f"cannot load fusions from {path}: {error if is_worded else f'it is damaged: {error!r}'}")


def read(path: Path) -> list[Saved]:
    try:
        return _parsed(path)
    except _NONSENSE as error:
        raise _refusal(error, path) from error


def rebuilt(fusions: list[Saved], path: Path) -> dict[int, Fusion]:
    try:
        return {
            int(each["id"]): steps.replay(Call(*_converted(_decoded, *call)) for call in each["calls"])
            for each in fusions
        }
    except _NONSENSE as error:
        raise _refusal(error, path) from error


def described(fusions: Mapping[int, Fusion]) -> tuple[list[Saved], dict[int, str]]:
    """The records of the fusions that can be saved, and why each other fusion cannot be."""
    saved, obstacles = [], {}
    for fusion_id, fusion in fusions.items():
        try:
            calls = [_converted(_encoded, c.name, c.args, c.kwargs, c.result) for c in steps.whole_record(fusion)]
            saved.append({"id": fusion_id, "calls": calls})
        except RuntimeError as error:
            obstacles[fusion_id] = str(error)
    return saved, obstacles


def write(fusions: list[Saved], path: Path) -> None:
    sums = {"sha256": checksum(fusions), "sorted_sha256": checksum(fusions, sort_keys=True)}
    publish(json.dumps({"format": FORMAT, **sums, "fusions": fusions}).encode() + b"\n", path)


def replaceable(path: Path) -> list[Saved] | None:
    """The fusions that writing to `path` would replace, or None if it holds something else.

    A newer version's file is refused.
    """
    try:
        return read(path) if path.is_file() else []
    except NewerFileError as error:
        raise NewerFileError(f"a newer nvfuser wrote {path}, so it stays as it is: {error.__cause__}") from None
    except RuntimeError:
        return None
