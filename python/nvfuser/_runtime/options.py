"""The names that `_enable_options`, `_disable_options` and the environment variables hold."""

from __future__ import annotations

import os
import re
from collections.abc import Hashable, Iterable

from .. import _C
from .._messages import logger

#: Fields of Options.
_FIELDS = ("hardware_math", "fma", "kernel_lineinfo", "kernel_debug")
ENABLE = ("emulate", *_FIELDS)
DISABLE = ("nvtx", *_FIELDS)

# Upstream's names, which mean nothing here.
IGNORED_ENABLE = (
    "fast_math",
    "fuse_matmul",
    "fuse_multiple_matmuls",
    "host_ir_lowering",
    "id_model",
    "id_model_extra_validation",
    "warn_register_spill",
)
IGNORED_DISABLE = (
    "kernel_reuse",
    "matmul_expr_eval",
    "multidevice",
    "nvrtc_caching",
    "parallel_compile",
    "parallel_serde",
    "predicate_elimination",
)
DUMPS = (
    "cuda_full",
    "cuda_kernel",
    "cuda_to_file",
    "fusion_ir",
    "fusion_ir_math",
    "fusion_ir_original",
    "host_ir",
    "kernel_args",
    "kernel_ir",
    "launch_param",
    "perf_debug_verbose",
    "ptx",
    "ptxas_verbose",
    "python_definition",
    "sass",
    "scheduler_params",
    "segmented_fusion",
    "segmenter_logging",
)


def warn_of_unknown_names() -> None:
    """Not an error, since an environment that was set up for upstream may hold any of its names."""
    for variable, ours, ignored in (
        ("NVFUSER_ENABLE", ENABLE, IGNORED_ENABLE),
        ("NVFUSER_DISABLE", DISABLE, IGNORED_DISABLE),
        ("NVFUSER_DUMP", DUMPS, ()),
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


def switched(options: _C.Options, on: frozenset[str], off: frozenset[str]) -> _C.Options:
    changed = _C.Options(options)
    for name in _FIELDS:
        setattr(changed, name, name in on or (getattr(options, name) and name not in off))
    return changed


def variant_of(options: _C.Options) -> tuple[bool, ...]:
    """All that the switches of a call can change."""
    return tuple(getattr(options, name) for name in _FIELDS)


def sharing_key(options: _C.Options) -> Hashable | None:
    """Equal fusions share an executor if these are equal. None if it is planned or scheduled in a way of its own."""
    if not options.auto_schedule or options.target is not None or options.constraints:
        return None
    return variant_of(options), frozenset(options.dump)
