"""Whole tensors as DTensors, and counting what moves between ranks."""

import contextlib
import functools
import os
from unittest import mock

import torch
import torch.distributed as dist
from support import DEVICE, as_list, assert_close, counting, define
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from nvfuser_direct import execute_with_dtensors

R = Replicate()
# Each sends its first tensor if it has one, and otherwise its second.
_COLLECTIVES = {"all_reduce": "all_reduce", "all_to_all_single": "all_to_all"}
_COLLECTIVES |= dict.fromkeys(("all_gather_single", "all_gather_into_tensor"), "all_gather")
_COLLECTIVES |= dict.fromkeys(("reduce_scatter_single", "reduce_scatter_tensor"), "reduce_scatter")


def ranks():
    return dist.get_world_size()


@functools.cache
def line():
    return init_device_mesh(DEVICE, (ranks(),))


@functools.cache
def square():
    rows = 2 if ranks() == 4 else 1
    return init_device_mesh(DEVICE, (rows, ranks() // rows), mesh_dim_names=("data", "model"))


def part_of(whole, mesh, placements):
    """What this rank holds. The parts of a partial tensor differ, and combine exactly."""
    for dim, placement in enumerate(placements):
        count, place = mesh.size(dim), mesh.get_coordinate()[dim]
        if placement.is_shard():
            parts = whole.chunk(count, placement.dim)
            whole = parts[place] if place < len(parts) else whole.narrow(placement.dim, 0, 0)
        elif placement.is_partial():
            is_own = (torch.arange(whole.numel(), device=whole.device) % count == place).view(whole.shape)
            own = whole * count if placement.reduce_op == "avg" else whole
            other = {"product": 1, "max": whole - 1, "min": whole + 1} if whole.dtype != torch.bool else {}
            whole = torch.where(is_own, own, other.get(placement.reduce_op, False)).to(whole.dtype)
    return whole


def placed(whole, *placements, mesh=None):
    """An int stands for Shard. Nothing is sent, since every rank has the whole."""
    mesh = mesh or (line() if len(placements) == 1 else square())
    placements = [Shard(each) if isinstance(each, int) else each for each in placements]
    local = part_of(whole, mesh, placements).clone()
    return DTensor.from_local(local, mesh, placements, shape=whole.shape, stride=whole.clone().stride())


def assert_holds(actual, whole, **tolerances):
    assert (actual.shape, actual.dtype) == (whole.shape, whole.dtype)
    is_partial = any(isinstance(each, Partial) for each in actual.placements)
    expected = whole if is_partial else part_of(whole, actual.device_mesh, actual.placements)
    assert_close(actual.full_tensor() if is_partial else actual.to_local(), expected, **tolerances)


@contextlib.contextmanager
def traffic():
    """Yields a list that gains the name of each collective, and the bytes that this rank hands it."""
    calls = []

    def recording(name, function):
        def call(*args, **kwargs):
            calls.append((name, args[name != "all_reduce"].nbytes))
            return function(*args, **kwargs)

        return call

    present = {each: recording(name, getattr(dist, each)) for each, name in _COLLECTIVES.items() if hasattr(dist, each)}
    with mock.patch.multiple(dist, **present):
        yield calls


def without_kernels():
    """The reference evaluator runs each rank's fusions, which spares the emulator's compiles."""
    return mock.patch.dict(os.environ, NVFUSER_ENABLE="")


def check(body, expected, inputs, *, gives=None, sends=None, kernels=None, **tolerances):
    """Run `body` on (whole tensor, placements...) tuples and numbers, and compare with `expected` of the wholes.

    `sends` lists the collectives, each by name or with its bytes. With `kernels`, at most so many are launched.
    """
    wholes = [each[0] if isinstance(each, tuple) else each for each in inputs]
    arguments = [placed(*each) if isinstance(each, tuple) else each for each in inputs]
    with traffic() as calls, counting() as counts, contextlib.nullcontext() if kernels else without_kernels():
        outputs = execute_with_dtensors(define(body, wholes), arguments)
    for output, whole in zip(outputs, as_list(expected(*wholes)), strict=True):
        assert_holds(output, whole, **tolerances)
    for argument, whole in zip(arguments, wholes, strict=True):
        if isinstance(argument, DTensor):
            assert_close(argument.to_local(), part_of(whole, argument.device_mesh, argument.placements))
    if gives is not None:
        wanted = [[Shard(each) if isinstance(each, int) else each for each in as_list(layout)] for layout in gives]
        assert [list(output.placements) for output in outputs] == wanted, [output.placements for output in outputs]
    if sends is not None and ranks() > 1:
        assert [call if isinstance(s, tuple) else call[0] for call, s in zip(calls, sends, strict=False)] == sends, (
            calls
        )
        assert len(calls) == len(sends), calls
    if kernels:
        # The last ranks may have nothing to compute.
        assert (dist.get_rank() == 0) <= counts["kernel_launches"] <= kernels, counts
    return outputs
