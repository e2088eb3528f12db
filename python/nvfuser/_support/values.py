"""Walking nested arguments, and telling a fusion's values apart."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._C import Val

_NESTING = list, tuple


def mapped(function: Callable[[Any], Any], nested: Any) -> Any:
    """Apply `function` to everything in nested lists and tuples."""
    if isinstance(nested, _NESTING):
        items = [mapped(function, item) if isinstance(item, _NESTING) else function(item) for item in nested]
        return tuple(items) if isinstance(nested, tuple) else items
    return function(nested)


def leaves(nested: Any, kind: type) -> Iterator[Any]:
    if isinstance(nested, _NESTING):
        for item in nested:
            yield from leaves(item, kind)
    elif isinstance(nested, kind):
        yield nested


def identity(value: Val) -> tuple[bool, int]:
    """Tells values apart, in a fusion and in its copies. A fusion that held its values could never be freed."""
    return value.is_tensor(), value.name()


def flattened(inputs: Sequence[Any]) -> list[Any]:
    """A call's inputs as the core binds them: lists among them are opened, one level deep."""
    if not isinstance(inputs, list | tuple):
        raise TypeError(f"inputs must be a list or a tuple, but got {type(inputs).__name__}")
    return [item for each in inputs for item in (each if isinstance(each, list | tuple) else [each])]
