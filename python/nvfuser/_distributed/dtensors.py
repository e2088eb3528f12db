"""Running a fusion on DTensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import tensor as dt
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from .._runtime.executor_cache import LocalExecutorCache
from .._support.meshes import DeviceMesh
from .._support.values import flattened
from .groups import require_ascending
from .layouts import Grid, Layout, Partial, Placement, Shape, Shard
from .plans import Plan, Result, Whole
from .runner import ShardedRunner

_PARTIAL_OPS = {"sum": "sum", "avg": "avg", "product": "prod", "max": "max", "min": "min"}


def _layout(x: dt.DTensor) -> Layout | None:
    """A DTensor's layout, or None unless its placements are plain ones."""
    layout: list[Placement] = []
    for each in x.placements:
        if type(each) is dt.Shard:
            layout.append(Shard(each.dim % x.ndim))
        elif type(each) is dt.Partial and each.reduce_op in _PARTIAL_OPS:
            layout.append(Partial(_PARTIAL_OPS[each.reduce_op]))
        elif type(each) is dt.Replicate:
            layout.append(None)
        else:
            return None
    is_in_order = all(list(each.mesh_dims) == sorted(each.mesh_dims) for each in x._spec.shard_order or ())
    is_mixed = len({each for each in layout if isinstance(each, Partial)}) > 1
    return tuple(layout) if is_in_order and not is_mixed else None


def _whole_strides(shape: Shape, local_shape: Shape, local_strides: Shape) -> Shape:
    """The whole tensor's strides.

    They have the shard's order, gaps and repeats, since torch takes views of the shard by them.
    """
    strides, dense, local_dense = [0] * len(shape), 1, 1
    for axis in sorted(range(len(shape)), key=lambda axis: (local_strides[axis], local_shape[axis] > 1, -axis)):
        if local_shape[axis] == 1:
            strides[axis] = dense
        elif local_strides[axis]:
            strides[axis] = dense if local_strides[axis] == local_dense else 2 * dense
            local_dense = local_strides[axis] * local_shape[axis]
        dense = max(dense, strides[axis] * shape[axis])
    return tuple(strides)


@functools.lru_cache(4096)
def _has_thin_shards(output: Result, mesh_shape: Shape) -> bool:
    """Whether some rank's part is too thin to tell the order of its axes. All are then dense, so that ranks agree."""
    last = Grid(mesh_shape, tuple(size - 1 for size in mesh_shape)).local_shape(output.shape, output.layout)
    return 0 in last or any(part == 1 < size for part, size in zip(last, output.shape, strict=True))


@functools.lru_cache(4096)
def _spec(_identity: int, mesh: Any, output: Result, local_shape: Shape, local_strides: Shape) -> DTensorSpec:
    """`from_local` costs more than all the rest of a call. Equal meshes may have different process groups."""
    placements = tuple(dt.Shard(each.axis) if isinstance(each, Shard) else dt.Replicate() for each in output.layout)
    if _has_thin_shards(output, tuple(mesh.shape)) or 0 in local_shape:
        local_shape, local_strides = output.shape, torch.empty(output.shape, device="meta").stride()
    strides = _whole_strides(output.shape, local_shape, local_strides)
    return DTensorSpec(mesh, placements, TensorMeta(torch.Size(output.shape), strides, output.dtype))


@functools.lru_cache(64)
def _ranks(mesh: Any) -> DeviceMesh:
    ranks = DeviceMesh(mesh.mesh)
    require_ascending(ranks)
    return ranks


def _waited(x: Tensor) -> Tensor:
    return x.wait() if isinstance(x, AsyncCollectiveTensor) else x


def _described(runner: ShardedRunner, position: int, given: Any, mesh: Any) -> Any:
    """An argument's part of the signature."""
    if not isinstance(given, Tensor):
        return runner.number_key(position, given)
    if not isinstance(given, dt.DTensor):
        if given.ndim:
            raise TypeError(
                f"input {position}: expected a DTensor, but got a plain tensor, which could be a shard or the whole"
            )
        return Whole((), given.dtype, (None,) * mesh.ndim)
    if given.device_mesh is not mesh and given.device_mesh != mesh:
        raise RuntimeError(
            f"input {position}: expected a DTensor on {mesh}, like the first, but got {given.device_mesh}"
        )
    if given.dtype == torch.bool and dt.Partial("avg") in given.placements:
        raise RuntimeError(f"input {position}: a DTensor of bools has no average, but is placed as {given.placements}")
    layout = _layout(given)
    if layout is None:
        if position in runner.written:
            raise RuntimeError(f"input {position}: a DTensor placed as {given.placements} cannot be written in place")
        layout = (None,) * mesh.ndim
    return Whole(tuple(given.shape), given.dtype, layout)


def _local(given: Any, described: Any) -> Any:
    """What this rank has of it. That may take a collective, so the ranks must have agreed first."""
    if not isinstance(given, dt.DTensor):
        return given
    if not any(described.layout) and not all(each.is_replicate() for each in given.placements):
        given = given.redistribute(placements=[dt.Replicate()] * len(described.layout))
    return _waited(given.to_local())


def execute(executor: LocalExecutorCache, runner: ShardedRunner, inputs: Sequence[Any]) -> list[dt.DTensor]:
    return executor._guarded(inputs, lambda: _execute(runner, inputs))


@torch.no_grad()
def _execute(runner: ShardedRunner, inputs: Sequence[Any]) -> list[dt.DTensor]:
    given = [_waited(each) for each in flattened(inputs)]
    first = next((each for each in given if isinstance(each, dt.DTensor)), None)
    if first is None:
        raise TypeError("execute_with_dtensors: no input is a DTensor; execute takes plain tensors")
    mesh, device = first.device_mesh, first.device
    if runner.mesh not in (None, ranks := _ranks(mesh)):
        raise RuntimeError(f"the fusion's tensors are on {runner.mesh}, but the DTensors are on {ranks}")
    signature = tuple(_described(runner, *each, mesh) for each in enumerate(given))
    coordinate = mesh.get_coordinate()

    def run(plan: Plan) -> list[Tensor]:
        if coordinate is None:
            return plan.absent_outputs(device)
        arguments = [*map(_local, given, signature)]
        return plan.run(arguments, device, mesh.get_group, lambda each, x, on: each.execute(x, device=on))

    grid = Grid(tuple(mesh.shape), tuple(coordinate or [0] * mesh.ndim))
    plan, results = runner.run_agreed(ranks, grid, signature, run)
    for position in runner.written:
        if isinstance(given[position], dt.DTensor):
            torch.autograd.graph.increment_version(given[position])

    outputs: list[Any] = []
    for local, output in zip(results, plan.outputs, strict=True):
        if output.written_input is not None and isinstance(given[output.written_input], dt.DTensor):
            outputs.append(given[output.written_input])
        else:
            local = local.to(device)  # a CPU scalar may have been passed on
            local = local.contiguous() if _has_thin_shards(output, tuple(mesh.shape)) else local
            spec = _spec(id(mesh), mesh, output, local.shape, local.stride())
            outputs.append(dt.DTensor(local.detach() if local.requires_grad else local, spec, requires_grad=False))
    return outputs
