"""Writing a traced graph as a Listing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ..common.origins import origins_in
from ..common.tensors import storage_of
from ..running.steps import Place, Step
from .definitions import RegionWriter
from .listing import FusionNumber, Listing, TorchName
from .liveness import Region
from .reporting import is_free, op_name
from .roles import Roles, is_update
from .spare import spare_tensors

# The same ops, by routes that parse their arguments in half the time.
_QUICKER = {
    **{f"aten.{name}.default": TorchName(name) for name in ("mm", "addmm", "bmm", "convolution", "t", "permute")},
    **{f"aten.{name}.default": TorchName(f"Tensor.{name}") for name in ("view", "expand", "unsqueeze")},
    "aten.transpose.int": TorchName("transpose"),
}
_OPS = torch._ops.OpOverload, torch._ops.HigherOrderOperator


def _is_constant(argument: Any) -> bool:
    """Whether every run can be handed the same object. A dict may be changed by the op that gets it."""
    if isinstance(argument, list | tuple):
        return all(map(_is_constant, argument))
    if isinstance(argument, slice):
        return _is_constant([argument.start, argument.stop, argument.step])
    return not isinstance(argument, (Node, dict, *_OPS))


def _plain(constant: Any) -> Any:
    """The constant in a form that can be pickled, and without FX's immutable lists."""
    if isinstance(constant, torch._ops.OpOverload):
        return TorchName(f"ops.{constant}")
    if isinstance(constant, torch._ops.HigherOrderOperator):
        return TorchName(f"ops.{constant.namespace}.{constant.__name__}")
    if isinstance(constant, list | tuple):
        return [*map(_plain, constant)] if isinstance(constant, list) else tuple(map(_plain, constant))
    return constant


def _call_with(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


class ListingWriter:
    def __init__(self, module: GraphModule, roles: Roles, steps: list[Node | Region], may_donate: bool) -> None:
        self.listing = Listing(switches=roles.switches)
        self.regions: list[RegionWriter] = []
        self._module = module
        self._roles = roles
        self._origins = origins_in(roles.nodes[-1].graph)
        self._fusion_numbers: dict[str, int] = {}
        self._constant_slots: set[int] = set()

        placeholders = [node for node in roles.early if node.op == "placeholder"]
        self._input_count = len(placeholders)
        self._slots = {node: slot for slot, node in enumerate(placeholders)}
        for node in roles.early:
            if node.op != "placeholder":
                self._write_call(node)
        needed_outside = set(roles.for_torch)
        for region in (step for step in steps if isinstance(step, list)):
            needed_outside |= {source for node in region for source in roles.sources(node)}.difference(region)
        spare = spare_tensors(roles, steps, may_donate)
        self.listing.donated = sorted(self._slots[node] for each in spare for node in each if node in self._slots)
        for position, step in enumerate(steps):
            if isinstance(step, list):
                self._write_region(RegionWriter(roles, step, needed_outside, spare[position]))
            else:
                self._write_call(step)
        outputs: Any = roles.nodes[-1].args[0]
        self.listing.outputs = self._slots_of(outputs)
        self._add_frees()
        calls = (step for step in self.listing.steps if not isinstance(step.function, FusionNumber))
        read_only = frozenset(slot for slot, node in enumerate(placeholders) if storage_of(node) not in roles.written)
        self.listing.inputs_of_any_strides = read_only.difference(self.listing.outputs, *(x.operands for x in calls))

    def _next_slot(self) -> int:
        return self._input_count + len(self.listing.slots)

    def _new_slot(self, value: Any = None) -> int:
        slot = self._next_slot()
        self.listing.slots.append(value)
        return slot

    def _constant(self, value: Any) -> int:
        slot = self._new_slot(_plain(value))
        self._constant_slots.add(slot)
        return slot

    def _add_step(self, function: Any, arguments: Iterable[Any], **details: Any) -> int:
        operands = self._slots_of(arguments)
        result = self._new_slot()
        self.listing.steps.append(Step(function, operands, result, **details))
        return result

    def _write_region(self, region: RegionWriter) -> None:
        self.regions.append(region)
        if region.key not in self._fusion_numbers:
            self._fusion_numbers[region.key] = len(self.listing.fusions)
            self.listing.fusions.append(region.recipe)
        operands = self._slots_of(region.inputs)
        keywords = {}
        if not any(getattr(node.meta["val"], "device", None) == region.device for node in region.inputs):
            keywords["device"] = "cpu" if region.device.index is None else region.device.index
        first = self._next_slot()
        self._slots |= {node: self._new_slot() for node in region.outputs}
        fusion = FusionNumber(self._fusion_numbers[region.key])
        place = Place(f"fusion {fusion.number}", region.device, [self._origins[each] for each in region.nodes_of_calls])
        self.listing.steps.append(
            Step(fusion, operands, slice(first, self._next_slot()), keywords, takes_sequence=True, place=place)
        )

    def _write_call(self, node: Node) -> None:
        if node.op == "get_attr":
            self._slots[node] = self._constant(attrgetter(str(node.target))(self._module))
        elif _is_constant(list(node.kwargs.values())):
            function = _QUICKER.get(str(node.target)) or _plain(node.target)
            keywords = {name: _plain(each) for name, each in node.kwargs.items()}
            self._slots[node] = self._add_step(function, node.args, keywords=keywords, is_view=self._is_view(node))
        else:
            self._slots[node] = self._add_step(_call_with, [node.target, node.args, node.kwargs])
        if node in self._roles.left and node.op != "get_attr" and not is_free(node):
            self.listing.steps[-1].place = Place(op_name(node), None, [self._origins[node]], self._roles.left[node])

    def _is_view(self, node: Node) -> bool:
        """`as_strided` counts from the start of the storage, and not from its operand."""
        is_view = self._roles.is_view(node) or getattr(node.target, "is_view", False)
        return is_view and node.target is not torch.ops.aten.as_strided.default

    def _slots_of(self, arguments: Iterable[Any]) -> list[int]:
        return [self._slot_of(each) for each in arguments]

    def _slot_of(self, argument: Any) -> int:
        """The slot that holds an argument.

        A view is taken at its first use, and a container that holds values of the graph is built by a step.
        """
        if isinstance(argument, Node):
            if is_update(argument) and argument in self._roles.fused:
                return self._slot_of(argument.args[0])
            if self._roles.is_view(argument) and argument not in self._slots:
                self._write_call(argument)
            return self._slots[argument]
        if _is_constant(argument) or isinstance(argument, _OPS):
            return self._constant(argument)
        if isinstance(argument, slice):
            return self._add_step(slice, [argument.start, argument.stop, argument.step])
        if isinstance(argument, dict):
            return self._add_step(dict, argument.items(), takes_sequence=True)
        return self._add_step(list if isinstance(argument, list) else tuple, argument, takes_sequence=True)

    def _add_frees(self) -> None:
        steps = self.listing.steps
        last_uses: dict[int, Step] = {}
        for step in steps:
            last_uses |= dict.fromkeys([*step.operands, *step.filled], step)
        kept = self._constant_slots.union(self.listing.outputs)
        if unused := [slot for slot in range(self._input_count) if slot not in last_uses and slot not in kept]:
            steps.insert(0, Step(tuple, [], self._new_slot(), freed=unused))  # it does nothing but free them
        for slot, step in last_uses.items():
            if slot not in kept:
                step.freed.append(slot)
