"""A fusion as the Python function that rebuilds it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any

from ._C import DataType
from ._dtypes import NUMBER_TYPES
from ._ops import OPS
from ._record import Call, Ref


def _float_source(number: float) -> str:
    if not math.isfinite(number):
        return f'float("{"-" * (math.copysign(1, number) < 0)}{abs(number)}")'
    six_digits = f"{number:#.6g}"
    return six_digits if float(six_digits) == number else repr(number)


def source_of(item: Any, name_of: Callable[[Ref], str] = repr) -> str:
    """An expression that evaluates to exactly this argument."""
    if isinstance(item, Ref):
        return name_of(item)
    if isinstance(item, list | tuple):
        return f"[{', '.join(source_of(each, name_of) for each in item)}]"
    if isinstance(item, DataType):
        return f"DataType.{item.name}"
    if isinstance(item, complex):
        return f"complex({_float_source(item.real)}, {_float_source(item.imag)})"
    return _float_source(item) if isinstance(item, float) else repr(item)


def _statement(call: Call, name_of: Callable[[Ref], str]) -> str:
    arguments = [source_of(each, name_of) for each in call.args]
    arguments += [f"{key}={source_of(each, name_of)}" for key, each in call.kwargs.items()]
    text = f"fd.{'ops.' * (call.name in OPS)}{call.name}({', '.join(arguments)})"
    if isinstance(call.result, Ref):
        return f"{name_of(call.result)} = {text}"
    if not call.result:
        return text
    targets = ["_" if ref is None else name_of(ref) for ref in call.result]
    return f"{', '.join(targets)}{',' * (len(targets) == 1)} = {text}"


def _function(name: str, statements: list[str]) -> str:
    body = "".join(f"    {statement}\n" for statement in statements or ["pass"])
    return f"def {name}(fd : FusionDefinition) -> None :\n{body}"


def legacy_source(name: str, calls: list[Call]) -> str:
    statements = [_statement(call, lambda ref: f"{ref.kind}{ref.index}") for call in calls]
    return f"\n{_function(name, statements)}\n"


def direct_source(name: str, calls: list[Call]) -> str:
    names: dict[Ref, str] = {}
    tensors, scalars = itertools.count(), itertools.count()
    statements = []
    for call in calls:
        if call.name == "define_scalar" and NUMBER_TYPES.get(type(call.args[0])) == call.kwargs["dtype"]:
            names[call.result] = source_of(call.args[0])
        elif call.name == "define_vector" and isinstance(call.args[0], list):
            names[call.result] = source_of(call.args[0], names.__getitem__)
        else:
            names.update(
                {ref: f"tv{next(tensors)}" if ref.kind == "T" else f"c{next(scalars)}" for ref in call.results()}
            )
            statements.append(_statement(call, names.__getitem__))
    return _function(name, statements)
