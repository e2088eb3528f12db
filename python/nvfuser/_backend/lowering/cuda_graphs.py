"""mode="reduce-overhead": replaying a compiled graph through torch's CUDA graph trees."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from ..common.tensors import SYMBOLS, example
from .bodies import bodies_of, higher_order_name

_DECIDED_ON_THE_HOST = "cond", "switch", "while_loop", "while_loop_stack_output"


def _depends_on_sizes_alone(branch: Node) -> bool:
    """CUDA graph trees record a graph for each size."""
    return isinstance(map_arg(branch.args[0], example), (bool, int, *SYMBOLS))


def _obstacle(module: GraphModule, device: torch.device) -> str | None:
    """Why the graph cannot be captured, if it cannot.

    Torch's own test overlooks CPU tensors whenever Inductor would cut its graph around them, which we do not.
    """
    from torch._inductor.utils import get_first_incompatible_cudagraph_node

    for node in module.graph.nodes:
        value = example(node)
        # Attention's seeds are on the meta device while tracing.
        if isinstance(value, torch.Tensor) and value.device != device and not value.is_meta:
            return f"{node.name} is on {value.device}, and not on {device}"
        if (name := higher_order_name(node)) in _DECIDED_ON_THE_HOST and not _depends_on_sizes_alone(node):
            return f"the host decides which way {name} goes"
        for body in bodies_of(node, module).values() if name else ():
            if obstacle := _obstacle(body, device):
                return obstacle
    unsafe = get_first_incompatible_cudagraph_node(module)
    return f"{unsafe.target} cannot be captured" if unsafe else None


class _KeptGradients:
    """Autograd keeps a backward graph's result as `.grad`, but the next step's replays reuse that memory.

    A gradient that is still there by then, as when gradients are accumulated, is copied out first.
    """

    def __init__(self) -> None:
        self.may_exist = False
        self._leaves: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def watch(self, inputs: Iterable[Any]) -> None:
        for each in inputs:
            if isinstance(each, torch.Tensor) and each.requires_grad:
                leaf = each if each.is_leaf or each._base is None else each._base
                if leaf.is_leaf:
                    self._leaves[id(leaf)] = leaf

    def make_safe(self, manager: Any, inputs: Sequence[Any]) -> bool:
        """Returns whether a graph may be replayed, which it may not if its inputs are those gradients."""
        # Within a step nothing is reused, and the program may hold a gradient and write it.
        if manager is None or manager.current_node is None or not manager.can_start_new_generation():
            return True
        if kept := [(leaf, _address(leaf.grad)) for leaf in self._leaves.values() if leaf.grad is not None]:
            pooled = {each.data_ptr() for each in manager.current_node.path_live_weakrefs()}
            if not pooled.intersection(address for _, address in kept).isdisjoint(map(_address, inputs)):
                return False
            with torch.inference_mode(False):
                for leaf, address in kept:
                    if address in pooled and leaf.grad is not None:
                        leaf.grad = leaf.grad.clone()
        self.may_exist = False
        return True


def _address(value: Any) -> int | None:
    is_plain = type(value) is torch.Tensor and value.layout == torch.strided
    return value.untyped_storage().data_ptr() if is_plain else None


_gradients_by_device: defaultdict[int, _KeptGradients] = defaultdict(_KeptGradients)


@dataclass
class Capture:
    kind: str
    device_index: int
    static_inputs: list[int]
    """The inputs whose addresses stay the same, such as parameters."""
    written_inputs: tuple[int, ...]
    placeholders: tuple[Any, ...]
    stack_traces: list[str | None]
    is_possible: bool

    @staticmethod
    def of(module: GraphModule, kind: str) -> Capture | None:
        from torch._dynamo.backends import cudagraphs
        from torch._inductor import cudagraph_utils, utils

        tensors = (value for value in map(example, module.graph.nodes) if isinstance(value, torch.Tensor))
        device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
        if device is None:
            return None
        metadata: Any = torch._guards.TracingContext.get().fw_metadata
        static = list(range(utils.count_tangents(module)) if kind == "backward" else metadata.static_input_indices)
        if obstacle := _obstacle(module, device):
            cudagraph_utils.log_cudagraph_skip_and_bump_counter(f"skipping cudagraphs, because {obstacle}")
        written = tuple(sorted(cudagraphs.find_input_mutations(module.graph)))
        placeholders = tuple(cudagraph_utils.get_placeholder_info(module.graph))
        traces = cudagraphs.get_stack_traces(module)
        return Capture(kind, device.index, static, written, placeholders, traces, is_possible=not obstacle)

    def wrap(self, run: Callable[[list[Any]], Any], inputs: Sequence[Any]) -> Callable[[list[Any]], Any]:
        from torch._inductor import cudagraph_trees

        gradients, is_backward = _gradients_by_device[self.device_index], self.kind == "backward"

        def manager() -> Any:
            return cudagraph_trees.get_manager(self.device_index, create_if_none_exists=False)

        def run_as_it_is(inputs: list[Any]) -> Any:
            # A captured forward graph's memory is reused only once its backward graph is known to have run.
            if is_backward and manager() is not None:
                manager().set_to_running_backward()
            elif self.kind == "forward":  # its backward graph may be captured
                gradients.watch(inputs)
            return run(inputs)

        def record(inputs: list[Any]) -> list[Any]:
            # Other parameters need another recording, so a replay has only the other inputs to add.
            if self.kind == "forward":
                gradients.watch(inputs)
            return list(run(inputs))

        if not self.is_possible:
            return run_as_it_is
        captured = cudagraph_trees.cudagraphify_impl(
            record,
            list(inputs),
            self.static_inputs,
            device_index=self.device_index,
            is_backward=is_backward,
            is_inference=self.kind == "inference",
            stack_traces=self.stack_traces,
            placeholders=self.placeholders,
            mutated_input_idxs=self.written_inputs,
        )

        changing = sorted({*range(len(inputs))} - {*self.static_inputs}) if self.kind == "forward" else []

        def replay(inputs: list[Any]) -> Any:
            if gradients.may_exist and not gradients.make_safe(manager(), inputs):
                return run_as_it_is(inputs)
            gradients.may_exist |= is_backward
            gradients.watch(inputs[place] for place in changing)
            return captured(inputs)

        return replay
