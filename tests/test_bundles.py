"""Independent kernels that are alike share a launch."""

import re

import pytest
import torch
from norms import softmax
from support import DEVICE, assert_close, assert_equal, counting, define, execute, plan_of, sample, shrunken_target

from nvfuser import FusionDefinition

SHAPES = [(64,), (16, 24), (3, 4, 8), (1000,), (8,), (40, 40)]


def whole(*shape):
    return sample(*shape, dtype=torch.int64).float()


def doubled(ops, *tensors):
    return [ops.mul(x, 2.0) for x in tensors]


def launches_of(fd, inputs):
    with counting() as counts:
        outputs = fd.execute(inputs)
    return outputs, counts["kernel_launches"]


def meta(*shape):
    return torch.empty(shape, device="meta")


def test_pointwise_work_on_many_tensors_is_one_launch():
    inputs = [sample(*shape) for shape in SHAPES]
    fd = define(doubled, inputs)
    assert_equal(execute(fd, inputs, kernels=1), [x * 2 for x in inputs])
    assert "6 independent tasks share the launch" in plan_of(fd)
    assert fd.last_cuda_code().count("void run(const Index task_block)") == 1


def test_tasks_with_other_texts_share_it_too():
    inputs = [sample(64), sample(1001), sample(65)[1:], sample(128), sample(3)]
    fd = define(doubled, inputs)
    assert_equal(execute(fd, inputs, kernels=1), [x * 2 for x in inputs])
    assert fd.last_cuda_code().count("void run(const Index task_block)") > 1


def test_more_tasks_than_a_table_holds_take_several_launches_of_one_kernel():
    inputs = [whole(4 * (i % 7 + 1)) for i in range(400)]
    fd = define(doubled, inputs)
    outputs, launches = launches_of(fd, inputs)
    assert_equal(outputs, [x * 2 for x in inputs])
    assert 1 < launches <= 4
    assert len({kernel.source for kernel in fd._executor.last_program().kernels}) == 1


def test_other_sizes_and_counts_reuse_the_kernel():
    def source(shapes):
        inputs = [meta(*shape) for shape in shapes]
        (kernel,) = define(doubled, inputs).compile_for(inputs).kernels
        return kernel.source

    assert source(SHAPES) == source([(12,), (7, 8), (4000,)])


@pytest.mark.parametrize(("lengths", "launches"), [([8, 100, 1000, 52], 1), ([8, 70_000, 9001, 100, 33_000], 2)])
def test_reductions_to_one_number_share_their_launches(lengths, launches):
    inputs = [whole(length) for length in lengths]
    fd = define(lambda ops, *xs: [ops.sum(ops.mul(x, x)) for x in xs], inputs)
    outputs, made = launches_of(fd, inputs)
    assert_equal(outputs, [x.square().sum() for x in inputs])
    assert made == launches


@pytest.mark.parametrize("axis", [0, 1])
def test_norms_with_blocks_of_one_size_share_a_launch(axis):
    inputs = [sample(48, 64), sample(48, 64), sample(48, 64)]
    fd = define(lambda ops, *xs: [softmax(ops, x, axis) for x in xs], inputs)
    assert_close(execute(fd, inputs, kernels=1), [x.softmax(axis) for x in inputs])


@pytest.mark.parametrize("cluster_size", [1, 8])
def test_rows_that_several_blocks_share_are_tasks_too(cluster_size):
    if DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs sm_90")
    inputs = [sample(3, 5000), sample(3, 5000)]
    target = shrunken_target(sm_count=9, cluster_size=cluster_size, threads_per_block=64, threads_per_sm=64)
    fd = define(lambda ops, *xs: [softmax(ops, x) for x in xs], inputs, target=target)
    assert_close(execute(fd, inputs), [x.softmax(-1) for x in inputs])
    assert re.search(f"2 independent tasks.*blocks of {'a cluster' if cluster_size > 1 else 'the grid'}", plan_of(fd))


def test_each_task_gets_its_own_scalars_at_each_call():
    inputs = [whole(8), whole(12), whole(20)]
    fd = define(lambda ops, *xs: [ops.mul(x, k) for x, k in zip(xs[:3], xs[3:], strict=True)], [*inputs, 1.0, 1.0, 1.0])
    for factors in ([2.0, 3.0, 4.0], [-1.0, 0.5, 7.0]):
        assert_equal(execute(fd, [*inputs, *factors], kernels=1), [x * k for x, k in zip(inputs, factors, strict=True)])


def test_what_waits_for_a_task_is_in_a_later_launch():
    def chains(ops, *tensors):
        return [ops.neg(ops.segment_set(ops.neg(ops.segment_set(ops.neg(x))))) for x in tensors]

    inputs = [sample(*shape) for shape in SHAPES]
    assert_equal(execute(define(chains, inputs), inputs, kernels=3), [-x for x in inputs])


def test_an_update_does_not_share_a_launch_with_a_read_of_what_it_writes():
    memory, other = whole(4096), whole(2048)
    inputs = [memory[:2048], memory[1024:4096], other]
    expected = [inputs[1] * 2, torch.cat([memory[:2048] * 2, memory[2048:]]), other * 2]
    with FusionDefinition() as fd:
        written, overlapping, apart = map(fd.from_pytorch, inputs)
        fd.add_output(fd.ops.mul(overlapping, 2.0))
        fd.add_output(fd.ops.mul(apart, 2.0), apart)
        fd.add_output(fd.ops.mul(written, 2.0), written)
    assert_equal([*execute(fd, inputs, kernels=2), memory, other], expected)


def test_large_intermediates_are_not_made_all_at_once():
    def staged(ops, *tensors):
        return [ops.sum(ops.segment_set(ops.exp(x)), [0]) for x in tensors]

    inputs = [meta(1024, 1024), meta(1024, 512), meta(1024, 256)]
    names = [kernel.name.split("_")[1] for kernel in define(staged, inputs).compile_for(inputs).kernels]
    assert names == ["pointwise", "reduction"] * 3


@pytest.mark.parametrize("target", ["sm_75", "sm_90", "sm_120"])
def test_a_table_stays_in_the_kernels_arguments(target):
    inputs = [meta(1 << 20), meta(768, 768), meta(768)]
    (kernel,) = define(doubled, inputs).compile_for(inputs, target).kernels
    assert kernel.spill_bytes == 0
    assert kernel.registers <= 64
