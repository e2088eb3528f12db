"""Writing a region as the calls that define its fusion. They are plain data, and equal regions get equal calls."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from ..._define.record import Call, Ref
from ..._frontend.fusion_definition import FusionDefinition
from ..._support.devices import is_cpu_scalar
from ..._support.dtypes import FROM_TORCH
from ..aten.products import PRODUCTS
from ..aten.table import name_of
from ..aten.terms import Operand, Stored, Term
from ..common.rewriting import ENDS_KERNEL, SAVES_MEMORY, WRITES_IN_PLACE
from ..common.switches import Switches, of_fusions
from ..common.tensors import computed_in, example, inverse, is_always, memory_order
from .liveness import Region
from .roles import Roles, is_update


@dataclass(frozen=True)
class Recipe:
    calls: list[Call]
    spare_inputs: list[int]
    """The positions of the inputs that a result may be written over."""
    saves_memory: bool
    """Whether to generate its large products wherever that is possible."""
    switches: Switches
    has_fixed_sizes: bool

    def build(self, values: dict[Ref, Any] | None = None) -> FusionDefinition:
        """`values` gains what each call returns."""
        with FusionDefinition() as fd:
            for name, is_on in self.switches.items():
                setattr(fd._options, name, is_on)
            fd._options.spare_inputs = self.spare_inputs
            fd._options.matmul_expr_eval &= not self.saves_memory
            fd._options.has_fixed_sizes = self.has_fixed_sizes
            fd._fusion._replay(self.calls, {} if values is None else values)
        return fd

    def tensor_names(self) -> list[int]:
        """The greatest name of a tensor that has been made, after each call."""
        values: dict[Ref, Any] = {}
        self.build(values)
        made = ([values[each]._value for each in call.results()] for call in self.calls)
        return [*accumulate((max((x.name() for x in each if x.is_tensor()), default=-1) for each in made), max)]


def _scalar_type(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


class RegionWriter:
    def __init__(self, roles: Roles, region: Region, needed_outside: Collection[Node], spare: Collection[Node]) -> None:
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.calls: list[Call] = []
        self.device: torch.device = example(region[0]).device
        self.nodes_of_calls: list[Node] = []
        self._roles = roles
        self._ref_count = 0
        self._declared: dict[Node, Ref] = {}
        self._values: dict[Node, Ref] = {}
        self._terms: dict[Term, Ref] = {}
        self._last_updates = {node.args[0]: node for node in region if is_update(node)}
        has_products = any(name_of(node.target) in PRODUCTS and node not in roles.absorbed for node in region)
        for node in region:
            if is_update(node):
                self._write_update(node)
            elif node in needed_outside or ENDS_KERNEL in node.meta:
                self._write_output(node)
            elif has_products and len(node.users) > 1:
                # Such a value is stored between products, and every block of the next one reads all of it.
                self._values[node] = self._widened(self._stored(node), example(node).dtype)
            else:
                self._values[node] = self._term(roles.fused[node].term)
            self.nodes_of_calls += [node] * (len(self.calls) - len(self.nodes_of_calls))
        spare_inputs = [position for position, node in enumerate(self.inputs) if node in spare]
        saves_memory = any(SAVES_MEMORY in node.meta for node in region)
        has_fixed_sizes = not free_symbols([each for node in self.inputs if torch.is_tensor(each := example(node))])
        self.recipe = Recipe(self.calls, spare_inputs, saves_memory, of_fusions(roles.switches), has_fixed_sizes)
        self.key = repr(self.recipe)
        """Equal for equal fusions. Comparing the calls themselves would take 1 for 1.0, and 0.0 for -0.0."""

    def ref_of(self, term: Term) -> Ref:
        return self._terms[term]

    def _new_ref(self) -> Ref:
        self._ref_count += 1
        return Ref("T", self._ref_count)  # a replay does not tell tensors from scalars

    def _call(self, name: str, *args: Any, **kwargs: Any) -> Ref:
        result = self._new_ref()
        self.calls.append(Call(name, list(args), kwargs, result))
        return result

    def _widened(self, value: Ref, dtype: torch.dtype) -> Ref:
        return value if computed_in(dtype) == dtype else self._call("cast", value, FROM_TORCH[computed_in(dtype)])

    def _stored(self, node: Node) -> Ref:
        return self._call("cast", self._term(self._roles.fused[node].term), FROM_TORCH[example(node).dtype])

    def _write_update(self, node: Node) -> None:
        stored = self._stored(node)
        if self._last_updates[node.args[0]] is node:
            self.calls.append(Call("add_output", [stored], {"alias_input": self._input(node)}))
        if WRITES_IN_PLACE in node.meta:
            self._values[node] = self._widened(stored, example(node).dtype)

    def _write_output(self, node: Node) -> None:
        result = example(node)
        stored = self._stored(node)
        if ENDS_KERNEL in node.meta:
            stored = self._call("segment_set", stored)
        ranks = inverse((memory_order(result) or [])[::-1])
        # A product has that order already, and asking for it would make a copy of one that the library runs.
        output = self._call("stride_order", stored, ranks) if ranks and node not in self._roles.absorbed else stored
        self.calls.append(Call("add_output", [output]))
        self.outputs.append(node)
        # Its users here see what users elsewhere see, and later kernels can read it back.
        if node not in self._roles.inlined:
            self._values[node] = self._widened(stored, result.dtype)

    def _input(self, node: Node) -> Ref:
        if is_update(node) and node in self._roles.fused:
            node = node.all_input_nodes[0]
        if node not in self._declared:
            value = example(node)
            if isinstance(value, torch.Tensor):
                shape = [1 if is_always(size, 1) else -1 for size in value.shape]
                is_cpu = is_cpu_scalar(value) and self.device.type != "cpu"
                declared = self._call("define_tensor", shape, dtype=FROM_TORCH[value.dtype], is_cpu=is_cpu)
            else:
                declared = self._call("define_scalar", None, dtype=FROM_TORCH[_scalar_type(value)])
            self._declared[node] = declared
            self.inputs.append(node)
        return self._declared[node]

    def _value(self, node: Node) -> Ref:
        if node not in self._values:
            if node in self._roles.inlined:
                self._values[node] = self._term(self._roles.fused[node].term)
            elif isinstance(example(node), torch.Tensor):
                self._values[node] = self._widened(self._input(node), example(node).dtype)
            else:
                self._values[node] = self._input(node)
        return self._values[node]

    def _term(self, term: Term) -> Ref:
        if isinstance(term, Operand):
            return self._value(term.node)
        if isinstance(term, Stored):
            return self._input(term.node)
        if term not in self._terms:
            args = self._argument(term.args)
            kwargs = {name: self._argument(each) for name, each in term.kwargs.items()}
            results = [self._new_ref() for _ in range(term.result_count)]
            self.calls.append(Call(term.op, args, kwargs, results if len(results) > 1 else results[0]))
            self._terms[term] = results[term.result]
        return self._terms[term]

    def _argument(self, argument: Any) -> Any:
        if isinstance(argument, Term):
            return self._term(argument)
        if isinstance(argument, list | tuple):
            return [self._argument(each) for each in argument]
        if isinstance(argument, float) and math.isnan(argument):
            return math.nan  # the key does not tell NaNs apart
        return FROM_TORCH[argument] if isinstance(argument, torch.dtype) else argument
