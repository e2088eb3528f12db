"""The ops that are made of others, and the ones that scan, scatter and select, against torch."""

import math

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, define, dtype_name, edge_values, run, run_on_reference, sample
from torch.nn import functional

from nvfuser import DataType
from nvfuser._ops import OPS

both_ways = pytest.mark.parametrize("evaluate", [run, run_on_reference])


def for_dtypes(*dtypes):
    return pytest.mark.parametrize("dtype", dtypes, ids=dtype_name)


def test_every_op_has_a_docstring():
    assert [name for name, function in OPS.items() if not function.__doc__] == []


@both_ways
def test_scaled_sums_promote_over_all_operands(evaluate):
    def body(ops, h, i, s):
        return ops.addcmul(h, i, i, s), ops.add_alpha(h, i, s), ops.sub_alpha(i, i, 3), ops.add_alpha(i, i, s)

    h, i = sample(3, 8, dtype=torch.float16), sample(8, dtype=torch.int32)
    assert_close(evaluate(body, [h, i, 0.5]), [h.float() + i * i * 0.5, h.float() + i * 0.5, -2 * i, i.double() * 1.5])


@both_ways
@for_dtypes(torch.float32, torch.bfloat16, torch.int64, torch.int8)
def test_clamp_and_threshold(evaluate, dtype):
    def body(ops, x, low):
        bounds = [(low, 3), (None, 3), (low, None), (3, low), (-1000, 1000), (None, math.inf), (None, None)]
        return *(ops.clamp(x, *pair) for pair in bounds), ops.threshold(x, 1, low)

    x = edge_values(dtype).to(DEVICE)
    clamped = [x.clamp(-2, 3), x.clamp(max=3), x.clamp(min=-2), x.clamp(3, -2), x.double().clamp(-1e3, 1e3).to(dtype)]
    assert_equal(evaluate(body, [x, -2]), [*clamped, x, x, functional.threshold(x, 1, -2)])


@both_ways
@for_dtypes(torch.float16, torch.bool)
def test_triu(evaluate, dtype):
    x = sample(2, 7, 5, dtype=dtype).mT
    outputs = evaluate(lambda ops, x, k: [ops.triu(x), ops.triu(x, k), ops.triu(x, diagonal=9)], [x, -2])
    assert_equal(outputs, [x.triu(), x.triu(-2), x.triu(9)])


@both_ways
def test_welford_mean_and_the_dtype_overload(evaluate):
    def body(ops, x, i):
        return *ops.welford(x, [0, -1]), ops.mean(x, 1, True), ops.mean(i), ops.sum(i, DataType.Double)

    x, i = sample(4, 5, 6) + 100, sample(9, dtype=torch.int64)
    moments = [x.mean((0, 2)), (x.double().var((0, 2), correction=0) * 24).float(), torch.full((5,), 24)]
    assert_close(evaluate(body, [x, i]), [*moments, x.mean(1, True), i.float().mean(), i.sum(dtype=torch.float64)])


@both_ways
@for_dtypes(torch.float64, torch.float32, torch.bfloat16)
def test_activations_and_norms_round_once(evaluate, dtype):
    def body(ops, x, weight, bias):
        norms = ops.layer_norm(x, [40], weight, bias), ops.layer_norm(x, [3, -1]), ops.rms_norm(x, [40], weight, 1e-3)
        return *norms, ops.softmax(x), ops.log_softmax(x, 0), ops.gelu(x), ops.gelu(x, approximate="tanh")

    inputs = [sample(5, 3, 40, dtype=dtype) * 3, sample(40, dtype=dtype), sample(40, dtype=dtype)]
    x, weight, bias = (each.double() for each in inputs)
    expected = [
        functional.layer_norm(x, [40], weight, bias),
        functional.layer_norm(x, [3, 40]),
        functional.rms_norm(x, [40], weight, 1e-3),
        x.softmax(-1),
        x.log_softmax(0),
        functional.gelu(x),
        functional.gelu(x, approximate="tanh"),
    ]
    tolerances = {"rtol": 2**-7, "atol": 4e-3} if dtype == torch.bfloat16 else {}  # hardware tanh is near 2**-11
    assert_close(evaluate(body, inputs), [each.to(dtype) for each in expected], **tolerances)


def test_a_norm_fuses_with_its_neighbours():
    x = sample(6, 64)
    outputs = run(lambda ops, x: ops.softmax(ops.gelu(ops.rms_norm(x, [64]))), [x], kernels=1)
    assert_close(outputs, functional.gelu(functional.rms_norm(x, [64])).softmax(-1))


@both_ways
@pytest.mark.parametrize(("training", "channels_last"), [(True, False), (True, True), (False, False)])
def test_batch_norm(evaluate, training, channels_last):
    x, weight, bias, mean, variance = sample(4, 3, 5, 2), sample(3), sample(3), sample(3), sample(3).abs()
    inputs = [x.movedim(1, -1) if channels_last else x, weight, bias, mean.clone(), variance.clone()]
    inputs = inputs if evaluate is run else [each.cpu() for each in inputs]
    outputs = evaluate(lambda ops, *given: ops.batch_norm(*given, 0.1, 1e-5, training, channels_last), inputs)
    used_variance, used_mean = torch.var_mean(x, (0, 2, 3), correction=0) if training else (variance, mean)
    expected = functional.batch_norm(x, mean, variance, weight, bias, training, 0.1, 1e-5)
    expected = expected.movedim(1, -1) if channels_last else expected
    assert_close(outputs, [expected, used_mean, (used_variance + 1e-5).rsqrt()])
    assert_close(inputs[3:], [mean, variance])


@both_ways
def test_batch_norm_without_parameters(evaluate):
    x = sample(8, 3, dtype=torch.float16)
    outputs = evaluate(lambda ops, x: ops.batch_norm(x, None, None, None, None, 0.1, 1e-5, False), [x])
    assert_close(outputs[0], functional.batch_norm(x.float(), None, None, training=True).half())


@both_ways
@pytest.mark.parametrize(
    ("shape", "max_norm", "norm_type"),
    [((), None, None), ((2, 3), None, None), ((4,), 2.5, None), ((2, 2), 5.0, 1.0), ((4,), 1.5, math.inf)],
)
def test_embedding(evaluate, shape, max_norm, norm_type):
    place = DEVICE if evaluate is run else "cpu"
    index, weight = torch.randint(0, 9, shape, device=place), torch.randn(9, 8, device=place)
    own = weight.clone()
    outputs = evaluate(lambda ops, i, w: ops.embedding_fwd(i, w, 0, max_norm, norm_type), [index, own])
    weight = weight.cpu()  # torch's CUDA kernel takes the infinity norm of any row to be 1
    assert_close(outputs, functional.embedding(index.cpu(), weight, 0, max_norm, norm_type or 2.0))
    assert_close(own, weight)


@both_ways
def test_cat_of_padded_pieces(evaluate):
    def body(ops, a, b):
        padded = [ops.pad(a, [0, ops.size(b, 1)]), ops.pad(b, [ops.size(a, 1), 0, 1, 0], 2.0)]
        return ops.cat(padded, 1, manual_padding=True)

    a, b = sample(3, 4), sample(2, 5)
    assert_equal(evaluate(body, [a, b]), torch.cat([a, functional.pad(b, [0, 0, 1, 0], value=2.0)], 1))


@both_ways
@for_dtypes(torch.float32, torch.bfloat16, torch.int32)
def test_scans_keep_the_dtype(evaluate, dtype):
    def body(ops, x, init):
        plain = ops.cumsum(x, 1), ops.cumprod(x, 0), ops.cummax(x, -1), ops.cummin(x, 0)
        return *plain, ops.cumsum(x, 1, init), ops.cumprod(x, 0, init), ops.cummax(x, 1, init)

    x = sample(3, 70, dtype=dtype)
    if dtype.is_floating_point:
        x[1, 40] = math.nan
    wide = x.double()
    sums, products, largest = wide.cumsum(1), wide.cumprod(0), wide.cummax(1).values
    expected = [sums, products, largest, wide.cummin(0).values, sums + 2, products * 2, largest.clamp(min=2)]
    assert_close(evaluate(body, [x, 2]), [each.to(dtype) for each in expected])


@both_ways
@for_dtypes(torch.float32, torch.bfloat16, torch.bool)
def test_scatter_and_select(evaluate, dtype):
    def body(ops, x, index, source, row):
        return ops.scatter(x, index, source, 1), ops.scatter(x, index, 1, -1), ops.select(x, row, 0)

    x, source = sample(7, 4, dtype=dtype).t(), sample(4, 5, dtype=dtype)
    index = sample(3, 7).argsort(1)[:, :3]
    assert_equal(evaluate(body, [x, index, source, -2]), [x.scatter(1, index, source), x.scatter(1, index, 1), x[-2]])


@both_ways
@pytest.mark.parametrize("shape", [(), (0, 4), (1, 1)])
def test_tensors_with_one_element_or_none(evaluate, shape):
    x = sample(*shape)
    outputs = evaluate(lambda ops, x: [ops.softmax(x), ops.mean(x, 0), ops.cumsum(x, 0, 1.0), ops.gelu(x)], [x])
    assert_close(outputs, [x.softmax(-1), x.mean(0), x.cumsum(0) + 1, functional.gelu(x)])


@for_dtypes(torch.bfloat16, torch.int8, torch.float8_e4m3fn, torch.complex128)
def test_nvrtc_accepts_scans_scatter_and_triu(dtype):
    inputs = [torch.empty(9, 300, dtype=dtype), torch.empty(9, 5, dtype=torch.int64)]
    fd = define(lambda ops, x, index: [ops.cumsum(ops.triu(x), 1, 1), ops.scatter(x, index, 1, 1)], inputs)
    assert all(kernel.cubin for kernel in fd.compile_for(inputs).kernels)


MISTAKES = {
    "triu: expected a tensor of rank 2 or more": lambda ops, x, i: ops.triu(i),
    "softmax: expected a floating dtype, but got Int": lambda ops, x, i: ops.softmax(i),
    "softmax: axis 2 is out of range": lambda ops, x, i: ops.softmax(x, 2),
    "gelu: approximate must be": lambda ops, x, i: ops.gelu(x, "fast"),
    "layer_norm: normalized_shape and axis 1 must be equal": lambda ops, x, i: ops.layer_norm(x, [5]),
    "rms_norm: expected parameters of rank 1": lambda ops, x, i: ops.rms_norm(x, [4], x),
    "mean: an axis is given twice": lambda ops, x, i: ops.mean(x, [1, -1]),
    "cat: with manual_padding": lambda ops, x, i: ops.cat([x, x], 0, True),
    "embedding_fwd: input must hold integers": lambda ops, x, i: ops.embedding_fwd(x, x),
    "batch_norm: training updates running_mean": lambda ops, x, i: ops.batch_norm(
        x, None, None, ops.neg(i), i, 0.1, 1e-5, True
    ),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistake_is_named(message):
    with pytest.raises(RuntimeError, match=message):
        define(MISTAKES[message], [sample(3, 4), sample(4, dtype=torch.int64)], static_sizes=True)
