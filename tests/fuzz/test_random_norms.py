"""Norms over any axes of tensors in any order, large enough for the plans that small random graphs do not reach."""

import math
import random

import pytest
import torch
from support import assert_close, define, execute, sample, shrunken_target

from nvfuser import DataType

SIZES = [3, 5, 7, 8, 10, 13, 16, 33, 49, 64, 80, 128, 200, 512]


def random_case(seed):
    choose = random.Random(seed)
    shape = []
    while not 8_000 < math.prod(shape) < 120_000:
        shape = choose.choices(SIZES, k=choose.randint(2, 4))
    rank = len(shape)
    order = choose.sample(range(rank), rank)
    dtype = choose.choice([torch.bfloat16, torch.float32])
    x = (sample(*(shape[axis] for axis in order)) + 2).to(dtype).permute([order.index(axis) for axis in range(rank)])
    axes = sorted(choose.sample(range(rank), choose.randint(1, rank - 1)))
    smalls = [
        sample(*(1 if axis in axes or choose.random() < 0.2 else n for axis, n in enumerate(shape))) for _ in "ab"
    ]
    target = shrunken_target(
        sm_count=choose.choice([1, 2]),
        threads_per_block=choose.choice([64, 256, 1024]),
        cluster_size=choose.choice([1, 8]),
    )
    return [x, *smalls], axes, target, choose.choice(["norm", "softmax", "sums"])


def in_torch(kind, axes, x, gain, bias):
    if kind == "norm":
        variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
        return [(x - mean) * (variance + 1).rsqrt() * gain + bias, variance]
    if kind == "softmax":
        return [(x - x.logsumexp(axes, True)).exp() * gain + bias]
    return [x * gain + bias, (x * x).sum(axes), x.amax(axes)]


def in_fusion(kind, axes, ops, x, gain, bias):
    x = ops.cast(x, DataType.Float)
    if kind == "norm":
        variance, mean = ops.var_mean(x, axes, 0, True)
        return [(x - mean) * ops.rsqrt(variance + 1) * gain + bias, variance]
    if kind == "softmax":
        weights = ops.exp(x - ops.max(x, axes, True))
        return [weights / ops.sum(weights, axes, True) * gain + bias]
    return [x * gain + bias, ops.sum(x * x, axes), ops.max(x, axes)]


def check(seed):
    inputs, axes, target, kind = random_case(seed)
    fd = define(lambda *given: in_fusion(kind, axes, *given), inputs, target=target)
    expected = in_torch(kind, axes, *(each.double() for each in inputs))
    assert_close(execute(fd, inputs), [each.float() for each in expected], rtol=2e-5, atol=1e-5)
    return fd


@pytest.mark.parametrize("seed", range(24))
def test_random_norms(seed):
    check(seed)
