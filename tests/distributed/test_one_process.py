"""What needs no second rank."""

import pytest
import torch
from support import assert_close, run_python, sample

import nvfuser
import nvfuser_direct
from nvfuser import ParallelType
from nvfuser_direct import multidevice

ALONE = multidevice.DeviceMesh([0])


def negation(annotate):
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(y := fd.ops.neg(x))
        annotate(x, y)
    return fd


def on_mesh(tensor, loop=0, mesh=ALONE, kind=ParallelType.mesh_x):
    tensor.set_device_mesh(mesh)
    tensor.axis(loop).parallelize(kind)


def test_a_mesh_of_one_rank_needs_no_process_group():
    fd, x = negation(lambda x, y: on_mesh(x, 1)), sample(3, 4)
    assert_close(fd.execute([x]), -x)
    assert [each.axis_sharded_on(ParallelType.mesh_x) for each in fd.fec.get_output_shardings()] == [1]
    assert (nvfuser.Communicator.instance().rank(), nvfuser.Communicator.instance().size()) == (0, 1)
    assert fd.fusion != negation(lambda x, y: on_mesh(x, 0)).fusion
    assert fd.fusion == negation(lambda x, y: on_mesh(x, 1)).fusion


def test_a_loop_over_streams_on_a_mesh_changes_nothing():
    def annotate(x, y):
        on_mesh(x.outer_split(0, 2).outer_split(1, 1), 1)
        x.axis(0).parallelize(ParallelType.stream)
        y.set_device_mesh(ALONE)
        y.outer_split(0, 2).swizzle1d(0, ParallelType.mesh_x).axis(0).parallelize(ParallelType.stream)
        y.set_allocation_domain(y.get_loop_domain(), True)

    x = sample(4, 4)
    assert_close(negation(annotate).execute([x]), -x)


def test_equal_definitions_share_plans_but_each_describes_its_own_call():
    def product(rows, columns):
        with nvfuser_direct.FusionDefinition() as fd:
            a, b = fd.define_tensor([-1, -1]), fd.define_tensor([-1, -1])
            fd.add_output(fd.ops.matmul(a, b))
            on_mesh(a, 0), on_mesh(b, 1)
        fd.execute([sample(rows, 3), sample(3, columns)])
        return fd.fec

    tall, wide, tall_again = product(50, 2), product(2, 50), product(50, 2)
    axes = [each.get_output_shardings()[0].axis_sharded_on(ParallelType.mesh_x) for each in (tall, wide)]
    assert axes == [0, 1]  # the smaller operand is gathered
    assert tall._sharded.latest is tall_again._sharded.latest


def test_a_definition_with_a_schedule_is_refused_on_dtensors_and_on_shards():
    class Scheduled(nvfuser.FusionDefinition):
        def definition(self):
            self.add_output(self.ops.neg(self.define_tensor([-1])))

        def schedule(self):
            raise AssertionError("it was called")

    fd = Scheduled()
    with pytest.raises(RuntimeError, match=r"with a schedule\(\) cannot run on shards"):
        nvfuser_direct.execute_with_dtensors(fd, [sample(3)])
    fd.multidevice_schedule = lambda: None
    with pytest.raises(RuntimeError, match="multidevice_schedule excludes schedule"):
        fd.execute([sample(3)])


@pytest.mark.parametrize(
    ("message", "annotate"),
    [
        ("no tensor has been given a DeviceMesh", lambda x, y: x.axis(0).parallelize(ParallelType.mesh_x)),
        ("runs on one mesh", lambda x, y: (on_mesh(x), y.set_device_mesh(multidevice.DeviceMesh([1])))),
        ("has rank 1, but torch.distributed's last is 0", lambda x, y: on_mesh(x, mesh=multidevice.DeviceMesh([0, 1]))),
        ("has no dimension for ParallelType.mesh_y", lambda x, y: on_mesh(x, kind=ParallelType.mesh_y)),
        ("two of its loops are bound to mesh_x", lambda x, y: (on_mesh(x, 0), on_mesh(x, 1))),
        ("outer part of a split into 1", lambda x, y: on_mesh(x.split(0, 2, inner_split=False))),
        ("outer part of a split into 1", lambda x, y: on_mesh(x.split(0, 1), 1)),
        ("split twice only", lambda x, y: on_mesh(x.split(0, 4).outer_split(1, 1), 1)),
        ("only a logical axis", lambda x, y: on_mesh(x.merge(0))),
        ("bound to block_x", lambda x, y: (on_mesh(x), y.axis(1).parallelize(ParallelType.block_x))),
    ],
)
def test_a_sharding_that_cannot_run_is_refused(message, annotate):
    with pytest.raises(RuntimeError, match=message):
        negation(annotate).execute([sample(3, 4)])


@pytest.mark.parametrize("method", ["manual_execute", "validate", "compile_for"])
def test_nothing_else_passes_over_a_mesh(method):
    with pytest.raises(RuntimeError, match="device mesh"):
        getattr(negation(lambda x, y: on_mesh(x)), method)([sample(3, 4)])


def test_shards_of_the_wrong_rank_or_count_are_refused_and_describe_no_call():
    fd = negation(lambda x, y: on_mesh(x))
    for inputs, message in ([sample(3)], "input 0: expected rank 2"), ([], "expected 1 input, but got 0"):
        with pytest.raises(RuntimeError, match=message):
            fd.execute(inputs)
    with pytest.raises(RuntimeError, match="run the fusion first"):
        fd.fec.get_output_shardings()


def test_another_backend_is_refused():
    params = multidevice.MultiDeviceExecutorParams()
    params.backend_type = nvfuser_direct.CommunicatorBackend.ucc
    with pytest.raises(NotImplementedError, match="ucc is not available"):
        multidevice.MultiDeviceExecutor(negation(lambda x, y: on_mesh(x)).fusion, params)


def test_device_mesh():
    mesh, x = multidevice.DeviceMesh(torch.arange(6).view(2, 3)), torch.arange(8).view(2, 4)
    assert (mesh.size, mesh.shape, repr(mesh)) == (6, [2, 3], "DeviceMesh([[0, 1, 2], [3, 4, 5]])")
    assert [mesh.shard_tensor(x, -1, rank).tolist() for rank in (4, 2, 9)] == [[[2, 3], [6, 7]], [[], []], [[], []]]
    for devices in ([], [0, 0], [-1], [0.5], 3):
        with pytest.raises(RuntimeError, match="DeviceMesh: "):
            multidevice.DeviceMesh(devices)
    with pytest.raises(TypeError, match="DeviceMesh: expected a list"):
        multidevice.DeviceMesh("01")
    with pytest.raises(TypeError, match="set_device_mesh: expected an nvfuser DeviceMesh"):
        negation(lambda x, y: x.set_device_mesh([0]))
    with pytest.raises(RuntimeError, match="axis 2 is out of range"):
        mesh.shard_tensor(x, 2)


def test_importing_loads_nothing_distributed_and_the_communicator_starts_a_group():
    script = """
        import sys, nvfuser, nvfuser_direct
        print([name for name in sys.modules if name.startswith(("torch.distributed.tensor", "nvfuser._distributed"))])
        import torch.distributed as dist
        print(dist.is_initialized(), nvfuser.Communicator.instance().size(), dist.is_initialized())
        dist.destroy_process_group()
    """
    result = run_python(script, RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    assert result.stdout == "[]\nFalse 1 True\n", result.stderr
