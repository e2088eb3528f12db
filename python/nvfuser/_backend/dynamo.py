"""The entry point of `torch.compile(backend="nvfuser")`."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .aliasing.returned_views import take_views_out
from .aliasing.shared_inputs import compile_merged
from .aliasing.written_scalars import keeping_written_scalars
from .aot.autograd import aot_settings
from .aot.unused import noting_unused_results
from .assumptions import (
    assumptions_of,
    cache_key,
    guard_classes_of_modules,
    guard_stand_ins,
    has_custom_ops,
    install_guards,
    own_digest,
)
from .common.origins import noting_origins
from .common.report import GraphReport, note_run, open_reports
from .common.switches import switches_of
from .common.tensors import runs_kernels
from .inductor_patch import without_inductors_backends
from .lowering.flex_attention import flex_attention_calls, warn_of_unfused
from .rereading import refuse_if_misread, reread_if_misread
from .saving import Saveable, Traced, is_for_saving


def _devices_of(module: GraphModule) -> set[torch.device]:
    values = tree_leaves([node.meta.get("example_value", node.meta.get("val")) for node in module.graph.nodes])
    return {value.device for value in values if isinstance(value, torch.Tensor)}


def _as_it_is(module: GraphModule) -> Callable[..., Any]:
    calls = sum(node.op.startswith("call") for node in module.graph.nodes)
    cause = "no tensor of the graph is on a GPU"
    left = {("ops", cause): calls}
    if unfused := len(flex_attention_calls(module)):
        left["flex_attention", warn_of_unfused("flex_attention", cause)] = unfused
        left["ops", cause] = max(calls - unfused, 0)
    report = GraphReport("untouched", 0, {}, left)

    def run(*inputs: Any) -> Any:
        if open_reports:
            note_run(report)
        return module.forward(*inputs)

    return run


class _Backend:
    __name__ = "nvfuser"

    def __call__(
        self,
        module: GraphModule,
        inputs: Sequence[Any],
        mode: str = "default",
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        switches = switches_of(mode, options or {})
        will_be_saved = is_for_saving()
        (refuse_if_misread if will_be_saved else reread_if_misread)(module, inputs)
        devices = _devices_of(module)
        if not will_be_saved:
            guard_stand_ins(devices)
            guard_classes_of_modules()
            if not any(map(runs_kernels, devices)):
                return _as_it_is(module)
        install_guards(module)
        expected = [(each, each.value_for(inputs)) for each in assumptions_of(module, False)] if will_be_saved else []
        with_views = take_views_out(module)
        # Torch's cache key knows neither which backend made an entry nor how.
        maker = f"nvfuser {own_digest()} {switches} {sorted(each.type for each in devices if runs_kernels(each))}"
        tag = f"{torch.compiler.config.cache_key_tag} {maker} {cache_key(inputs)}"
        # Inductor keeps its kernels in its own cache, and a graph that calls one cannot be pickled.
        uses_inductor = bool(flex_attention_calls(module))
        is_cached = torch._functorch.config.enable_autograd_cache and not has_custom_ops(module) and not uses_inductor
        if will_be_saved:  # what is saved is the cache's entry, under a key that nothing else finds
            is_cached, tag = True, str(uuid.uuid4())
        with (
            torch.compiler.config.patch(cache_key_tag=tag),  # type: ignore[attr-defined]
            torch._functorch.config.patch(bundled_autograd_cache=True, enable_autograd_cache=is_cached),
            nullcontext() if uses_inductor else without_inductors_backends(),
            keeping_written_scalars(module.graph),
            noting_origins(module),
            aot_settings(switches) as settings,
        ):
            compiler = aot_autograd(**settings)
            if not will_be_saved:
                return with_views(noting_unused_results(compile_merged(module, inputs, compiler=compiler)))
            run = compile_merged(module, inputs, compiler=lambda *given: Traced(compiler(*given)))
            return Saveable(run, with_views, expected)

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`."""
        if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
            trees.reset_cudagraph_trees()


backend = _Backend()
