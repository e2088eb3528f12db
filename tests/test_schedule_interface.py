"""Scheduling by hand as both Python generations spell it. What a schedule lowers to is in test_schedules.py."""

import os
from unittest import mock

import pytest
import torch
from support import DEVICE, assert_equal, counting, execute, sample

import nvfuser
import nvfuser_direct as direct
from nvfuser import CompileParams, DataType, LaunchParams, MemoryType, ParallelType


def integers(*shape):
    return sample(*shape, dtype=torch.int64)


def loops(tensor):
    return [(axis.extent().value(), axis.get_parallel_type().name) for axis in tensor.get_loop_domain()]


def row_sum(x):
    """A block of 32 x 2 threads takes two rows."""
    with direct.FusionDefinition() as fd:
        total = fd.ops.sum(fd.ops.neg(fd.from_pytorch(x)), [1])
        fd.add_output(total)
        partial = total.split(1, 32).split(0, 2).rfactor([2])
        for axis, name in [(0, "grid_x"), (1, "block_y"), (3, "block_x")]:
            partial.axis(axis).parallelize(getattr(ParallelType, name))
        fd.sched.transform_like(partial)
        fd.sched.parallelize_like(partial)
        fd.sched.inline_most()
    return fd


class RowSum(nvfuser.FusionDefinition):
    """The same schedule, in the older generation."""

    runs = 0

    def definition(self):
        self.x = self.define_tensor([-1, -1], contiguity=True, dtype=DataType.Int)
        self.total = self.ops.sum(self.ops.neg(self.x), [1])
        self.add_output(self.total)

    def schedule(self):
        self.runs += 1
        self.sched.split(self.total, 1, 32)
        self.sched.split(self.total, 0, 2)
        partial = self.sched.rfactor(self.total, [2])
        for axis, name in [(0, "grid_x"), (1, "block_y"), (3, "block_x")]:
            self.sched.parallelize(partial, axis, getattr(ParallelType, name))
        self.sched.transform_like(partial)
        self.sched.parallelize_like(partial)
        self.sched.inline_most()


def in_schedule(body):
    """Run `body` as the `schedule` of a RowSum, without compiling what it makes."""

    class FinishedError(Exception):
        pass

    def schedule():
        body(fd, fd.sched)
        raise FinishedError

    fd = RowSum()
    fd.schedule = schedule
    with pytest.raises(FinishedError):
        fd.execute([integers(4, 8)])


# ---- nvfuser_direct


def test_manual_execute_follows_the_schedule_even_without_the_emulate_switch():
    x = integers(7, 100)
    fd = row_sum(x)
    with mock.patch.dict(os.environ, NVFUSER_ENABLE=""), counting() as counts:
        assert_equal(fd.manual_execute([x]), -x.sum(1))
    assert counts["kernel_launches"] == 1
    assert fd.ke.is_compiled()
    assert "grid 4 x 1 x 1, 64 threads" in str(fd.compile_for([x]))


def test_manual_validate_compares():
    x = integers(7, 100)
    assert_equal(row_sum(x).manual_validate([x]), -x.sum(1))
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        row_sum(x).manual_validate([x], [x.sum(1) + 1])


def test_execute_and_manual_execute_do_not_mix():
    x = integers(7, 100)
    manual, automatic = row_sum(x), row_sum(x)
    manual.manual_execute([x])
    with pytest.raises(AssertionError, match="has run with manual_execute"):
        manual.execute([x])
    with pytest.warns(UserWarning, match="execute plans automatically"):
        assert_equal(automatic.execute([x]), -x.sum(1))
    with pytest.raises(AssertionError, match="has run with execute"):
        automatic.manual_execute([x])


@pytest.mark.parametrize("op", ["sum", "prod", "max", "min"])
def test_reference_evaluator_takes_partial_reductions(op):
    x = torch.randint(1, 3, (3, 5, 7)) * torch.tensor([-1, 1, -1]).view(3, 1, 1)
    with direct.FusionDefinition() as fd:
        total = getattr(fd.ops, op)(fd.from_pytorch(x), [1, 2])
        fd.add_output(total)
        total.merge(1).split(1, 4).outer_split(1, 2).rfactor([2])
        total.rfactor([2])
    expected = getattr(torch, {"max": "amax", "min": "amin"}.get(op, op))(x.flatten(1), 1)
    direct.validate_with_auto_inferred_outputs(fd.fusion, [expected], [x])
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        direct.validate_with_auto_inferred_outputs(fd.fusion, [expected + 1], [x])


def test_transforms_and_queries():
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([6, 8])
        y = fd.ops.neg(x)
        fd.add_output(y)
    y.inner_split(1, 2).outer_split(0, 2).merge(1, 2).reorder({0: -1})
    assert loops(y)[1:] == [(2, "serial"), (2, "serial")]
    assert y.domain().get_loop_domain() == y.get_loop_domain()
    assert y.domain().get_logical_domain() == y.get_logical_domain() == y.get_allocation_domain()
    merge = y.axis(0).definition()
    split = merge.inner().definition()
    assert [isinstance(merge, direct.Merge), isinstance(merge, direct.Split)] == [True, False]
    assert isinstance(split, direct.Split)
    assert (split.input(0), split.outer(), split.inner()) == (y.get_logical_domain()[1], merge.input(1), y.axis(1))
    with pytest.raises(RuntimeError, match="only a split or a merge"):
        y.definition().outer()


def test_caches_memory_and_inlining():
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([8, 8], contiguity=True)
        y = fd.ops.add(fd.ops.neg(x), x)
        fd.add_output(y)
        negation, addition = x.uses()
        tile = x.cache_after(cached_uses=[negation])
        assert addition in x.uses()
        assert [use.op_name() for use in tile.uses()] == ["neg"]
        result = y.cache_before()
        assert (result.definition().op_name(), y.definition().inputs()) == ("add", [result])
        tile.set_memory_type(MemoryType.shared)
        assert [tv.get_memory_type().name for tv in (x, tile, result)] == ["global", "shared", "local"]
        y.split(1, 4).axis(0).parallelize(ParallelType.grid_x)
        fd.sched.bounded_transform_backward(y, -1, [tile], propagate_parallel_type=True)
        assert loops(result) == loops(y)
        assert loops(result)[::2] == [(8, "grid_x"), (4, "serial")]
        assert len(loops(x)) == 2
        fd.sched.inline_at(y, 1, selected_tensors=[result])
        assert [tv.get_compute_at_position() for tv in (result, tile)] == [1, 0]
        fork = y.cache_fork()
    assert fd.fusion.outputs() == [fork]


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, r"(?s)incompatible.*\[None\]", lambda x: direct.schedule.transform_like(x, [None])),
        (TypeError, "incompatible", lambda x: direct.schedule.parallelize_like(None)),
    ],
)
def test_what_is_wrong_says_so(error, message, call):
    with direct.FusionDefinition() as fd:
        x = fd.define_tensor([8])
        fd.add_output(fd.ops.neg(x))
        with pytest.raises(error, match=message):
            call(x)


# ---- KernelExecutor


def test_kernel_executor_compiles_ahead_and_keeps_its_own_copy():
    x = integers(7, 100)
    fd, executor = row_sum(x), direct.KernelExecutor()
    with pytest.raises(RuntimeError, match="call compile first"):
        executor.run([x])
    assert not executor.is_compiled()
    with counting() as counts:
        executor.compile(fd.fusion, [x])
    assert counts["kernel_launches"] == 0
    fd.fusion.outputs()[0].axis(0).parallelize(ParallelType.block_x)  # which would be refused
    with counting() as counts:
        assert_equal(executor.run([x]), -x.sum(1))
    assert counts["nvrtc_compiles"] + counts["emulator_compiles"] == 0


def test_launch_constraints_are_met_or_refused_by_name():
    x = integers(7, 100)
    fusion, executor = row_sum(x).fusion, direct.KernelExecutor()
    with pytest.raises(RuntimeError, match="bdimx is 64, but the schedule makes it 32"):
        executor.compile(fusion, [x], LaunchParams(bdimx=64))
    executor.compile(fusion, [x], LaunchParams(gdimx=4, bdimx=32, bdimy=2))
    assert_equal(executor.run([x]), -x.sum(1))
    with counting() as counts, pytest.raises(RuntimeError, match="gdimx is 4, but the schedule makes it 3"):
        executor.run([x[:5]])
    assert counts["kernel_launches"] == 0
    assert_equal(executor.run([x[:5]], LaunchParams(gdimx=3)), -x[:5].sum(1))
    with pytest.raises(RuntimeError, match="positive size"):
        LaunchParams(bdimx=0)


def test_compile_params_reach_the_kernel(capsys):
    x = integers(7, 100)
    executor = direct.KernelExecutor()
    params = CompileParams(index_type=DataType.Int, maxrregcount=24, enable_ptxas_verbose=True)
    executor.compile(row_sum(x).fusion, [x], compile_params=params)
    assert "64 threads" in capsys.readouterr().out
    assert_equal(executor.run([x]), -x.sum(1))
    assert "using Index = int64;" in executor._runner.get_cuda_kernel([x])
    assert "__maxnreg__(24)" in executor._runner.get_cuda_kernel([x])
    assert "__maxnreg__(24) nvfuser_scheduled" in row_sum(x).fusion.print_kernel(params)


def test_compile_params_of_a_run_hold_for_it_alone():
    x = integers(7, 100)
    executor = direct.KernelExecutor()
    executor.compile(row_sum(x).fusion, [x])

    def program_of(params):
        assert_equal(executor.run([x], compile_params=params), -x.sum(1))
        return executor._runner._last_program()

    usual, wide = program_of(None), program_of(CompileParams(index_type=DataType.Int))
    assert "using Index = int64;" in wide.kernels[0].source
    assert "using Index = int64;" not in usual.kernels[0].source
    assert program_of(None) is usual
    assert program_of(CompileParams(index_type=DataType.Int)) is wide
    assert program_of(CompileParams()) is usual


@pytest.mark.parametrize("params", [{"index_type": DataType.Float}, {"maxrregcount": 256}, {"maxrregcount": 0}])
def test_bad_compile_params_are_refused_by_name(params):
    x = integers(7, 100)
    executor = direct.KernelExecutor()
    executor.compile(row_sum(x).fusion)
    with pytest.raises(RuntimeError, match=f"{next(iter(params))}: expected"):
        executor.run([x], compile_params=CompileParams(**params))


# ---- nvfuser


def test_schedule_method_runs_once_for_each_signature():
    fd, x = RowSum(), integers(7, 100)
    for rows, runs in [(7, 1), (7, 1), (4, 2), (7, 2)]:
        assert_equal(execute(fd, [x[:rows]], kernels=1), -x[:rows].sum(1))
        assert f"grid {-(-rows // 2)} x 1 x 1, 64 threads" in fd.last_scheduled_fusion_ir()
        assert fd.runs == runs
    assert fd.last_cuda_code() == fd.cuda_code_for([x]) == row_sum(x).compile_for([x]).kernels[0]._text
    assert fd.fusion_ir() == RowSum().fusion_ir()


def test_override_user_schedule_plans_automatically():
    fd, x = RowSum(), integers(7, 100)
    assert_equal(fd.execute([x], override_user_schedule=True, device=DEVICE), -x.sum(1))
    assert fd.runs == 0
    automatic = fd.last_cuda_code()
    fd.validate([x])
    assert fd.last_cuda_code(override_user_schedule=True) == automatic != fd.last_cuda_code()
    assert "by hand" in fd.scheduled_fusion_ir_for([x])
    assert "by hand" not in fd.scheduled_fusion_ir_for([x], override_user_schedule=True)


def test_sched_methods_act_on_a_copy():
    def body(fd, sched):
        x, negated, total = sched.tensors()
        assert (x, total) == (fd.x, fd.total)
        assert [sched.is_reduction(each) for each in (negated, total)] == [False, True]
        before = sched.user_schedule_ir()
        tile, partial, fork = sched.cache_after(x), sched.cache_before(total), sched.cache_fork(total)
        assert sched.tensors() == [x, tile, negated, partial, total, fork]
        assert len({each.index for each in sched.tensors()}) == 6
        sched.set_memory_type(tile, MemoryType.shared)
        sched.merge(tile, 0)
        sched.split(tile, 0, 4)
        sched.split(tile, 0, 4)
        sched.reorder(tile, {1: 2})
        sched.swizzle(tile, 1, 2)
        sched.set_allocation_as_loop(tile)
        assert tile._value.get_allocation_domain() == tile._value.get_loop_domain()
        assert tile._value.axis(2).definition().op_name() == "swizzle"
        sched.compute_at(negated, partial, 1)
        sched.inline_at(fork, 1, selected_tensors=[total])
        assert [each._value.get_compute_at_position() for each in (negated, total)] == [1, 1]
        assert sched.to_string(tile) in sched.user_schedule_ir() != before
        assert len(fd._fusion.all_tvs()) == 3

    in_schedule(body)


def test_ops_and_sched_keep_to_their_own_methods():
    def body(fd, sched):
        with pytest.raises(RuntimeError, match="neg: a definition can be added to only"):
            fd.ops.neg(fd.x)
        with pytest.raises(RuntimeError, match="inside its own schedule"):
            fd.execute([integers(2, 2)])
        with pytest.raises(TypeError, match="split: expected a Tensor, but got int"):
            sched.split(3, 0, 2)
        with pytest.raises(RuntimeError, match="another FusionDefinition"):
            sched.split(foreign, 0, 2)

    with nvfuser.FusionDefinition() as other:
        foreign = other.define_tensor([4])
        with pytest.raises(RuntimeError, match="split: it can be called only inside"):
            other.sched.split(foreign, 0, 2)
    in_schedule(body)


def test_a_tensor_from_an_earlier_schedule_is_refused():
    fd, caches = RowSum(), []

    def schedule():
        caches.append(fd.sched.cache_after(fd.x))
        fd.sched.split(caches[0], 0, 2)
        raise LookupError

    fd.schedule = schedule
    with pytest.raises(LookupError):
        fd.execute([integers(2, 2)])
    with pytest.raises(RuntimeError, match="made by an earlier run"):
        fd.execute([integers(2, 2)])
