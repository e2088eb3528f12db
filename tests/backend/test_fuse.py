"""The `fuse` decorator."""

import functools
import math
import sys
import types

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, sample
from torch.nn import functional

import nvfuser

from .comparing import assert_like_eager, compiled, leaf
from .counting_runs import counting_runs


def swiglu(gate, up):
    return functional.silu(gate) * up


def test_it_has_autograd():
    assert_like_eager(swiglu, [leaf(4, 8), leaf(4, 8)], wrap=nvfuser.fuse, kernels=2)


def test_a_warm_call_runs_no_python_of_the_function():
    fused, runs = counting_runs(swiglu)
    fused(sample(4, 8), sample(4, 8))
    before = runs()
    gate, up = sample(4, 8), sample(4, 8)
    with counting() as counts:
        assert_close(fused(gate, up), swiglu(gate, up))
    assert (runs(), counts["kernel_launches"]) == (before, 1)


def test_each_signature_gets_its_own_trace():
    def function(x, axis=0, *, squares=False):
        return (x @ x.t() if squares else x).sum(axis) / x.shape[0]

    fused, x = nvfuser.fuse(function), sample(4, 6)
    for _ in range(2):
        for args, kwargs in ([x], {}), ([x, 1], {}), ([x.t()], {}), ([x[1:]], {}), ([x.double()], {"squares": True}):
            assert_close(fused(*args, **kwargs), function(*args, **kwargs))
        with torch.autocast(DEVICE, torch.bfloat16):
            assert_close(fused(x, squares=True), function(x, squares=True), rtol=0.02, atol=0.02)
        assert fused(x.clone().requires_grad_()).requires_grad
        with torch.no_grad():
            assert not fused(x.clone().requires_grad_()).requires_grad
        with torch.inference_mode():
            assert_close(fused(x + 0), function(x))


def test_structures_go_in_and_come_out():
    def function(pair, named):
        return {"sum": [pair[0] + pair[1], None], "count": named["count"], "same": named["x"]}

    x = sample(3)
    for _ in range(2):
        assert_equal([nvfuser.fuse(function)((x, x), {"x": x, "count": 2})], [function((x, x), {"x": x, "count": 2})])


def test_a_float_that_changes_becomes_an_argument():
    def function(x, rate):
        step = rate
        step *= 2
        return (1 - rate) * x + (x > rate) - x / step if isinstance(rate, float) and not torch.is_tensor(rate) else -x

    (fused, runs), x = counting_runs(function), sample(40)
    for rate in 0.5, 0.25:
        fused(x, rate)
    before = runs()
    for rate in 0.1, -3.0, 0.5:
        assert_close(fused(x, rate), function(x, rate))
    assert runs() == before


@pytest.mark.parametrize(
    "function",
    [
        lambda x, a: x.sin() if a > 0 else x.cos(),
        lambda x, a: functional.leaky_relu(x, a),
        lambda x, a: x.long() * a,
        lambda x, a: x.sum() / a,
        lambda x, a: (x + 1, a),
        lambda x, a: x * (a == 2.0),
        lambda x, a: x * ((a > 0) + (a > 1)),
        lambda x, a: x * math.exp(a),
        lambda x, a: torch.add(x, x, alpha=a),
        lambda x, a: x * torch.tensor(a),
    ],
)
def test_a_float_that_cannot_be_an_argument_is_a_constant(function):
    fused, x = nvfuser.fuse(function), sample(40) * 5
    for value in 0.5, -0.25, 2.0, 0.5:
        assert_close(fused(x, value), function(x, value))


def test_updates_see_which_arguments_overlap():
    def function(a, b):
        a.add_(1)
        return a * b

    fused = nvfuser.fuse(function)
    picks = [
        lambda x: (x[:4], x[:4].clone()),
        lambda x: (x[:4], x[2:6]),
        lambda x: (x[:4],) * 2,
        lambda x: (x[1:5], x[:4]),
    ]
    for pick in picks * 2:
        ours, theirs = torch.arange(8.0, device=DEVICE), torch.arange(8.0, device=DEVICE)
        assert_equal([fused(*pick(ours)), ours], [function(*pick(theirs)), theirs])


def test_a_trace_of_one_tensor_twice_does_not_serve_two():
    fused, x, y = nvfuser.fuse(lambda a, b: (a[1:], b[1:])), leaf(4), leaf(4)
    fused(x, x)
    assert_equal(fused(x, y), [x[1:], y[1:]])


def test_gradients_may_be_turned_on_inside():
    fused, x = nvfuser.fuse(torch.enable_grad()(torch.sin)), leaf(4)
    with torch.no_grad():
        assert [fused(x).requires_grad for _ in range(2)] == [True, True]


def test_it_nests_in_itself_and_in_torch_compile():
    inner = nvfuser.fuse(swiglu)
    for wrap in nvfuser.fuse, lambda function: compiled(function, fullgraph=True):
        assert_like_eager(lambda a, b: inner(a, b) + 1, [sample(4, 8), sample(4, 8)], wrap=wrap, kernels=1)


def test_cpu_tensors_run_the_function_as_it_is(monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    assert_like_eager(swiglu, [torch.randn(4), torch.randn(4)], wrap=nvfuser.fuse, kernels=0)


def test_what_it_cannot_trace_is_named():
    x = sample(4)
    with pytest.raises(RuntimeError, match="depends on a tensor's elements"):
        nvfuser.fuse(lambda y: y if y.sum() > 0 else -y)(x)
    with pytest.raises(RuntimeError, match="not one of its arguments"):
        nvfuser.fuse(lambda y: y + x)(sample(4))
    with pytest.raises(RuntimeError, match="changes a list or dict"):
        nvfuser.fuse(lambda y, kept: kept.append(y * 2))(x, [])
    with pytest.raises(TypeError, match=r"but got numpy\.ndarray"):
        nvfuser.fuse(lambda array, y: y * len(array))(np.ones(2), x)
    with pytest.raises(TypeError, match="expected a function, a method or a module, but got Tensor"):
        nvfuser.fuse(x)
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(nvfuser.fuse(torch.sin))(x)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda p: p if p.grad is None else p - p.grad, RuntimeError, "reads .grad of an argument"),
        (lambda p: setattr(p, "data", p * 0.5), RuntimeError, "sets .data of an argument"),
        (lambda p: p.requires_grad_(not p.requires_grad) * 2, RuntimeError, "changes requires_grad of an argument"),
        (lambda p: setattr(p, "requires_grad", not p.requires_grad), RuntimeError, "changes requires_grad"),
        (lambda p: types.SimpleNamespace(y=p * 2), TypeError, "a result must be .* not SimpleNamespace"),
        (lambda p: p + torch.rand(4, generator=torch.Generator()), RuntimeError, "draws from a Generator"),
    ],
)
def test_what_a_trace_would_lose_is_refused(function, error, message):
    with pytest.raises(error, match=message):
        nvfuser.fuse(function)(leaf(4))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr, lambda x: torch.nested.nested_tensor([x, x[:1]])]
)
def test_an_argument_that_is_not_dense_is_refused(convert):
    with pytest.raises(TypeError, match="must be dense"):
        nvfuser.fuse(lambda y: y * 2)(convert(sample(4, 4)))


def test_numpy_and_complex_numbers_are_numbers():
    fused, x = nvfuser.fuse(lambda y, scale: y * scale), sample(8)
    for scale in np.float64(2.5), np.float32(1.5), np.int64(3), 2j:
        assert_close([fused(x, scale)], [x * scale])


def test_a_lazy_conjugate_has_its_own_trace():
    fused, z = nvfuser.fuse(lambda y: y.imag + 1), torch.complex(sample(8), sample(8))
    assert_close([fused(z), fused(z.conj()), fused(z)], [z.imag + 1, 1 - z.imag, z.imag + 1])


def test_one_tensor_given_twice_is_one_tensor():
    fused = nvfuser.fuse(lambda q, k: q * 2 if q is k else q + 5 * k)
    x, y = leaf(8), leaf(8)
    for _ in range(2):
        assert_close([fused(x, x), fused(x, y)], [x * 2, x + 5 * y])
    assert_equal(torch.autograd.grad(fused(x, x).sum(), x), torch.full_like(x, 2))


def test_a_handler_in_the_function_cannot_hide_its_use_of_a_float():
    def scaled(x, scale):
        try:
            scale = float(scale)
        except Exception:
            scale = 1.0
        return x * scale

    fused, x = nvfuser.fuse(scaled), sample(8)
    assert_close([fused(x, 2.0), fused(x, 3.0)], [x * 2, x * 3])


@pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled], ids=["fuse", "compile"])
@pytest.mark.parametrize("update", [lambda a, b: functional.silu(a, inplace=True) * b, lambda a, b: a.mul_(b)])
def test_an_input_that_needs_a_gradient_may_be_updated(update, wrap):
    a, b = leaf(8), leaf(8)
    assert_close(*(torch.autograd.grad(each(a.clone(), b).sum(), [a, b]) for each in (wrap(update), update)))


@pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled], ids=["fuse", "compile"])
def test_gradients_keep_out_of_autocast_where_the_function_did(wrap):
    def product(a, b):
        with torch.autocast(DEVICE, enabled=False):
            return (a @ b).sin()

    a, b = leaf(4, 8), sample(8, 8)
    with torch.autocast(DEVICE, torch.bfloat16):
        results = wrap(product)(a, b), product(a, b)
    assert_close(*(torch.autograd.grad(each.sum(), a) for each in results))


def frames_of(call):
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    call()
    sys.setprofile(None)
    return frames


def takes_the_shortcut(call):
    return "_signature" not in frames_of(call)


def test_a_warm_call_stays_in_native_code():
    fused, x, y = nvfuser.fuse(swiglu), sample(4, 8), sample(4, 8)
    fused(x, y)
    assert frames_of(functools.partial(fused, x, y)) == ["fused", "is_dynamo_compiling"]


def test_a_warm_call_is_seen_by_a_report_and_refused_under_a_transform():
    fused, x = nvfuser.fuse(torch.sin), sample(8)
    fused(x)
    with nvfuser.report() as report:
        fused(x)
    assert len(report.graphs) == 1
    with pytest.raises(RuntimeError, match=r"torch\.func"):
        torch.vmap(lambda y: y + fused(x))(x)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="forward-mode"):
        fused(x)


def test_arguments_that_are_too_many_for_a_key_have_none():
    many, deep = (1,) * 65, tuple(torch.empty([1] * 20) for _ in range(32))
    assert [nvfuser._C.shortcut_key(*each, []) for each in ((many, {}), (deep, {}), ((), {"a" * 9000: 1}))] == [
        None
    ] * 3


def test_a_warm_call_of_plain_tensors_tells_every_difference(device):
    def function(x, y):
        return x * 2 + y

    def check(x, y):
        for _ in range(2):
            result, expected = fused(x, y), function(x, y)
            torch.testing.assert_close(result, expected, check_stride=True)
            assert result.requires_grad == expected.requires_grad

    fused = nvfuser.fuse(function)
    x, y = (torch.randn(4, 4, device=device) for _ in range(2))
    check(x, y)
    assert takes_the_shortcut(lambda: fused(x, y))

    for other in x.t(), x[:1], x[0], x.double(), x.int(), torch.nn.Parameter(x.clone()), y, x.cfloat(), (x * 1j).conj():
        check(other, other if other is y else other.clone().detach())
    with torch.no_grad():
        check(torch.nn.Parameter(x.clone()), y)
    with pytest.raises(TypeError, match="must be dense"):
        fused(x.to_sparse(), y)


def test_a_warm_call_tells_numbers_and_keywords_apart(device):
    def function(x, scale=None, shift=None):
        x = x if scale is None else x * scale
        return x if shift is None else x + shift

    fused = nvfuser.fuse(function)
    x = torch.ones(4, dtype=torch.bool, device=device)
    calls = [((each,), {}) for each in (0.0, -0.0, 0, False, 1, True, 1.0, 2**40, None)]
    calls += [((), {"scale": 2, "shift": 3}), ((), {"shift": 2, "scale": 3}), ((2,), {}), ((), {"shift": 2})]
    for args, kwargs in calls * 3:
        result, expected = fused(x, *args, **kwargs), function(x, *args, **kwargs)
        assert_close(result, expected)
        assert torch.equal(result.signbit(), expected.signbit())

    assert takes_the_shortcut(lambda: fused(x, 0.0))
    assert takes_the_shortcut(lambda: fused(x, shift=2, scale=3))

    x = x.float()
    for scale in [0.5, 1.5, 2.5] * 2:
        assert_close(fused(x, scale=scale), x * scale)
    assert not takes_the_shortcut(lambda: fused(x, scale=2.5))  # a float that has changed is an argument of the kernel


@pytest.mark.parametrize(
    "view", [lambda x: x[:2], torch.t, torch.detach, lambda x: x], ids=["slice", "t", "detach", "x"]
)
def test_a_view_of_what_was_written_shares_its_memory_in_every_call(view, device):
    fused = nvfuser.fuse(lambda x: view(x.mul_(2)))
    for _ in range(3):
        x, expected = (torch.ones(3, 4, device=device) for _ in range(2))
        fused(x).add_(10)
        view(expected.mul_(2)).add_(10)
        assert_close(x, expected)


@pytest.mark.parametrize("offset_of", [torch.Tensor.storage_offset, lambda _: 4], ids=["read", "fixed"])
def test_a_function_that_addresses_storage_follows_the_offset(offset_of, device):
    def window(x):
        return x.as_strided((2,), (1,), offset_of(x)) * 3

    fused = nvfuser.fuse(window)
    whole = torch.arange(8.0, device=device, requires_grad=True)
    for start in 4, 3, 4, 2:
        results = [each((whole * 1)[start : start + 4]) for each in (fused, window)]
        assert_close(*results)
        assert_close(*(torch.autograd.grad(each.sum(), whole) for each in results))


def test_a_trace_made_in_inference_mode_serves_no_other(device):
    @nvfuser.fuse
    def function(x):
        with torch.enable_grad():
            return x * 2

    x = torch.ones(4, device=device, requires_grad=True)
    with torch.inference_mode():
        function(x)
    with torch.no_grad():
        assert function(x).requires_grad


def test_dtypes_that_dlpack_confuses_have_their_own_keys():
    dtypes = torch.uint8, torch.uint4, torch.int8, torch.bool, torch.float16, torch.bfloat16
    keys = {nvfuser._C.shortcut_key((torch.empty(2, dtype=each),), {}, []) for each in dtypes}
    assert len(keys) == len(dtypes)


@pytest.mark.parametrize("write", [lambda x, out: torch.add(x, 1, out=out), lambda x, out: out.resize_(8).copy_(x)])
def test_enlarging_an_argument_is_refused(write):
    for out in torch.empty(0, device=DEVICE), sample(20)[3:5]:
        with pytest.raises(RuntimeError, match="enlarges an argument"):
            nvfuser.fuse(write)(sample(8), out)
