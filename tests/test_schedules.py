"""Fusions scheduled by hand give the kernels that were asked for, or are refused by tensor and axis."""

import re

import pytest
import torch
from support import assert_equal, counting, sample

import nvfuser
from nvfuser_direct import DataType, FusionDefinition, MemoryType, ParallelType, schedule


def integers(*shape):
    return sample(*shape, dtype=torch.int64)


def scheduled(body, inputs):
    """`body` takes the definition and its inputs, and adds the outputs and the schedule."""
    with FusionDefinition() as fd:
        body(fd, *[fd.from_pytorch(each) for each in inputs])
    return fd


def run(body, inputs, kernels=1):
    """The outputs, and the text and plan of the kernels."""
    fd = scheduled(body, inputs)
    with counting() as counts:
        outputs = fd.manual_execute(inputs)
    assert counts["kernel_launches"] == kernels
    program = fd.compile_for(inputs)
    return outputs, "".join(kernel.source.rpartition("__global__")[2] for kernel in program.kernels) + str(program)


def output(fd, tensor):
    fd.add_output(tensor)
    return tensor


def bind(tensor, *types):
    for axis, name in enumerate(types):
        tensor.axis(axis).parallelize(getattr(ParallelType, name))
    return tensor


def propagate(reference, *types):
    schedule.transform_like(reference)
    schedule.parallelize_like(bind(reference, *types))


def row_sum(arrange):
    return lambda fd, x: arrange(output(fd, fd.ops.sum(x, [1])))


def serial(total):
    bind(total, "serial", "serial")


def thread_for_each_row(total):
    bind(total.split(0, 32), "grid_x", "block_x")


def threads_without_rfactor(total):
    bind(total.split(1, 48), "grid_x", "serial", "block_y")


def block_for_each_row(total):
    bind(total.split(1, 128).rfactor([1]), "grid_x", "serial", "block_x")
    bind(total, "grid_x", "block_x")


def warp_for_each_row_with_vectors(total):
    partial = total.split(1, 4).split(1, 32).split(0, 3).rfactor([2, 4])
    bind(partial, "grid_x", "block_y", "serial", "block_x", "vectorize")
    bind(total, "grid_x", "block_y", "block_x")


def chunk_for_each_thread(total):
    bind(total.split(1, 48, inner_split=False).rfactor([2]), "grid_y", "block_x")
    bind(total, "grid_y", "block_x")


@pytest.mark.parametrize(
    "arrange",
    [
        serial,
        thread_for_each_row,
        threads_without_rfactor,
        block_for_each_row,
        warp_for_each_row_with_vectors,
        chunk_for_each_thread,
    ],
)
def test_a_reduction_keeps_its_result_for_even_uneven_and_empty_sizes(arrange):
    fd = scheduled(row_sum(arrange), [integers(2, 2)])
    for shape in [(96, 384), (7, 301), (1, 1), (3, 0), (0, 3)]:
        x = integers(*shape)
        assert_equal(fd.manual_execute([x]), x.sum(1))


def test_the_kernel_has_the_launch_and_the_loops_that_were_asked_for():
    def body(fd, x):
        y = output(fd, fd.ops.neg(x)).split(0, 48).split(0, 5).split(0, 7)
        bind(y, "grid_y", "serial", "unroll", "block_x")

    x = integers(5000)
    outputs, text = run(body, [x])
    assert_equal(outputs, -x)
    assert "grid 1 x 3 x 1, 48 threads" in text
    assert re.findall(r"#pragma (.*)\n *for .* < (\d+);", text) == [("unroll 1", "7"), ("unroll", "5")]


def test_what_follows_a_reduction_across_blocks_runs_in_a_further_kernel():
    def body(fd, x):
        negated = fd.ops.neg(x)
        total = fd.ops.sum(negated, [0])
        y = output(fd, fd.ops.sub(negated, total))
        propagate(y.split(0, 64), "grid_x", "block_x")
        schedule.inline_most()

    x = integers(1000)
    outputs, text = run(body, [x], kernels=3)
    assert_equal(outputs, x.sum() - x)
    assert text.count("scheduled by hand") == 2


@pytest.mark.parametrize("memory", ["shared", "global"])
def test_threads_meet_behind_a_barrier_in_each_iteration(memory):
    def body(fd, x):
        tile = x.cache_after(cached_uses=[output(fd, fd.ops.permute(x, [0, 2, 1])).definition()])
        tile.set_memory_type(MemoryType[memory])
        bind(tile, "serial", "block_y", "block_x")
        bind(fd.fusion.outputs()[0], "serial", "block_y", "block_x")
        tile.inline_at(1)

    x = integers(3, 9, 14)
    outputs, text = run(body, [x])
    assert_equal(outputs, x.mT)
    assert text.count("block_sync") == 2


def test_shared_memory_that_each_thread_keeps_to_itself_needs_no_barrier():
    def body(fd, x):
        y = output(fd, fd.ops.neg(x))
        x.cache_after().set_memory_type(MemoryType.shared)
        propagate(y, "serial", "block_x")

    x = integers(3, 70)
    outputs, text = run(body, [x])
    assert_equal(outputs, -x)
    assert "shared_memory" in text
    assert "block_sync" not in text


def test_a_smaller_operand_is_inlined_in_merged_loops_and_loaded_in_vectors():
    def body(fd, x, bias):
        y = output(fd, fd.ops.add(x, fd.ops.broadcast(bias, [True, False])))
        loads = [x.cache_after(), bias.cache_after()]
        propagate(y.merge(0).split(0, 8).split(0, 32), "grid_x", "block_x")
        for tensor in [*loads, y]:
            tensor.axis(-1).parallelize(ParallelType.vectorize)
        schedule.inline_most()

    x, bias = sample(37, 24, dtype=torch.float16), sample(24, dtype=torch.float16)
    (y,), text = run(body, [x, bias])
    assert_equal(y, x.to(y.dtype) + bias.to(y.dtype))
    assert text.count("load_vector<8") == 2
    assert "store_vector" in text


@pytest.mark.parametrize("reference", [0, -1], ids=["forward", "backward"])
def test_merged_loops_propagate_and_inline_through_a_reshape(reference):
    def body(fd, x):
        y = output(fd, fd.ops.neg(fd.ops.reshape(fd.ops.abs(x), [40, -1, 3])))
        load = x.cache_after()
        model = [load, y][reference]
        while len(model.get_loop_domain()) > 1:
            model.merge(0)
        propagate(model.split(0, 2).split(0, 64), "grid_x", "block_x")
        for tensor in load, y:
            tensor.axis(-1).parallelize(ParallelType.vectorize)
        schedule.inline_most()
        assert load.get_compute_at_position() == 2

    x = integers(100, 84)
    outputs, text = run(body, [x])
    assert_equal(outputs, -x.abs().reshape(40, -1, 3))
    assert "load_vector<2" in text


def test_the_loops_of_a_grouped_reduction_propagate_through_the_reshapes_around_it():
    def body(fd, x):
        groups = fd.ops.reshape(fd.ops.neg(x), [x.size(0), 4, -1])
        total = fd.ops.sum(groups, [2])
        centred = fd.ops.sub(groups, fd.ops.broadcast(total, [False, False, True]))
        output(fd, fd.ops.neg(fd.ops.reshape(centred, [x.size(0), x.size(1)])))
        propagate(total.merge(0).split(1, 32), "grid_x", "serial", "block_x")
        schedule.inline_most()

    x = integers(5, 400)
    outputs, text = run(body, [x])
    groups = -x.view(5, 4, 100)
    assert_equal(outputs, (groups.sum(2, keepdim=True) - groups).view(5, 400))
    assert "grid 20 x 1 x 1, 32 threads" in text


def test_compute_at_takes_along_the_branches_of_what_it_inlines():
    def body(fd, x):
        first = fd.ops.neg(x)
        branch = fd.ops.abs(first)
        second = fd.ops.add(first, 1)
        output(fd, fd.ops.add(fd.ops.neg(branch), second))
        y = output(fd, fd.ops.neg(second))
        first.compute_at(y.merge(0).split(0, 16), 1)
        assert branch.get_compute_at_position() == 1

    x = integers(50, 70)
    assert_equal(run(body, [x])[0], [1 - x - x.abs(), x - 1])


def test_unrolling_around_registers_is_bounded():
    def body(fd, row, column):
        output(fd, fd.ops.mul(fd.ops.broadcast(column, [False, True]), fd.ops.broadcast(row, [True, False])))
        for tensor in row, column:
            tensor.cache_after().split(0, 4)

    row, column = integers(64), integers(64)
    outputs, text = run(body, [row, column])
    assert_equal(outputs, column.outer(row))
    assert text.count("#pragma unroll 1") == 1


def test_a_vector_may_be_followed_by_axes_of_one_element():
    def body(fd, x):
        bind(output(fd, fd.ops.broadcast(x, [False, True])).split(0, 4), "block_x", "vectorize")

    x = sample(64)
    outputs, text = run(body, [x])
    assert_equal(outputs, x[:, None])
    assert "store_vector<4" in text


def test_parameters_that_are_never_applied_are_refused():
    class Forgetful(nvfuser.FusionDefinition):
        def definition(self):
            self.add_output(self.ops.neg(self.define_tensor([-1])))

        def schedule(self):
            self.sched.compute_pointwise_heuristics().vectorization_factor = 2

    with pytest.raises(RuntimeError, match=r"never called sched\.schedule"):
        Forgetful().execute([sample(64)])


def test_in_place_outputs_see_the_inputs_as_they_were():
    def body(fd, x, y):
        turned = fd.ops.permute(y, [1, 0])
        fd.add_output(turned, x)
        fd.add_output(x, y)
        bind(turned, "grid_x", "block_x")

    x, y = integers(9, 9), integers(9, 9)
    expected = [y.T.clone(), x.clone()]
    run(body, [x, y], kernels=4)
    assert_equal([x, y], expected)


def tiled_transpose(arrange, dtype=DataType.Float):
    with FusionDefinition() as fd:
        x = fd.define_tensor([32, 32], contiguity=True, dtype=dtype)
        y = output(fd, fd.ops.permute(x, [1, 0]))
        tile = x.cache_after()
        tile.set_memory_type(MemoryType.shared)
        arrange(tile)
        for tensor in tile, y:
            bind(tensor, "block_y", "block_x")
    return fd


@pytest.mark.parametrize(
    ("arrange", "ways"),
    [
        (lambda tile: None, [([32], [])]),
        (lambda tile: tile.set_allocation_domain(tile.get_logical_domain()[::-1], True), [([], [32])]),
        (lambda tile: tile.reorder({0: 1}), []),
        (lambda tile: tile.swizzle(0, 1), []),
    ],
)
def test_bank_conflicts_follow_the_layout(arrange, ways):
    fd = tiled_transpose(arrange)
    assert list(fd.fusion.bank_conflict_info().values()) == ways
    x = sample(32, 32)
    assert_equal(fd.manual_execute([x]), x.T)


@pytest.mark.parametrize(("dtype", "ways"), [(DataType.Char, 8), (DataType.Half, 16), (DataType.Double, 16)])
def test_bank_conflicts_count_words_and_not_elements(dtype, ways):
    assert list(tiled_transpose(lambda tile: None, dtype).fusion.bank_conflict_info().values()) == [([ways], [])]


def test_a_misaligned_vector_is_refused_only_for_the_inputs_that_make_one():
    def body(fd, x):
        y = output(fd, fd.ops.neg(x))
        load = x.cache_after()
        schedule.transform_like(y.split(0, 4))
        for tensor in load, y:
            bind(tensor, "block_x", "vectorize")

    x = sample(103)
    fd = scheduled(body, [x])
    assert_equal(fd.manual_execute([x]), -x)
    with pytest.raises(RuntimeError, match=r"T\d+.*: axis 1 is vectorized by 4, .* misaligned"):
        fd.manual_execute([x[1:]])
    assert_equal(fd.manual_execute([x[4:]]), -x[4:])


def operand(total):
    return total.definition().input(0)


def stages_bound_differently(total):
    bind(total.split(1, 32).rfactor([1]), "grid_x", "serial", "block_x")
    bind(total, "grid_y", "block_x")


def cache_in_other_threads(total):
    bind(operand(total).cache_after().split(1, 32), "grid_x", "serial", "block_x")
    bind(total.split(1, 32, inner_split=False), "grid_x", "block_x")


def inlined_and_bound_differently(total):
    bind(operand(total).cache_after(), "grid_y").inline_at(1)
    bind(total, "grid_x")


BAD_SCHEDULES = {
    "expected a factor from 1 to .*, but got 0": lambda total: total.split(1, 0),
    "axis 2 is out of range": lambda total: total.split(2, 4),
    "split: axis .* is already parallelized": lambda total: bind(total, "grid_x").split(0, 2),
    "merge: only one of axes 0 and 1 .* is a reduction": lambda total: total.merge(0, 1),
    "rFactor: axis 0 .* is not a reduction": lambda total: total.split(1, 4).rfactor([0]),
    "rFactor: expected some but not all": lambda total: total.rfactor([1]),
    "axis 0 is not the only one bound to": lambda total: bind(total, "block_x", "block_x"),
    "axis 1 is Vectorize, so its extent may be at most 256": lambda total: bind(total, "grid_x", "vectorize"),
    "axis 1 is vectorized, so it must be the innermost": lambda total: bind(total.split(0, 4), "grid_x", "vectorize"),
    "axis 2 is vectorized, so its extent must be a power of two": lambda total: bind(
        total.split(1, 3), "grid_x", "serial", "vectorize"
    ),
    "axis 2 is vectorized, but .* not neighbours": lambda total: bind(
        total.split(1, 4, inner_split=False).reorder({1: 2}), "grid_x", "serial", "vectorize"
    ),
    "needs 2048 threads in a block.*axis 1 takes 2000 of TIDx": lambda total: bind(total, "grid_x", "block_x"),
    "axis 1 is inside a reduced loop, so each thread would hold over 1024": lambda total: total.reorder({0: 1}),
    "axis 1 makes each thread hold over 1024": lambda total: operand(total).cache_after().split(1, 4),
    "axis 0 makes it outgrow the .* bytes of shared memory": lambda total: (
        operand(total).cache_after().set_memory_type(MemoryType.shared)
    ),
    "axis 0 is bound to BIDx, but .* would read it from other blocks": stages_bound_differently,
    "axis 2 is bound to TIDx, but .* would read it from other threads": cache_in_other_threads,
    "axis 0 is BIDx, but a tensor that is inlined in that loop makes it BIDy": inlined_and_bound_differently,
    "axis 1 cannot be inlined, since .* has no such loop": lambda total: (
        operand(total).cache_after().split(1, 4).inline_at(2)
    ),
    "XOR swizzle needs an extent that is a power of two, but has 6": lambda total: total.split(0, 6).swizzle(0, 1),
    "makes too long a loop": lambda total: total.split(0, 2**30).split(0, 2**30).merge(1),
    "is an input or an output, so it stays in global memory": lambda total: total.set_memory_type(MemoryType.shared),
}


@pytest.mark.parametrize("message", BAD_SCHEDULES)
def test_a_bad_schedule_is_refused(message):
    x = torch.empty(2000, 2000, dtype=torch.int64, device="meta")
    with pytest.raises(RuntimeError, match=message):
        scheduled(row_sum(BAD_SCHEDULES[message]), [x]).compile_for([x])


def test_transforms_of_declared_sizes_have_known_extents():
    with FusionDefinition() as fd:
        y = output(fd, fd.ops.neg(fd.define_tensor([6, 7]))).merge(0).split(0, 4)
    assert [axis.extent().value() for axis in y.get_loop_domain()] == [11, 4]


def test_a_scan_is_refused():
    with pytest.raises(RuntimeError, match="cumsum cannot be scheduled by hand"):
        run(lambda fd, x: bind(output(fd, fd.ops.cumsum(x, 0)), "block_x"), [integers(5)])
