"""Where in the user's program each op of a traced graph came from."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import torch
from torch.fx import Graph, GraphModule, Node

_FRAME = re.compile(r'^\s*File "(.+)", line (\d+), in ', re.MULTILINE)
_NOT_THE_PROGRAM = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[2]}{os.sep}",
    contextlib.__file__,
    "<eval_with_key>",
    "<frozen ",
)
# These are the spellings of Dynamo's sources, as in `getattr(L['self']._modules['h'], '0')`.
_SPELLING = re.compile(r"getattr\(|\b[LG]\[|\b_modules\b|\b_orig_mod\b|[][().,'\" ]")


class Origin(NamedTuple):
    """What is unknown is empty."""

    file: str = ""
    line: int = 0
    module: str = ""
    """The path of the innermost module, from a variable of the compiled function, such as `self.layers.0.mlp`."""

    @property
    def source(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}" if self.file else ""


def is_of_the_program(file: str) -> bool:
    return not file.startswith(_NOT_THE_PROGRAM)


@functools.lru_cache(4096)
def _parsed(stack_trace: str, module: str) -> Origin:
    frames = [(file, int(line)) for file, line in _FRAME.findall(stack_trace) if is_of_the_program(file)]
    file, line = frames[-1] if frames else ("", 0)
    return Origin(file, line, ".".join(filter(None, _SPELLING.split(module))))


def _own_origin(node: Node) -> Origin:
    modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    return _parsed(node.meta.get("stack_trace") or "", next(reversed(modules.values()))[0] if modules else "")


def origins_in(graph: Graph) -> dict[Node, Origin]:
    """The nodes that our passes add have no origin, so each takes that of an operand, or else that of a user."""
    origins = {node: _own_origin(node) if node.op == "call_function" else Origin() for node in graph.nodes}
    for node in graph.nodes:
        if not any(origins[node]):
            origins[node] = next(filter(any, map(origins.__getitem__, node.all_input_nodes)), Origin())
    for node in reversed(graph.nodes):
        if not any(origins[node]):
            origins[node] = next(filter(any, map(origins.__getitem__, node.users)), Origin())
    return origins


#: The origin of each node of the graph that Dynamo has just handed over. Torch's cache key leaves origins out, so a
#: compiled graph from the cache has those of another file, or of an earlier version of this one, and needs these.
being_compiled: ContextVar[tuple[Origin, ...]] = ContextVar("being_compiled", default=())


@contextlib.contextmanager
def noting_origins(module: GraphModule) -> Iterator[None]:
    graphs = (each.graph for each in module.modules() if isinstance(each, GraphModule))
    token = being_compiled.set(tuple(_own_origin(node) for graph in graphs for node in graph.nodes))
    try:
        yield
    finally:
        being_compiled.reset(token)
