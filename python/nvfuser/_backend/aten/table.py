"""The table of ATen ops that become generated code."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from .terms import Term

Translator: TypeAlias = Callable[..., Term]
"""Takes the example of the result and then the op's arguments, with an Operand for each node."""

_Translator = TypeVar("_Translator", bound=Translator)


class Kind(enum.Enum):
    VIEW = enum.auto()
    """Torch takes it for nothing, so no fusion returns one."""
    CHEAP = enum.auto()
    """Each fusion that needs it may compute it again."""
    ONCE = enum.auto()


class Unsupported(Exception):
    """Says why these arguments are left to torch."""


TABLE: dict[str, tuple[Kind, Translator]] = {}


def name_of(target: Any) -> str:
    """As the table spells an op; empty for anything else that a node can call."""
    return str(target._name) if isinstance(target, torch._ops.OpOverload) else ""


def translates(kind: Kind, names: str) -> Callable[[_Translator], _Translator]:
    """`names` lists overloads, such as "abs add.Tensor prims::iota"."""

    def register(translator: _Translator) -> _Translator:
        TABLE.update({name if "::" in name else f"aten::{name}": (kind, translator) for name in names.split()})
        return translator

    return register


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)
