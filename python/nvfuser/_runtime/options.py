"""The names that `_enable_options`, `_disable_options` and the environment variables hold."""

from __future__ import annotations

from collections.abc import Hashable

from .. import _C

#: These names are also fields of `Options`.
FIELDS = (
    "hardware_math",
    "fma",
    "early_starts",
    "fuse_matmul",
    "matmul_expr_eval",
    "autotune",
    "kernel_lineinfo",
    "kernel_debug",
)
ENABLE = ("emulate", *FIELDS)
DISABLE = ("nvtx", "cuda_graphs", "planned_runs", *FIELDS)
#: This holds for the whole process, so no call takes it.
DISABLE_IN_ENVIRONMENT = ("compile", *DISABLE)
#: The one dump that Python prints. The core prints the others.
DEFINITION_DUMP = "python_definition"
DUMPS = (DEFINITION_DUMP, *_C.dump_names())


def changed_fields(on: frozenset[str], off: frozenset[str]) -> dict[str, bool]:
    """The fields of Options that these switches set."""
    return {name: name in on for name in on | off if name in FIELDS}


def sharing_key(options: _C.Options) -> Hashable | None:
    """Equal fusions share an executor if these are equal. None if it is planned or scheduled in a way of its own."""
    if not options.auto_schedule or options.target is not None or options.constraints:
        return None
    switches = tuple(getattr(options, name) for name in (*FIELDS, "has_fixed_sizes"))
    return switches, frozenset(options.dump), tuple(options.spare_inputs)
