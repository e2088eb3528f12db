"""Calls of `fd.ops` that are written down before it is known which fusion they will be in."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partialmethod
from typing import Any

import torch
from torch.fx import Node

from ..common.tensors import computed_in, example


@dataclass(eq=False)
class Term:
    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    result_count: int = 1
    result: int = 0
    """Which of the op's results this is."""

    def _apply(self, op: str, *others: Any) -> Term:
        return Term(op, (self, *others))

    def _apply_reflected(self, op: str, other: Any) -> Term:
        return Term(op, (other, self))

    __add__ = partialmethod(_apply, "add")
    __sub__ = partialmethod(_apply, "sub")
    __mul__ = partialmethod(_apply, "mul")
    __truediv__ = partialmethod(_apply, "div")
    __and__ = partialmethod(_apply, "logical_and")
    __or__ = partialmethod(_apply, "logical_or")
    __neg__ = partialmethod(_apply, "neg")
    __radd__ = partialmethod(_apply_reflected, "add")
    __rsub__ = partialmethod(_apply_reflected, "sub")
    __rmul__ = partialmethod(_apply_reflected, "mul")

    def to(self, dtype: torch.dtype) -> Term:
        """This term, cast to the type that `dtype` is computed in."""
        return Term("cast", (self, computed_in(dtype)))

    def rounded_to(self, dtype: torch.dtype) -> Term:
        """As `to`, but with only the values that `dtype` holds."""
        return self.to(dtype) if computed_in(dtype) == dtype else Term("cast", (self, dtype)).to(dtype)


class Operand(Term):
    """The value of a node of the traced graph. A narrow float is held as float32, and may not have been rounded."""

    def __init__(self, node: Node) -> None:
        super().__init__("operand")
        self.node = node
        self.example = example(node)
        self.is_tensor = isinstance(self.example, torch.Tensor)

    @property
    def ndim(self) -> int:
        return len(self.example.shape)

    def to(self, dtype: torch.dtype) -> Term:
        return self if self.is_tensor and computed_in(self.example.dtype) == computed_in(dtype) else super().to(dtype)

    def exact(self) -> Term:
        """The value as eager PyTorch would have stored it, for an op that would magnify the difference."""
        return self.rounded_to(self.example.dtype) if self.is_tensor else self

    def size(self, axis: int) -> Term | int:
        size = self.example.shape[axis]
        return size if isinstance(size, int) else Term("size", (self, axis))

    def sizes(self) -> list[Term | int]:
        return [self.size(axis) for axis in range(self.ndim)]


class Stored(Term):
    """A node's tensor as torch has it in memory, with its own dtype and strides."""

    def __init__(self, node: Node) -> None:
        super().__init__("stored")
        self.node = node


class _Ops:
    def __getattr__(self, op: str) -> Callable[..., Term]:
        return lambda *args, **kwargs: Term(op, args, kwargs)


ops = _Ops()
