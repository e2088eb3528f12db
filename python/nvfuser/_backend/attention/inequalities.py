"""Deciding whether linear inequalities over integers can hold together."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from fractions import Fraction
from typing import Any, TypeAlias

import sympy  # type: ignore[import-untyped]

#: Expressions that are all at least 0. A term that is not linear, such as `s0 // 2`, counts as a variable.
Facts: TypeAlias = tuple[sympy.Expr, ...]

_Row: TypeAlias = dict[Any, Fraction | int]
_CONSTANT = sympy.S.One
_MOST_ROWS = 200


@functools.lru_cache(maxsize=1024)
def _row(fact: sympy.Expr) -> _Row:
    terms = fact.as_coefficients_dict().items()
    return {term: int(factor) if factor.is_Integer else Fraction(factor.p, factor.q) for term, factor in terms}


def _cancelled(variable: Any, lower: _Row, upper: _Row) -> _Row:
    sums = {
        each: lower.get(each, 0) * -upper[variable] + upper.get(each, 0) * lower[variable] for each in lower | upper
    }
    return {each: factor for each, factor in sums.items() if factor}


def may_hold(facts: Iterable[sympy.Expr]) -> bool:
    """False is a proof, by Fourier-Motzkin elimination. True only says that none was found."""
    rows = [_row(each) for each in facts]
    while len(rows) <= _MOST_ROWS:
        if any(row.keys() == {_CONSTANT} and row[_CONSTANT] < 0 for row in rows):
            return False
        # The latest facts come first, since they are about indices, and the sizes that bound those are best kept.
        variable = next((each for row in reversed(rows) for each in row if each is not _CONSTANT), None)
        if variable is None:
            break
        lowers, uppers = ([row for row in rows if sign * row.get(variable, 0) > 0] for sign in (1, -1))
        rows = [row for row in rows if variable not in row]
        rows += [_cancelled(variable, lower, upper) for lower in lowers for upper in uppers]
    return True


def split(facts: Facts, margin: sympy.Expr) -> list[tuple[Facts, bool]]:
    """The possible answers to `margin >= 0`, each with the facts that then hold."""
    if margin.is_Integer:
        return [(facts, bool(margin >= 0))]
    cases = [((*facts, fact), holds) for fact, holds in ((margin, True), (-margin - 1, False))]
    possible = [case for case in cases if may_hold(case[0])]
    return possible if len(possible) > 1 else [(facts, holds) for _, holds in possible]


def is_within(facts: Facts, value: sympy.Expr, least: Any, most: Any) -> bool:
    return not may_hold((*facts, least - value - 1)) and not may_hold((*facts, value - most - 1))
