"""What can be proved of a mask, for every size that the trace allows. No proof adds a guard."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..common.tensors import example, is_always
from .elements import Reader, Value, any_index, expression, symbols_of
from .inequalities import may_hold

# No memory holds a longer axis. Without a bound, any sum of indices might overflow.
_LONGEST = 2**48
# Models hide a score with the least finite float as often as with -inf. Its weight is 0 while the row shows another.
_HIDING = -1e38


@dataclass(frozen=True)
class Proved:
    changes_nothing: bool = False
    is_causal: bool = False
    repeated_axes: tuple[int, ...] = ()
    """The long axes, other than the last, along which it is the same. They are counted from the end."""


def _shows(value: Value) -> bool:
    return value is True or (isinstance(value, float) and value == 0)


def _hides(value: Value) -> bool:
    return value is False or (isinstance(value, float) and value <= _HIDING)


def prove(mask: Node, queries: Any, keys: Any, constants: torch.nn.Module) -> Proved:
    shape = example(mask).shape
    sizes = [*shape[:-2], queries, keys]
    inputs = (x for x in map(example, mask.graph.find_nodes(op="placeholder")) if isinstance(x, torch.Tensor))
    varying = (size for each in (sizes, *(x.shape for x in inputs)) for size in each if not isinstance(size, int))
    bounds = (bound for size in dict.fromkeys(map(expression, varying)) for bound in (size, _LONGEST - size))
    facts, index = any_index(tuple(bounds), sizes)
    cases = Reader(constants).read(mask, index, facts)
    if all(_shows(value) for _, value in cases):
        return Proved(changes_nothing=True)
    lag = index[-2] - index[-1]
    if all(
        not may_hold((*known, -lag - 1)) if _shows(value) else _hides(value) and not may_hold((*known, lag))
        for known, value in cases
    ):
        return Proved(is_causal=True)
    used = {symbol for known, value in cases for each in (*known[len(facts) :], value) for symbol in symbols_of(each)}
    long_axes = (axis for axis in range(-len(shape), -1) if not is_always(shape[axis], 1))
    return Proved(repeated_axes=tuple(axis for axis in long_axes if index[axis] not in used))
