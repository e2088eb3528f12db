"""Making Dynamo read a function again, with corrections, when it may have told that function something untrue.

Dynamo answers `x.shape`, `x.dtype`, `x.requires_grad` and the like itself, and only the answers reach the graph, as
constants or as the branch that was taken. They are wrong after a call whose fake result is wrong, and after most
changes in place, since each of Dynamo's variables keeps what was true when it was made. The graph shows those causes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo import symbolic_convert
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import SpeculationEntry, SpeculationLog
from torch._dynamo.variables import TensorVariable
from torch._guards import TracingContext
from torch.fx import Graph, GraphModule, Node, map_arg
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from .common.dynamo_graphs import (
    example_value,
    is_plain,
    name_of_call,
    reshapes_in_place,
    works_in_place,
    written_storages,
)
from .common.tensors import storage_id
from .decompose.intercepts import true_description

# Dynamo itself asks when it meets `apply`, and leaves out the custom gradient if no argument needs one.
_ASKING_ABOUT_GRADIENTS = frozenset({"requires_grad", "grad_fn", "apply", "register_hook"})
_WITHOUT_HISTORY = "detach", "_get_data_attr", "new_"


def _description(result: Any) -> list[Any]:
    """It holds sizes as text, since comparing them would add guards."""
    return [(str(x.shape), x.dtype) for x in tree_leaves(result) if isinstance(x, Tensor)]


def _is_misdescribed(node: Node, fake_mode: Any) -> bool:
    function: Any = getattr(Tensor, str(node.target), None) if node.op == "call_method" else node.target
    correct = true_description(function)
    if correct is None:
        return False
    args, kwargs = map_arg((node.args, node.kwargs), example_value)
    with fake_mode, enable_python_dispatcher(), torch.no_grad():
        try:
            right = _description(correct(*args, **kwargs))
        except RuntimeError:  # the examples of a `vmap` are of no use after it, and reading again is always safe
            return True
        # The example may also differ because it was made in an autocast block.
        return right != _description(example_value(node)) and right != _description(function(*args, **kwargs))


def _starts_without_history(node: Node) -> bool:
    name = name_of_call(node)
    operands = tree_leaves([example_value(each) for each in node.all_input_nodes])
    is_cut_off = name.startswith(_WITHOUT_HISTORY) or name.endswith("_like")
    return is_cut_off or not any(getattr(x, "requires_grad", False) for x in operands)


def _comes_to_need_gradient(graph: Graph, inputs: Sequence[Any]) -> bool:
    """Whether a write gives a history to a tensor that had none. The examples show only how each tensor ended."""
    given = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=False))
    written = written_storages(graph)
    for node in graph.nodes if written else ():
        if is_plain(x := example_value(node)) and storage_id(x) in written and x.grad_fn is not None:
            had_none = not given[node].requires_grad if node in given else _starts_without_history(node)
            if had_none and (node in given or node.op != "placeholder"):
                return True
    return False


def _graphs(module: GraphModule, inputs: Sequence[Any]) -> Iterator[tuple[Graph, Sequence[Any]]]:
    return (
        (each.graph, inputs if each is module else ()) for each in module.modules() if isinstance(each, GraphModule)
    )


def _may_be_misread(module: GraphModule, inputs: Sequence[Any], context: TracingContext | None) -> bool:
    """Without Dynamo's context, the code that it has read is not known."""
    nodes = [node for graph, _ in _graphs(module, inputs) for node in graph.nodes]
    if any(reshapes_in_place(name_of_call(node)) for node in nodes):
        return True
    asks = not context or any(not _ASKING_ABOUT_GRADIENTS.isdisjoint(code.co_names) for code in context.traced_code)
    if asks and any(_comes_to_need_gradient(*each) for each in _graphs(module, inputs)):
        return True
    fake_mode = next((x.fake_mode for x in map(example_value, nodes) if is_plain(x)), context and context.fake_mode)
    return any(_is_misdescribed(node, fake_mode) for node in nodes)


class _Corrections(TorchFunctionMode):
    """Sees each call that Dynamo makes on its fake tensors, during one reading of one function."""

    def __init__(self, output: Any) -> None:
        super().__init__()
        self._output = output

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = (true_description(function) or function)(*args, **kwargs)
        if works_in_place(getattr(function, "__name__", "").partition(".")[0]) or "out" in kwargs:
            self._refresh_variables(set(map(id, tree_leaves((args, kwargs)))))
        return result

    def _refresh_variables(self, operands: set[int]) -> None:
        for variable in self._output.side_effects.id_to_variable.values():
            # `isinstance` would make Dynamo look at, and guard, a variable that the function has not used.
            x = example_value(variable.proxy.node) if issubclass(type(variable), TensorVariable) else None
            if isinstance(x, Tensor) and (id(x) in operands or x.requires_grad != variable.requires_grad):
                facts = {"_size": None, "stride": None, "is_contiguous": None} | TensorVariable.specialize(x)
                del facts["class_type"]  # only the variable knows of a subclass
                vars(variable).update(facts)


def _reader() -> Any:
    """Dynamo's translator of the function that this thread is compiling, if there is one."""
    return getattr(symbolic_convert.tls, "current_tx", None)


class _CorrectedLog(SpeculationLog):
    """The log outlives each reading of its function, and Dynamo consults it before every call that it reads."""

    def next(self, *args: Any, **kwargs: Any) -> SpeculationEntry:
        if self.index == 0:
            output, corrected = _reader().output, ExitStack()
            corrected.enter_context(_Corrections(output))
            output.add_cleanup_hook(corrected.close)  # it runs before the backend does, or when the reading fails
        return super().next(*args, **kwargs)


def refuse_if_misread(module: GraphModule, inputs: Sequence[Any]) -> None:
    """`aot_compile` calls a backend once Dynamo has finished, and can no longer start again."""
    if _may_be_misread(module, inputs, None):
        raise RuntimeError(
            "nvfuser: aot_compile cannot take this function, which changes a tensor's shape in place, writes a value "
            "that needs a gradient into one that does not, or calls an op whose result torch misdescribes; use "
            "torch.compile with a kernel pack"
        )


def reread_if_misread(module: GraphModule, inputs: Sequence[Any]) -> None:
    """Raise what makes Dynamo start again, unless this graph is already that of a corrected reading."""
    reader = _reader()
    if reader is None or isinstance(reader.speculation_log, _CorrectedLog):
        return
    if _may_be_misread(module, inputs, reader.output.tracing_context):
        reader.speculation_log.clear()  # with other answers, the function may take other branches
        reader.speculation_log.__class__ = _CorrectedLog
        # Dynamo lets no other kind of restart out of a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="nvfuser: Dynamo may have misread a tensor")
