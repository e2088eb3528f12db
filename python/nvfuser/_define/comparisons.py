"""What `==`, `!=` and truth mean for the values of a definition, whose elements are not known until it runs.

Lists and dicts use `==` to find an item, and formulas use it to compare elements. So its result waits to see which is
meant: asked for its truth, it says whether the two are one value, and used as an operand, it adds `eq`.
"""

from __future__ import annotations

import dis
import sys
from collections.abc import Callable
from numbers import Number
from types import FrameType
from typing import Any, Literal

from .record import Named, Ref

_REMEDY = "Use ops.where and the logical ops in place of if, not, and, or, max, min and chained comparisons"


def truth_of(value: Any) -> bool:
    """The truth of a value, which only a constant has."""
    constant = _constant(value)
    if constant is None:
        raise TypeError(
            f"{value!r} is neither true nor false until the fusion runs. {_REMEDY}, and `is None` for an optional one"
        )
    return bool(constant)


def _constant(value: Any) -> Any:
    if isinstance(value, Comparison):
        return None
    value = value._value if isinstance(value, Named) else value
    return value if isinstance(value, Number) else value.value() if hasattr(value, "is_symbolic") else None


def is_data(other: object) -> bool:
    """Whether it is a number, or an array of torch's or numpy's."""
    return isinstance(other, Number) or hasattr(type(other), "__array__")


def _computes_with_truth(frame: FrameType) -> bool:
    """Whether this frame asks for a truth to compute an `and`, `or` or `not`, and not to branch or to search."""
    code = frame.f_code.co_code
    names = [dis.opname[code[at]] for at in range(0, len(code), 2)]
    before, (own, *after) = (
        [name for name in part if name not in ("CACHE", "EXTENDED_ARG")]
        for part in (names[: frame.f_lasti // 2], names[frame.f_lasti // 2 :])
    )
    if own in ("JUMP_IF_FALSE_OR_POP", "JUMP_IF_TRUE_OR_POP", "UNARY_NOT"):
        return True
    # From Python 3.12 on, `and` and `or` test a copy of their operand; from 3.13 on, `not` follows a conversion.
    tests_copy = before[-1:] == ["COPY"] and own.startswith(("POP_JUMP", "TO_BOOL"))
    return tests_copy or (own in ("TO_BOOL", "COMPARE_OP") and after[:1] == ["UNARY_NOT"])


class Comparison(Named):
    """The result of `==` or `!=`. It adds nothing to the definition until an op takes it."""

    def __init__(
        self,
        op: Literal["eq", "ne"],
        operands: tuple[Any, Any],
        are_same: bool | None,
        build: Callable[[str, tuple[Any, Any]], Named],
    ) -> None:
        """`are_same` is None if the second operand is data, for which only its elements can be meant."""
        self._op, self._operands, self._are_same, self._build = op, operands, are_same, build
        self._built: Named | None = None
        self._was_tested = False

    def __bool__(self) -> bool:
        constants = [*map(_constant, self._operands)]
        if self._are_same is None and None not in constants:
            return bool(constants[0] == constants[1]) == (self._op == "eq")
        if self._are_same is None or self._built is not None:
            raise TypeError(
                f"{self!r} is neither true nor false until the fusion runs. {_REMEDY}, and `is` to find a value in a "
                "list that holds numbers"
            )
        if _computes_with_truth(sys._getframe(1)):
            raise TypeError(
                f"`and`, `or` and `not` cannot work on the elements of {self!r}. {_REMEDY}, or wrap it in bool() to "
                "ask whether the two are one value"
            )
        self._was_tested = True
        return self._are_same == (self._op == "eq")

    def __repr__(self) -> str:
        return f"({self._operands[0]!r} {'==' if self._op == 'eq' else '!='} {self._operands[1]!r})"

    @property
    def _ref(self) -> Ref:  # type: ignore[override]
        return self._result()._ref

    @property
    def _value(self) -> Any:
        return self._result()._value

    def _result(self) -> Named:
        if self._was_tested:  # `and` or `or` tested it, and so has dropped its other operand
            raise TypeError(f"{self!r} was tested for truth, so it cannot also compare elements. {_REMEDY}")
        if self._built is None:
            self._built = self._build(self._op, self._operands)
        return self._built
