"""Checks and converts an op's arguments by their annotations, so that a bad one is refused by name."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

from .. import _C
from .._C import DataType, TensorView, Val

Number: TypeAlias = bool | int | float | complex
Operand: TypeAlias = Val | Number
ScalarLike: TypeAlias = Val | Number
Sizes: TypeAlias = Sequence[Val | int]
Axes: TypeAlias = Sequence[int] | int

OPS: dict[str, Callable[..., Any]] = {}
SEQUENCES = list, tuple, range

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Converter: TypeAlias = Callable[[Any], Any]


def _instance_of(kind: type) -> _Converter:
    def convert(given: object) -> object:
        if not isinstance(given, kind):
            raise TypeError
        return given

    return convert


def _operand(given: object) -> Val:
    value = given if isinstance(given, Val) else _C.ops.constant(given, DataType.Null)
    if value is None:
        raise TypeError
    return value


def _scalar(given: object) -> Val:
    if isinstance(given, TensorView):
        raise TypeError
    return _operand(given)


def _integer(given: Any) -> int:
    number = operator.index(given)
    if isinstance(given, bool) or not -(2**63) <= number < 2**63:
        raise TypeError
    return number


def _flag(given: object) -> bool:
    if not isinstance(given, int) or given not in (0, 1):
        raise TypeError
    return bool(given)


def _list_of(item: _Converter) -> _Converter:
    def convert(given: object) -> list[Any]:
        if not isinstance(given, SEQUENCES):
            raise TypeError
        return [item(each) for each in given]

    return convert


def _one_or_list_of(item: _Converter) -> _Converter:
    return lambda given: _list_of(item)(given if isinstance(given, SEQUENCES) else [given])


def _optional(convert: _Converter) -> _Converter:
    return lambda given: None if given is None else convert(given)


def _axes_or_dtype(given: object) -> object:
    return given if isinstance(given, DataType) else _one_or_list_of(_integer)(given)


def _contiguity(given: object) -> object:
    return given if isinstance(given, bool) else _list_of(_optional(_flag))(given)


_KINDS: dict[str, tuple[str, _Converter]] = {
    "TensorView": ("a tensor", _instance_of(TensorView)),
    "Sequence[TensorView]": ("a list of tensors", _list_of(_instance_of(TensorView))),
    "Sequence[Val]": ("a vector", _list_of(_scalar)),
    "Operand": ("a tensor, a scalar or a number", _operand),
    "ScalarLike": ("a scalar or a number", _scalar),
    "Sizes": ("a list of ints and scalars", _list_of(_scalar)),
    "Axes": ("an int or a list of ints", _one_or_list_of(_integer)),
    "Axes | DataType": ("an int or a list of ints", _axes_or_dtype),
    "str": ("a string", _instance_of(str)),
    "DataType": ("a DataType", _instance_of(DataType)),
    "int": ("an int", _integer),
    "bool": ("a bool", _flag),
    "Sequence[int]": ("a list of ints", _list_of(_integer)),
    "Sequence[bool]": ("a list of bools", _list_of(_flag)),
    "Sequence[bool | None] | bool": ("a bool, or a list of True, False and None", _contiguity),
}
_KINDS |= {f"{annotation} | None": (words, _optional(convert)) for annotation, (words, convert) in _KINDS.items()}


def _described(given: object) -> str:
    if type(given).__module__.startswith("torch") and hasattr(given, "shape"):
        return "a torch tensor; declare it with from_pytorch, and pass it to execute"
    return f"{type(given).__name__} {given!r:.80}"


def converted(op_name: str, argument: str, annotation: str, given: object) -> Any:
    expected, convert = _KINDS[annotation]
    try:
        return convert(given)
    except TypeError:
        raise TypeError(f"{op_name}: {argument} must be {expected}, but got {_described(given)}") from None


def checked(function: _Function) -> _Function:
    """Hand `function` its arguments converted: numbers as constants, and one axis as a list of one."""
    name = function.__name__
    annotations = function.__annotations__
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    positional = names[: code.co_argcount]
    least = len(positional) - len(function.__defaults__ or ())

    @functools.wraps(function)
    def call(*args: object, **kwargs: object) -> Any:
        # Binding costs more than the op, so it only words the complaint.
        if len(args) > len(positional) or not {*names[len(args) : least]} <= kwargs.keys() <= {*names[len(args) :]}:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as error:
                raise TypeError(f"{name}: {error}; it takes {', '.join(names)}") from None
        return function(
            *[converted(name, each, annotations[each], given) for each, given in zip(positional, args, strict=False)],
            **{each: converted(name, each, annotations[each], given) for each, given in kwargs.items()},
        )

    return cast(_Function, call)


def op(function: _Function) -> _Function:
    """Check its arguments, and offer it under `fd.ops`."""
    OPS[function.__name__] = function = checked(function)
    return function
