"""Reductions over any axes, strides, sizes and dtypes."""

import math

import pytest
import torch
from support import (
    DATA_TYPES,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    execute,
    on_both_evaluators,
    run,
    sample,
    shrunken_target,
)

from nvfuser import DataType

pytestmark = pytest.mark.filterwarnings("ignore:.*degrees of freedom")


def every_reduction(axes, keepdim=False, with_moments=True):
    def body(ops, x):
        plain = [reduce(x, axes, keepdim) for reduce in (ops.sum, ops.prod, ops.max, ops.min)]
        return [*plain, ops.var(x, axes, 0, keepdim), *ops.var_mean(x, axes, 1, keepdim)] if with_moments else plain

    return body


def every_torch_reduction(x, axes, keepdim=False):
    wide = x.double() if x.is_floating_point() else x
    product = wide
    for axis in axes:
        product = product.prod(axis, keepdim=True)
    results = [wide.sum(axes, keepdim), product if keepdim else product.squeeze(axes)]
    results += [wide.amax(axes, keepdim), wide.amin(axes, keepdim)]
    if not x.is_floating_point():
        return results
    results += [wide.var(axes, correction=0, keepdim=keepdim), *torch.var_mean(wide, axes, keepdim=keepdim)]
    return [result.to(x.dtype) for result in results]


def near_one(*shape):
    """Values whose long products neither vanish nor overflow."""
    return 1 + sample(*shape) / 32


@on_both_evaluators
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("dtype", DATA_TYPES, ids=dtype_name)
def test_every_dtype(dtype, axis, evaluate):
    x = sample(12, 24, dtype=dtype)
    x[0], x[:, 0], x[1, 1:], x[1:, 1] = 1, 1, 0, 0  # so that Bool's min and prod are not all False
    outputs = evaluate(every_reduction([axis], with_moments=dtype.is_floating_point), [x])
    assert_close(outputs, every_torch_reduction(x, [axis]))


@pytest.mark.parametrize("axes", [[0], [1], [-1], [0, 1], [2, 0], [1, 2], [0, 1, 2]], ids=str)
def test_every_set_of_axes(axes):
    x = near_one(5, 7, 6)
    keepdim = len(axes) == 2
    assert_close(run(every_reduction(axes, keepdim), [x], kernels=1), every_torch_reduction(x, axes, keepdim))


LAYOUTS = {
    "permuted": lambda: near_one(8, 5, 6).permute(2, 0, 1),
    "sliced": lambda: near_one(6, 9, 12)[::2, 1:, 1::3],
    "misaligned": lambda: near_one(97)[1:].view(3, 4, 8),
    "expanded": lambda: near_one(3, 1, 1).expand(3, 4, 5),
    "overlapping": lambda: near_one(3, 12).unfold(1, 4, 2),
}


@pytest.mark.parametrize("axes", [[2], [0, 1]], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, axes):
    x = LAYOUTS[layout]()
    assert_close(run(every_reduction(axes), [x]), every_torch_reduction(x, axes))


@pytest.mark.parametrize("axis", [0, 1])
def test_one_definition_serves_any_sizes(axis):
    fd = define(lambda ops, x: [ops.sum(x, [axis]), ops.max(x, [axis])], [sample(2, 2, dtype=torch.int32)])
    for shape in [(1, 1), (1, 33), (33, 1), (2, 3), (31, 32), (130, 129), (3, 4100), (1025, 4)]:
        x = sample(*shape, dtype=torch.int32) - 20
        assert_equal(execute(fd, [x]), [x.sum(axis), x.amax(axis)])


@on_both_evaluators
def test_an_empty_axis_gives_the_identity(device, evaluate):
    def body(ops, real, whole, flags):
        return [reduce(x, [1]) for x in (real, whole, flags) for reduce in (ops.sum, ops.prod, ops.max, ops.min)]

    outputs = evaluate(body, [sample(2, 0, dtype=dtype) for dtype in (torch.float32, torch.int32, torch.bool)])
    identities = [0, 1, -math.inf, math.inf, 0, 1, -(2**31), 2**31 - 1, 0, 1, False, True]
    assert [output.tolist() for output in outputs] == [[identity] * 2 for identity in identities]


def test_an_empty_result_launches_nothing():
    x = sample(0, 5)
    assert_equal(run(every_reduction([1]), [x], kernels=0), every_torch_reduction(x, [1]))


@on_both_evaluators
@pytest.mark.parametrize(("shape", "axes"), [((), [0]), ((4, 1), [1]), ((1, 1), [0, 1])], ids=str)
def test_reducing_one_element(shape, axes, evaluate):
    x = sample(*shape)
    assert_close(evaluate(every_reduction(axes), [x]), every_torch_reduction(x, axes))


@on_both_evaluators
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_nan_and_infinities_propagate(dtype, evaluate):
    x = near_one(6, 70).to(dtype)
    x[0, 0] = x[1, 69] = math.nan
    x[2, 33] = x[3, 5] = math.inf
    x[3, 50] = x[4] = -math.inf
    outputs = evaluate(every_reduction([1], with_moments=False), [x])
    assert_close(outputs, every_torch_reduction(x, [1])[:4])


@on_both_evaluators
def test_the_ways_to_name_axes_and_dtype(evaluate):
    x = sample(4, 6) * 10
    outputs = evaluate(
        lambda ops, x: [
            ops.max(x),
            ops.max(x, 1),
            ops.max(x, dim=-1, keepdim=True),
            ops.sum(x, dims=[1], dtype=DataType.Int32),
            ops.sum(x, [1], dtype=DataType.Double),
        ],
        [x],
    )
    assert_close(outputs, [x.amax(), x.amax(1), x.amax(1, True), x.int().sum(1).int(), x.double().sum(1)])


@on_both_evaluators
def test_variance_divides_by_no_less_than_zero(evaluate):
    x, empty = sample(3, 4), sample(3, 0)
    corrections = [2, 4, 9]
    outputs = evaluate(lambda ops, x, y: [*(ops.var(x, [1], c) for c in corrections), ops.var(y, [1])], [x, empty])
    assert_close(outputs, [*(x.var(1, correction=c) for c in corrections), empty.var(1)])


def test_int32_sums_do_not_wrap(device):
    x = torch.full((100,), 2**31 - 1, dtype=torch.int32, device=device)
    assert_equal(run(lambda ops, x: ops.sum(x), [x]), x.sum())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_16_bit_sums_accumulate_in_float(device, dtype):
    x = torch.full((40_000, 2), 0.1, dtype=dtype, device=device)
    assert_equal(run(lambda ops, x: ops.sum(x, [0]), [x]), x.double().sum(0).to(dtype))


@pytest.mark.parametrize(("shape", "axis"), [((2**19,), 0), ((2**16, 4), 0), ((3, 2**17), 1)], ids=str)
def test_long_sums_are_accurate(device, shape, axis):
    x = torch.full(shape, 0.1, device=device)  # equal terms round the same way each time, so errors add up
    outputs = run(lambda ops, x: ops.sum(x, [axis]), [x], target=shrunken_target(sm_count=8))
    assert_close(outputs, x.double().sum(axis).float(), rtol=1e-6, atol=0)


@pytest.mark.parametrize("axis", [0, 1])
def test_variance_survives_a_large_mean(axis):
    x = sample(300, 500) + 10_000
    expected = [each.float() for each in torch.var_mean(x.double(), axis)]
    # The mean itself is good to about 1e-3 in float32, and its error enters the variance squared.
    assert_close(run(lambda ops, x: ops.var_mean(x, [axis]), [x]), expected, rtol=2e-5, atol=0)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]], ids=str)
def test_repeated_runs_give_the_same_bits(axes):
    x = sample(300, 300)
    fd = define(lambda ops, x: ops.sum(x, axes), [x], target=shrunken_target(sm_count=8))
    first = execute(fd, [x])
    for _ in range(3):
        assert_equal(execute(fd, [x]), first)


@pytest.mark.parametrize("length", [1, 5])
def test_a_sum_of_negative_zeros_is_positive(length):
    x = sample(3, length).fill_(-0.0)
    for result in run(lambda ops, x: [ops.sum(x, [1]), ops.mean(x, [1]), ops.cumsum(x, 1)], [x]):
        assert not result.signbit().any()
