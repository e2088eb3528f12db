"""Changing torch for the length of a user's script."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch

Function: TypeAlias = Callable[..., Any]


@contextlib.contextmanager
def replaced(owner: object, **replacements: object) -> Iterator[None]:
    originals = {name: getattr(owner, name) for name in replacements}
    try:
        for name, replacement in replacements.items():
            setattr(owner, name, replacement)
        yield
    finally:
        for name, original in originals.items():
            setattr(owner, name, original)


def _compile(original: Function, wrap: Callable[[Function], Function], model: Any = None, **options: Any) -> Any:
    if model is None:
        return functools.partial(_compile, original, wrap, **options)
    compiled = original(model, **options)
    if not isinstance(compiled, torch.nn.Module):
        return functools.wraps(compiled)(wrap(compiled))
    compiled.forward = wrap(compiled.forward)
    return compiled


def wrapping_compiled(wrap: Callable[[Function], Function]) -> contextlib.AbstractContextManager[None]:
    """In the block, `torch.compile` passes each function or forward method that it makes through `wrap`."""
    return replaced(torch, compile=functools.partial(_compile, torch.compile, wrap))
