"""Making a backward graph come back from torch's cache as it went in.

The cache keeps a graph as text, and runs that on proxies to rebuild it. Torch's tracer notices only the calls that are
given a proxy where a tensor could be. So it runs a factory such as `zeros`: with a symbolic size that is an error, and
with fixed ones the graph would hold the result for ever.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Tracer
from torch.overrides import TorchFunctionMode


class _RecordingOps(TorchFunctionMode):
    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(function, torch._ops.OpOverload):
            return self._tracer.create_proxy("call_function", function, args, kwargs or {})
        return function(*args, **kwargs or {})


class EveryOpTracer(Tracer):
    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        with _RecordingOps(self):
            return super().trace(*args, **kwargs)


def reload_every_op(module: GraphModule) -> None:
    for each in module.modules():
        if isinstance(each, GraphModule):
            each._tracer_cls = each.graph._tracer_cls = EveryOpTracer
