"""Making torch and the core act as if the process had one GPU of a given kind, so that a script compiles its kernels.

The script's tensors are plain ones on the device `cuda:0`. So Dynamo, autograd, autocast and the script itself take the
paths that they would take on a GPU, which they do not for CPU, meta or fake tensors. This cannot be undone.
"""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from ... import _C
from . import attention, files, fusions, hooks, memory, operators, queries


def pretend(name: str, writable: Sequence[Path] = ()) -> None:
    """Call it before Dynamo is imported, which keeps some of the functions that this replaces."""
    target = _C.Target(name)
    _C.stand_in_for_gpus(target)
    hooks.install()
    queries.install(name, target)
    memory.install()
    operators.install()
    attention.install(target)
    fusions.install()
    files.protect(writable)
