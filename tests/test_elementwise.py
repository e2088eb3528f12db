"""Every row of the elementwise table, on edge values, against torch."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
from support import (
    DATA_TYPES,
    DEVICE,
    assert_close,
    assert_equal,
    define,
    dtype_name,
    edge_values,
    run,
    run_on_reference,
)

from nvfuser import _C

ARITIES = {name: row.arity for name, row in _C.ops.elementwise_ops(False).items()}
EVALUATORS = {"kernel": functools.partial(run, hardware_math=False), "reference": run_on_reference}


def kind_of(dtype):
    return "b" if dtype == torch.bool else "c" if dtype.is_complex else "f" if dtype.is_floating_point else "i"


def widened(dtype):
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def floating(dtype):
    return widened(dtype) if kind_of(dtype) in "fc" else torch.float32


@dataclass(frozen=True)
class Row:
    kinds: str  # the operands that it takes: [b]ool, [i]nteger, [f]loating, [c]omplex
    oracle: Callable | None = None  # by default torch's function of the same name
    computes_in: Callable = widened
    rounds_back: bool = False
    is_exact: bool = True
    has_signed_zero: bool = True


def kept(kinds, oracle=None, **fields):
    return Row(kinds, oracle, rounds_back=True, **fields)


def transcendental(kinds="bifc", oracle=None):
    return Row(kinds, oracle, computes_in=floating, is_exact=False)


def bool_as_integer(function):
    """Extend a function that torch lacks for Bool."""
    return lambda *xs: function(*(x.int() for x in xs)).bool() if xs[0].dtype == torch.bool else function(*xs)


def fraction(x):
    return torch.frac(x) if x.is_floating_point() else torch.zeros_like(x)


@bool_as_integer
def quotient(a, b):
    return torch.div(a, b, rounding_mode="trunc" if kind_of(a.dtype) == "i" else None)


def shift_right_filling_zeros(a, b):
    bits = 8 * a.dtype.itemsize
    shifted = [(x % 2**bits) >> by if by > 0 else x * (by == 0) for x, by in zip(a.tolist(), b.tolist(), strict=True)]
    return torch.tensor(shifted, dtype=a.dtype)


def inverse_erfc(x):
    return -torch.special.ndtri(x.double() / 2).div(math.sqrt(2)).to(x.dtype)  # erfinv(1 - x) loses a small x


def exact_fmod(a, b):
    # One element at a time, because torch's vectorised loop gives NaN where a / b overflows.
    return torch.stack([torch.fmod(x, y) for x, y in zip(a, b, strict=True)])


def exact_remainder(a, b):
    return torch.stack([torch.remainder(x, y) for x, y in zip(a, b, strict=True)])


ROWS = {
    "abs": kept("bifc", bool_as_integer(torch.abs)),
    "acos": transcendental(),
    "acosh": transcendental(),
    "asin": transcendental(),
    "asinh": transcendental(),
    "atan": transcendental(),
    "atanh": transcendental(),
    "bitwise_not": kept("bi"),
    "ceil": kept("bif", bool_as_integer(torch.ceil)),
    "cos": transcendental(),
    "cosh": transcendental(),
    "erf": transcendental("bif"),
    "erfc": transcendental("bif"),
    "erfcinv": Row("bif", inverse_erfc, computes_in=floating, is_exact=False, has_signed_zero=False),
    "erfinv": transcendental("bif"),
    "exp": transcendental(),
    "exp2": transcendental(),
    "expm1": transcendental(),
    "floor": kept("bif", bool_as_integer(torch.floor)),
    "frac": kept("bif", fraction),
    "imag": kept("c"),
    "isfinite": Row("bifc"),
    "isinf": Row("bifc"),
    "isnan": Row("bifc"),
    "isneginf": Row("bif"),
    "isposinf": Row("bif"),
    "isreal": Row("bifc"),
    "lgamma": transcendental("bif"),
    "log": transcendental(),
    "log10": transcendental(),
    "log1p": transcendental(),
    "log2": transcendental(),
    "logical_not": Row("bifc"),
    "neg": Row("ifc"),
    "real": kept("bifc"),
    "reciprocal": transcendental(),
    # Which of two zeros is the larger differs between torch's own devices.
    "relu": kept("bif", bool_as_integer(torch.relu), has_signed_zero=False),
    "round": kept("bif", bool_as_integer(torch.round)),
    "rsqrt": transcendental(),
    "segment_set": kept("bifc", torch.clone),
    "set": kept("bifc", torch.clone),
    "sigmoid": transcendental(),
    "sign": kept("bifc", lambda x: torch.sgn(x) if x.is_complex() else torch.sign(x)),
    "signbit": Row("bif"),
    "silu": kept("fc", torch.nn.functional.silu, is_exact=False),
    "sin": transcendental(),
    "sinh": transcendental(),
    "sqrt": transcendental(),
    "tan": transcendental(),
    "tanh": transcendental(),
    "trunc": kept("bif", bool_as_integer(torch.trunc)),
    "add": Row("bifc"),
    "atan2": transcendental("bif"),
    "bitwise_and": Row("bi"),
    "bitwise_left_shift": Row("i"),
    "bitwise_or": Row("bi"),
    "bitwise_right_shift": Row("i"),
    "bitwise_xor": Row("bi"),
    "complex": Row("f"),
    "div": Row("bifc", quotient, is_exact=False),
    "eq": Row("bifc"),
    "fmod": Row("bif", bool_as_integer(exact_fmod)),
    "gcd": Row("i"),
    "ge": Row("bif"),
    "gt": Row("bif"),
    "le": Row("bif"),
    "logical_and": Row("bifc"),
    "logical_or": Row("bifc"),
    "logical_right_shift": Row("i", shift_right_filling_zeros),
    "lt": Row("bif"),
    "maximum": Row("bif", has_signed_zero=False),
    "minimum": Row("bif", has_signed_zero=False),
    "mod": Row("bi", bool_as_integer(torch.fmod)),
    "mul": Row("bifc"),
    "ne": Row("bifc"),
    "nextafter": Row("f"),
    "pow": Row("bifc", bool_as_integer(torch.pow), is_exact=False),
    "remainder": Row("bif", bool_as_integer(exact_remainder)),
    "sub": Row("ifc"),
    "truediv": transcendental(oracle=torch.true_divide),
    "lerp": Row("fc", is_exact=False, has_signed_zero=False),
    "where": kept("bifc"),
}


def accepts(name, dtype):
    return kind_of(dtype) in ROWS[name].kinds and (name != "nextafter" or widened(dtype) == dtype)


def is_testable(name, dtype):
    """Whether the op takes this dtype, and gives one that kernels handle."""
    return accepts(name, dtype) and (name != "complex" or torch.complex64 in DATA_TYPES)


@functools.cache
def operand_columns(dtype):
    """Columns a and b hold every pair of edge values. The rest serve ops that are undefined on some pairs."""
    values = edge_values(dtype)
    a, b = values.repeat_interleave(len(values)), values.repeat(len(values))
    position = torch.arange(len(a))
    columns = {"a": a, "b": b, "condition": position % 3 == 0, "divisor": b, "negatable": a, "halvable": a}
    if kind_of(dtype) == "b":
        columns["divisor"] = torch.ones_like(b)
    elif kind_of(dtype) == "i":
        is_lowest = a == torch.iinfo(dtype).min
        columns["divisor"] = torch.where((b == 0) | (b == torch.iinfo(dtype).min) | (is_lowest & (b == -1)), 5, b)
        columns["negatable"] = a + is_lowest
    else:
        columns |= {"start": (position % 7 - 3).to(dtype), "weight": (position % 9 / 4 - 0.5).to(dtype)}
        columns["halvable"] = torch.where((a / 2 == 0) & (a != 0), 1e-4, a)
    return columns


def operand_names(name):
    if name in ("div", "fmod", "mod", "remainder"):
        return ["a", "divisor"]
    special = {
        "erfcinv": ["halvable"],
        "gcd": ["negatable", "divisor"],
        "lerp": ["start", "b", "weight"],
        "where": ["condition", "a", "b"],
    }
    return special.get(name, ["a", "b"][: ARITIES[name]])


def every_op(dtype):
    """Return the ops' names, a body and its inputs. Ops share one fusion, because compiling is what takes the time."""
    names = [name for name in ROWS if is_testable(name, dtype)]
    columns = operand_columns(dtype)

    def body(ops, *handles):
        operands = dict(zip(columns, handles, strict=True))
        return [getattr(ops, name)(*(operands[each] for each in operand_names(name))) for name in names]

    return names, body, [column.to(DEVICE) for column in columns.values()]


@pytest.fixture(scope="module")
def results(request):
    dtype, evaluator = request.param
    names, body, inputs = every_op(dtype)
    return {name: output.cpu() for name, output in zip(names, EVALUATORS[evaluator](body, inputs), strict=True)}


def expected_of(name, dtype):
    row = ROWS[name]
    columns = operand_columns(dtype)
    operands = [columns[each].to(row.computes_in(dtype)) for each in operand_names(name)]
    if name == "where":
        operands[0] = operands[0].bool()
    result = (row.oracle or getattr(torch, name))(*operands)
    return result.to(dtype) if row.rounds_back and result.dtype == widened(dtype) else result


def test_every_op_of_the_table_has_a_row():
    assert set(ROWS) == set(ARITIES)


@pytest.mark.parametrize(
    ("name", "dtype", "results"),
    [
        pytest.param(name, fusion[0], fusion, id=f"{name}-{dtype_name(fusion[0])}-{fusion[1]}")
        for fusion in itertools.product(DATA_TYPES, EVALUATORS)
        for name in ROWS
        if is_testable(name, fusion[0])
    ],
    indirect=["results"],
)
def test_op_matches_torch(name, dtype, results):
    actual, expected = results[name], expected_of(name, dtype)
    if ROWS[name].is_exact or kind_of(expected.dtype) in "bi":
        assert_equal(actual, expected)
    else:
        limits = torch.finfo(expected.dtype)
        units_in_last_place = 1 if expected.dtype.itemsize < 4 else 8  # CUDA's maths library promises no better
        # Near the zeros of lgamma, that promise is of an absolute error.
        assert_close(
            actual,
            expected,
            rtol=units_in_last_place * limits.eps,
            atol=limits.eps if name == "lgamma" else limits.tiny,
        )
    if expected.is_floating_point() and ROWS[name].has_signed_zero:
        is_zero = (actual == 0) & (expected == 0)
        assert_equal(actual[is_zero].signbit(), expected[is_zero].signbit())


@pytest.mark.parametrize("dtype", DATA_TYPES, ids=dtype_name)
def test_nvrtc_accepts_every_op(dtype):
    _, body, inputs = every_op(dtype)
    kernels = define(body, inputs).compile_for(inputs).kernels
    assert kernels
    assert all(kernel.cubin for kernel in kernels)


@pytest.mark.parametrize("name", [name for name in ROWS if not all(accepts(name, dtype) for dtype in DATA_TYPES)])
def test_op_refuses_other_dtypes(name):
    for dtype in (dtype for dtype in DATA_TYPES if not accepts(name, dtype)):
        with pytest.raises(RuntimeError, match=f"{name}: expected .*, but got {DATA_TYPES[dtype].name}"):
            run(lambda ops, x: getattr(ops, name)(*[x] * ARITIES[name]), [torch.ones(2, dtype=dtype)])


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=dtype_name)
def test_undefined_integer_division_leaves_other_elements_right(device, dtype):
    a = torch.tensor([7, torch.iinfo(dtype).min, -7], dtype=dtype, device=device)
    b = torch.tensor([0, -1, 2], dtype=dtype, device=device)
    outputs = run(lambda ops, a, b: [ops.div(a, b), ops.mod(a, b), ops.remainder(a, b)], [a, b])
    assert [output[2].item() for output in outputs] == [-3, -1, 1]


def test_constants_and_scalar_inputs_keep_edge_values(device):
    x = torch.tensor([1.0, -2.0], dtype=torch.float64, device=device)
    numbers = [math.nan, math.inf, -math.inf, -0.0, 5e-324, 0.1]
    outputs = run(lambda ops, x, *scalars: [ops.mul(x, each) for each in (*numbers, *scalars)], [x, *numbers])
    expected = [x * number for number in numbers * 2]
    assert_equal(outputs, expected)
    assert_equal(outputs[3].signbit(), expected[3].signbit())


def test_integer_constants_keep_every_bit(device):
    x = torch.tensor([0, -1], device=device)
    numbers = [-(2**63), 2**63 - 1, 2**53 + 1, -(2**31)]
    outputs = run(lambda ops, x, *scalars: [ops.bitwise_xor(x, each) for each in (*numbers, *scalars)], [x, *numbers])
    assert_equal(outputs, [x ^ number for number in numbers * 2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=dtype_name)
def test_the_quick_erf_is_within_its_bounds_for_every_input(dtype):
    """Subtracting the exact value before the cast shows errors that are far below a step of the type."""
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).to(DEVICE)
    exact = x.double().erf()
    parts = [(high := exact.to(dtype)), (exact - high.double()).to(dtype)]

    def body(ops, x, high, low):
        value = ops.erf(ops.cast(x, DATA_TYPES[torch.float32]))
        return [ops.cast(each, DATA_TYPES[dtype]) for each in (value, ops.sub(ops.sub(value, high), low))]

    fd = define(body, [x, *parts])
    value, error = fd.execute([x, *parts])
    assert "hardware_erf" in fd.last_cuda_code()
    assert_close(value, exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).tiny)
    error = error.double() - (exact - parts[0].double() - parts[1].double())
    is_within = error.abs() <= (4e-5 * exact.abs()).clamp(torch.finfo(dtype).tiny * torch.finfo(dtype).eps, 2e-6) * 1.05
    assert (is_within | x.isnan()).all()
