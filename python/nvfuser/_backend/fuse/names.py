"""Working out the strings that a function builds, so that a look-up by a computed name is followed exactly."""

from __future__ import annotations

import dis
import operator
import types
from collections.abc import Callable
from typing import Any

_BUILDERS: dict[str, tuple[int, Callable[..., Any]]] = {
    "+": (2, operator.add),
    "%": (2, operator.mod),
    "BINARY_ADD": (2, operator.add),
    "BINARY_MODULO": (2, operator.mod),
    "FORMAT_SIMPLE": (1, format),
    "FORMAT_WITH_SPEC": (2, format),
}
# The flags of FORMAT_VALUE that ask for no conversion, such as `!r`.
_PLAIN_FORMATS = {0: (1, format), 4: (2, format)}


def builder_of(instruction: dis.Instruction) -> tuple[int, Callable[..., Any]] | None:
    """For an instruction that may make a string, its count of operands and a function that does the same."""
    if instruction.opname == "BUILD_STRING":
        return instruction.argval, lambda *parts: "".join(parts)
    if instruction.opname == "FORMAT_VALUE":
        return _PLAIN_FORMATS.get(instruction.arg or 0)
    return _BUILDERS.get(instruction.argrepr if instruction.opname == "BINARY_OP" else instruction.opname)


def is_builder(function: Any) -> bool:
    return function is str or (type(function) is types.BuiltinMethodType and type(function.__self__) is str)


def built(builder: Callable[..., Any], operands: list[Any]) -> str | int | None:
    """Only from strings and integers, so that no code of the program's runs."""
    if not all(type(each) in (str, int) for each in operands):
        return None
    try:
        result = builder(*operands)
    except Exception:  # the function will meet that itself
        return None
    return result if type(result) in (str, int) else None
