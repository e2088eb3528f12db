"""Upstream's matmul scheduler: which fusions it takes, and that each edit takes effect or is refused by name."""

import copy
from operator import attrgetter

import pytest
import torch
from support import DEVICE, assert_equal
from test_products import meta, whole
from test_schedulers import define, last_program

import nvfuser
import nvfuser_direct as direct
from nvfuser_direct import ClusterDims, DataType, GemmTile, MatMulTileOptions, SchedulerType, ops, schedule

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")

SHARED = direct.MatmulBufferingLoopLevel.cta_tiles
LARGE = [meta(4096, 1024), meta(2048, 1024)]


def with_relu(x, w):
    return ops.cast(ops.relu(ops.linear(x, w)), DataType.BFloat16)


def hopper(columns):
    return direct.MmaMacroEncode(direct.MmaMacroArch.hopper, 64, columns, 16).mma_macro()


def scheduled(inputs, edits, body=with_relu):
    fd = define(body, inputs)
    params = schedule.compute_heuristics(fd.fusion, SchedulerType.matmul, inputs)
    for path, value in edits.items():
        owner, _, name = path.rpartition(".")
        setattr(attrgetter(owner)(params) if owner else params, name, value)
    schedule.schedule(fd.fusion, SchedulerType.matmul, params)
    return fd


@pytest.mark.parametrize(
    ("body", "inputs", "disabled", "reason"),
    [
        (with_relu, LARGE, "", ""),
        (with_relu, [meta(2, 64), meta(8, 64)], "", ""),
        (ops.linear, LARGE, "matmul_expr_eval", ""),
        (ops.linear, LARGE, "", "unless matmul_expr_eval is disabled"),
        (with_relu, LARGE, "fuse_matmul", "an option leaves"),
        (with_relu, [meta(128, 60), meta(128, 60)], "", "multiples of 16 bytes"),
        (lambda x, w: ops.softmax(ops.linear(x, w), 1), LARGE, "", "not one product and an epilogue"),
        (lambda x, w: ops.neg(x), LARGE, "", "no matmul or linear"),
    ],
)
def test_which_fusions_it_takes(monkeypatch, body, inputs, disabled, reason):
    monkeypatch.setenv("NVFUSER_DISABLE", disabled)
    fusion = define(body, inputs).fusion
    can, given = schedule.can_schedule(fusion, SchedulerType.matmul, inputs)
    assert can == (not reason) == (schedule.find_compatible_schedulers(fusion, inputs) == [SchedulerType.matmul])
    assert reason in given


def test_unedited_parameters_describe_the_automatic_kernel():
    automatic = define(with_relu, LARGE).compile_for(LARGE)
    assert scheduled(LARGE, {}).compile_for(LARGE).kernels[0].source == automatic.kernels[0].source
    params = schedule.compute_heuristics(define(with_relu, LARGE).fusion, SchedulerType.matmul, LARGE)
    tile, stages = params.tile_sizes.cta_tile, params.circular_buffer_options.smem_circular_buffer_stage
    assert f"of {tile.m} x {tile.n}, in 16 steps through {stages} stages" in str(automatic)
    other = copy.copy(params)
    assert other == params
    other.cluster_dims.n += 1
    assert other != params


@pytest.mark.parametrize(
    ("edits", "in_plan"),
    [
        (
            {"tile_sizes": MatMulTileOptions(GemmTile(128, 256, 64), GemmTile(64, 256, 64)), "mma_macro": hopper(128)},
            "of 128 x 256, in 4 steps through 3 stages; two warpgroups multiply",
        ),
        (
            {"tile_sizes.cta_tile": GemmTile(64, 64, 64), "circular_buffer_options.smem_circular_buffer_stage": 2},
            "of 64 x 64, in 4 steps through 2 stages",
        ),
        (
            {
                "tile_sizes.cta_tile": GemmTile(256, 64, 64),
                "cluster_dims": ClusterDims(1, 2),
                "tiling_strategy": direct.MatmulTilingStrategy.one_tile_per_cta,
                "cta_order": direct.MatmulTileRasterizationOrder.column_major,
            },
            "a cluster of 2 shares the first matrix",
        ),
    ],
)
def test_an_edit_takes_effect(edits, in_plan):
    inputs = [whole(264, 200), whole(136, 200)]
    fd = scheduled(inputs, edits)
    assert_equal(fd.manual_execute(inputs), torch.nn.functional.linear(*(x.float() for x in inputs)).relu().bfloat16())
    assert in_plan in str(last_program(fd))
    assert fd.compile_for(LARGE).kernels[0].spill_bytes == 0


def test_a_block_for_each_tile():
    edits = {"tile_sizes.cta_tile": GemmTile(64, 128, 64), "tiling_strategy": direct.MatmulTilingStrategy(0)}
    assert "grid 1024 x 1 x 1" in str(scheduled(LARGE, edits).compile_for(LARGE))


@pytest.mark.parametrize(
    ("edits", "message"),
    [
        ({"splitk_factor": 2}, "splitk_factor"),
        ({"use_smem_epilogue": False}, "use_smem_epilogue"),
        ({"circular_buffering_strategy": direct.MatmulCircularBufferingStrategy.pipelined}, "warp_specialized"),
        ({"supported_vec_size.a": 2}, "supported_vec_size"),
        ({"tile_sizes.cta_tile.k": 32}, "tile_sizes: a stage is 64 deep"),
        ({"tile_sizes.cta_tile": GemmTile(256, 256, 64)}, "tile_sizes: it asks for 256 x 256, .* room for .*128 x 256"),
        ({"tile_sizes.cta_tile": GemmTile(64, 64, 64), "buffering_loop_level": SHARED}, "tile_sizes: it asks for 64"),
        ({"tile_sizes.warp_tile": GemmTile(32, 32, 64)}, "tile_sizes: two warpgroups multiply"),
        ({"mma_macro": hopper(24)}, "mma_macro: it asks for 24"),
        ({"mma_macro": direct.MmaMacro(direct.MmaMacroArch.ampere, 16, 8, 16)}, "mma_macro: .* ampere_16_8_16"),
        ({"cluster_dims": ClusterDims(2, 2)}, "cluster_dims: it asks for 2 x 2"),
        ({"circular_buffer_options.smem_circular_buffer_stage": 1}, "smem_circular_buffer_stage: .* at least 2"),
        ({"circular_buffer_options.smem_circular_buffer_stage": 9}, "smem_circular_buffer_stage: it asks for 9"),
        ({"grid_traversal_factor": (2, 2)}, "grid_traversal_factor"),
    ],
)
def test_an_impossible_edit_is_refused_by_name(edits, message):
    with pytest.raises(RuntimeError, match=f"MatmulParams.*{message}"):
        scheduled(LARGE, edits).compile_for(LARGE)


def test_inputs_that_the_kernel_cannot_take_are_refused():
    with pytest.raises(RuntimeError, match=r"cannot take these inputs: TMA needs"):
        scheduled(LARGE, {}).compile_for([meta(128, 60), meta(128, 60)])


def summed_mul(a, b, a_is_new=(False, True, False), b_is_new=(True, False, False), axis=-1, dtype=DataType.BFloat16):
    terms = ops.mul(ops.broadcast(a, a_is_new), ops.broadcast(b, b_is_new))
    return ops.cast(ops.sum(terms, [axis]), dtype)


def expanded_and_swapped(a, b):
    sizes = [a.size(0), a.size(1), b.size(1)]
    terms = ops.mul(ops.broadcast_in_dim(b, sizes, [1, 2]), ops.broadcast_in_dim(a, sizes, [0, 1]))
    return ops.cast(ops.relu(ops.cast(ops.sum(terms, [1]), DataType.BFloat16)), DataType.BFloat16)


def batched(a, b):
    return summed_mul(a, b, [False, False, False, True, False], [False, True, True, False, False])


@pytest.mark.parametrize(
    ("body", "shapes", "formula"),
    [
        (summed_mul, [(72, 40), (24, 40)], lambda a, b: a @ b.T),
        (expanded_and_swapped, [(72, 40), (40, 24)], lambda a, b: (a @ b).relu()),
        (batched, [(2, 3, 8, 40), (2, 24, 40)], lambda a, b: a @ b.mT[:, None]),
    ],
)
def test_a_sum_of_a_mul_is_a_product(body, shapes, formula):
    inputs = [whole(*shape) for shape in shapes]
    fd = scheduled(inputs, {}, body)
    assert_equal(fd.manual_execute(inputs), formula(*(x.float() for x in inputs)).bfloat16())
    assert "warpgroups" in str(last_program(fd))


def test_a_sum_of_a_mul_is_still_a_reduction():
    fusion = define(summed_mul, LARGE).fusion
    assert schedule.find_compatible_schedulers(fusion, LARGE) == [SchedulerType.matmul, SchedulerType.reduction]
    assert isinstance(schedule.compute_heuristics(fusion, SchedulerType.reduction, LARGE), direct.ReductionParams)


@pytest.mark.parametrize(
    "body",
    [
        lambda a, b: summed_mul(a, b, dtype=DataType.Float),
        lambda a, b: summed_mul(a, b, dtype=DataType.Half),
        lambda a, b: summed_mul(a, b, axis=0),
        lambda a, b: summed_mul(ops.exp(a), b),
    ],
    ids=["unrounded", "another type", "an axis of one operand", "a Float operand"],
)
def test_other_sums_of_a_mul_are_no_products(body):
    can, reason = schedule.can_schedule(define(body, LARGE).fusion, SchedulerType.matmul, LARGE)
    assert (can, "nor a sum of a mul" in reason) == (False, True)


def test_the_older_interface():
    class Product(nvfuser.FusionDefinition):
        def definition(self):
            self.add_output(self.ops.relu(self.ops.linear(*map(self.from_pytorch, LARGE))))

        def schedule(self):
            params = self.sched.compute_matmul_heuristics()
            params.cluster_dims.x, params.cluster_dims.y, params.grid_swizzle_factor = 2, 1, 4
            self.sched.schedule()

    assert "a cluster of 2 shares the second matrix" in str(Product().compile_for(LARGE))
