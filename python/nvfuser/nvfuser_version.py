"""The version: the level of nvFuser's interface that this package offers."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _C

__all__ = ["NvfuserVersion", "Version", "__version__", "version"]

_RELEASE = "0.2.36"
_PATTERN = re.compile(r"v?(\d+(?:\.\d+)*)[.-]?((?:a|b|rc|dev)\d*)?(?:\+.*)?")


def _rank(text: str) -> tuple[list[int], bool, str] | None:
    match = _PATTERN.fullmatch(text.strip())
    if match is None:
        return None
    numbers = [int(part) for part in match[1].split(".")]
    while numbers and numbers[-1] == 0:
        numbers.pop()
    return numbers, match[2] is None, match[2] or ""


class Version(str):
    """A string that compares as a version, so that 0.2.9 is below 0.2.36. What follows a `+` is ignored."""

    def _compare(self, relation: Callable[[Any, Any], bool], other: object) -> bool:
        ours, theirs = _rank(self), _rank(str(other))
        if ours is not None and theirs is not None:
            return relation(ours, theirs)
        if relation in (operator.eq, operator.ne):
            return relation(str(self), other)
        raise ValueError(f"cannot compare {str(self)!r} with {other!r}: expected versions such as '{_RELEASE}'")

    def __eq__(self, other: object) -> bool:
        return self._compare(operator.eq, other)

    def __ne__(self, other: object) -> bool:
        return self._compare(operator.ne, other)

    def __lt__(self, other: object) -> bool:
        return self._compare(operator.lt, other)

    def __le__(self, other: object) -> bool:
        return self._compare(operator.le, other)

    def __gt__(self, other: object) -> bool:
        return self._compare(operator.gt, other)

    def __ge__(self, other: object) -> bool:
        return self._compare(operator.ge, other)

    def __hash__(self) -> int:
        return hash(repr(_rank(self)))


NvfuserVersion = Version


def _revision() -> str:
    """The commit that was built, or zeros for a build outside a git checkout."""
    recorded = Path(_C.__file__).with_name("revision.txt")
    return (recorded.read_text()[:7] if recorded.exists() else "") or "0000000"


__version__ = Version(f"{_RELEASE}+git{_revision()}")


def version() -> Version:
    """The version, as a string that compares as one: `version() >= "0.2.9"`."""
    return __version__
