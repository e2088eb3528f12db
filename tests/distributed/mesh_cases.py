"""Fusions whose tensors are given a mesh, and which take each rank's shards."""

import pytest
import torch
import torch.distributed as dist
from support import assert_close, assert_equal, counting, sample

import nvfuser
import nvfuser_direct
from nvfuser import ParallelType
from nvfuser_direct import execute_with_dtensors, multidevice

from .placing import R, assert_holds, placed, ranks, traffic, without_kernels
from .ranks import on_ranks


def shard(tensor, mesh, axis=None, kind=ParallelType.mesh_x):
    """As Thunder does it."""
    tensor.set_device_mesh(mesh)
    if axis is not None:
        tensor.split(axis, mesh.shape[-1 if kind == ParallelType.mesh_x else 0], inner_split=False)
        tensor.axis(axis).parallelize(kind)
        tensor.set_allocation_domain(tensor.get_loop_domain(), new_contiguity=True)


def everyone():
    return multidevice.DeviceMesh(torch.arange(ranks()))


@on_ranks(1, 2, 4)
def a_multidevice_schedule_with_an_axis_for_the_ranks():
    mesh, x, weight = nvfuser.DeviceMesh(range(ranks())), sample(ranks(), 3, 8), sample(ranks(), 8, 5)

    class RowParallel(nvfuser.FusionDefinition):
        def definition(self):
            self.x, self.weight = (self.from_pytorch(each, static_sizes=True) for each in (x, weight))
            self.active = self.ops.relu(self.x)
            self.add_output(self.ops.sum(self.ops.matmul(self.active, self.weight), [0]))
            self.add_output(self.active)

        def multidevice_schedule(self):
            for tensor in (self.x, self.weight):
                self.sched._set_device_mesh(tensor, mesh)
                self.sched.parallelize(tensor, 0, ParallelType.mesh_x)
                self.sched.set_allocation_as_loop(tensor)

    world = nvfuser.Communicator.instance()
    assert (world.rank(), world.size()) == (world.local_rank(), world.local_size()) == (dist.get_rank(), ranks())
    world.barrier()
    fd = RowParallel()
    with traffic() as calls, counting() as counts:
        total, active = fd.execute([mesh.shard_tensor(each, 0, world.rank()) for each in (x, weight)])
    assert counts["kernel_launches"] > 0
    assert calls == [("all_reduce", 4 * 3 * 5)] or ranks() == 1, calls
    assert isinstance(total, nvfuser.DistributedTensor)
    assert total.mesh == mesh
    assert [each.axis_sharded_on(ParallelType.mesh_x) for each in (total, active)] == [-1, 0]
    assert_close([total.local, active.local], [(x.relu() @ weight).sum(0), x.relu()[world.rank()][None]])
    with without_kernels():
        assert_holds(execute_with_dtensors(fd, [placed(x, 0), placed(weight, R)])[0], (x.relu() @ weight).sum(0))


@on_ranks(1, 2, 4)
@without_kernels()
def annotations_ask_for_each_collective():
    x, mesh = sample(7, 5), everyone()
    for before, after, sent in ((0, None, ["all_gather"]), (0, 1, ["all_to_all"]), (None, 1, []), (1, 1, [])):
        with nvfuser_direct.FusionDefinition() as fd:
            given = fd.from_pytorch(x, static_sizes=True)
            fd.add_output(result := fd.ops.neg(given))
            shard(given, mesh, before)
            shard(result, mesh, after)
        with traffic() as calls:
            (local,) = fd.execute([multidevice.shard_tensor(x, given)])
        assert [name for name, _ in calls] == sent or ranks() == 1, calls
        assert_equal(local, multidevice.shard_tensor(-x, result))
        (sharding,) = fd.fec.get_output_shardings()
        assert (sharding.mesh, sharding.axis_sharded_on(ParallelType.mesh_x)) == (mesh, -1 if after is None else after)

    x = sample(40, 6)
    with nvfuser_direct.FusionDefinition() as fd:
        given = fd.from_pytorch(x, static_sizes=True)
        fd.add_output(total := fd.ops.sum(given, [0]))
        shard(given, mesh, 0)
        total.split(0, ranks(), inner_split=False)
        partial = total.rfactor([1])
        partial.set_device_mesh(mesh)
        partial.axis(0).parallelize(ParallelType.mesh_x)
        shard(total, mesh, 1)
    with traffic() as calls:
        (local,) = multidevice.MultiDeviceExecutor(fd.fusion).run([mesh.shard_tensor(x, 0)])
    assert [name for name, _ in calls] == ["reduce_scatter"], calls
    assert_close(local, mesh.shard_tensor(x.sum(0), 0))


def _column_means(mesh, *kinds):
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.mean(x, [0]))
        for loop, kind in enumerate(kinds):
            shard(x, mesh, loop, kind)
    return fd, x


@on_ranks(1, 2, 4)
@without_kernels()
def ranks_add_up_sizes_that_are_not_declared():
    fd, given = _column_means(everyone(), ParallelType.mesh_x)
    for rows in (8, 7, 1):  # the first rank's shard does not tell the first two apart
        x = sample(rows, 3)
        assert_close(fd.execute([multidevice.shard_tensor(x, given)]), x.mean(0))
        assert_holds(*execute_with_dtensors(fd, [placed(x, 0)]), x.mean(0))
    if ranks() > 1:
        with pytest.raises(RuntimeError, match=r"input 0: the ranks hold \[1, 2.* of axis 0, not .* as torch.chunk"):
            fd.execute([sample(1 + dist.get_rank(), 3)])
    # An equal definition without a mesh does not share its executor.
    assert_close(_column_means(None)[0].execute([x * dist.get_rank()]), x.mean(0) * dist.get_rank())


@on_ranks(4)
@without_kernels()
def meshes_of_two_dimensions_and_of_some_ranks():
    x = sample(7, 3)
    fd, given = _column_means(multidevice.DeviceMesh([[0, 1], [2, 3]]), ParallelType.mesh_y, ParallelType.mesh_x)
    assert_equal(local := multidevice.shard_tensor(x, given), placed(x, 0, 0).to_local())
    assert_close(fd.execute([local]), x.mean(0))
    assert_holds(*execute_with_dtensors(fd, [placed(x, 1, R)]), x.mean(0))
    with pytest.raises(RuntimeError, match=r"tensors are on DeviceMesh.*, but the DTensors are on DeviceMesh"):
        execute_with_dtensors(fd, [placed(x, 0)])

    fd, given = _column_means(multidevice.DeviceMesh([1, 3]), ParallelType.mesh_x)
    assert_close(fd.execute([multidevice.shard_tensor(x, given)]), x.mean(0) if dist.get_rank() % 2 else x.new_empty(0))
    with pytest.raises(RuntimeError, match="ranks must ascend"):
        _column_means(multidevice.DeviceMesh([1, 0]), ParallelType.mesh_x)[0].execute([x])


@on_ranks(2, 4)
def shards_that_differ_in_an_unsharded_size_are_refused_by_all():
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.sum(x, [0]))
        shard(x, everyone(), 0)
    with pytest.raises(RuntimeError, match="an unsharded size"):
        fd.execute([sample(2, 3 + dist.get_rank())])
    with pytest.raises(RuntimeError, match="has been used already"):
        x.set_device_mesh(everyone())
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([2 * ranks(), -1, -1])
        fd.add_output(fd.ops.sum(x, [0]))
        shard(x, everyone(), 0)
    with pytest.raises(RuntimeError, match="the ranks disagree on input 0"):  # though they would send as many bytes
        fd.execute([sample(2, 3, 4) if dist.get_rank() else sample(2, 4, 3)])
