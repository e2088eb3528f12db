"""Adds ops that compute to a graph, with their dtypes and values worked out from the manual's rules."""

import functools
import math

import torch

from . import bounds
from .bounds import NARROW, require
from .graph import TYPE_NAMES

# Correctly rounded, or exact. Operands promote, and 16-bit floats become Float.
PROMOTED = {
    "add": torch.add,
    "sub": torch.sub,
    "mul": torch.mul,
    "neg": torch.neg,
    "maximum": torch.maximum,
    "minimum": torch.minimum,
}
KEPT = {name: getattr(torch, name) for name in ["abs", "relu", "floor", "ceil", "round", "trunc", "sign"]}
STEPS = ["floor", "ceil", "round", "trunc", "sign"]
COMPARISONS = {name: getattr(torch, name) for name in ["lt", "le", "gt", "ge", "eq", "ne"]}
INTEGER = {
    "div": lambda a, b: a.div(b, rounding_mode="trunc"),
    "remainder": torch.remainder,
    "fmod": torch.fmod,
    "bitwise_and": torch.bitwise_and,
    "bitwise_or": torch.bitwise_or,
    "bitwise_xor": torch.bitwise_xor,
}
# The error of each in units of roundoff, which are half an ulp or more. CUDA's are within 2 ulp.
APPROXIMATE = {"truediv": 4, "reciprocal": 4, "sqrt": 2, "rsqrt": 6, "log": 4, "erf": 6, "tanh": 6, "sin": 6, "cos": 6}
APPROXIMATE |= {"exp": 6, "sigmoid": 12}
# The same for the hardware's, which serve 16-bit results.
COARSE = {"tanh": 2**13, "erf": 2**10}


def kind(dtype):
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def widened(dtype):
    return torch.float32 if dtype in NARROW else dtype


def promoted(operands):
    tiers = [[], [], []]
    for x in operands:
        tiers[x.rank == 0 if x.is_tensor else 2].append(x.dtype)
    return max((functools.reduce(torch.promote_types, tier) for tier in tiers if tier), key=kind)


def _calls_as(x, dtype):
    return x.calls if widened(x.dtype) == dtype or x.dtype == dtype else [bounds.converted(c, dtype) for c in x.calls]


def _approximate(g, name, dtype, *operands):
    x = operands[0]
    roundoffs = APPROXIMATE[name]
    if name in ("exp", "sigmoid"):
        roundoffs = roundoffs + 3 * bounds.size_of(x.value)
    if name in COARSE and dtype == torch.float32 and any(each.dtype in NARROW for each in g.tensors):
        roundoffs = COARSE[name]
    function = torch.div if name == "truediv" else getattr(torch, name)
    if name in ("sin", "cos"):
        result = bounds.Bounded(function(x.value), x.error)
    else:
        result = bounds.monotone(function, *operands)
    return bounds.approximated(result, dtype, roundoffs)


def elementwise(g, name, *operands):
    dtype = common = promoted(operands)
    dtype = computed_in = torch.float32 if name in APPROXIMATE and kind(dtype) < 2 else widened(dtype)
    require(dtype != torch.bool or name in COMPARISONS or name.startswith("bitwise"))
    calls = []
    for parts in zip(*(_calls_as(x, computed_in) for x in operands), strict=True):
        if name in APPROXIMATE:
            result = _approximate(g, name, computed_in, *parts)
        elif name in INTEGER:
            require(kind(computed_in) < 2)
            result = bounds.exact(INTEGER[name](*(part.value.long() for part in parts)))
        elif name in COMPARISONS:
            require(name not in ("eq", "ne") or all(part.is_exact for part in parts))
            result, dtype = bounds.monotone(COMPARISONS[name], *parts), torch.bool
        elif name in KEPT:
            result, dtype = bounds.monotone(KEPT[name], *parts), common
            require(name not in STEPS or result.is_exact)
        else:
            result = bounds.rounded(bounds.monotone(PROMOTED[name], *parts), computed_in)
        calls.append(result)
    if name == "truediv" and kind(common) == 2:
        name = "div"
    code = f"{name}({', '.join(x.code for x in operands)})"
    return g.computed(code, dtype, calls, is_tensor=any(x.is_tensor for x in operands))


def where(g, condition, a, b):
    dtype = promoted([a, b])
    calls = [
        bounds.Bounded(*(torch.where(chosen.value != 0, *parts) for parts in zip(first, second, strict=True)))
        for chosen, first, second in zip(condition.calls, _calls_as(a, dtype), _calls_as(b, dtype), strict=True)
    ]
    return g.computed(f"where({condition}, {a}, {b})", dtype, calls)


def cast(g, x, dtype):
    if x.dtype == dtype:
        return x
    return g.computed(f"cast({x}, {TYPE_NAMES[dtype]})", dtype, _calls_as(x, dtype), is_tensor=x.is_tensor)


def _extreme(name, x, axes, dtype):
    if any(x.value.shape[axis] == 0 for axis in axes):
        return bounds.exact(x.value.sum(axes, keepdim=True).fill_(float(bounds.limits(dtype)[name == "min"])))
    return bounds.monotone(lambda value: getattr(value, f"a{name}")(axes, keepdim=True), x)


def _finished(x, axes, keepdim, dtype):
    x = bounds.converted(x, dtype) if dtype in NARROW else x
    return x if keepdim else bounds.Bounded(*(part.squeeze(axes) for part in x))


def reduction(g, name, x, axes, keepdim):
    dtype = torch.int64 if name in ("sum", "prod") and kind(x.dtype) < 2 else x.dtype
    correction = g.random.choice([0, 0, 1])
    code = f"{name}({x}, {axes}, keepdim={keepdim})"
    if name in ("var", "mean"):
        require(kind(dtype) == 2 and (name == "var" or dtype not in NARROW))
        arguments = f"({x}, {axes}, {correction}, keepdim={keepdim})"
        code = f"var{arguments}" if name == "var" else f"var_mean{arguments}[1]"

    def multiply(value):
        return functools.reduce(lambda partial, axis: partial.prod(axis, keepdim=True), axes, value)

    def reduce(call):
        count = math.prod(call.value.shape[axis] for axis in axes)
        if name == "sum":
            return bounds.summed(call, lambda value: value.sum(axes, keepdim=True), count, widened(dtype))
        if name == "prod":
            return bounds.multiplied(call, multiply, count, widened(dtype))
        if name in ("var", "mean"):
            return bounds.variance_and_mean(call, axes, correction, widened(dtype))[name == "mean"]
        return _extreme(name, call, axes, dtype)

    return g.computed(code, dtype, [_finished(reduce(call), axes, keepdim, dtype) for call in x.calls])


def scan(g, name, x, axis):
    require(x.dtype != torch.bool)

    def along(value):
        result = getattr(value, name)(axis)
        return result if torch.is_tensor(result) else result.values

    def run(call):
        if name in ("cummax", "cummin"):
            return bounds.monotone(along, call)
        combine = bounds.summed if name == "cumsum" else bounds.multiplied
        return combine(call, along, call.value.shape[axis], widened(x.dtype))

    return g.computed(f"{name}({x}, {axis})", x.dtype, [_finished(run(call), [], True, x.dtype) for call in x.calls])


def matmul(g, a, b):
    calls = [bounds.matrix_product(*pair, a.dtype) for pair in zip(a.calls, b.calls, strict=True)]
    return g.computed(f"matmul({a}, {b})", a.dtype, calls)


def linear(g, x, weight):
    """Of 16-bit operands. The tensor cores truncate their sums, which doubles the error of adding."""
    sums = [
        bounds.matrix_product(a, bounds.Bounded(*(part.T for part in b)), torch.float32)
        for a, b in zip(x.calls, weight.calls, strict=True)
    ]
    calls = [bounds.converted(each._replace(error=2 * each.error), x.dtype) for each in sums]
    return g.computed(f"linear({x}, {weight})", x.dtype, calls)


def iota(g, dim, dtype):
    number = float if dtype.is_floating_point else int
    start, step = number(g.random.randint(-3, 3)), number(g.random.choice([1, 1, 2, -1]))
    calls = [bounds.exact(start + step * torch.arange(size)) for size in dim]
    return g.computed(f"iota({g.integer(dim)}, {start}, {step}, {TYPE_NAMES[dtype]})", dtype, calls)
