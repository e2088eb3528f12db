"""Padding and masks make rows whose elements are all equal. Their mean is that element, and their variance is 0."""

import math
import re

import pytest
import torch
from support import (
    DEVICE,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    execute,
    on_both_evaluators,
    plan_of,
    run,
    sample,
    shrunken_target,
)

import nvfuser_direct as direct


def constants(dtype):
    limits = torch.finfo(dtype)
    values = [1000.1, 1.7e9, -1e30, 0.1, limits.min, limits.max, 3 * limits.tiny, 0.0]
    return torch.tensor(values, dtype=torch.float64).clamp(limits.min, limits.max).to(dtype).to(DEVICE)


def small(sm_count=4, cluster_size=1, threads=64):
    return shrunken_target(sm_count=sm_count, cluster_size=cluster_size, threads_per_block=threads)


# The shape, the axis along which the values differ, the target, and words of the plan.
PLANS = {
    "one_thread": ((8, 3), 0, None, "stay in registers"),
    "part_of_a_warp": ((8, 7), 0, None, "stay in registers"),
    "a_block": ((8, 1000), 0, None, "stay in registers"),
    "peeled": ((8, 4099), 0, None, "peeled"),
    "cluster": ((8, 20001), 0, small(16, 8), "of a cluster"),
    "streamed": ((8, 9001), 0, small(1), "streamed"),
    "grid": ((8, 9000), 0, small(16), "of the grid"),
    "columns": ((77, 8), 1, None, "stay in registers"),
    "columns_by_the_grid": ((9001, 8), 1, small(16), "of the grid"),
    "two_steps": ((384, 8, 7), 1, small(1), "[23] kernels"),
}


@pytest.mark.parametrize("name", PLANS)
def test_every_kind_of_plan_gives_the_element_and_no_variance(name):
    shape, kept, target, words = PLANS[name]
    values = constants(torch.float32)
    x = values.view([-1 if axis == kept else 1 for axis in range(len(shape))]).expand(shape).contiguous()
    axes = [axis for axis in range(x.ndim) if axis != kept]

    def body(ops, x):
        variance, mean = ops.var_mean(x, axes, 0, True)
        return variance, mean, ops.mul(ops.sub(x, mean), ops.rsqrt(ops.add(variance, 1e-5)))

    fd = define(body, [x], target=target)
    variance, mean, normalized = execute(fd, [x])
    assert re.search(words, plan_of(fd)), plan_of(fd)
    assert_equal([variance.flatten(), mean.flatten(), normalized], [torch.zeros(8), values, torch.zeros_like(x)])
    alone = run(lambda ops, x: ops.var_mean(x, axes)[1], [x], target=target)
    assert_equal(alone, values)


@on_both_evaluators
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.float16], ids=dtype_name)
def test_every_op_that_takes_a_variance(evaluate, dtype):
    values = constants(dtype)
    x = values[:, None].repeat(1, 1000)

    def body(ops, x):
        normalized = ops.batch_norm(ops.permute(x, [1, 0]), None, None, None, None, 0.1, 1e-5, True)[0]
        return *ops.welford(x, [1])[:2], ops.var(x, [1]), ops.layer_norm(x, [1000]), normalized

    zeros = torch.zeros_like(x)
    assert_equal(evaluate(body, [x]), [values, zeros[:, 0], zeros[:, 0], zeros, zeros.T])


def test_complex_rows():
    values = torch.complex(constants(torch.float32), constants(torch.float32).flip(0))
    variance, mean = run(lambda ops, z: ops.var_mean(z, [1]), [values[:, None].repeat(1, 77)])
    assert_equal([variance, mean], [torch.zeros(8), values])


def test_a_schedule_made_by_hand():
    values = constants(torch.float32)
    with direct.FusionDefinition() as fd:
        for result in fd.ops.var_mean(fd.define_tensor([-1, -1]), [1], 0):
            fd.add_output(result)
    assert_equal(fd.manual_execute([values[:, None].repeat(1, 77)]), [torch.zeros(8), values])


@pytest.mark.parametrize("name", ["a_block", "peeled", "cluster", "streamed", "columns_by_the_grid"])
def test_rows_that_are_almost_constant_or_start_with_an_outlier_stay_accurate(name):
    shape, kept, target, _ = PLANS[name]
    rows = sample(8, shape[1 - kept])
    rows[0], rows[1], rows[2] = 1000.1, 1000.1, 1e-20 * rows[2]
    rows[0, 0], rows[1, -1], rows[3, 0], rows[4, 1] = 1001, 1001, 1e6, -1e6
    rows[5, ::2] = torch.finfo(torch.float32).min  # half masked: the variance overflows, but not the mean
    rows[6, 0], rows[7, -1] = math.inf, -math.inf
    x = rows.T.contiguous() if kept else rows
    variance, mean = run(lambda ops, x: ops.var_mean(x, [1 - kept], 0), [x], target=target)
    wide = rows.double()
    assert_close(variance, (wide - wide.mean(1, True)).square().mean(1).float(), rtol=1e-3, atol=1e-38)
    assert_close(mean, wide.mean(1).float(), rtol=4e-6, atol=1e-26)
