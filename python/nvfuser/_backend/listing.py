"""Writing a traced graph as a Python function of torch calls and fusions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .definitions import RegionWriter, build
from .placement import Region
from .roles import Roles, is_update

# The same ops, by routes that parse their arguments in half the time.
_QUICKER = {
    **{f"aten.{name}.default": f"torch.{name}" for name in ("mm", "addmm", "bmm", "convolution", "t", "permute")},
    **{f"aten.{name}.default": f"torch.Tensor.{name}" for name in ("view", "expand", "unsqueeze")},
    "aten.transpose.int": "torch.transpose",
}


@dataclass
class Listing:
    """Plain data, which torch's cache can pickle."""

    source: str = ""
    fusions: list[str] = field(default_factory=list)
    constants: list[Any] = field(default_factory=list)

    def load(self) -> Callable[[list[Any]], list[Any]]:
        """The function, which empties its list of inputs so as to free each at its last use."""
        scope = {"torch": torch, "constants": self.constants}
        scope |= {f"fusion_{number}": build(source).execute for number, source in enumerate(self.fusions)}
        exec(compile(self.source, "<nvfuser graph>", "exec"), scope)
        function: Any = scope["run"]
        return function  # type: ignore[no-any-return]


@dataclass
class _Line:
    results: list[Node]
    expression: str
    uses: list[Node]
    unpacks: bool = False


def _name(node: Node) -> str:
    return f"{node.name}_"  # so that none hides `torch` or the like


class ListingWriter:
    def __init__(self, module: GraphModule, roles: Roles, steps: list[Node | Region]) -> None:
        self.listing = Listing()
        self.regions: list[RegionWriter] = []
        self._module = module
        self._roles = roles
        self._lines: list[_Line] = []
        self._taken_views: set[Node] = set()

        placeholders = [node for node in roles.early if node.op == "placeholder"]
        self._lines += [_Line(placeholders, "inputs", [], unpacks=True), _Line([], "inputs.clear()", [])]
        for node in roles.early:
            if node.op != "placeholder":
                self._write_call(node)
        needed_outside = set(roles.for_torch)
        for region in (step for step in steps if isinstance(step, list)):
            needed_outside |= {source for node in region for source in roles.sources(node)}.difference(region)
        for step in steps:
            if isinstance(step, list):
                self._write_region(RegionWriter(roles, step, needed_outside))
            else:
                self._write_call(step)
        uses: list[Node] = []
        self._lines.append(_Line([], f"return {self._text(roles.nodes[-1].args[0], uses)}", uses))
        self.listing.source = "def run(inputs):\n" + "".join(f"    {line}\n" for line in self._with_frees())

    def _write_region(self, region: RegionWriter) -> None:
        self.regions.append(region)
        if region.source not in self.listing.fusions:
            self.listing.fusions.append(region.source)
        uses: list[Node] = []
        arguments = self._text(region.inputs, uses)
        if not any(getattr(node.meta["val"], "device", None) == region.device for node in region.inputs):
            arguments += f", device={'cpu' if region.device.index is None else region.device.index!r}"
        number = self.listing.fusions.index(region.source)
        self._lines.append(_Line(region.outputs, f"fusion_{number}({arguments})", uses, unpacks=True))

    def _write_call(self, node: Node) -> None:
        uses: list[Node] = []
        arguments = [self._text(each, uses) for each in node.args]
        arguments += (f"{name}={self._text(each, uses)}" for name, each in node.kwargs.items())
        if node.op == "get_attr":
            expression = self._text(functools.reduce(getattr, str(node.target).split("."), self._module), uses)
        elif node.target is operator.getitem:
            expression = f"{arguments[0]}[{arguments[1]}]"
        else:
            function = _QUICKER.get(str(node.target)) or self._text(node.target, uses)
            expression = f"{function}({', '.join(arguments)})"
        self._lines.append(_Line([node], expression, uses))

    def _text(self, argument: Any, uses: list[Node]) -> str:
        if isinstance(argument, Node):
            if is_update(argument) and argument in self._roles.fused:
                return self._text(argument.args[0], uses)
            if self._roles.is_view(argument) and argument not in self._taken_views:
                self._taken_views.add(argument)
                self._write_call(argument)
            uses.append(argument)
            return _name(argument)
        if isinstance(argument, list | tuple):
            items = "".join(f"{self._text(each, uses)}, " for each in argument)
            return f"[{items}]" if isinstance(argument, list) else f"({items})"
        if isinstance(argument, dict):
            return f"{{{', '.join(f'{key!r}: {self._text(each, uses)}' for key, each in argument.items())}}}"
        if isinstance(argument, slice):
            return f"slice(*{self._text([argument.start, argument.stop, argument.step], uses)})"
        if isinstance(argument, torch._ops.OpOverload):
            return f"torch.ops.{argument}"
        if isinstance(argument, torch._ops.HigherOrderOperator):
            return f"torch.ops.{argument.namespace}.{argument.__name__}"
        if (
            argument is None
            or type(argument) in (bool, int, str)
            or (type(argument) is float and math.isfinite(argument))
        ):
            return repr(argument)
        self.listing.constants.append(argument)
        return f"constants[{len(self.listing.constants) - 1}]"

    def _with_frees(self) -> list[str]:
        last_line = {node: line for line in self._lines for node in (*line.results, *line.uses)}
        text = []
        for line in self._lines:
            targets = ", ".join(map(_name, line.results))
            targets = f"[{targets}]" if line.unpacks else targets
            text.append(f"{targets} = {line.expression}" if targets else line.expression)
            dead = [_name(node) for node in dict.fromkeys([*line.uses, *line.results]) if last_line[node] is line]
            if dead and line is not self._lines[-1]:
                text.append(f"del {', '.join(dead)}")
        return text
