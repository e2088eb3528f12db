"""A fusion as the Python function that rebuilds it."""

from __future__ import annotations

import itertools
import keyword
import math
from collections.abc import Callable
from typing import Any

from .._C import DataType
from .._ops import OPS
from .._support.dtypes import NUMBER_TYPES
from .._support.meshes import DeviceMesh
from .._support.values import leaves
from .record import Call, Place, Ref, without_steps
from .steps import ENUMS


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
    if isinstance(item, Place):
        methods = (f".{method}({'' if method == 'definition' else detail})" for method, detail in item.hops)
        return name_of(item.start) + "".join(methods)
    if isinstance(item, DeviceMesh):
        return f"multidevice.{item!r}"
    if type(item) in ENUMS.values():
        return type(item).__name__ + (f'["{item.name}"]' if keyword.iskeyword(item.name) else f".{item.name}")
    if isinstance(item, set) and item:
        return f"{{{', '.join(sorted(map(source_of, item)))}}}"
    if isinstance(item, complex):
        return f"complex({_float_source(item.real)}, {_float_source(item.imag)})"
    return _float_source(item) if isinstance(item, float) else repr(item)


def _statement(call: Call, name_of: Callable[[Ref], str]) -> str:
    arguments = [source_of(each, name_of) for each in call.args]
    for key, each in call.kwargs.items():
        value = source_of(each, name_of)
        arguments.append(f'**{{"{key}": {value}}}' if keyword.iskeyword(key) else f"{key}={value}")
    owner, _, function = call.name.rpartition(".")
    if owner in ("tensor", "axis"):
        owner = arguments.pop(0)
    text = f"{owner or ('fd.ops' if call.name in OPS else 'fd')}.{function}({', '.join(arguments)})"
    if isinstance(call.result, Ref):
        return f"{name_of(call.result)} = {text}"
    if not call.result:
        return text
    targets = ["_" if ref is None else name_of(ref) for ref in call.result]
    return f"{', '.join(targets)}{',' * (len(targets) == 1)} = {text}"


def _imports(calls: list[Call]) -> list[str]:
    """The imports that the steps need.

    The printed function holds them, so its namespace needs only FusionDefinition and DataType.
    """
    names = {"schedule" for call in calls if call.name.startswith("schedule.")}
    for item in leaves([[*call.args, *call.kwargs.values()] for call in calls if call.is_step], object):
        for each in item if isinstance(item, set) else [item]:
            names |= {"multidevice"} if isinstance(each, DeviceMesh) else {type(each).__name__} & ENUMS.keys()
    return [f"from nvfuser_direct import {', '.join(sorted(names))}"] if names else []


def _function(name: str, statements: list[str]) -> str:
    body = "".join(f"    {statement}\n" for statement in statements or ["pass"])
    return f"def {name}(fd : FusionDefinition) -> None :\n{body}"


def source_with_handles(name: str, calls: list[Call]) -> str:
    """The calls as `nvfuser` spells them. Steps, which must shard the fusion, become its `multidevice_schedule`."""
    others = without_steps(calls)
    statements = [_statement(call, lambda ref: f"{ref.kind}{ref.index}") for call in others]
    if steps := [call for call in calls if call.is_step]:
        handles = {ref for call in others for ref in call.results()}

        def view_of(ref: Ref) -> str:
            return f"fd.sched.tensor_view(T{ref.index})" if ref in handles else f"tv{ref.index}"

        body = [f"    {each}" for each in (*_imports(steps), *(_statement(call, view_of) for call in steps))]
        statements += ["def multidevice_schedule():", *body, "fd.multidevice_schedule = multidevice_schedule"]
    return f"\n{_function(name, statements)}\n"


def direct_source(name: str, calls: list[Call]) -> str:
    names: dict[Ref, str] = {}
    tensors, scalars = itertools.count(), itertools.count()
    statements = _imports(calls)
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
