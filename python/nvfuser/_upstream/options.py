"""Checks the names of options and dumps, among which some of upstream's are accepted and have no effect."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from .._messages import logger
from .._runtime.options import DISABLE, DUMPS, ENABLE

IGNORED_ENABLE = (
    "fast_math",
    "fuse_multiple_matmuls",
    "host_ir_lowering",
    "id_model",
    "id_model_extra_validation",
    "warn_register_spill",
)
IGNORED_DISABLE = (
    "kernel_reuse",
    "multidevice",
    "nvrtc_caching",
    "parallel_compile",
    "parallel_serde",
    "predicate_elimination",
)
IGNORED_DUMPS = ("host_ir",)


def warn_of_unknown_names() -> None:
    """An unknown name is no error, since an environment that was set up for upstream may hold any of its names."""
    for variable, ours, ignored in (
        ("NVFUSER_ENABLE", ENABLE, IGNORED_ENABLE),
        ("NVFUSER_DISABLE", DISABLE, IGNORED_DISABLE),
        ("NVFUSER_DUMP", DUMPS, IGNORED_DUMPS),
    ):
        for name in re.findall(r"[^\s,]+", os.environ.get(variable, "")):
            if name not in ours + ignored:
                logger.warning("%s: %r has no effect; it is not one of %s", variable, name, ", ".join(sorted(ours)))


def _chosen(argument: str, names: Iterable[str], ours: tuple[str, ...], ignored: tuple[str, ...]) -> frozenset[str]:
    if isinstance(names, str):
        raise TypeError(f"{argument} must be a list of names, but got the string {names!r}")
    given = frozenset(names)
    if unknown := given.difference(ours, ignored):
        raise RuntimeError(f"{argument}: {min(map(repr, unknown))} is not one of {', '.join(sorted(ours + ignored))}")
    return given.intersection(ours)


def switches(enable: Iterable[str], disable: Iterable[str]) -> tuple[frozenset[str], frozenset[str]]:
    """Check the names, and keep those that have an effect."""
    on = _chosen("_enable_options", enable, ENABLE, IGNORED_ENABLE)
    off = _chosen("_disable_options", disable, DISABLE, IGNORED_DISABLE)
    if on & off:
        raise RuntimeError(f"'{min(on & off)}' is in both _enable_options and _disable_options")
    return on, off
