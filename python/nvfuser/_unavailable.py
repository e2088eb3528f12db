"""Stand-ins for upstream's names whose features are not here yet, so that a program which only imports one runs."""

from __future__ import annotations

from typing import NoReturn

_PROFILES = ("FusionProfile", "KernelProfile")


def _stand_ins(feature: str, *names: str) -> dict[str, type]:
    def refuse(cls: type, /, *args: object, **kwargs: object) -> NoReturn:
        raise NotImplementedError(f"{cls.__name__}: {feature} is not available yet")

    return {name: type(name, (), {"__new__": refuse}) for name in names}


_SHARED = _stand_ins("the matmul scheduler", "MatmulParams") | _stand_ins("profiling", *_PROFILES)

LEGACY = _SHARED
DIRECT = _SHARED | _stand_ins("profiling", "PythonProfiler", "get_fusion_profile", "reset_profiler")
