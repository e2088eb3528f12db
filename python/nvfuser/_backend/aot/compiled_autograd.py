"""Leaving unused results out under compiled autograd, which copies a backward graph into its own instead of calling it.

It has no hook for that, so a capture that meets one of our graphs is given a subclass of its own class.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.compiled_autograd import AutogradCompilerInstance
from torch._dynamo.eval_frame import skip_code
from torch._functorch._aot_autograd.runtime_wrappers import CachedAutogradLazyBackwardCompileInfo
from torch.fx import GraphModule, Proxy
from torch.fx.proxy import GraphAppendingTracer

from ..passes.zeros import with_exact_zeros
from .tangents import Absence

aten = torch.ops.aten


def _graph_to_copy(absence: Absence) -> GraphModule:
    """It takes one None for each absent tangent. Compiled autograd drops what then goes unused."""
    graph = with_exact_zeros(absence.module.graph, absence.by_place)
    inputs, tracer = graph.find_nodes(op="placeholder"), GraphAppendingTracer(graph)
    named = {name: Proxy(node, tracer) for name, node in zip(absence.names, inputs, strict=True)}
    with graph.inserting_before(inputs[-1].next):
        for place in (place for parts in absence.absent_parts for place in parts):
            if layout := absence.layouts.get(absence.names[place]):
                sizes = [getattr(size, "node", size) for size in layout.evaluate_sizes(named)]
                options: Any = {"dtype": layout.dtype, "device": layout.device}
                zeros = graph.call_function(aten.zeros.default, (sizes,), options)
                inputs[place].replace_all_uses_with(
                    graph.call_function(aten.permute.default, (zeros, layout.permutation))
                )
    for place in (place for parts in absence.absent_parts for place in parts[1:]):
        graph.erase_node(inputs[place])
    return GraphModule(absence.module, graph)


class _Capture(AutogradCompilerInstance):
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def proxy_call_aot_backward(self, tangents: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
        node = next(each for each in args if isinstance(each, torch.autograd.function.BackwardCFunction))
        function = node._forward_cls  # type: ignore[attr-defined]
        watcher = vars(function)["_aot_id"]
        absence = watcher.find_absence(tangents) if isinstance(watcher, _Watcher) else None
        if absence is None:
            return super().proxy_call_aot_backward(tangents, *args, **kwargs)
        whole = function._lazy_backward_info
        function._lazy_backward_info = CachedAutogradLazyBackwardCompileInfo(lambda: _graph_to_copy(absence))
        try:
            return absence.with_nones(super().proxy_call_aot_backward(tangents, *args, **kwargs))
        finally:
            function._lazy_backward_info = whole

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def apply_functional(self, name: str, gradients: Sequence[Any], args: Any, results: Sequence[Any]) -> Any:
        """Torch would take the results of one of its own nodes for tensors, and later fail to add them."""
        if all(each is None for each in gradients):
            return [None] * len(results)
        return super().apply_functional(name, gradients, args, results)


class _Watcher:
    """Stands for a function's `_aot_id`, which a capture asks for just before it copies the graph."""

    def __init__(self, number: int, find_absence: Callable[[Sequence[Any]], Absence | None]) -> None:
        self._number = number
        self.find_absence = find_absence

    def __get__(self, *_: Any) -> int:
        asker = getattr(inspect.currentframe(), "f_back", None)
        capture = asker.f_locals.get("self") if asker is not None else None
        if type(capture) is AutogradCompilerInstance:
            capture.__class__ = _Capture
        return self._number


# Dynamo would compile it too, when a compiled function calls `backward`.
skip_code(_Watcher.__get__.__code__)


def prune_when_captured(function: Any, find_absence: Callable[[Sequence[Any]], Absence | None]) -> None:
    function._aot_id = _Watcher(function._aot_id, find_absence)
