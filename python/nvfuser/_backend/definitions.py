"""Writing a region as the source of a FusionDefinition. Equal regions get equal text, and text can be cached."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import torch
from torch.fx import Node

from .._C import DataType
from .._frontend.fusion_definition import FusionDefinition
from .._support.devices import is_cpu_scalar
from .._support.dtypes import FROM_TORCH
from .placement import Region
from .rewriting import ENDS_KERNEL
from .roles import Roles, is_update
from .tensors import computed_in, example, inverse, is_always, memory_order
from .terms import Operand, Term


def build(source: str) -> FusionDefinition:
    with FusionDefinition() as fd:
        exec(source, {"fd": fd, "ops": fd.ops, "DataType": DataType, "inf": math.inf, "nan": math.nan})
    return fd


def _scalar_type(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


class RegionWriter:
    def __init__(self, roles: Roles, region: Region, needed_outside: Collection[Node]) -> None:
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.device: torch.device = example(region[0]).device
        self._roles = roles
        self._lines: list[str] = []
        self._declared: dict[Node, str] = {}
        self._values: dict[Node, str] = {}
        self._terms: dict[Term, str] = {}
        for node in region:
            if is_update(node):
                self._write_update(node)
            elif node in needed_outside or ENDS_KERNEL in node.meta:
                self._write_output(node)
            else:
                self._values[node] = self._text(roles.fused[node].term)
        self.source = "\n".join(self._lines)

    def _assign(self, expression: str) -> str:
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {expression}")
        return name

    def _cast(self, name: str, dtype: torch.dtype) -> str:
        return self._assign(f"ops.cast({name}, {self._text(dtype)})")

    def _widened(self, name: str, dtype: torch.dtype) -> str:
        return name if computed_in(dtype) == dtype else self._cast(name, computed_in(dtype))

    def _stored(self, node: Node) -> str:
        return self._cast(self._text(self._roles.fused[node].term), example(node).dtype)

    def _write_update(self, node: Node) -> None:
        stored = self._stored(node)
        self._lines.append(f"fd.add_output({stored}, alias_input={self._input(node.all_input_nodes[0])})")

    def _write_output(self, node: Node) -> None:
        result = example(node)
        stored = self._stored(node)
        if ENDS_KERNEL in node.meta:
            stored = self._assign(f"ops.segment_set({stored})")
        ranks = inverse((memory_order(result) or [])[::-1])
        self._lines.append(
            f"fd.add_output(ops.stride_order({stored}, {ranks}))" if ranks else f"fd.add_output({stored})"
        )
        self.outputs.append(node)
        # Its users here see what users elsewhere see, and later kernels can read it back.
        if node not in self._roles.inlined:
            self._values[node] = self._widened(stored, result.dtype)

    def _input(self, node: Node) -> str:
        if node not in self._declared:
            value = example(node)
            if isinstance(value, torch.Tensor):
                shape = [1 if is_always(size, 1) else -1 for size in value.shape]
                on_host = ", is_cpu=True" if is_cpu_scalar(value) and self.device.type != "cpu" else ""
                declaration = f"fd.define_tensor({shape}, dtype={self._text(value.dtype)}{on_host})"
            else:
                declaration = f"fd.define_scalar(dtype={self._text(_scalar_type(value))})"
            self._declared[node] = self._assign(declaration)
            self.inputs.append(node)
        return self._declared[node]

    def _value(self, node: Node) -> str:
        if node not in self._values:
            if node in self._roles.inlined:
                self._values[node] = self._text(self._roles.fused[node].term)
            elif isinstance(example(node), torch.Tensor):
                self._values[node] = self._widened(self._input(node), example(node).dtype)
            else:
                self._values[node] = self._input(node)
        return self._values[node]

    def _text(self, argument: Any) -> str:
        if isinstance(argument, Operand):
            return self._value(argument.node)
        if isinstance(argument, Term):
            if argument not in self._terms:
                named = (f"{name}={self._text(each)}" for name, each in argument.kwargs.items())
                call = f"ops.{argument.op}({', '.join([*map(self._text, argument.args), *named])})"
                self._terms[argument] = self._assign(call if argument.result is None else f"{call}[{argument.result}]")
            return self._terms[argument]
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._text, argument))}]"
        return f"DataType.{FROM_TORCH[argument].name}" if isinstance(argument, torch.dtype) else repr(argument)
