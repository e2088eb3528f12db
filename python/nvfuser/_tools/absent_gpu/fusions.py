"""Fusions on the absent GPU: each call compiles its kernels, and returns tensors laid out as theirs would be."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ... import _C
from ..._reference import evaluator
from ..._runtime.watching import Call, Proceed, watchers
from ..._support.devices import CPU, device_of_run
from ..._support.values import flattened
from . import memory


def _result(inputs: list[Any], made: dict[int, Tensor], slot: int, new: Any, view: Any) -> Tensor:
    if new is not None and slot not in made:
        (sizes, strides), dtype = new
        made[slot] = memory.zeros(sizes, strides, dtype)
    base: Tensor = inputs[slot] if new is None else made[slot]
    if view is None:
        return base
    (sizes, strides), offset = view
    # A result may take over a spare input, and is then no view of it.
    result = memory.zeros([0], [1], base.dtype)
    memory.place(result, base, base.storage_offset() + offset, sizes, strides)
    return result


def _compute(call: Call, results: list[Tensor]) -> None:
    """As for torch's ops, the CPU may refuse the zeros that stand for real values."""
    with contextlib.suppress(RuntimeError, IndexError), torch.no_grad():
        values = evaluator.evaluate(call.fusion, tree_map_only(Tensor, memory.on_host, list(call.inputs)))
        for result, value in zip(results, [each.clone() for each in values], strict=True):
            if 0 not in result.stride():
                memory.on_host(result).copy_(value)


def _watch(call: Call, proceed: Proceed) -> list[Tensor]:
    if device_of_run(call.fusion, call.inputs, "cpu" if call.device == CPU else call.device).type != "cuda":
        return proceed()
    inputs = list(flattened(call.inputs))
    tensors = [each for each in inputs if isinstance(each, Tensor)]
    places = [(0 if x.is_cuda else CPU, x.untyped_storage().data_ptr()) for x in tensors]
    described, updated, call.unrun_program = _C.rehearse(call.executor, inputs, places, call.device)
    made: dict[int, Tensor] = {}
    results = [_result(inputs, made, *each) for each in described]
    written = [inputs[place] for place in updated]
    steers = any(memory.may_steer(x) and memory.is_small(x) for x in (*results, *written))
    if steers or all(map(memory.is_small, (*results, *tensors))):
        _compute(call, results)
    torch.autograd.graph.increment_version(written)
    return results


def install() -> None:
    from torch._inductor import cudagraph_trees  # it imports Dynamo

    # A capture would launch the same kernels, and each call compiles the variants that draw under one.
    vars(cudagraph_trees).update(cudagraphify_impl=lambda run, *_args, **_kwargs: run)
    watchers.append(torch.compiler.disable(_watch))  # type: ignore[no-untyped-call]
