"""`fd.ops` of `nvfuser`. scripts/generate_op_reference.py writes the stubs of its methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._ops import OPS
from .handles import Owner


class Operators:
    """Each op adds to the definition that this belongs to."""

    def __init__(self, definition: Owner) -> None:
        self._definition = definition

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in OPS:
            raise AttributeError(f"there is no op named '{name}'", name=name, obj=self)
        bound = vars(self)[name] = functools.partial(self._definition._apply, name)
        vars(bound).update(__name__=name, __doc__=OPS[name].__doc__, __wrapped__=OPS[name])
        return bound

    def __dir__(self) -> list[str]:
        return sorted(OPS)
