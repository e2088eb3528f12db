"""The names that `_enable_options`, `_disable_options` and the environment variables hold."""

from __future__ import annotations

from collections.abc import Hashable

from .. import _C

#: These names are also fields of `Options`.
_FIELDS = ("hardware_math", "fma", "kernel_lineinfo", "kernel_debug")
ENABLE = ("emulate", *_FIELDS)
DISABLE = ("nvtx", *_FIELDS)
#: The one dump that Python prints. The core prints the others.
DEFINITION_DUMP = "python_definition"
DUMPS = (DEFINITION_DUMP, *_C.dump_names())


def switched(options: _C.Options, on: frozenset[str], off: frozenset[str]) -> _C.Options:
    changed = _C.Options(options)
    for name in _FIELDS:
        setattr(changed, name, name in on or (getattr(options, name) and name not in off))
    return changed


def variant_of(options: _C.Options) -> tuple[bool, ...]:
    """The values of all the options that one call can switch."""
    return tuple(getattr(options, name) for name in _FIELDS)


def sharing_key(options: _C.Options) -> Hashable | None:
    """Equal fusions share an executor if these are equal. None if it is planned or scheduled in a way of its own."""
    if not options.auto_schedule or options.target is not None or options.constraints:
        return None
    return variant_of(options), frozenset(options.dump)
