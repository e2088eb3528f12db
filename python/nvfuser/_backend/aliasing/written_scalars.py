"""Keeping Dynamo from dropping a write to a float64 tensor of rank 0 on the CPU.

Torch takes such a tensor for a Python float. Finding that no op uses it as one, AOTAutograd has Dynamo start again with
the float as a constant, and Dynamo then deletes each unused node that yields the tensor, such as an op in place.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch.fx import Graph

from ..common.dynamo_graphs import example_value, is_plain, written_storages
from ..common.tensors import storage_id


@contextmanager
def keeping_written_scalars(graph: Graph) -> Iterator[None]:
    """Keep Dynamo from dropping writes to float scalars among the inputs.

    Within the block they count as constants already, which Dynamo never hears of.
    """
    inputs = filter(is_plain, map(example_value, graph.find_nodes(op="placeholder")))
    floats = [x for x in inputs if isinstance(x.item_memo, torch.SymFloat)]
    written = written_storages(graph) if floats else set()
    names = {str(x.item_memo.node._expr) for x in floats if storage_id(x) in written}
    TensorifyState.force_specializations |= names
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names
