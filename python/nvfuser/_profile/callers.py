"""Reading from Python's stack which module, line and phase of a step is running."""

from __future__ import annotations

import os
import re
import sys
import traceback
from collections.abc import Hashable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import torch
from torch import nn

from .._backend.common.origins import Origin, is_of_the_program

_OPTIMIZERS = f"{Path(torch.optim.__file__).parent}{os.sep}"
_CALL_OF_A_MODULE = nn.Module._call_impl.__code__
# Dynamo calls the module that it compiles by one of these names; by the last if a decorator wraps its `forward`.
_OWN_NAME = re.compile(r"(self|fn|args\.0)?(\.|$)")


class Caller(NamedTuple):
    origin: Origin
    """Its module is a path from the outermost one that is running."""
    phase: str


def _frames() -> list[FrameType]:
    """Those above the caller. Its own would make a cycle with the list, which would keep the step's tensors alive."""
    return [frame for frame, _ in traceback.walk_stack(sys._getframe(2))]


def call_site() -> Hashable:
    """It is equal for calls from one place, by way of the same modules."""
    return tuple(
        (each.f_code, each.f_lasti, each.f_code is _CALL_OF_A_MODULE and id(each.f_locals["self"]))
        for each in _frames()
    )


def within(outer: Origin, inner: Origin) -> Origin:
    """The origin of an op in a compiled graph, given that of the graph's caller."""
    own = _OWN_NAME.match(inner.module)
    module = ".".join(filter(None, (outer.module, inner.module[own.end() :]))) if own else inner.module
    return (inner if inner.file else outer)._replace(module=module)


class Callers:
    """It serves one step, and must be asked about each op as that runs."""

    def __init__(self) -> None:
        self._paths: dict[int, dict[int, str]] = {}
        self._of_gradients: dict[int, Origin] = {}

    def now(self) -> Caller:
        if (node := torch._C._current_autograd_node()) is not None:
            return Caller(self._of_gradients.get(node._sequence_nr()) or self._of_stack().origin, "backward")
        caller = self._of_stack()
        # An op's node is made just before the op runs, so it is the newest.
        self._of_gradients.setdefault(torch.autograd._get_sequence_nr() - 1, caller.origin)
        return caller

    def _of_stack(self) -> Caller:
        frames = _frames()
        own = next((each for each in frames if is_of_the_program(each.f_code.co_filename)), None)
        modules = [each.f_locals["self"] for each in frames if each.f_code is _CALL_OF_A_MODULE]
        origin = Origin(own.f_code.co_filename, own.f_lineno or 0) if own else Origin()
        is_stepping = any(each.f_code.co_filename.startswith(_OPTIMIZERS) for each in frames)
        return Caller(origin._replace(module=self._path_of(modules)), "optimizer" if is_stepping else "forward")

    def _path_of(self, modules: list[nn.Module]) -> str:
        """The innermost comes first."""
        if not modules:
            return ""
        root = getattr(modules[-1], "_orig_mod", modules[-1])
        if id(root) not in self._paths:
            self._paths[id(root)] = {id(each): path for path, each in root.named_modules()}
        paths = self._paths[id(root)]
        path = next((paths[id(each)] for each in modules if id(each) in paths), "")
        return ".".join([type(root).__name__, *(each for each in path.split(".") if each not in ("", "_orig_mod"))])
