"""The built-in schedulers: which one takes a fusion, and that each edit to parameters takes effect or is refused."""

import copy
import re

import pytest
import torch
from support import DEVICE, as_list, assert_close, assert_equal, sample

import nvfuser
import nvfuser_direct as direct
from nvfuser import DataType, LaunchParams, PointwiseParams, SchedulerType
from nvfuser_direct import ops, schedule


def meta(*shape):
    return torch.empty(shape, device="meta")


def define(body, inputs):
    with direct.FusionDefinition() as fd:
        for output in as_list(body(*map(fd.from_pytorch, inputs))):
            fd.add_output(output)
    return fd


def centred(x, axis=1):
    return ops.sub(x, ops.max(x, [axis], keepdim=True))


def row_sum(x):
    return ops.sum(x, [1])


def column_sum(x):
    return ops.sum(x, [0])


def rows_and_columns(x):
    return centred(x), column_sum(x)


def edited(fd, inputs, edits):
    params = schedule.compute_heuristics(fd.fusion, schedule.find_compatible_schedulers(fd.fusion, inputs)[0], inputs)
    for name, value in edits.items():
        owner = params.lparams if "dim" in name[1:4] else params.cparams if hasattr(params.cparams, name) else params
        assert getattr(owner, name) != value, f"{name} is no edit"
        setattr(owner, name, value)
    return params


def last_program(fd):
    return fd.ke._runner._last_program()


@pytest.mark.parametrize(
    ("body", "names"),
    [
        (ops.neg, ["pointwise"]),
        (lambda x: ops.pad(x, [1, 1]), ["pointwise", "resize"]),
        (lambda x: ops.add(x, ops.permute(x, [1, 0])), ["transpose"]),
        (row_sum, ["reduction"]),
        (lambda x: ops.var(x, [1], 0), ["reduction", "inner_persistent"]),
        (centred, ["inner_persistent"]),
        (lambda x: centred(x, 0), ["outer_persistent"]),
        (rows_and_columns, ["inner_outer_persistent"]),
        (lambda x: ops.permute(x, [1, 0]), ["no_op", "expr_eval"]),
        (lambda x: ops.matmul(x, x), ["expr_eval"]),
        (lambda x: ops.neg(ops.matmul(x, x)), []),
    ],
)
def test_compatible_schedulers(body, names):
    inputs = [meta(4096, 4096)]
    fusion = define(body, inputs).fusion
    assert [each.name for each in schedule.find_compatible_schedulers(fusion, inputs)] == names
    for each in SchedulerType:
        can, reason = schedule.can_schedule(fusion, each, inputs)
        assert can == (each.name in names) == (reason == "")
        if can:
            assert schedule.compute_heuristics(fusion, each, inputs).scheduler_type == each
        else:
            with pytest.raises(RuntimeError, match=f"the {each.name} scheduler cannot .*{reason}"):
                schedule.schedule(fusion, each, inputs)


@pytest.mark.parametrize("body", [ops.neg, rows_and_columns])
def test_unedited_parameters_give_the_automatic_kernels(body):
    inputs = [meta(4096, 1000)]
    fd = define(body, inputs)
    params = edited(fd, inputs, {})
    schedule.schedule(fd.fusion, params.scheduler_type, params)
    scheduled, automatic = fd.compile_for(inputs), define(body, inputs).compile_for(inputs)
    assert [each.source for each in scheduled.kernels] == [each.source for each in automatic.kernels]
    launch = params.lparams
    assert f"grid {launch.gdimx} x {launch.gdimy} x 1, {launch.bdimx * launch.bdimy} threads" in str(automatic)


POINTWISE_EDITS = [
    ({"vectorization_factor": 2}, "1 step x 2 lanes", "load_vector<2>"),
    ({"unroll_factor_inner": 3, "bdimx": 96}, "96 threads x 3 steps x 4 lanes\n  grid 7 x 1 x 1", "row_step < 3"),
    ({"break_point": 1, "bdimx": 64}, "grid 5 x 7 x 1, 64 threads", "blockIdx.y"),
    ({"break_point": 2, "flip_grid_binding": True}, "grid 35 x 1 x 1", "blockIdx.x"),
    ({"break_point": 1, "flip_grid_binding": True, "bdimx": 64}, "grid 7 x 5 x 1", "blockIdx.y"),
    ({"break_point": 2, "split_block": True, "bdimy": 3}, "rows by 3 threads", "divide(thread, 32)"),
    ({"break_point": 2, "split_block": True, "bdimx": 7}, "rows by 32 threads", "divide(thread, 7)"),
    ({"break_point": 2, "unroll_factor_outer": 4}, "rows by 1 thread x 4 steps", "row_step < 4"),
    ({"break_point": 2, "split_grid_y_dim": True}, "grid 1 x 35 x 1", "blockIdx.z"),
    ({"index_type": DataType.Int}, "7700 elements", "using Index = int64"),
]


@pytest.mark.parametrize(("edits", "in_plan", "in_kernel"), POINTWISE_EDITS, ids=str)
def test_pointwise_edit_takes_effect(edits, in_plan, in_kernel):
    inputs = x, bias = sample(7, 5, 220), sample(220)
    fd = define(ops.add, inputs)
    assert_equal(fd.manual_execute(inputs, edited(fd, inputs, edits)), x + bias)
    assert in_plan in str(last_program(fd))
    assert in_kernel in last_program(fd).kernels[0]._text


def test_a_grid_too_tall_for_y_continues_in_z():
    inputs = [meta(200_000, 8)]
    fd = define(ops.neg, inputs)
    schedule.schedule(fd.fusion, SchedulerType.pointwise, edited(fd, inputs, {"break_point": 1}))
    assert "grid 1 x 50000 x 4" in str(fd.compile_for(inputs))


EXPECTED = {row_sum: lambda x: x.sum(1), column_sum: lambda x: x.sum(0), centred: lambda x: x - x.amax(1, True)}
REDUCTION_EDITS = [
    (row_sum, {"vectorization_factor": 2}, "x 2 lanes; rows stay in registers"),
    (row_sum, {"unroll_factor": 3, "is_resident": False}, "x 3 steps x 4 lanes; rows are streamed"),
    (centred, {"threads_per_row": 32, "threads_per_block": 128}, "by 4 threads .* by 32 threads x 8 steps"),
    (centred, {"cluster_size": 2}, "registers, each shared by 2 blocks of a cluster"),
    (centred, {"cluster_size": 4, "threads_per_row": 32, "is_resident": False}, "streamed, each shared by 4 blocks"),
    (column_sum, {"threads_per_row": 2, "threads_per_block": 64}, "by 32 threads .* by 2 threads x 6 steps"),
    # These are upstream's fields.
    (
        row_sum,
        {"unroll_factor_inner_reduction": 2, "bdimx": 32, "bdimy": 2},
        "by 2 threads .* by 32 threads .* 2 lanes",
    ),
    (row_sum, {"vectorize_inner_reduction": False, "unroll_factor_inner_reduction": 8}, "x 8 steps x 1 lane;"),
    (
        centred,
        {"batches_per_block_inner_reduction": 4, "unroll_factor_iter_dom": 2},
        "x 2 steps x 1 lane and .* 4 steps",
    ),
    (centred, {"persistent_kernel": False}, "streamed"),
    (column_sum, {"vectorize_iter_dom": False, "unroll_factor_iter_dom": 2}, r"rows by \d+ threads x 2 steps x 1 lane"),
    (column_sum, {"cross_block_inner_reduction": False}, "columns by 1 thread"),
]


@pytest.mark.parametrize(("body", "edits", "in_plan"), REDUCTION_EDITS)
def test_reduction_edit_takes_effect(body, edits, in_plan):
    if "cluster_size" in edits and DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs clusters")
    x = sample(11, 1000).round()
    fd = define(body, [x])
    params = edited(fd, [x], edits)
    assert schedule.schedule(fd.fusion, params.scheduler_type, heuristic_params=params) is params
    assert_equal(fd.manual_execute([x]), EXPECTED[body](x))
    assert re.search(in_plan, str(last_program(fd))), last_program(fd)


@pytest.mark.parametrize(
    ("body", "edits", "message"),
    [
        (ops.neg, {"vectorization_factor": 3}, "vectorization_factor: expected a power of two"),
        (ops.neg, {"vectorization_factor": 8}, "vectorization_factor: expected 1 to 4"),
        (ops.neg, {"unroll_factor_inner": 0}, "unroll_factor_inner: expected 1 to 64"),
        (ops.neg, {"break_point": 2}, "break_point: expected 0 to 1"),
        (ops.neg, {"split_block": True}, "split_block: it needs a break_point"),
        (ops.neg, {"unroll_factor_outer": 2}, "unroll_factor_outer: it needs a break_point"),
        (ops.neg, {"bdimy": 2}, "lparams.bdimy: it needs split_block"),
        (ops.neg, {"bdimx": 2048}, "lparams.bdimx: expected 1 to 1024"),
        (ops.neg, {"bdimx": 7}, "lparams.bdimx: a block must be whole warps"),
        (ops.neg, {"gdimx": 3}, "lparams.gdimx: .* follows from"),
        (row_sum, {"bdimx": 3}, "lparams.bdimx: expected a power of two"),
        (row_sum, {"gdimy": 3}, "lparams.gdimy: .* follows from"),
        (row_sum, {"fastest_dim": False}, "fastest_dim: this kernel cannot honour"),
        (row_sum, {"persistent_kernel": True}, "persistent_kernel: this kernel cannot honour"),
        (row_sum, {"vectorization_factor_outer": 2}, "vectorization_factor_outer: this kernel cannot honour"),
        (row_sum, {"multiple_reds_per_blk": True}, "multiple_reds_per_blk: say how many too, in lparams.bdimy"),
        (row_sum, {"unroll_factor_iter_dom": 2}, "unroll_factor_iter_dom: expected 1 to 1"),
        (
            row_sum,
            {"bdimx": 64, "threads_per_row": 32},
            "lparams.bdimx: it asks for 64, but threads_per_row asks for 32",
        ),
        (row_sum, {"threads_per_row": 48}, "threads_per_row: expected a power of two"),
        (row_sum, {"threads_per_block": 64, "threads_per_row": 128}, "threads_per_row: expected 1 to 64"),
        (row_sum, {"cluster_size": 32}, "cluster_size: expected 1 to 8"),
        (row_sum, {"is_resident": True, "threads_per_row": 4}, "is_resident: a row has 100000 elements"),
    ],
)
def test_impossible_edit_is_refused_by_name(body, edits, message):
    inputs = [meta(64, 100000)]
    fd = define(body, inputs)
    params = edited(fd, inputs, edits)

    def schedule_and_compile():
        schedule.schedule(fd.fusion, params.scheduler_type, params)
        fd.compile_for(inputs)

    with pytest.raises(RuntimeError, match=message):
        schedule_and_compile()


def test_vectors_that_the_inputs_cannot_take_are_refused():
    x = sample(1025)[1:]
    fd = define(ops.neg, [x[::2]])
    params = PointwiseParams()
    params.vectorization_factor = 4
    with pytest.raises(RuntimeError, match=r"vectorization_factor: .* misaligned or not contiguous"):
        fd.manual_execute([x[:2:2]], params)


def test_register_limit_is_kept_and_32_bit_indices_are_refused_if_too_few():
    inputs = [meta(4096, 8192)]
    fd = define(centred, inputs)
    assert define(centred, inputs).compile_for(inputs).kernels[0].registers > 32
    params = edited(fd, inputs, {"maxrregcount": 32, "index_type": DataType.Int32})
    schedule.schedule(fd.fusion, params.scheduler_type, params)
    assert fd.compile_for(inputs).kernels[0].registers <= 32
    with pytest.raises(RuntimeError, match="index_type: these tensors are too large for Int32"):
        fd.compile_for([meta(1 << 20, 8192)])


def test_manual_execute_follows_each_new_edit_and_leaves_other_fusions_alone():
    x = sample(3000)
    fd = define(ops.neg, [x])
    params = schedule.schedule(fd.fusion, SchedulerType.pointwise, [x])
    original = copy.copy(params)
    for threads in (32, 64):
        params.lparams.bdimx = threads
        assert_equal(fd.manual_execute([x], params), -x)
        assert f", {threads} threads" in str(last_program(fd))
    assert params != original == schedule.compute_heuristics(define(ops.neg, [x]).fusion, SchedulerType.pointwise, [x])


def test_kernel_executor_takes_a_scheduler_and_its_launch():
    x = sample(11, 1000).round()
    fusion, executor = define(row_sum, [x]).fusion, direct.KernelExecutor()
    params = schedule.compute_heuristics(fusion, SchedulerType.reduction, [x])
    executor.compile(fusion, [x], LaunchParams(bdimx=params.lparams.bdimx), scheduler_type=SchedulerType.reduction)
    assert_equal(executor.run([x]), x.sum(1))
    params.vectorization_factor = 2
    schedule.schedule(fusion, SchedulerType.reduction, params)
    executor.compile(fusion, [x], params.lparams, params.cparams, params.scheduler_type)
    assert_equal(executor.run([x[:3]]), x[:3].sum(1))
    with pytest.raises(RuntimeError, match="launch constraint bdimx is 8"):
        executor.run([x], LaunchParams(bdimx=8))
    with pytest.raises(RuntimeError, match="the reduction scheduler's, not the pointwise"):
        executor.compile(fusion, [x], scheduler_type=SchedulerType.pointwise)


def test_schedulers_and_hand_schedules_do_not_mix():
    x = sample(64)
    fd = define(ops.neg, [x])
    params = schedule.schedule(fd.fusion, SchedulerType.pointwise, [x])
    fd.fusion.outputs()[0].split(0, 4)
    assert "is scheduled by hand" in schedule.can_schedule(fd.fusion, SchedulerType.pointwise, [x])[1]
    for given in (None, params):
        with pytest.raises(RuntimeError, match=r"plans the whole fusion, but T1.* is scheduled by hand"):
            fd.manual_execute([x], given)


def test_older_generation_edits_parameters_and_hyperparameters():
    x = sample(11, 1000)
    with nvfuser.FusionDefinition() as fd:
        fd.add_output(fd.ops.softmax(fd.from_pytorch(x), 1))

    def with_parameters():
        assert fd.sched.find_compatible_schedulers() == [SchedulerType.inner_persistent]
        assert not fd.sched.can_schedule(SchedulerType.pointwise)[0]
        with pytest.raises(RuntimeError, match="compute its heuristics first"):
            fd.sched.schedule()
        with pytest.raises(RuntimeError, match="the pointwise scheduler cannot"):
            fd.sched.compute_pointwise_heuristics()
        with pytest.raises(RuntimeError, match="the matmul scheduler cannot"):
            fd.sched.compute_matmul_heuristics()
        params = fd.sched.compute_reduction_heuristics()
        params.vectorization_factor, params.threads_per_block = 2, 64
        fd.sched.schedule()

    def with_hyperparameters():
        settings = fd.sched.schedule_hyperparameters()
        settings.vectorize_factor, settings.threads_per_block_max = 2, 64
        fd.sched.schedule(SchedulerType.inner_persistent)

    assert_close(fd.execute([x]), x.softmax(1))
    assert "x 4 lanes" in fd.last_scheduled_fusion_ir()
    for fd.schedule in (with_parameters, with_hyperparameters):
        assert_close(fd.execute([x]), x.softmax(1))
        assert "64 threads x 8 steps x 2 lanes" in fd.last_scheduled_fusion_ir()
