"""Numbers values as upstream does, so that indices and printed definitions agree with its own.

Upstream makes a vector of a list of sizes, and a scalar of each int in it. Each of those uses up an index.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from .._define.fusion import SKIPPED_INDICES
from .._ops import OPS


def _used_by_sizes(parameters: list[tuple[int, str]], args: Sequence[Any], kwargs: dict[str, Any]) -> int:
    given = (args[position] if position < len(args) else kwargs.get(name) for position, name in parameters)
    return sum(1 + sum(isinstance(size, int) for size in sizes) for sizes in given if isinstance(sizes, list | tuple))


def install() -> None:
    for op, function in OPS.items():
        annotations = enumerate(function.__annotations__.items())
        if parameters := [(position, name) for position, (name, kind) in annotations if kind.startswith("Sizes")]:
            SKIPPED_INDICES[op] = functools.partial(_used_by_sizes, parameters)
