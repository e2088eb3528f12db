"""Fusions written as formulas. Every call made here is one that upstream nvFuser also takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, partialmethod
from types import ModuleType
from typing import Any

import torch


def as_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


@dataclass
class Recording:
    fd: Any
    types: Any
    op_count: int = 0

    def call(self, op: str, *arguments: Any, **options: Any) -> Any:
        self.op_count += 1
        result = getattr(self.fd.ops, op)(*map(self._unwrap, arguments), **options)
        return [Value(self, each) for each in result] if isinstance(result, list | tuple) else Value(self, result)

    def _unwrap(self, argument: Any) -> Any:
        if isinstance(argument, list):
            return [self._unwrap(each) for each in argument]
        if isinstance(argument, float):
            return self.fd.define_scalar(argument)
        return argument.handle if isinstance(argument, Value) else argument


@dataclass
class Value:
    """A tensor of a definition, on which `x.op(...)` records `fd.ops.op(x, ...)`."""

    recording: Recording
    handle: Any

    def _apply(self, op: str, *arguments: Any) -> Any:
        return self.recording.call(op, self, *arguments)

    def __getattr__(self, op: str) -> Callable[..., Any]:
        return partial(self._apply, op)

    __add__ = partialmethod(_apply, "add")
    __sub__ = partialmethod(_apply, "sub")
    __mul__ = partialmethod(_apply, "mul")
    __truediv__ = partialmethod(_apply, "div")

    def bfloat16(self) -> Value:
        return self.cast(self.recording.types.BFloat16)

    def float(self) -> Value:
        return self.cast(self.recording.types.Float)

    def along(self, full: Value, *axes: int) -> Value:
        """Broadcast to the shape of `full`, of which this has `axes`."""
        return self.broadcast_in_dim(full.handle.shape(), list(axes))

    def row_mean(self) -> Value:
        return self.sum([1]) / self.handle.size(1)

    def uniform_like(self) -> Value:
        return self.recording.call("uniform", 0.0, 1.0, self.handle.shape(), dtype=self.recording.types.Float)

    def column_numbers(self) -> Value:
        start, step = map(self.recording.fd.define_scalar, (0, 1))
        return self.recording.call("iota", self.handle.size(1), start, step, self.recording.types.Int).along(self, 1)


def define(package: ModuleType, formula: Callable[..., Any], inputs: Sequence[torch.Tensor]) -> Recording:
    """Record `formula` in the FusionDefinition of `package`, with bfloat16 inputs widened to float32."""
    with package.FusionDefinition() as fd:
        recording = Recording(fd, package.DataType)
        declared = [Value(recording, fd.from_pytorch(tensor)) for tensor in inputs]
        widened = [x.float() if t.dtype == torch.bfloat16 else x for x, t in zip(declared, inputs, strict=True)]
        for output in as_list(formula(*widened)):
            fd.add_output(output.handle)
    return recording
