"""Checks the names of options and dumps, among which some of upstream's are accepted and have no effect."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from .._messages import logger
from .._runtime.options import DISABLE, DISABLE_IN_ENVIRONMENT, DUMPS, ENABLE

IGNORED_ENABLE = (
    "cutlass_scheduler",
    "fast_math",
    "fuse_multiple_matmuls",
    "host_ir_jit",
    "host_ir_lowering",
    "id_model",
    "id_model_extra_validation",
    "insert_resharding_after",
    "io_to_lower_precision",
    "kernel_db",
    "kernel_profile",
    "memory_promotion",
    "multicast_protocol",
    "p2p_protocol",
    "parallel_serde",
    "resize_scheduler",
    "reuse_zeroed_memory",
    "static_fusion_count",
    "tma_inner_persistent",
    "tma_pointwise",
    "tma_reduction",
    "wait_debugger",
    "warn_register_spill",
    "ws_normalization",
)
IGNORED_DISABLE = (
    "compile_to_sass",
    "contig_indexing",
    "expr_simplify",
    "fallback",
    "greedy_scheduler",
    "grouped_grid_welford_outer_opt",
    "index_hoist",
    "infer_contiguity",
    "kernel_reuse",
    "magic_zero",
    "multidevice",
    "nvrtc_caching",
    "parallel_compile",
    "parallel_serde",
    "predicate_elimination",
    "python_inline_definitions",
    "resize_scheduler",
    "reuse_mismatched_type_registers",
    "var_name_remapping",
    "welford_vectorization",
)
IGNORED_DUMPS = ("host_ir",)


def warn_of_unknown_names() -> None:
    """An unknown name is no error, since an environment that was set up for upstream may hold any of its names."""
    for variable, ours, ignored in (
        ("NVFUSER_ENABLE", ENABLE, IGNORED_ENABLE),
        ("NVFUSER_DISABLE", DISABLE_IN_ENVIRONMENT, IGNORED_DISABLE),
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
