"""The ops. Each adds to the active fusion: that of the innermost FusionDefinition or FusionGuard block."""

import functools as _functools
import typing as _typing

from nvfuser._define import fusion as _fusion
from nvfuser._define import record as _record
from nvfuser._ops import OPS as _OPS
from nvfuser._upstream import spellings as _spellings


def _recorded(name: str) -> _typing.Callable[..., _typing.Any]:
    @_functools.wraps(_OPS[name])
    def call(*args: object, **kwargs: object) -> _typing.Any:
        args, kwargs = _spellings.respelled(name, args, kwargs, is_direct=True)
        return _record.unwrapped(_fusion.active_fusion(name)._apply(name, args, kwargs))

    return call


__all__ = sorted(_OPS)
globals().update({name: _recorded(name) for name in __all__})
