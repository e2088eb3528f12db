"""The lines and cells that the table and the page share."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from .._messages import in_bytes
from .records import Row

HEADINGS = "time", "share", "calls", "bytes", "/floor", "kind", "phase", "name", "module", "source"
#: The columns of numbers come first.
NUMBERS = 5

_LONGEST_NAME = 44


def in_time(milliseconds: float) -> str:
    if milliseconds < 0.9995:
        return f"{milliseconds * 1e3:.3g} us"
    return f"{milliseconds:.3g} ms" if milliseconds < 999.5 else f"{milliseconds / 1e3:.3g} s"


def _of_any_layer(module: str) -> str:
    """Only the first number is a layer's. Later ones tell the parts of a Sequential apart."""
    return re.sub(r"(?<=\.)\d+(?=\.)", "*", module, count=1)


def grouped(rows: Sequence[Row]) -> list[list[Row]]:
    """The longest group comes first."""
    groups = defaultdict(list)
    for row in rows:
        groups[row.kind, row.phase, row.name, _of_any_layer(row.module), row.source].append(row)
    return sorted(groups.values(), key=lambda group: -sum(row.time_ms for row in group))


def cells_of(group: Sequence[Row], gpu_ms: float) -> list[str]:
    first = group[0]
    time, floor = sum(row.time_ms for row in group), sum(row.floor_ms for row in group)
    name = first.name.removeprefix("nvfuser_")
    return [
        in_time(time),
        f"{time / (gpu_ms or 1):.1%}",
        str(len(group)),
        in_bytes(sum(row.bytes for row in group)) if floor else "",
        (f"{time / floor:.2f}" if time < 100 * floor else ">100") if floor else "",
        first.kind,
        first.phase if first.kind != "unknown" else "",
        name if len(name) <= _LONGEST_NAME else f"{name[: _LONGEST_NAME - 3]}...",
        first.module if all(row.module == first.module for row in group) else _of_any_layer(first.module),
        os.path.basename(first.source),
    ]
