"""TMA copies by hand: the tensor maps that schedules imply, their layouts in shared memory, and what is refused."""

import pytest
import torch
from support import assert_equal, needs_tma
from test_schedules import bind, output, scheduled
from tiling import check, in_shared, kernel_of, numbered, ranks_of, tma_load, tma_store

import nvfuser
import nvfuser_direct
from nvfuser_direct import DataType, FusionDefinition, LoadStoreOpType, ParallelType, schedule

pytestmark = needs_tma


def loading(tile, *types):
    """A negation whose load is scheduled by `tile`, and whose threads take its elements in their own order."""

    def body(fd, x):
        out = output(fd, fd.ops.neg(x))
        bind(tile(tma_load(x)), *types)
        out.split(-1, 32).axis(-1).parallelize(ParallelType.block_x)

    return body


def both_ways(tile, *types):
    """A negation with one tile for its load and its store."""

    def body(fd, x):
        out = output(fd, fd.ops.neg(x))
        load, result = tma_load(x), tma_store(out)
        for tensor in load, out:
            bind(tile(tensor), *types)
        bind(tile(result), *("serial" if name == "tma" else name for name in types))
        schedule.inline_most()

    return body


def boxes(rows, columns):
    return lambda tensor: tensor.split(1, columns).split(0, rows).reorder({1: 2})


def five_boxes(tensor):
    for axis, side in reversed(list(enumerate([2, 2, 2, 2, 8]))):
        tensor.split(axis, side)
    return tensor.reorder({0: 0, 2: 1, 4: 2, 6: 3, 8: 4})


S, T = "serial", "tma"
MAPS = {
    "merged": ((3, 5, 100), lambda t: t.merge(0).merge(0).split(0, 256), ["grid_x", T], 1),
    "rows": ((5, 200), lambda t: t.split(1, 64), ["grid_x", S, T], 2),
    "boxes": ((37, 72), boxes(16, 32), ["grid_x", S, T, T], 2),
    "threads issue": ((2000,), lambda t: t.split(0, 64).split(0, 5), ["grid_x", "block_y", T], 1),
    "counters merge": ((37, 72), lambda t: boxes(8, 32)(t).merge(0).split(0, 4), ["grid_x", "unroll", T, T], 2),
    "tile is split": ((37, 72), lambda t: boxes(8, 32)(t).merge(2).split(2, 100), [S, "grid_x", T, T], 2),
    "product of boxes": ((1000,), lambda t: t.split(0, 16).split(0, 4), [S, T, T], 1),
    "whole boxes": ((1000,), lambda t: t.split(0, 192).split(1, 64), ["grid_x", S, T], 1),
    "a view": ((1280,), lambda t: boxes(8, 32)(t.split(0, 80)), [S, S, T, T], 2),
    "whole axes join": ((2, 3, 2, 3, 4, 2, 4), lambda t: t, ["grid_x", S, S, S, T, T, T], 1),
    "too long to join": ((3, 20, 32), lambda t: t, ["grid_x", T, T], 2),
    "five dimensions": ((3, 3, 3, 3, 12), five_boxes, ["grid_x", S, S, S, S, T, T, T, T, T], 5),
    "element stride": ((37, 40), lambda t: boxes(12, 8)(t).split(2, 3).reorder({3: 2}), ["grid_x", S, S, T, T], 2),
}


@pytest.mark.parametrize("name", MAPS)
def test_the_map_follows_from_splits_and_merges(name):
    shape, tile, types, rank = MAPS[name]
    x = numbered(*shape)
    assert ranks_of(check(both_ways(tile, *types), [x], -x)) == [rank, rank]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32], ids=str)
def test_each_dtype_is_loaded_and_stored(dtype):
    x = numbered(20, 56, dtype=dtype)

    def arrange(fd, given):
        out = output(fd, fd.ops.set(given))
        load, result = tma_load(given), tma_store(out)
        for tensor in load, result, out:
            bind(boxes(8, 16)(tensor), "grid_x", S, *([S, "block_x"] if tensor is result else [T, T]))
        schedule.inline_most()

    check(arrange, [x], x)


@pytest.mark.parametrize("size", [1, 3, 64, 65, 1001])
def test_the_last_elements_of_a_store_are_plain_stores(size):
    """TMA would overrun them, which the emulator reports."""
    with FusionDefinition() as fd:
        both_ways(lambda t: t.split(0, 64), "grid_x", T)(fd, fd.define_tensor([-1], contiguity=True))
    assert_equal(fd.manual_execute([numbered(size)]), -numbered(size))
    assert ("out_0[" in kernel_of(fd, [numbered(size)]).source) == (size % 4 != 0)


def test_loads_follow_strides_and_memory_order():
    x = numbered(40, 48)[:, 4:44].T
    body = loading(lambda t: t.split(1, 8).split(0, 32).reorder({0: 1, 2: 0, 1: 3, 3: 2}), S, S, T, T)

    def laid_out(fd, given):
        body(fd, given)
        load = given.uses()[0].output(0)
        load.set_allocation_domain(load.get_loop_domain(), True)

    assert ranks_of(check(laid_out, [x], -x)) == [2]


def test_tile_axes_may_stand_anywhere_among_the_loops():
    def tile(load):
        boxes(8, 32)(load).set_allocation_domain(load.get_loop_domain(), True)
        return load.reorder({3: 0, 2: 2})

    x = numbered(20, 72)
    check(loading(tile, T, S, T, S), [x], -x)


def test_a_load_may_lack_the_outer_axes_of_its_consumer():
    def body(fd, x, bias):
        out = output(fd, fd.ops.add(x, stretched := fd.ops.broadcast(bias, [True, False, False])))
        loads, total = [tma_load(x), tma_load(bias)], tma_store(out)
        schedule.transform_like(out.split(2, 64).merge(0).split(1, 2))
        for tensor in [*loads, out]:
            bind(tensor, "grid_x", S, "block_x", T)
        for tensor in stretched, total:
            bind(tensor, "grid_x", S, "unroll", "block_x")
        schedule.inline_most()

    x, bias = numbered(3, 5, 200), numbered(5, 200)
    check(body, [x, bias], x + bias)


def test_a_kernel_reads_what_it_stores_from_the_tile():
    def body(fd, x):
        first = output(fd, fd.ops.neg(x))
        second = output(fd, fd.ops.mul(first, x))
        result = tma_store(first)
        schedule.transform_like(first.split(1, 64))
        bind(first, "grid_x", S, T)
        bind(result, "grid_x", S, "block_x")
        bind(second.split(2, 2), "grid_x", S, "block_x")
        schedule.inline_most()

    x = numbered(3, 200)
    check(body, [x], [-x, -x * x])


def swizzled(rows, size, box_rows=16, width=None):
    def tile(tensor):
        boxes(box_rows, width or 16 * rows // size)(tensor)
        return tensor.split(3, 16 // size).split(2, 8 // rows).split(2, rows).swizzle(3, 5)

    return tile


@pytest.mark.parametrize(("rows", "dtype"), [(2, torch.float64), (4, torch.float32), (8, torch.bfloat16)], ids=str)
def test_each_swizzle_is_the_hardwares(rows, dtype):
    def body(fd, x):
        out = output(fd, fd.ops.cast(fd.ops.neg(x), x.dtype()))
        load, result = tma_load(x), tma_store(out)
        in_order = in_shared(load.cache_after())  # so that an error in the two swizzles cannot cancel
        bind(in_order.split(0, 16), "grid_x", "block_y")
        tile = swizzled(rows, dtype.itemsize)
        bind(tile(load), "grid_x", S, *[T] * 5)
        bind(tile(result), "grid_x", S, S, S, S, "block_x")
        bind(boxes(16, 16 * rows // dtype.itemsize)(out), "grid_x", S, T, T)

    x = numbered(37, 72, dtype=dtype)
    assert " ^ " in check(body, [x], -x)


@pytest.mark.parametrize("shape", [(37, 72), (5, 24)])
def test_an_allocation_domain_outlasts_any_later_loops(shape):
    """The threads' split is longer than the tile, and propagating it drops the swizzle from the loops."""

    def body(fd, x):
        out = output(fd, fd.ops.abs(negated := fd.ops.neg(x)))
        result = tma_store(out)
        result.set_allocation_domain(swizzled(8, 4, box_rows=8)(result).get_loop_domain(), True)
        bind(boxes(8, 32)(out), "grid_x", S, T, T)
        schedule.transform_like(boxes(8, 32)(negated).merge(2).split(2, 384), [negated, result])
        for tensor in negated, result:
            bind(tensor, "grid_x", S, S, "block_x")
        schedule.inline_most()

    x = numbered(*shape)
    assert " ^ " in check(body, [x], x)


def test_a_transpose_with_schedules_that_propagate():
    def body(fd, x):
        out = output(fd, fd.ops.permute(x, [1, 0]))
        load, result = tma_load(x), tma_store(out)
        registers = result.cache_before()
        bind(out.split(1, 32).split(0, 32).reorder({-2: 0}).merge(0), "grid_x")
        schedule.bounded_transform_backward(out, -1, [x], True)
        bind(out, "grid_x", T, T)
        result.set_allocation_domain(result.get_loop_domain(), True)
        schedule.bounded_transform_backward(result.split(1, 4), -1, [x])
        bind(result.merge(1, 3), "grid_x", "block_x")
        schedule.bounded_transform_backward(result, -1, [load], True)
        result.axis(2).parallelize(ParallelType.unroll)
        registers.axis(2).parallelize(ParallelType.vectorize)
        registers.set_allocation_domain(registers.get_loop_domain(), True)
        load.reorder({-1: 1}).split(1, 8).swizzle(2, 3).set_allocation_domain(load.get_loop_domain(), True)
        bind(load, "grid_x", T, T, T, T)

    x = numbered(100, 72)
    assert "load_vector<4>" in check(body, [x], x.T)
    assert not scheduled(body, [x]).fusion.bank_conflict_info()


def test_the_older_module_makes_the_same_calls():
    class Negation(nvfuser.FusionDefinition):
        def definition(self):
            self.x = self.define_tensor([-1, -1], contiguity=True)
            self.out = self.ops.neg(self.x)
            self.add_output(self.out)

        def schedule(self):
            load = self.sched.cache_after(self.x, nvfuser.LoadStoreOpType.tma)
            result = self.sched.cache_before(self.out, nvfuser.LoadStoreOpType.tma)
            self.sched.split(self.out, 1, 128)
            self.sched.transform_like(self.out)
            self.sched.parallelize(self.out, 0, nvfuser.ParallelType.grid_x)
            self.sched.parallelize_like(self.out)
            for cache in load, result:
                self.sched.set_memory_type(cache, nvfuser.MemoryType.shared)
            for tensor, name in (load, "tma"), (self.out, "tma"), (result, "block_x"):
                self.sched.parallelize(tensor, -1, getattr(nvfuser.ParallelType, name))
            self.sched.inline_most()

    fd = Negation()
    for x in numbered(3, 300), numbered(1, 128):
        assert_equal(fd.execute([x]), -x)
    assert "copy_box" in fd.last_cuda_code()


def test_other_sizes_reuse_the_kernel_and_indices_may_be_wide():
    x = numbered(37, 72)
    fd = scheduled(both_ways(boxes(16, 32), "grid_x", "grid_y", T, T), [x])
    assert kernel_of(fd, [x]).source == kernel_of(fd, [numbered(1001, 200)]).source
    executor = nvfuser_direct.KernelExecutor()
    executor.compile(fd.fusion, [x], compile_params=nvfuser_direct.CompileParams(index_type=DataType.Int))
    assert_equal(executor.run([x]), -x)
    assert kernel_of(fd, [x], "sm_100").registers > 0


# ---- Refusals


def allocated(tile, order):
    def arrange(tensor):
        axes = tile(tensor).get_loop_domain()
        tensor.set_allocation_domain([axes[i] for i in order] if order else tensor.get_logical_domain(), True)
        return tensor

    return arrange


def six_boxes(tensor):
    for axis in reversed(range(6)):
        tensor.split(axis, 4)
    return tensor


def gaps(*shape):
    return numbered(*shape[:-1], shape[-1] + 8)[..., :-8]


X = (32, 64)
BAD_LOADS = {
    "broken tile": (numbered(*X), lambda t: t.split(1, 32).split(0, 8), [S, T, S, T], "hold each TMA tile unbroken"),
    "transposed tile": (numbered(*X), allocated(boxes(8, 32), [0, 1, 3, 2]), [S, S, T, T], "global tensor's order"),
    "logical layout": (numbered(*X), allocated(boxes(8, 32), None), [S, S, T, T], "hold each TMA tile unbroken"),
    "partial tiles": (numbered(4, 96), allocated(lambda t: t.split(1, 64), None), [S, S, T], "whole TMA tiles"),
    "small tiles": (numbered(*X), lambda t: t.split(1, 8), [S, S, T], "multiple of 128 bytes, but they are 32 apart"),
    "wrong swizzle": (
        numbered(*X),
        lambda t: boxes(32, 32)(t).swizzle(2, 3),
        [S, S, T, T],
        "not one of TMA's swizzles",
    ),
    "wide swizzle": (numbered(*X), swizzled(4, 4, width=32), [S, S, *[T] * 5], "not one of TMA's swizzles"),
    "narrow swizzle": (
        numbered(*X),
        lambda t: boxes(16, 16)(t).merge(2).split(2, 4).split(2, 8).swizzle(2, 3),
        [S, S, T, T, T],
        "must be the swizzle's 128 bytes, but is 64",
    ),
    "mixed swizzle": (numbered(8, 32), lambda t: t.split(1, 4).swizzle(0, 1), [S, T, T], "but not a mixture"),
    "merge over gaps": (gaps(*X), lambda t: t.merge(0).split(0, 32), [S, T], "declared contiguous"),
    "merge out of order": (numbered(*X), lambda t: t.merge(1, 0).split(0, 32), [S, T], "in that order"),
    "uneven view": (numbered(1000), lambda t: boxes(8, 32)(t.split(0, 80)), [S, S, T, T], "1000 is not 13 x 80"),
    "strided row": (numbered(32, 128)[:, ::2], lambda t: t, [S, T], "innermost dimension .* must be contiguous"),
    "inner stride": (numbered(*X), lambda t: t.split(1, 2), [S, T, S], "cannot have an element stride"),
    "six dimensions": (numbered(2, 2, 2, 2, 2, 4), six_boxes, [S, T] * 6, "at most 5 dimensions"),
    "address": (numbered(68)[1:65], lambda t: t, [T], "address .* multiple of 16 bytes"),
    "outer stride": (numbered(8, 66), boxes(8, 32), [S, S, T, T], r"outer strides .* strides of \[4, 264\] bytes"),
    "short row": (numbered(*X), boxes(16, 2), [S, S, T, T], "multiple of 16 bytes, but is 8"),
    "no tile": (numbered(*X), lambda t: t, [], "multiple of 16 bytes, but is 4"),
    "long box": (numbered(1024), lambda t: t.split(0, 512), [S, T], r"at most 256 elements; .* the box \[512\]"),
    "long stride": (numbered(*X), lambda t: t.split(0, 16).reorder({0: 1}), [S, T, T], "at most 8, but one is 16"),
    "overlap": (numbered(400).as_strided(X, (8, 1)), boxes(8, 32), [S, S, T, T], "may not overlap"),
    "vector": (numbered(*X), lambda t: t.split(1, 4), [S, T, "vectorize"], "axis 2 is vectorized, but TMA"),
    "broadcast": (numbered(1, 64), lambda t: t, [T, T], "axis 0 is bound to tma, but it is broadcast"),
    "dtype": (numbered(*X, dtype=torch.int8), lambda t: t, [S, T], "TMA copies Double, .* but not Char"),
    "other blocks": (numbered(*X), lambda t: t, ["grid_x", T], "would read it from other blocks"),
}


@pytest.mark.parametrize("name", BAD_LOADS)
def test_a_load_that_the_hardware_would_garble_is_refused(name):
    x, tile, types, rule = BAD_LOADS[name]
    with pytest.raises(RuntimeError, match=rf"^T\d+_\w+\[.*\]: .*{rule}"):
        scheduled(loading(tile, *types), [x]).manual_execute([x])


def local_cache(fd, x):
    output(fd, fd.ops.neg(x))
    x.cache_after(LoadStoreOpType.tma)


def reduced_axis(fd, x):
    bind(output(fd, fd.ops.sum(x, [1])), S, T)


def inlined_tile(fd, x):
    output(fd, fd.ops.neg(x))
    load = tma_load(x)
    schedule.inline_most()
    bind(load, S, T)


def written_then_loaded(fd, x):
    first = output(fd, fd.ops.neg(x))
    output(fd, fd.ops.abs(first))
    bind(tma_load(first), S, T)


def stored_then_read(fd, x):
    first = output(fd, fd.ops.neg(x))
    output(fd, fd.ops.abs(first))
    result = tma_store(first)
    bind(first, S, T)
    result.inline_at(1)


def storing(tile, layout, *types):
    def body(fd, x):
        out = output(fd, fd.ops.neg(x))
        layout(tma_store(out))
        bind(tile(out), *types)

    return body


def uneven_stride(tensor):
    return tensor.split(0, 8).split(1, 3).reorder({1: 2})


def matrix_of_floats(fd, x):
    output(fd, fd.ops.neg(x))
    in_shared(x.cache_after()).cache_after(LoadStoreOpType.load_matrix)


BAD_SCHEDULES = {
    "one of the two must be in shared memory": local_cache,
    "axis 1 is bound to tma, but no TMA copy makes": lambda fd, x: bind(output(fd, fd.ops.neg(x)), S, T),
    "axis 1 is bound to mma, but no tensor-core": lambda fd, x: bind(output(fd, fd.ops.neg(x)), S, "mma"),
    "axis 1 is bound to tma, but it is reduced": reduced_axis,
    "axis 1 cannot be inlined, since that loop is bound to tma": inlined_tile,
    "which the same kernel writes": written_then_loaded,
    "reads it in place of its TMA store": stored_then_read,
    "hold each TMA tile of T.* unbroken": storing(boxes(8, 32), lambda t: t, S, S, T, T),
    "would write into the next box": storing(uneven_stride, uneven_stride, S, S, T, T),
    "load_matrix copies 16-bit elements": matrix_of_floats,
}


@pytest.mark.parametrize("rule", BAD_SCHEDULES)
def test_a_copy_in_the_wrong_place_is_refused(rule):
    x = numbered(*X)
    with pytest.raises(RuntimeError, match=rf"^T\d+_\w+\[.*\]: .*{rule}"):
        scheduled(BAD_SCHEDULES[rule], [x]).manual_execute([x])


def test_an_older_gpu_is_refused():
    x = numbered(*X)
    with pytest.raises(RuntimeError, match=r"T2_.*compute capability 9.0 or later, but this is for sm_80"):
        scheduled(loading(lambda t: t, S, T), [x]).compile_for([x], target="sm_80")


def test_inlining_stops_before_a_tile():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        out = output(fd, fd.ops.neg(x))
        load, result = bind(tma_load(x), S, T), tma_store(out)
        bind(out, S, T)
        schedule.inline_most()
        assert [tensor.get_compute_at_position() for tensor in (load, result)] == [1, 1]
        with pytest.raises(RuntimeError, match="axis 1 cannot be inlined, since it is covered by one instruction"):
            load.inline_at(2)


# ---- load_matrix


def as_fragments(tensor, count, transposes):
    """[blocks, warps, lanes, elements], where a warp takes `count` matrices of 8 x 8 that lie side by side."""
    tensor.split(1, 8).split(1, count).split(0, 8)  # [blocks, 8 rows, warps, count, 8 columns]
    if transposes:
        tensor.reorder({1: 4, 4: 1})
    return tensor.split(4, 2).reorder({2: 1, 1: 2, 4: 3, 3: 4}).merge(4).merge(2)


@pytest.mark.parametrize(("count", "transposes"), [(1, False), (2, True), (4, False), (4, True)])
@pytest.mark.parametrize("is_arranged", [True, False])
def test_load_matrix_is_ldmatrix_where_threads_are_arranged_for_it(count, transposes, is_arranged):
    def body(fd, x):
        out = output(fd, fd.ops.neg(x))
        tile = in_shared(x.cache_after())
        fragments = tile.cache_after(LoadStoreOpType.load_matrix)
        bind(tile.split(0, 8), "grid_x", S, "block_x" if is_arranged else S)
        bind(as_fragments(fragments, count, transposes), "grid_x", "block_y", "block_x", "vectorize")
        bind(as_fragments(out, count, transposes), "grid_x", "block_y", "block_x")
        for tensor in [] if is_arranged else [fragments, out]:
            bind(tensor, "grid_x", "block_x", "block_y")

    x = numbered(16, 32, dtype=torch.float16) if is_arranged else numbered(16, 64, dtype=torch.float16)
    text = check(body, [x], -x.float())
    assert (f"load_matrices<{count}, {str(transposes).lower()}>" in text) == is_arranged
