"""What `torch.compile(mode=..., options=...)` asks of one model."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any, TypeAlias

from ... import _C
from ..._runtime.options import FIELDS

#: One that is absent is as the environment variables have it.
Switches: TypeAlias = Mapping[str, bool]

_NAMES = (*FIELDS, "planned_runs", "cuda_graphs", "reduce_overhead")
_MODES: dict[str, Switches] = {
    "default": {},
    "reduce-overhead": {"reduce_overhead": True},
    "max-autotune": {"reduce_overhead": True, "autotune": True},
    "max-autotune-no-cudagraphs": {"autotune": True},
}


def switches_of(mode: str, options: Mapping[str, Any]) -> Switches:
    if mode not in _MODES:
        raise ValueError(f"nvfuser: mode must be one of {', '.join(_MODES)}, but got {mode!r}")
    for name, value in options.items():
        if name not in _NAMES:
            hint = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(str(name), _NAMES, 1))
            raise ValueError(f"nvfuser: there is no option {name!r}.{hint} The options are {', '.join(_NAMES)}")
        if not isinstance(value, bool):
            raise TypeError(f"nvfuser: the option {name!r} must be True or False, but got {value!r}")
    return dict(sorted({**_MODES[mode], **options}.items()))


def is_on(switches: Switches, name: str) -> bool:
    """This serves the switches that are on by default."""
    return switches[name] if name in switches else not _C.environment_lists("NVFUSER_DISABLE", name)


def of_fusions(switches: Switches) -> Switches:
    """The ones that are fields of `Options`."""
    return {name: is_on for name, is_on in switches.items() if name in FIELDS}
