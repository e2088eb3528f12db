"""Circular buffers, filled by the threads that read them or by warps of their own."""

import re

import pytest
from support import assert_equal, needs_tma
from test_schedules import bind, output, scheduled
from tiling import check, in_shared, kernel_of, numbered, through_a_ring, tma_load

import nvfuser_direct
from nvfuser_direct import FusionDefinition, MemoryType, ParallelType, schedule

X, Y, Z = ParallelType.block_x, ParallelType.block_y, ParallelType.block_z


def specialised(*arguments):
    return lambda load: schedule.warp_specialize(load, *arguments)


def operands(columns=1400):
    return [numbered(2, columns), numbered(2, columns).flip(1)]


@needs_tma
@pytest.mark.parametrize(("stages", "distance"), [(2, 0), (2, 1), (4, -2), (8, -1)])
@pytest.mark.parametrize("specialises", [False, True])
def test_a_ring_changes_no_result(stages, distance, specialises):
    add = specialised(stages, distance, Y) if specialises else lambda load: load.circular_buffer(stages, distance)
    fd = scheduled(through_a_ring(add), operands())
    for x, y in operands(), operands(200):  # the second has fewer trips than stages
        assert_equal(fd.manual_execute([x, y]), x + y)
    source = kernel_of(fd, operands()).source
    assert f"__launch_bounds__({256 if specialises else 128})" in source
    assert f"full_0 = piped_memory<int64>({256 * 4 * stages})" in source


@needs_tma
@pytest.mark.parametrize(
    ("threads", "along", "registers", "block", "at_launch"),
    [(256, X, (40, 232), (384, 1, 1), 168), (128, Z, (24, 256), (128, 1, 2), 255), (128, Y, None, (128, 2, 1), None)],
)
def test_the_block_grows_by_a_warpgroup_that_gives_up_registers(threads, along, registers, block, at_launch):
    x, y = operands()
    fd = scheduled(through_a_ring(specialised(3, 2, along, registers), threads, stores=False), [x, y])
    executor = nvfuser_direct.KernelExecutor()
    executor.compile(fd.fusion, [x, y], nvfuser_direct.LaunchParams(2, 1, 1, *block))
    assert_equal(executor.run([x, y]), x + y)
    kernel = kernel_of(fd, [x, y])
    assert ("setmaxnreg" in kernel.source) == (registers is not None)
    # If the compiler gave the kernel fewer, its warps would wait for ever for the ones that they ask for.
    assert registers is None or kernel.registers == at_launch


@needs_tma
def test_reductions_and_barriers_leave_out_the_loaders():
    def body(fd, x):
        total = fd.ops.sum(x, [1])
        out = output(fd, fd.ops.sub(x, fd.ops.broadcast(total, [False, True])))
        load = tma_load(x)
        schedule.transform_like(total.split(1, 128).split(0, 3).split(0, 2))
        partial = total.rfactor([3])
        schedule.parallelize_like(bind(partial, "grid_x", "serial", "serial", "serial", "block_x"))
        bind(load, "grid_x", "serial", "serial", "block_x", "tma")  # the one loader stands in for these threads
        schedule.inline_at(out, 3)
        schedule.warp_specialize(load, 4, 1, Y)

    x = numbered(11, 300)
    text = check(body, [x], x - x.sum(1, keepdim=True))
    assert "role_sync<128>" in text
    assert text.count("block_sync") == 1


@pytest.mark.parametrize("memory", [MemoryType.local, MemoryType.shared])
@pytest.mark.parametrize("distance", [0, 2])
def test_a_plain_cache_is_pipelined_too(memory, distance):
    def body(fd, x):
        total = output(fd, fd.ops.sum(fd.ops.neg(x), [1]))
        cache = x.cache_after()
        cache.set_memory_type(memory)
        schedule.transform_like(total.split(1, 4).split(1, 32).split(1, 2))
        schedule.parallelize_like(bind(total, "grid_x", "serial", "serial", "block_x"))
        cache.axis(-1).parallelize(ParallelType.vectorize)
        schedule.inline_most()
        cache.circular_buffer(3, distance)

    x = numbered(3, 900)
    assert ("ahead_" in check(body, [x], -x.sum(1))) == (distance > 0)


@needs_tma
def test_a_printed_definition_has_its_rings():
    x, y = operands()
    fd = scheduled(through_a_ring(specialised(3, 1, Y, (24, 256))), [x, y])
    names = vars(nvfuser_direct).copy()
    exec(repr(fd), names)
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    assert str(again.fusion).count(", tma)") == 3
    assert kernel_of(again, [x, y]).source == kernel_of(fd, [x, y]).source


def in_turn(*additions):
    left = list(additions)
    return lambda load: left.pop(0)(load)


def not_inlined(fd, x, y):
    output(fd, fd.ops.add(x, y))
    tma_load(x).circular_buffer(2)


def inlined_in(*types):
    def body(fd, x, y):
        out = output(fd, fd.ops.add(x, y))
        load = bind(tma_load(x), *types)
        load.inline_at(1)
        load.circular_buffer(2)
        return out

    return body


def no_cache(fd, x, y):
    total = fd.ops.add(x, y)
    output(fd, fd.ops.neg(total))
    total.inline_at(1)
    total.circular_buffer(2)


def plain(add_ring, has_producer=False):
    def body(fd, x, y):
        output(fd, fd.ops.add(x, y))
        cache = in_shared((in_shared(x.cache_after()) if has_producer else x).cache_after())
        schedule.inline_most()
        add_ring(cache)

    return body


def bound_along_loaders(fd, x, y):
    out = output(fd, fd.ops.add(x, y))
    load = tma_load(x)
    schedule.transform_like(out.split(1, 32))
    bind(load, "serial", "block_y", "tma").inline_at(1)
    schedule.warp_specialize(load, 2, 1, Y)


REFUSALS = {
    "from 2 to 1024 stages, but got 1": through_a_ring(specialised(1, 0, Y)),
    "prefetch distance is from -3 to 2, but got 3": through_a_ring(specialised(3, 3, Y)),
    "prefetch distance is from -3 to 2, but got -4": through_a_ring(specialised(3, -4, Y)),
    "extend TIDx, TIDy or TIDz .* but got BIDx": through_a_ring(specialised(3, 1, ParallelType.grid_x)),
    "multiples of 8 from 24 to 256, but got 36": through_a_ring(specialised(3, 1, Y, (36, 256))),
    "the first may not be larger": through_a_ring(specialised(3, 1, Y, (232, 40))),
    "starts with 256 registers, which must lie between": through_a_ring(specialised(3, 1, Y, (40, 232))),
    "asks for 128 x 40 . 256 x 240 registers": through_a_ring(specialised(3, 1, X, (40, 240)), 256),
    "256 x 1 x 1, so the product of the other two sizes must divide 128": through_a_ring(specialised(3, 1, Y), 256),
    "64 x 1 x 1, so that must have a multiple of 128": through_a_ring(specialised(3, 1, X), 64),
    "more threads than the GPU allows": through_a_ring(specialised(3, 1, X), 1024),
    "need equal arguments": through_a_ring(in_turn(specialised(3, 1, Y), specialised(3, 2, Y))),
    r"need \d+ bytes of shared memory": through_a_ring(specialised(200, 1, Y)),
    "must first be inlined": not_inlined,
    "needs a serial loop": inlined_in("grid_x"),
    "may not be unrolled": inlined_in("unroll"),
    "only a cache can have": no_cache,
    "specialised warps only issue TMA loads": plain(specialised(2, 1, Y)),
    "its producer T.* may not be inlined in that loop": plain(lambda cache: cache.circular_buffer(2), True),
    "axis 1 is bound to TIDy, along which": bound_along_loaders,
}


@pytest.mark.parametrize("rule", REFUSALS)
def test_a_ring_that_could_not_work_is_refused(rule):
    with pytest.raises(RuntimeError) as refusal:
        scheduled(REFUSALS[rule], operands()).compile_for(operands(), target="sm_90")
    assert re.match(rf"T\d+_\w+\[.*\]: .*{rule}", str(refusal.value))


@needs_tma
def test_a_limit_on_registers_cannot_be_combined_with_sharing_them():
    fd = scheduled(through_a_ring(specialised(3, 1, X, (40, 232)), 256), operands())
    limit = nvfuser_direct.CompileParams(maxrregcount=64)
    with pytest.raises(RuntimeError, match="num_registers cannot be combined with maxrregcount"):
        nvfuser_direct.KernelExecutor().compile(fd.fusion, operands(), compile_params=limit)
