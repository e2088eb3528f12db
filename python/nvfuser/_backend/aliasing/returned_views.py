"""Taking the views that a graph of Dynamo returns after the graph has run, by the program's own calls.

AOTAutograd would make them again from its notes, and errs if inputs overlap, if it writes an input whose sizes vary, or
if one of several views is detached. `traced_views` does the same for `fuse`.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from ..common.dynamo_graphs import (
    aten_ops,
    example_value,
    is_plain,
    name_of_call,
    reshaped_tensors,
    reshapes_of_written_inputs,
    written_storages,
)
from ..common.tensors import SYMBOLS, storage_id

_Run = Callable[..., Any]

_DETACHING = {"detach", "_get_data_attr"}
# ATen has no op of these names, or does not mark it as a view.
_OTHER_VIEWS = {"getitem", "getattr", "atleast_1d", "atleast_2d", "atleast_3d", *_DETACHING}


LOSES_HISTORY = (
    "nvfuser: cannot return an alias of a written input that has a history of its own for autograd, as after `detach`; "
    "return a clone of it"
)


def _can_be_returned(value: Any) -> bool:
    return isinstance(value, (Tensor, int, torch.Size, *SYMBOLS))


class _Chains:
    """Which nodes only view another."""

    def __init__(self, graph: Graph) -> None:
        self._makers: dict[int, Node] = {}
        self._reshaped = set(map(storage_id, reshaped_tensors(graph)))  # their views cannot be taken later
        for node in graph.nodes:
            if is_plain(value := example_value(node)):
                self._makers.setdefault(id(value), node)

    def maker(self, node: Node) -> Node:
        """The node that first made this node's tensor.

        An op that works in place, or has nothing to do, returns its operand.
        """
        return self._makers.get(id(example_value(node)), node)

    def viewed(self, node: Node) -> Node | None:
        value, call = example_value(node), node
        if not is_plain(value) or not node.all_input_nodes or storage_id(value) in self._reshaped:
            return None
        if node.target is operator.getitem and isinstance(example_value(node.all_input_nodes[0]), tuple | list):
            call = node.all_input_nodes[0]
        name = name_of_call(call)
        if not call.all_input_nodes or not (name in _OTHER_VIEWS or any(op.is_view for op in aten_ops(name))):
            return None
        operand, *others = map(example_value, call.all_input_nodes)
        if not is_plain(operand) or storage_id(operand) != storage_id(value) or not all(map(_can_be_returned, others)):
            return None
        # A detached tensor may have gained a history of its own since.
        inherits = operand.requires_grad and name not in _DETACHING
        return self.maker(call.all_input_nodes[0]) if inherits or not value.requires_grad else None

    def root(self, node: Node) -> Node:
        node = self.maker(node)
        while (operand := self.viewed(node)) is not None:
            node = operand
        return node


class _Epilogue:
    """A graph of the inputs and of what the main graph still returns."""

    def __init__(self, main: Graph, chains: _Chains, roots: set[Node]) -> None:
        self.graph = Graph()
        self.needed: list[Node] = []
        self._main, self._chains, self._roots = main, chains, roots
        self._inputs, self._outputs = self.graph.placeholder("inputs"), self.graph.placeholder("outputs")
        self._copies: dict[Node, Any] = {}
        self._places = {node: place for place, node in enumerate(main.find_nodes(op="placeholder"))}
        self._records: dict[Node, Any] = {}
        self._is_recording = torch.is_grad_enabled()
        for node in main.nodes:
            if node.target is torch._C._set_grad_enabled:
                self._is_recording = bool(node.args[0])
            self._records[node] = self._is_recording

    def value(self, node: Node) -> Any:
        node = self._chains.maker(node)
        if node not in self._copies:
            self._copies[node] = self._obtain(node)
        return self._copies[node]

    def _obtain(self, node: Node) -> Any:
        if node in self._places:
            return self.graph.call_function(operator.getitem, (self._inputs, self._places[node]))
        if isinstance(size := example_value(node), torch.Size):
            with self._main.inserting_before(self._main.output_node()):
                parts = [self._main.call_function(operator.getitem, (node, axis)) for axis in range(len(size))]
            return tuple(map(self.value, parts))
        if self._chains.viewed(node) is not None and self._chains.root(node) in self._roots:
            return self._replay(node)
        self.needed.append(node)
        return self.graph.call_function(operator.getitem, (self._outputs, len(self.needed) - 1))

    def _replay(self, node: Node) -> Node:
        for operand in node.all_input_nodes:
            if isinstance(example_value(operand), Tensor) or operand is not node.all_input_nodes[0]:
                self.value(operand)
            elif operand not in self._copies:  # the tuple that `split` or the like returned
                self._copies[operand] = self._replay(operand)
        differs = self._records[node] != self._is_recording
        if differs:
            self.graph.call_function(torch._C._set_grad_enabled, (self._records[node],))
        copy = self.graph.node_copy(node, self.value)
        copy.meta = {}
        if differs:
            self.graph.call_function(torch._C._set_grad_enabled, (self._is_recording,))
        return copy


def _hidden(node: Node) -> Node:
    """The same memory, in a tensor that AOTAutograd does not know for an alias, and so does not make again."""
    sizes = node.graph.call_method("size", (node,))
    return node.graph.call_function(torch.ops.aten._unsafe_view.default, (node, sizes))


def _replace_with_alias(placeholder: Node) -> None:
    graph = placeholder.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        alias = graph.call_function(torch.ops.aten.alias.default, (placeholder,))
    alias.meta["example_value"] = example_value(placeholder)
    placeholder.replace_all_uses_with(alias, lambda user: user is not alias)


def _forks(graph: Graph, roots: list[Node]) -> set[Node]:
    """The roots that share memory with an input or another root, but whose gradients take another way."""
    inputs = {storage_id(x) for x in map(example_value, graph.find_nodes(op="placeholder")) if is_plain(x)}
    storages = Counter(storage_id(example_value(root)) for root in roots)
    forks = set()
    for root in (each for each in roots if example_value(each).requires_grad):
        storage, is_detached = storage_id(example_value(root)), name_of_call(root) in _DETACHING
        is_custom = any(name_of_call(each) == "autograd_function_apply" for each in (root, *root.all_input_nodes[:1]))
        has_own_history = is_custom or (is_detached and example_value(root).grad_fn is not None)
        if has_own_history and (storage in inputs or storages[storage] > 1):
            if storage not in inputs or storage not in written_storages(graph):
                forks.add(root)
            elif is_detached:
                raise RuntimeError(LOSES_HISTORY)
    return forks


def _finishing(epilogue: GraphModule | None, run: _Run) -> _Run:
    if epilogue is None:
        return run
    finish = epilogue.forward
    return lambda *inputs: finish(inputs, run(*inputs))


def take_views_out(module: GraphModule) -> Callable[[_Run], _Run]:
    """Make `module` return the bases instead. The result wraps what is compiled of it, so as to return the views."""
    output, chains = module.graph.output_node(), _Chains(module.graph)
    results: Any = output.args[0]
    tensors = [each for each in results if isinstance(each, Node) and is_plain(example_value(each))]
    counts = Counter(map(chains.root, set(map(chains.maker, tensors))))
    forks = _forks(module.graph, list(counts))
    shared = {root for root, count in counts.items() if count > 1 and example_value(root).requires_grad}
    roots = forks | shared | {root for root in counts if root.op == "placeholder"}
    reshapes = reshapes_of_written_inputs(module.graph)
    if not roots and not reshapes:
        return partial(_finishing, None)
    epilogue = _Epilogue(module.graph, chains, roots)
    # Torch would move such an input to the start of its storage. So the graph reshapes an alias, and we the input.
    for node in reshapes:
        epilogue.graph.node_copy(node, epilogue.value)
    epilogue.graph.output(torch.fx.map_arg(tuple(results), epilogue.value))
    with module.graph.inserting_before(output):
        output.args = (tuple(_hidden(x) if x in forks else x for x in epilogue.needed),)
    for node in dict.fromkeys(map(chains.maker, reshapes)):
        _replace_with_alias(node)
    module.recompile()
    return partial(_finishing, GraphModule(torch.nn.Module(), epilogue.graph))
