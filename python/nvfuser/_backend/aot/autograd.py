"""What AOTAutograd is given, for torch.compile and for `fuse` alike."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._dynamo.utils import get_torch_function_mode_stack, set_torch_function_mode_stack
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler  # type: ignore[attr-defined]
from torch._guards import TracingContext, tracing
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule

from ..aliasing.writes import FaithfulWrites
from ..attention.steering import Steering
from ..common.switches import Switches
from ..decompose.decompositions import decompositions
from ..decompose.intercepts import Intercepting
from ..lowering.compiled import CompiledGraph, compile_graph
from ..lowering.precompile import Precompiler
from ..passes.partition import partition
from .reach import Reach
from .tangents import note_layouts

# Tracing changes torch for the whole process, so traces take turns under Dynamo's lock. A fork takes its turn too, or
# the child would be left with those changes, and with a lock that nothing opens.
os.register_at_fork(
    before=compile_lock.acquire, after_in_parent=compile_lock.release, after_in_child=compile_lock.release
)


@contextmanager
def _without_modes() -> Iterator[None]:
    """Our modes serve only the tracing, and would make each look at an example's sizes two calls of Python."""
    modes = get_torch_function_mode_stack()
    set_torch_function_mode_stack([])
    try:
        yield
    finally:
        set_torch_function_mode_stack(modes)


def _partition(reach: Reach, joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
    with _without_modes():
        forward, backward = partition(joint, inputs, **options)
        note_layouts(backward)
    backward.nvfuser_reach = replace(reach)  # type: ignore[assignment]
    return forward, backward


@contextmanager
def aot_settings(switches: Switches, made: list[CompiledGraph] | None = None) -> Iterator[dict[str, Any]]:
    """Yield the arguments of `aot_function` or the like, which must trace within the block. `made` gains the graphs."""

    graphs = [] if made is None else made
    uses_cuda_graphs = switches.get("reduce_overhead", False)

    def compiler(kind: str) -> Any:
        def compile_kind(module: GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
            if kind == "forward":
                # With these, torch would refuse retain_graph. We decide at each call; see `common/donation.py`.
                metadata: Any = TracingContext.get().fw_metadata
                metadata.bw_donated_idxs = []
            # Saved tensors keep their addresses only if the forward graph is captured.
            captures = uses_cuda_graphs and all(each.capture and each.capture.is_possible for each in graphs)
            with compile_lock, _without_modes():  # a backward graph may come later, on autograd's thread
                graphs.append(compile_graph(module, kind, precompiler, captures, switches))
            return graphs[-1]

        return SerializableAOTDispatchCompiler(CompiledGraph, compile_kind)

    changed = torch._functorch.config.patch(
        # So that the backward graph's kernels are built beside the forward graph's.
        force_non_lazy_backward_lowering=True,
        # A CUDA graph cannot restore the generator, even for checkpointed attention that drops nothing.
        # See `save_draws`.
        graphsafe_rng_functionalization=uses_cuda_graphs,
        # As in eager, where `backward` is called outside the autocast block.
        backward_pass_autocast="off",
    )
    context = TracingContext.try_get() or TracingContext(FakeTensorMode())
    reach, steering = Reach(), Steering()

    def differentiate(grad: Any, /, *args: Any, **kwargs: Any) -> Any:
        return reach.note(steering.through_backward(grad), *args, **kwargs)

    intercepting = Intercepting({torch.autograd.grad: differentiate, **steering.intercepts})
    with compile_lock, Precompiler() as precompiler, changed, tracing(context), FaithfulWrites(), intercepting:
        yield {
            "fw_compiler": compiler("forward"),
            "bw_compiler": compiler("backward"),
            "inference_compiler": compiler("inference"),
            "decompositions": decompositions(),
            "partition_fn": partial(_partition, reach),
            "keep_inference_input_mutations": True,
        }
