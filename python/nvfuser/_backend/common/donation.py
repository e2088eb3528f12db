"""Saved tensors that a backward graph may overwrite, which torch calls donated buffers.

Torch's own are fixed when the graph is compiled, and make a later `retain_graph=True` an error. Ours are checked at
each call: a graph that is kept, a hook or a view that outlives the call all hold a reference.
"""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Iterable, Sequence
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch._dynamo.eval_frame import skip_code
from torch.fx import GraphModule, Node

from .tensors import storage_of

#: In the `meta` of an input of a backward graph.
IS_DONATED = "nvfuser_is_donated"
_WAS_READ = "nvfuser_was_read"

_seen_by_program: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


def mark_donated(forward: GraphModule, backward: GraphModule, result_count: int) -> None:
    """Mark the saved tensors that only ATen ops have had, and that no other input shares.

    One that the program or a custom op has seen may be in use with no reference left, by another stream or process.
    """
    outputs: Any = forward.graph.output_node().args[0]
    seen = [node for node in outputs[:result_count] if isinstance(node, Node)]
    for node in forward.graph.nodes:
        if node.op != "output" and node.target is not getitem and getattr(node.target, "namespace", None) != "aten":
            seen += node, *node.all_input_nodes, *(user for user in node.users if user.target is getitem)
    private = {*map(storage_of, outputs[result_count:])} - {*map(storage_of, seen), None}
    inputs = backward.graph.find_nodes(op="placeholder")
    sharers = Counter(map(storage_of, inputs))
    donated = [node for node in inputs if storage_of(node) in private and sharers[storage_of(node)] == 1]
    for node in donated:
        node.meta[IS_DONATED] = True
    # Torch's cache drops the marks, and a graph that is pruned later needs them.
    backward.nvfuser_donated = [node.name for node in donated]  # type: ignore[assignment]


def _note_seen(values: Iterable[Any]) -> None:
    _seen_by_program.update(x.untyped_storage() for x in values if type(x) is Tensor and x.layout == torch.strided)


def note_saving(outputs: Iterable[Any]) -> None:
    """Hooks show the program what a forward graph saves. Those of activation checkpointing only keep it."""
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks and getattr(hooks[0], "__module__", None) != "torch.utils.checkpoint":
        _note_seen(outputs)


def watch_saved_tensors(node_class: type) -> None:
    """Notice when the program takes saved tensors from a `grad_fn` of this class.

    A backward pass reads them once, so an earlier read was the program's. `forget_read` must follow each pass.
    """

    def watched(name: str) -> property:
        original = getattr(torch._C._FunctionBase, name)

        def read(node: Any) -> Any:
            saved = original.__get__(node)
            if vars(node).get(_WAS_READ):
                _note_seen(saved)
            vars(node)[_WAS_READ] = True
            return saved

        skip_code(read.__code__)  # Dynamo would compile it when a compiled function calls `backward`
        return property(read)

    for name in "saved_tensors", "saved_variables", "_raw_saved_tensors":
        setattr(node_class, name, watched(name))


def forget_read(node: Any) -> None:
    vars(node).pop(_WAS_READ, None)


def _references(tensors: Sequence[Any], place: int) -> tuple[int, ...]:
    """Python's and C++'s counts, for the tensor and for its storage."""
    storage = tensors[place].untyped_storage()
    of_storage = torch._C._storage_Use_Count(storage._cdata)
    return sys.getrefcount(tensors[place]), tensors[place]._use_count(), of_storage, sys.getrefcount(storage)


# The counts differ between versions of torch and of Python. The first import may be under any mode or transform.
with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch._C._DisableFuncTorch():
    _OF_A_LIST_ALONE = _references([torch.empty(1, device="cpu")], 0)


def _owns_plain_memory(tensor: Tensor) -> bool:
    """A hook may have unpacked part of a larger tensor, or memory that it keeps by other means, such as NumPy's."""
    storage = tensor.untyped_storage()
    is_lazy_copy = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    is_borrowed = not storage.resizable() or is_lazy_copy or (tensor.is_cpu and storage.is_shared())
    return storage.nbytes() == tensor.nbytes and not (is_borrowed or tensor.is_neg() or storage in _seen_by_program)


def still_in_use(inputs: Sequence[Any], places: Iterable[int]) -> frozenset[int]:
    """Those of the places whose memory something besides the list may reach."""
    return frozenset(
        place
        for place in places
        if type(inputs[place]) is not Tensor
        or _references(inputs, place) != _OF_A_LIST_ALONE
        or not _owns_plain_memory(inputs[place])
    )
