"""Faults found by the fuzzer or in use, each cut down to a few ops."""

import functools
import math
import sys

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    execute,
    on_both_evaluators,
    run,
    run_on_reference,
    sample,
)

import nvfuser_direct
from nvfuser import DataType, FusionDefinition


@pytest.mark.parametrize("y_shape", [(4, 4), (3, 4, 4)])
def test_an_update_through_a_temporary_beside_one_that_reads_its_target(y_shape):
    a, b = sample(4, 4), sample(*y_shape)
    expected = [-a.t(), a + b]
    with FusionDefinition() as fd:
        x, y = fd.from_pytorch(a), fd.from_pytorch(b)
        fd.add_output(fd.ops.neg(fd.ops.permute(x, [1, 0])), alias_input=x)
        fd.add_output(fd.ops.add(x, y), alias_input=y)
    execute(fd, [a, b])
    assert_equal([a, b], expected)


def test_partial_sums_of_different_splits_are_different_fusions():
    x = sample(3, 8, dtype=torch.int64)
    for factor in (2, 4):
        with nvfuser_direct.FusionDefinition() as fd:
            total = fd.ops.sum(fd.from_pytorch(x), [1])
            fd.add_output(total.split(1, factor).rfactor([1]))
        with pytest.warns(UserWarning, match="execute plans automatically"):
            assert_equal(execute(fd, [x]), x.view(3, -1, factor).sum(1))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (lambda ops, n: ops.pow(2, n), 64),
        (lambda ops, n: ops.pow(-1, -n) + ops.pow(n, -1), 1),
        (lambda ops, n: ops.gcd(n, 4), 2),
        (lambda ops, n: ops.relu(-n) + ops.sign(n), 1),
        (lambda ops, n: ~(-n), 5),
        (lambda ops, n: ops.where(~(n > 3), 1, 2), 2),
        (lambda ops, n: ops.cast(ops.clamp(n * 0.75, 0.0, 3.0), DataType.Int), 3),
        (lambda ops, n: ops.cast(ops.fmod(n, 4.0) + ops.remainder(n, 5.0), DataType.Int), 3),
        (lambda ops, n: ops.pow(2, ops.cast(ops.ceil(ops.log2(n)), DataType.Int)), 8),
        (lambda ops, n: ops.cast(ops.pow(n * n, 0.5) + ops.exp(n - n), DataType.Int), 7),
    ],
)
@on_both_evaluators
def test_sizes_from_arithmetic(evaluate, length, expected):
    assert_equal(evaluate(lambda ops, n: ops.iota(length(ops, n)), [6]), torch.arange(expected))


@on_both_evaluators
def test_indexing_a_tensor_of_rank_0(evaluate):
    def body(ops, x, first):
        x, index = ops.sum(x), ops.squeeze(first, [0])
        picked = [ops.gather(x, index, 0), ops.take_along_axis(x, index, -1), ops.index_select(x, first, 0)]
        return [*picked, ops.scatter(x, index, 2, 0), ops.scatter(x, index, ops.neg(x), 0)]

    outputs = evaluate(body, [torch.tensor([3, 4], device=DEVICE), torch.tensor([0], device=DEVICE)])
    assert_equal(outputs, [*torch.tensor([7, 7, 7, 2, -7])])


@on_both_evaluators
def test_the_largest_step_keeps_the_first_element(evaluate):
    x = sample(9)
    assert_equal(evaluate(lambda ops, x: -ops.slice(x, [2], [sys.maxsize], [sys.maxsize]), [x]), -x[2:3])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ops, x: ops.cat([ops.expand(ops.sum(x), [2**55])] * 600), "cat: .* too large"),
        (lambda ops, x: ops.iota(2**62), "iota: .* too large"),
        (lambda ops, x: ops.matmul(x, x), r"matmul, on tensors of sizes \[\[4, 6\], \[4, 6\]\]"),
        (lambda ops, x: ops.broadcast_in_dim(x, [4, 6], [1, 0]), "broadcast_dims must increase"),
    ],
)
def test_refusals_name_their_op(body, message):
    inputs = [sample(4, 6)]
    with pytest.raises(RuntimeError, match=message):
        define(body, inputs).execute(inputs)


def test_idle_threads_do_not_check_an_index_that_is_being_overwritten():
    with FusionDefinition() as fd:
        table, index = fd.define_tensor([-1], dtype=DataType.Int), fd.define_tensor([1], dtype=DataType.Int)
        fd.add_output(fd.ops.gather(table, index, 0), alias_input=index)
    for _ in range(4):
        index = torch.tensor([1], device=DEVICE)
        execute(fd, [torch.tensor([50, 60], device=DEVICE), index], kernels=1)
        assert index.item() == 60


@pytest.mark.skipif(DEVICE == "cuda", reason="torch makes no such tensor on a GPU")
@pytest.mark.parametrize("offset", [1, 2, 13])
def test_a_tensor_may_start_inside_an_element(offset):
    x = torch.frombuffer(bytearray(offset + 256), dtype=torch.float32, offset=offset).copy_(torch.arange(64))
    for view in x, x[3::2].expand(3, -1):
        assert_equal(execute(define(lambda ops, x: ops.neg(x), [view]), [view]), -view.clone())


def test_a_rounding_is_kept_after_a_sum_of_one_element():
    def body(ops, x, narrow):
        doubled = ops.mul(ops.sum(x, [0]), 2.0)
        total = ops.add(doubled, ops.cast(narrow, DataType.Float))
        return [total, ops.cast(ops.cast(doubled, DataType.BFloat16), DataType.Float)]

    x, narrow = sample(1, 8), sample(8, dtype=torch.bfloat16)
    expected = [x[0] * 2 + narrow, (x[0] * 2).bfloat16().float()]
    assert_equal(execute(define(body, [x, narrow]), [x, narrow]), expected)


HUGE = 7e12  # a product's rounding error then overflows exp

EQUAL_PRODUCTS = {
    "permuted": lambda ops, x, y: x * HUGE - ops.permute(ops.permute(x, [1, 0]) * HUGE, [1, 0]),
    "peak": lambda ops, x, y: ops.max(x * HUGE - ops.max(x, [1], True) * HUGE, [1]),
    "reshaped": lambda ops, x, y: ops.max(x * HUGE - ops.max(ops.reshape(x, [-1]) * HUGE, [0])),
    "copied": lambda ops, x, y: x * HUGE - ops.segment_set(ops.segment_set(x) * HUGE),
    "negated": lambda ops, x, y: ops.max(x * HUGE + ops.min(x * -HUGE, [1], True), [1]),
    "selected": lambda ops, x, y: x * HUGE - ops.where(x > 9, 0.0, y * HUGE),
    "one_tensor_twice": lambda ops, x, y: x * x - y * y,
    "in_sums": lambda ops, x, y: (x * 1.7 + y) - (ops.segment_set(ops.segment_set(x) * 1.7) + y),
}


@pytest.mark.parametrize("name", EQUAL_PRODUCTS)
def test_equal_products_cancel(name):
    x = sample(4, 9)
    (difference,) = run(EQUAL_PRODUCTS[name], [x, x])
    assert_equal(difference, torch.zeros_like(difference))


def shuffled(ops, x, step):
    return ops.reshape(ops.permute(ops.reshape(x, [(6, 10, 14)[step % 3], -1]), [1, 0]), [210])


def repeated(step, times):
    return lambda ops, x: functools.reduce(lambda value, i: step(ops, value, i), range(times), x)


@pytest.mark.parametrize(
    "step",
    [shuffled, lambda ops, x, _: ops.gather(x, x, 0), lambda ops, x, _: ops.slice(ops.cat([x, x], 0), [7], [217])],
    ids=["reshapes", "gathers", "cats"],
)
def test_chains_that_double_at_each_step_are_cut(step):
    x = torch.randperm(210, device=DEVICE)
    fd = define(repeated(step, 14), [x])
    assert_equal(execute(fd, [x]), run_on_reference(repeated(step, 14), [x]))
    assert len(fd.last_cuda_code()) < 60_000


def test_a_cat_of_very_many_tensors_is_cut():
    pieces = [sample(3, 2) for _ in range(200)]
    fd = define(lambda ops, *each: ops.cat(list(each), 1), pieces)
    assert_equal(execute(fd, pieces), torch.cat(pieces, 1))
    assert max(kernel.source.count("const float* in_") for kernel in fd._executor.last_program().kernels) < 100


@pytest.mark.parametrize(("op", "most"), [("sin", 12), ("tanh", 64)])
def test_many_maths_functions_become_calls(op, most):
    x = sample(5)
    for count in (most, most + 1):
        chain = repeated(lambda ops, x, _: getattr(ops, op)(x), count)
        fd = define(chain, [x])
        assert_close(execute(fd, [x], kernels=1), chain(torch, x))
        assert ("out_of_line" in fd.last_cuda_code()) == (count > most)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=dtype_name)
def test_every_function_can_be_called_out_of_line(dtype):
    unary = [
        "acos",
        "acosh",
        "asin",
        "asinh",
        "atan",
        "atanh",
        "cos",
        "cosh",
        "exp",
        "exp2",
        "expm1",
        "log",
        "log10",
        "log1p",
        "log2",
        "reciprocal",
        "rsqrt",
    ]
    unary += ["sigmoid", "silu", "sin", "sinh", "sqrt", "tan", "tanh"]
    binary = ["div", "pow", "truediv"]
    if not dtype.is_complex:
        unary += ["erf", "erfc", "erfcinv", "erfinv", "lgamma"]
        binary += ["atan2", "fmod", "remainder"]

    def body(ops, x, y):
        slow = repeated(lambda ops, x, _: ops.tanh(x), 65)(ops, x)
        return [slow, *(getattr(ops, op)(x) for op in unary), *(getattr(ops, op)(x, y) for op in binary)]

    inputs = [sample(4, dtype=dtype), sample(4, dtype=dtype)]
    fd = define(body, inputs)
    assert_close(execute(fd, inputs, kernels=1), run_on_reference(body, inputs), atol=1e-4, rtol=1e-4)
    assert fd.compile_for(inputs).kernels[0].source.count("out_of_line<") > 65 + 24


@on_both_evaluators
def test_an_empty_batch_leaves_the_running_statistics(evaluate):
    inputs = [each.to(DEVICE if evaluate is run else "cpu") for each in (sample(0, 3), sample(3), sample(3))]
    before = [each.clone() for each in inputs]
    evaluate(lambda ops, x, m, v: ops.batch_norm(x, None, None, m, v, 0.1, 1e-5, True)[0], inputs)
    assert_equal(inputs, before)


def test_two_batch_norms_update_their_statistics_in_turn():
    inputs = [sample(4, 3), sample(3), sample(3).abs()]
    x, mean, var = (each.clone() for each in inputs)

    def body(ops, x, m, v):
        first = ops.batch_norm(x, None, None, m, v, 0.1, 1e-5, True)[0]
        return ops.batch_norm(first * 2, None, None, m, v, 0.3, 1e-5, True)[0]

    expected = F.batch_norm(F.batch_norm(x, mean, var, training=True) * 2, mean, var, training=True, momentum=0.3)
    assert_close([*run(body, inputs), *inputs[1:]], [expected, mean, var])


def test_two_embeddings_shorten_their_rows_in_turn():
    i, j, weight = torch.tensor([1, 2], device=DEVICE), torch.tensor([2, 3], device=DEVICE), sample(5, 9) * 3
    copy = weight.clone()
    expected = [F.embedding(i, copy, max_norm=1.0), F.embedding(j, copy, max_norm=2.0), copy]
    outputs = run(
        lambda ops, i, j, w: [ops.embedding_fwd(i, w, None, 1.0), ops.embedding_fwd(j, w, None, 2.0)], [i, j, weight]
    )
    assert_close([*outputs, weight], expected)


def test_an_op_does_not_replace_an_update_of_the_user():
    with FusionDefinition() as fd:
        i, weight = fd.define_tensor([-1], dtype=DataType.Int), fd.define_tensor([-1, -1])
        fd.add_output(-weight, alias_input=weight)
        with pytest.raises(RuntimeError, match="written in place already"):
            fd.ops.embedding_fwd(i, weight, None, 1.0)


def test_a_step_counter_is_written_unless_it_is_a_cpu_scalar():
    with FusionDefinition() as fd:
        by_value, counter = fd.from_pytorch(torch.tensor(0.0)), fd.define_tensor([])
        with pytest.raises(RuntimeError, match=r"is a CPU scalar.*define_tensor\(\[\]"):
            fd.add_output(by_value + 1, alias_input=by_value)
        fd.add_output(counter + by_value, alias_input=counter)
    step = torch.tensor(2.0, device=DEVICE)
    execute(fd, [torch.tensor(1.0), step])
    assert step.item() == 3


SCALED_BACK = {
    "exp": (lambda ops, x: ops.exp(x) * ops.exp(-x), lambda x: torch.ones_like(x)),
    "sigmoid": (lambda ops, x: ops.sigmoid(x) * 1e38, lambda x: x.sigmoid() * 1e38),
    "silu": (lambda ops, x: ops.silu(x) * 1e36, lambda x: x * x.sigmoid() * 1e36),
    "softmax": (lambda ops, x: ops.softmax(ops.pad(x, [0, 1]), 0) * 1e38, lambda x: F.pad(x, [0, 1]).softmax(0) * 1e38),
    "compared": (lambda ops, x: ops.where(ops.cast(ops.exp(x), DataType.BFloat16) > 0, 1.0, x), torch.ones_like),
}


@pytest.mark.parametrize("name", SCALED_BACK)
def test_subnormal_exponentials_can_be_scaled_back(name):
    body, expected = SCALED_BACK[name]
    x = torch.tensor([-88.5, -88.0, -87.5, -80.0], dtype=torch.bfloat16, device=DEVICE)
    assert_close(run(body, [x])[0].double(), expected(x.double()), rtol=2e-2, atol=0)


def test_subnormal_exponentials_reach_a_logarithm():
    def body(ops, x):
        both = ops.log(ops.sum(ops.exp(x), [0]))
        return [ops.log(ops.exp(x)), ops.log(ops.sigmoid(x) * 2), both, ops.div(1e-30, ops.exp(x))]

    x = torch.tensor([-87.5, -88.0], dtype=torch.bfloat16, device=DEVICE)
    wide = x.double()
    expected = [wide, wide + math.log(2), wide.logsumexp(0), 1e-30 / wide.exp()]
    assert_close(run(body, [x]), [each.float() for each in expected], atol=0, rtol=1e-4)


@pytest.mark.parametrize(
    "body",
    [lambda ops, x: ops.log_softmax(x, 0), lambda ops, x: ops.softmax(x, 0), lambda ops, x: ops.log(ops.exp(x) + 1)],
)
def test_exponentials_beside_a_one_stay_quick(body):
    x = sample(64, dtype=torch.bfloat16)
    fd = define(body, [x])
    fd.validate([x])
    assert "hardware_exp(" in fd.last_cuda_code()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_validate_follows_the_scale_of_an_output(dtype):
    x = sample(2, 4096, dtype=dtype)
    fd = define(lambda ops, x: ops.softmax(x, 1), [x])
    powers = (x - x.amax(1, True)).exp()  # rounded at every step
    fd.validate([x], [powers / powers.sum(1, True)])
    for wrong in (torch.zeros_like(x), x.softmax(1).roll(1)):
        with pytest.raises(RuntimeError, match="output 0 is wrong"):
            fd.validate([x], [wrong])


def test_validate_allows_for_what_cancelled():
    x = sample(64, dtype=torch.bfloat16)
    define(lambda ops, x: (x + 1) - 1 - x, [x]).validate([x], [(x + 1) - 1 - x])


@pytest.mark.parametrize("emulate", ["", "emulate"])
def test_an_integer_must_fit_its_scalar(emulate, monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", emulate)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.full([1], fd.define_scalar(dtype=DataType.Int32), DataType.Int))
        with pytest.raises(RuntimeError, match="define_scalar: 300 is out of range for dtype Byte"):
            fd.define_scalar(300, DataType.Byte)
    assert fd.execute([-(2**31)])[0].item() == -(2**31)
    for number in (2**31, 2**40 + 7):  # with a launch plan at hand
        with pytest.raises(RuntimeError, match=f"input 0: {number} is out of range for a scalar of dtype Int32"):
            fd.execute([number])


@pytest.mark.parametrize(("dtype", "bound"), [(DataType.Float, 3e38), (DataType.Double, 1.5e308)])
@on_both_evaluators
def test_uniform_between_bounds_whose_distance_overflows(evaluate, dtype, bound):
    def body(ops, low, high):
        ends = [(0.0, 1.0), (-bound, bound), (low, high)]
        return [ops.uniform(*each, [64], rng_seed=1, rng_offset=0, dtype=dtype) for each in ends]

    unit, *wide = evaluate(body, [-bound, bound])
    assert_close([each / bound for each in wide], [2 * unit - 1] * 2)
