"""Complex numbers, against torch on the CPU in double precision."""

import functools
import math

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, define, dtype_name, run, run_on_reference, sample

from nvfuser import DataType

DTYPES = [torch.complex64, torch.complex128]
EVALUATORS = {"kernel": run, "reference": run_on_reference}


def acos(z):
    """Torch takes asin from a right angle, which cancels near 1."""
    rotated = z.acosh()
    return torch.complex(rotated.imag.abs(), -rotated.real.copysign(z.imag))


ANALYTIC = ["acos", "acosh", "asin", "asinh", "atan", "atanh", "log", "log10", "log1p", "log2", "sqrt"]
PERIODIC = ["cos", "cosh", "exp", "expm1", "sin", "sinh", "tan", "tanh"]
EXACT = ["imag", "isfinite", "isinf", "isnan", "isreal", "logical_not", "neg", "real"]
UNARY = {name: getattr(torch, name) for name in [*ANALYTIC, *PERIODIC, *EXACT, "abs", "exp2", "reciprocal", "rsqrt"]}
UNARY |= {"acos": acos, "sigmoid": torch.sigmoid, "sign": torch.sgn, "silu": lambda z: z * z.sigmoid()}
BINARY = {name: getattr(torch, name) for name in ["add", "div", "eq", "mul", "ne", "pow", "sub"]}
BINARY |= {"truediv": torch.div}


def grid(sizes, dtype):
    """Every pair of these sizes, with either sign: so both sides of every branch cut."""
    parts = torch.tensor([*sizes, *(-size for size in sizes)], dtype=dtype.to_real())
    return torch.complex(parts.repeat_interleave(len(parts)), parts.repeat(len(parts)))


def one_by_one(function, *operands):
    """Torch's scalar loops follow C99, where its vectorised ones take short cuts."""
    return function(*(torch.stack([each, each], -1).to(torch.complex128)[..., 0] for each in operands))


def assert_near(actual, expected, operand, units=16):
    """In units of the last place of the larger part, wherever the result is finite."""
    actual, expected = actual.cpu(), expected.to(actual.dtype)
    if actual.dtype == torch.bool:
        return assert_equal(actual, expected)
    limits = torch.finfo(actual.dtype)
    size = (lambda z: torch.view_as_real(z).abs().amax(-1)) if actual.is_complex() else torch.abs
    is_wrong = expected.isfinite() & ~(size(actual - expected) <= units * limits.eps * size(expected) + limits.tiny)
    assert not is_wrong.any(), f"at {operand[is_wrong]}: {actual[is_wrong]} for {expected[is_wrong]}"


def unary_body(ops, z):
    return [getattr(ops, name)(z) for name in UNARY]


def binary_body(ops, a, b):
    return [*(getattr(ops, name)(a, b) for name in BINARY), ops.lerp(a, ops.neg(b), b), ops.where(ops.isreal(a), a, b)]


@functools.cache
def unary_results(dtype, sizes):
    z = grid(sizes, dtype)
    return z, dict(zip(UNARY, run(unary_body, [z.to(DEVICE)]), strict=True))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", UNARY)
def test_unary_op_on_both_sides_of_the_branch_cuts(name, dtype):
    z, results = unary_results(dtype, (0.0, 1e-6, 0.3, 0.999, 1.0, 1.5, 2.5, 7.0))
    assert_near(results[name], one_by_one(UNARY[name], z), z)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", [*ANALYTIC, *PERIODIC, "abs"])
def test_nothing_overflows_or_underflows_on_the_way(name, dtype):
    limits = torch.finfo(dtype)
    huge = limits.max * 0.999  # at the very limit, an error in the last place is an overflow
    z, results = unary_results(dtype, (0.0, limits.tiny, 1e-20, 0.8, 1.0, math.log(limits.max) + 0.2, 1e20, huge))
    if name == "expm1":  # torch's overflows early
        expected = torch.where(z.real > 1, one_by_one(torch.exp, z) - 1, one_by_one(torch.expm1, z))
    else:
        expected = one_by_one(UNARY[name], z)
    assert_near(results[name], expected, z)


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("name", [*EXACT, "abs", "log", "sqrt", "exp"])
def test_infinities_and_nan(name, dtype):
    z, results = unary_results(dtype, (0.0, 1.0, math.inf, math.nan))
    actual, expected = results[name].cpu(), one_by_one(UNARY[name], z).to(results[name].dtype)
    if name == "exp":  # C99 leaves a sign open here
        actual, expected = (each[~((z.real == math.inf) & ~z.imag.isfinite())] for each in (actual, expected))
    assert_close(*(torch.view_as_real(each) if each.is_complex() else each for each in (actual, expected)))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_binary_ops(evaluator, dtype):
    values = grid((0.0, 0.3, 2.0), dtype)
    a, b = values.repeat_interleave(len(values)), values.repeat(len(values))
    *results, between, chosen = EVALUATORS[evaluator](binary_body, [a.to(DEVICE), b.to(DEVICE)])
    for result, oracle in zip(results, BINARY.values(), strict=True):
        assert_near(result, one_by_one(oracle, a, b), a, units=32)
    assert_close(between, torch.lerp(a, -b, b))
    assert_equal(chosen, torch.where(a.isreal(), a, b))


def test_unary_ops_on_the_reference():
    z = sample(50, dtype=torch.complex128)
    assert_close(run_on_reference(unary_body, [z]), [oracle(z.cpu()) for oracle in UNARY.values()])


def test_division_of_large_and_small_numbers(device):
    z = torch.tensor([3e30 + 4e30j, 3e-30 - 4e-30j], device=device)
    assert_close(run(lambda ops, z: ops.div(z, ops.mul(z, 2j)), [z]), torch.full((2,), -0.5j))


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_reductions_scans_and_scalars(evaluator, dtype):
    def body(ops, z, s):
        turn = ops.sign(z)
        return ops.sum(ops.mul(z, s), [1]), ops.prod(turn, [0]), *ops.var_mean(z, [1]), ops.cumsum(z, 1)

    z = sample(70, 9, dtype=dtype).t()
    expected = [(z * (1 - 2j)).sum(1), z.sgn().prod(0), *torch.var_mean(z, 1), z.cumsum(1)]
    assert_close(EVALUATORS[evaluator](body, [z, 1 - 2j]), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("evaluator", EVALUATORS)
def test_casts(evaluator, device):
    def body(ops, z, h):
        made = ops.complex(ops.imag(z), ops.real(z))
        reals = [ops.cast(z, each) for each in (DataType.Bool, DataType.Int, DataType.BFloat16)]
        return *reals, ops.cast(z, DataType.ComplexDouble), ops.cast(h, DataType.ComplexFloat), made

    z, h = torch.tensor([0, 1j, 2.5 - 1j, -7.25], device=device), sample(4, dtype=torch.float16)
    with pytest.warns(UserWarning, match="discards the imaginary part"):
        outputs = EVALUATORS[evaluator](body, [z, h])
    reals = [z != 0, z.real.long(), z.real.bfloat16()]
    assert_equal(outputs, [*reals, z.to(torch.complex128), h.to(torch.complex64), torch.complex(z.imag, z.real)])


@pytest.mark.parametrize("dtype", DTYPES, ids=dtype_name)
def test_nvrtc_accepts_every_op(dtype):
    def body(ops, a, b):
        casts = [ops.cast(a, DataType.Bool), ops.cast(ops.real(a), DataType.ComplexDouble)]
        return *unary_body(ops, a), *binary_body(ops, a, b), *casts, ops.cast(a, DataType.ComplexDouble), ops.sum(a)

    inputs = [torch.empty(7, dtype=dtype), torch.empty(7, dtype=dtype)]
    assert all(kernel.cubin for kernel in define(body, inputs).compile_for(inputs).kernels)


@pytest.mark.parametrize("name", [*ANALYTIC, *PERIODIC, "exp2", "reciprocal", "sigmoid"])
def test_infinities_and_nan_follow_c99(name):
    z, results = unary_results(torch.complex64, (0.0, 0.5, 2.0, math.inf, math.nan))
    is_special = ~z.isfinite()
    z, actual = z[is_special], torch.view_as_real(results[name].cpu()[is_special]).double()
    if name == "sigmoid":  # torch's CPU kernel gives NaN here, and its CUDA kernel the limit
        assert_equal(actual[z.real == -math.inf].abs().sum(), torch.tensor(0.0).double())
        return assert_equal(actual[z.real == math.inf][:, 0].unique(), torch.ones(1).double())
    expected = torch.view_as_real(one_by_one(getattr(torch, name), z))
    # C99 leaves the sign of an infinity or a zero open beside a NaN.
    is_open = expected.isnan().any(-1, keepdim=True) | z.isnan()[:, None]
    actual, expected = (torch.where(is_open, each.abs(), each)[~expected.isnan()] for each in (actual, expected))
    assert_close(actual, expected, rtol=1e-6, atol=1e-6)
