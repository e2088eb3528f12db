"""Leaving the results that a loss does not use out of the backward graph, as eager does.

AOTAutograd gives each of them a gradient of zeros. That becomes NaN where a derivative is infinite, and an optimiser
treats a parameter with a gradient of zeros otherwise than one with none.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._dynamo import compiled_autograd
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.schemas import OutputType
from torch._guards import TracingContext, detect_fake_mode, tracing
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from ..._support.bounded import remember
from ..common.tensors import example
from ..passes.zeros import can_spoil, find_zeros, without_zeros
from .autograd import aot_settings
from .retracing import Retraced

_Run: TypeAlias = Callable[[Any, list[Any]], Any]

_MOST_PATTERNS = 16
_HAVE_GRADIENTS = OutputType.non_alias, OutputType.unsafe_view_alias, OutputType.custom_function_view


def noting_unused_results(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap what AOTAutograd made, which takes tensors and returns a sequence."""

    def call(*inputs: Any) -> Any:
        first = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        results = function(*inputs)
        # Compiled autograd runs the backward graph in its own way.
        if first != torch.autograd._get_sequence_nr() and not _compiles_autograd():  # type: ignore[attr-defined]
            node = _find_node(results, first) or _find_node(inputs, first)
            if node is not None:
                node.register_prehook(_note_gradients)
        return results

    # With the marks of a wrapper of its own, Dynamo would skip this one.
    vars(call).update({name: each for name, each in vars(function).items() if not name.startswith("_")})
    return call


def _compiles_autograd() -> bool:
    return torch._dynamo.config.compiled_autograd or compiled_autograd.compiled_autograd_enabled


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


def _note_gradients(gradients: tuple[Tensor | None, ...]) -> None:
    """Only a hook sees which are absent, before torch puts zeros in their place."""
    if not torch.compiler.is_compiling():  # compiled autograd traces hooks
        _note_absent(gradients)


# Dynamo would compile it too, when a compiled function calls `backward`.
skip_code(_note_gradients.__code__)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _note_absent(gradients: tuple[Tensor | None, ...]) -> None:
    node: Any = torch._C._current_autograd_node()
    node.nvfuser_absent = absent = tuple([each is None for each in gradients])
    # Each compiled graph has a class of its own.
    if any(absent) and not isinstance(node._forward_cls._backward_impl, _Backward):
        node._forward_cls._backward_impl = _Backward(node._forward_cls)


def _results_with_gradients(metadata: Any, count: int) -> list[int]:
    """Which of the node's `count` results have a gradient among the backward graph's inputs."""
    written = [metadata.input_info[place] for place in metadata.mutated_inp_runtime_indices]
    flags = [each.mutates_data and each.requires_grad for each in written]
    for each in metadata.output_info:
        is_tensor = each.output_type in _HAVE_GRADIENTS and issubclass(each.raw_type, Tensor)
        flags.append(is_tensor and getattr(each, "requires_grad_for_backward", each.requires_grad))
    return [place for place in range(count) if place >= len(flags) or flags[place]]  # the rest are bases of views


class _Backward:
    """Takes the place of the method that runs the backward graph."""

    def __init__(self, function: Any) -> None:
        self._function = function
        self._whole = function._backward_impl
        self._runs: dict[tuple[bool, ...], _Run] = {}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, node: Any, inputs: list[Any]) -> Any:
        absent = getattr(node, "nvfuser_absent", ())
        if not any(absent):
            return self._whole(node, inputs)
        run = self._runs.get(absent) or remember(self._runs, absent, self._run_without(absent), _MOST_PATTERNS)
        return run(node, inputs)

    def _run_without(self, absent: tuple[bool, ...]) -> _Run:
        function, kept = self._function, self._function._lazy_backward_info
        with aot_settings():
            module = kept.bw_module if hasattr(kept, "bw_module") else kept.bw_module_fn()
        names = [node.name for node in module.graph.find_nodes(op="placeholder")]
        places = [place for place, name in enumerate(names) if re.fullmatch(r"tangents_\d+", name)]
        flags = [absent[each] for each in _results_with_gradients(function.metadata, len(absent))]
        if len(flags) != len(places) or not any(flags):  # a subclass of Tensor may have several parts
            return self._whole  # type: ignore[no-any-return]
        given = dict(zip(places, flags, strict=True))
        zeros = find_zeros(module.graph, given)
        # Torch could not wrap None in a subclass.
        may_be_none = function.maybe_subclass_metadata is None
        outputs: Any = module.graph.output_node().args[0]
        is_none = [may_be_none and each in zeros for each in outputs]

        def compile_pruned(module: GraphModule) -> Any:
            fake_mode = detect_fake_mode([example(node) for node in module.graph.find_nodes(op="placeholder")])
            with tracing(TracingContext(fake_mode)), aot_settings() as settings:
                compiled = settings["bw_compiler"](without_zeros(module, given, may_be_none), [])
            compiled.capture = getattr(function.compiled_bw, "capture", None)
            return compiled

        if not can_spoil(module.graph, zeros):
            return lambda node, inputs: [
                None if flag else each for flag, each in zip(is_none, self._whole(node, inputs), strict=True)
            ]
        has_examples = any("val" in node.meta for node in module.graph.nodes)
        pruned = compile_pruned(module) if has_examples else Retraced(module, compile_pruned)

        def run(node: Any, inputs: list[Any]) -> Any:
            node.maybe_clear_saved_tensors()
            with torch._C._DisableAutocast():
                return pruned(inputs)

        return run
