"""Letting `torch.compiler.save_cache_artifacts` carry our kernels and records.

They travel as artifacts of torch's own type "autotune", each of which is a file to be put in torch's cache folder; the
core looks for them there. A type of our own would make torch drop the whole load in a process that has not yet
imported nvfuser, which is the usual order.
"""

from __future__ import annotations

import functools
from typing import Any

from torch.compiler._cache import CacheArtifactManager

from .kernel_packs import Pack


def _record(manager: Any) -> None:
    if not (entries := Pack.of_this_process().entries):
        return
    from torch._inductor.runtime.autotune_cache import AutotuneCacheArtifact

    ours = (AutotuneCacheArtifact(f"nvfuser/{name}", entry) for name, entry in entries.items())
    if new := [each for each in ours if each not in manager._seen_artifacts]:
        manager._seen_artifacts.update(new)
        # Torch appends to what it saved before, but loads only the last list of each type. So that must be whole.
        kind = AutotuneCacheArtifact.type()
        manager._new_cache_artifacts[kind] = [each for each in manager._seen_artifacts if each.type() == kind]


def install() -> None:
    """Torch has no hook for this. Recording each kernel as it is made would keep them all for ever."""
    manager: Any = CacheArtifactManager
    original = manager.serialize.__func__

    @functools.wraps(original)
    def serialize(cls: Any) -> Any:
        _record(cls)
        return original(cls)

    manager.serialize = classmethod(serialize)
