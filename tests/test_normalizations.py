"""Normalisations and other mixes of reductions: how many kernels they take, and every kind of plan."""

import math
import re

import pytest
import torch
from norms import EPSILON, layer_norm, mean, rms_norm, softmax, softmax_backward, standardize
from support import (
    DATA_TYPES,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    execute,
    plan_of,
    run,
    sample,
    shrunken_target,
)
from torch.nn import functional

from nvfuser import DataType


def log_softmax(ops, x):
    shifted = ops.sub(x, ops.max(x, [-1], True))
    return ops.sub(shifted, ops.log(ops.sum(ops.exp(shifted), [-1], True)))


def min_max_scale(ops, x):
    lowest = ops.min(x, [-1], True)
    return ops.div(ops.sub(x, lowest), ops.sub(ops.max(x, [-1], True), lowest))


def mean_deviation_norm(ops, x):
    centred = ops.sub(x, mean(ops, x, [-1]))
    return ops.div(centred, mean(ops, ops.abs(centred), [-1]))


def torch_mean_deviation_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / centred.abs().mean(-1, keepdim=True)


def group_norm(ops, x, weight):
    grouped = ops.reshape(x, [x.size(0), 2, -1])
    return ops.mul(ops.reshape(standardize(ops, grouped, [2]), x.shape()), weight)


ROWS, ROW, IMAGES = (2, 5, 72), (72,), (3, 8, 5, 4)

# Our definition, torch's, and the sizes of the inputs.
NORMS = {
    "softmax": (softmax, lambda x: x.softmax(-1), [ROWS]),
    "softmax_middle_axis": (lambda ops, x: softmax(ops, x, 1), lambda x: x.softmax(1), [ROWS]),
    "log_softmax": (log_softmax, lambda x: x.log_softmax(-1), [ROWS]),
    "softmax_backward": (softmax_backward, lambda g, y: y * (g - (g * y).sum(-1, keepdim=True)), [ROWS, ROWS]),
    "layer_norm": (layer_norm, lambda x, w, b: functional.layer_norm(x, ROW, w, b), [ROWS, ROW, ROW]),
    "rms_norm": (rms_norm, lambda x, w: functional.rms_norm(x, ROW, w, EPSILON), [ROWS, ROW]),
    "batch_norm": (
        lambda ops, x: standardize(ops, x, [0, 2, 3]),
        lambda x: functional.batch_norm(x, None, None, training=True),
        [IMAGES],
    ),
    "instance_norm": (lambda ops, x: standardize(ops, x, [2, 3]), functional.instance_norm, [IMAGES]),
    "group_norm": (group_norm, lambda x, w: functional.group_norm(x, 2, w.flatten()), [IMAGES, (8, 1, 1)]),
    "min_max_scale": (
        min_max_scale,
        lambda x: (x - x.amin(-1, True)) / (x.amax(-1, True) - x.amin(-1, True)),
        [ROWS],
    ),
    "mean_deviation_norm": (mean_deviation_norm, torch_mean_deviation_norm, [ROWS]),
    "softmax_of_layer_norm": (
        lambda ops, x: softmax(ops, standardize(ops, x, [-1])),
        lambda x: functional.layer_norm(x, ROW).softmax(-1),
        [ROWS],
    ),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
@pytest.mark.parametrize("name", NORMS)
def test_norm_is_one_kernel(name, dtype):
    norm, torch_norm, shapes = NORMS[name]
    inputs = [sample(*shape, dtype=dtype) for shape in shapes]

    def body(ops, *operands):
        return ops.cast(norm(ops, *(ops.cast(each, DataType.Float) for each in operands)), DATA_TYPES[dtype])

    assert_close(run(body, inputs, kernels=1), torch_norm(*(each.double() for each in inputs)).to(dtype))


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm", "group_norm"])
def test_channels_last_norm_is_one_kernel(name):
    norm, torch_norm, shapes = NORMS[name]
    inputs = [sample(*shape) for shape in shapes]
    inputs[0] = inputs[0].contiguous(memory_format=torch.channels_last)
    assert_close(run(norm, inputs, kernels=1), torch_norm(*inputs))


def test_residual_add_and_statistics_come_from_the_same_kernel():
    def body(ops, x, residual, weight):
        total = ops.add(x, residual)
        return [total, rms_norm(ops, total, weight), ops.max(total, [-1])]

    x, residual, weight = sample(*ROWS), sample(*ROWS), sample(*ROW)
    total = x + residual
    expected = [total, functional.rms_norm(total, ROW, weight, EPSILON), total.amax(-1)]
    assert_close(run(body, [x, residual, weight], kernels=1), expected)


def test_softmax_of_masked_and_huge_rows():
    x = sample(4, 37) * 1e4
    x[0, :30] = x[1] = -math.inf
    x[2, 5] = math.nan
    assert_close(run(softmax, [x], kernels=1), x.softmax(-1))


def test_a_value_computed_in_two_passes_has_the_same_bits():
    def body(ops, x):
        return ops.max(ops.sub(ops.mul(x, 1.7), ops.max(ops.mul(x, 1.7), [1], True)), [1])

    x = sample(3, 5000) * 1e6
    assert_equal(run(body, [x], target=STREAMING), torch.zeros(3))


def test_reductions_that_need_each_other_along_different_axes_take_several_kernels():
    x = sample(40, 50)
    fd = define(lambda ops, x: softmax(ops, softmax(ops, x, 1), 0), [x])
    assert_close(execute(fd, [x], kernels=2), x.softmax(1).softmax(0))


def test_segment_set_ends_a_kernel():
    x = sample(40)
    assert_equal(run(lambda ops, x: ops.abs(ops.segment_set(ops.add(x, 1))), [x], kernels=2), (x + 1).abs())


def test_a_sum_added_along_the_other_axis():
    x = sample(9, 9, dtype=torch.int64)
    assert_equal(run(lambda ops, x: ops.add(x, ops.sum(x, [1])), [x]), x + x.sum(1))


def test_layer_norm_backward():
    def body(ops, grad, x, weight):
        normed, scaled = standardize(ops, x, [1]), ops.mul(grad, weight)
        along = ops.mul(normed, mean(ops, ops.mul(scaled, normed), [1]))
        scale = ops.rsqrt(ops.add(ops.var(x, [1], 0, True), EPSILON))
        grad_x = ops.mul(ops.sub(ops.sub(scaled, mean(ops, scaled, [1])), along), scale)
        return [grad_x, ops.sum(ops.mul(grad, normed), [0]), ops.sum(grad, [0])]

    grad, x, weight = sample(20, 72), sample(20, 72), sample(72)
    leaves = [each.double().requires_grad_() for each in (x, weight, torch.zeros_like(weight))]
    expected = torch.autograd.grad(functional.layer_norm(leaves[0], ROW, *leaves[1:]), leaves, grad.double())
    assert_close(run(body, [grad, x, weight]), [each.float() for each in expected])


def small_gpu(sm_count, cluster_size):
    return shrunken_target(sm_count=sm_count, cluster_size=cluster_size, threads_per_block=64, threads_per_sm=64)


STREAMING = small_gpu(sm_count=1, cluster_size=1)

# The target, the sizes, the reduced axis, and how the plan describes itself.
PLANS = {
    "rows_within_a_warp": (small_gpu(1, 1), (37, 24), 1, "stay in registers(;|$)"),
    "rows_persistent": (small_gpu(1, 1), (3, 1000), 1, "stay in registers(;|$)"),
    "rows_persistent_in_a_cluster": (small_gpu(8, 8), (3, 5000), 1, "stay in registers, .* of a cluster"),
    "rows_streamed": (STREAMING, (3, 5000), 1, "streamed(;|$)"),
    "rows_streamed_by_a_cluster": (small_gpu(6, 2), (3, 10500), 1, "streamed, .* of a cluster"),
    "rows_streamed_by_a_grid": (small_gpu(9, 1), (3, 5000), 1, "streamed, .* of the grid"),
    "columns_persistent": (small_gpu(1, 1), (30, 40), 0, "stay in registers(;|$)"),
    "columns_streamed": (STREAMING, (1000, 40), 0, "streamed(;|$)"),
    "columns_streamed_by_a_cluster": (small_gpu(6, 2), (1000, 40), 0, "streamed, .* of a cluster"),
    "columns_streamed_by_a_grid": (small_gpu(9, 1), (1000, 40), 0, "streamed, .* of the grid"),
}


@pytest.mark.parametrize("is_ragged", [False, True], ids=["vectors", "ragged"])
@pytest.mark.parametrize("name", PLANS)
def test_every_kind_of_plan(name, is_ragged):
    target, (rows, columns), axis, description = PLANS[name]
    if name.endswith("cluster") and torch.cuda.is_available() and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no clusters")

    def body(ops, x):
        positives = ops.sum(ops.gt(x, 0), [axis])
        return [softmax(ops, x, axis), standardize(ops, x, [axis]), positives, ops.min(x, [axis])]

    x = sample(rows, columns - is_ragged)
    fd = define(body, [x], target=target)
    for _ in range(2):  # the second launch finds whatever the first left in its scratch memory
        x = torch.randn_like(x)
        probabilities, standardized, *exact = execute(fd, [x], kernels=1)
        variance, centre = torch.var_mean(x.double(), axis, correction=0, keepdim=True)
        assert_close(probabilities, x.double().softmax(axis).float(), rtol=2e-6, atol=0)
        assert_close(standardized, ((x - centre) * (variance + EPSILON).rsqrt()).float())
        assert_equal(exact, [(x > 0).sum(axis), x.amin(axis)])
    assert re.search(description, plan_of(fd), re.MULTILINE), plan_of(fd)
