"""Leaving the results that a loss does not use out of the backward graph, as eager does.

AOTAutograd gives each of them a gradient of zeros. That becomes NaN where a derivative is infinite, and an optimiser
treats a parameter with a gradient of zeros otherwise than one with none. For a subclass of Tensor it is an error.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Sequence
from types import NoneType
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from ..._support.bounded import remember
from ..common.donation import IS_DONATED, forget_read, watch_saved_tensors
from ..common.tensors import example
from ..passes.zeros import can_spoil, without_zeros
from .autograd import aot_settings
from .compiled_autograd import prune_when_captured
from .retracing import Retraced
from .tangents import Absence

_Run: TypeAlias = Callable[[Any, list[Any]], Any]

_MOST_PATTERNS = 16
_HAVE_GRADIENTS = OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view


def noting_unused_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap what AOTAutograd made, which takes tensors and returns a sequence."""
    is_prepared = False

    def call(*inputs: Any) -> Any:
        nonlocal is_prepared
        if is_prepared:
            return function(*inputs)
        # Its subclass of autograd.Function can be reached only through a node that a call has made.
        first = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        results = function(*inputs)
        if first != torch.autograd._get_sequence_nr():  # type: ignore[attr-defined]
            node = _find_node(results, first) or _find_node(inputs, first)
            if node is not None:
                node.set_materialize_grads(False)
                with compile_lock:
                    if not is_prepared:
                        _Pruning(node._forward_cls).take_over()
                        is_prepared = True
        return results

    # With the marks of a wrapper of its own, Dynamo would skip this one.
    vars(call).update({name: each for name, each in vars(function).items() if not name.startswith("_")})
    return call


def _find_node(tensors: Iterable[Any], first: int) -> Any:
    """The graph's node for autograd. Views and the copies into written inputs may come after it."""
    for tensor in tensors:
        waiting = [tensor.grad_fn] if isinstance(tensor, Tensor) else []
        while waiting:
            node: Any = waiting.pop()
            if node is not None and node._sequence_nr() >= first:
                if isinstance(node, BackwardCFunction) and hasattr(node._forward_cls, "_lazy_backward_info"):  # type: ignore[attr-defined]
                    return node
                waiting += [each for each, _ in node.next_functions]
    return None


def _results_with_gradients(metadata: Any) -> list[int]:
    """Which of the node's results have a gradient among the backward graph's inputs."""
    written = [metadata.input_info[place] for place in metadata.mutated_inp_runtime_indices]
    flags = [each.mutates_data and each.requires_grad for each in written]
    for each in metadata.output_info:
        is_tensor = each.output_type in _HAVE_GRADIENTS and issubclass(each.raw_type, Tensor)
        flags.append(is_tensor and getattr(each, "requires_grad_for_backward", each.requires_grad))
    flags += [True] * metadata.num_intermediate_bases
    return [place for place, flag in enumerate(flags) if flag]


def _inputs_of_any_strides(graph: Any) -> Container[int]:
    """Torch's wrappers copy a graph's attributes. Its CUDA graphs keep the strides of their first call."""
    return () if getattr(graph, "capture", None) else getattr(graph, "inputs_of_any_strides", ())


class _Pruning:
    """For the subclass of autograd.Function that AOTAutograd has made for one graph."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._backward, self._run_whole = function.backward, function._backward_impl
        self._kept = function._lazy_backward_info
        self._results = _results_with_gradients(function.metadata)
        self._absences: dict[tuple[bool, ...], Absence] = {}
        self._runs: dict[Absence, _Run] = {}

    def take_over(self) -> None:
        function, results = self._function, self._results
        torchs_forward, torchs_backward = function.forward, function.backward
        takes_list = getattr(function, "boxed_grads_call", False)

        def forward(node: Any, *inputs: Any) -> Any:
            node.set_materialize_grads(False)
            return torchs_forward(node, *inputs)

        def backward(node: Any, *given: Any) -> Any:
            tangents = given[0] if takes_list else given
            has_absent = NoneType in map(type, map(tangents.__getitem__, results))
            gradients = self._pruned_backward(node, tangents, given) if has_absent else torchs_backward(node, *given)
            forget_read(node)
            return gradients

        skip_code(backward.__code__)  # Dynamo would compile it too, when a compiled function calls `backward`
        function.forward, function.backward = staticmethod(forward), staticmethod(backward)
        watch_saved_tensors(function._backward_cls)
        prune_when_captured(function, self._find_absence)

    def _find_absence(self, tangents: Sequence[Any]) -> Absence | None:
        flags = tuple([tangents[place] is None for place in self._results])
        if not any(flags):
            return None
        if absence := self._absences.get(flags):
            return absence
        with compile_lock:  # a graph from the cache is traced from its text
            module = self._kept.bw_module if hasattr(self._kept, "bw_module") else self._kept.bw_module_fn()
        return remember(self._absences, flags, Absence(self._function, module, flags), _MOST_PATTERNS)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _pruned_backward(self, node: Any, tangents: Sequence[Any], given: Sequence[Any]) -> Any:
        """Torch still gathers the graph's inputs and wraps its results, around a call of `_backward_impl`."""
        absence = self._find_absence(tangents)
        assert absence is not None
        self._function._backward_impl = self._run
        node.nvfuser_absence = absence
        try:
            return absence.with_nones(self._backward(node, *given))
        finally:
            del node.nvfuser_absence

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _run(self, node: Any, inputs: list[Any]) -> Any:
        absence = getattr(node, "nvfuser_absence", None)
        if absence is None:
            return self._run_whole(node, inputs)
        run = self._runs.get(absence) or remember(self._runs, absence, self._run_without(absence), _MOST_PATTERNS)
        return run(node, inputs)

    def _run_without(self, absence: Absence) -> _Run:
        function, module = self._function, absence.module

        def run_whole(node: Any, inputs: list[Any]) -> Any:
            absence.put_in_zeros(inputs, _inputs_of_any_strides(function.compiled_bw))
            return self._run_whole(node, inputs)

        if not can_spoil(module.graph, absence.zeros):
            return run_whole
        # Torch could not wrap None in a subclass.
        may_be_none = function.maybe_subclass_metadata is None

        def compile_pruned(module: GraphModule) -> Any:
            inputs = module.graph.find_nodes(op="placeholder")
            for node, name in zip(inputs, absence.names, strict=True):
                if name in absence.donated:
                    node.meta[IS_DONATED] = True
            fake_mode = detect_fake_mode([*map(example, inputs)])
            budget = torch._functorch.config.patch(activation_memory_budget=absence.budget)
            switches = getattr(function.compiled_bw, "switches", {})
            with tracing(TracingContext(fake_mode)), budget, aot_settings(switches) as settings:
                compiled = settings["bw_compiler"](without_zeros(module, absence.by_place, may_be_none), [])
            compiled.capture = getattr(function.compiled_bw, "capture", None)
            return compiled

        has_examples = any("val" in node.meta for node in module.graph.nodes)
        pruned = compile_pruned(module) if has_examples else Retraced(module, compile_pruned)

        def run(node: Any, inputs: list[Any]) -> Any:
            graph = pruned.compiled_for(inputs, absence.put_in_zeros) if isinstance(pruned, Retraced) else pruned
            absence.put_in_zeros(inputs, _inputs_of_any_strides(graph))
            node.maybe_clear_saved_tensors()
            with torch._C._DisableAutocast():
                return graph(inputs)

        return run
