"""`fuse` leaves open the sizes that change."""

import math
import types

import pytest
import torch
from support import assert_close, counting, sample
from torch import nn
from torch.nn import functional

import nvfuser

from .comparing import leaf, outcome
from .counting_runs import counting_runs
from .test_fuse import takes_the_shortcut

pytestmark = pytest.mark.usefixtures("on_reference")


def traces_among(function, calls):
    """Compare each call with eager's, and return the places of those that ran the function's Python."""
    (fused, runs), traced = counting_runs(function), []
    for place, inputs in enumerate(calls):
        expected, before = outcome(function, inputs), runs()
        assert_close(outcome(fused, inputs), expected)
        traced += [place] * (runs() > before)
    return traced


def test_one_trace_serves_the_sizes_after_the_first(monkeypatch):
    def function(x, weight):
        rows, _ = x.shape
        return (functional.silu(x) * weight).view(rows * 2, -1).sum(0) / rows

    monkeypatch.setenv("NVFUSER_ENABLE", "emulate")
    with counting() as counts:
        assert traces_among(function, [[leaf(rows, 4), leaf(4)] for rows in (3, 5, 7, 3)]) == [0, 1]
    assert counts["kernel_launches"] >= 8


def test_each_axis_is_opened_when_it_changes_and_small_sizes_are_apart():
    shapes = (3, 4), (5, 4), (6, 4), (6, 6), (2, 9), (1, 9), (1, 5), (0, 5), (7, 3)
    assert traces_among(lambda x: (x + 1).sum(0), [[sample(*each)] for each in shapes]) == [0, 1, 3, 5, 7]


def test_a_branch_on_a_size_has_a_trace_for_each_side():
    def function(x):
        return x.sin() if x.shape[0] > 8 else x.cos()

    assert traces_among(function, [[sample(size)] for size in (3, 4, 9, 8, 20, 2)]) == [0, 1, 2]


def test_strides_and_relations_of_sizes_are_checked():
    calls = [[sample(size, 3), sample(size, 3)] for size in (2, 4, 5)]
    calls += [[sample(3, 5).t(), sample(5, 3)], [sample(6, 3), sample(1, 3)]]
    assert traces_among(lambda x, y: (x + y).reshape(-1), calls) == [0, 1, 3, 4]


def test_a_mistake_in_sizes_is_an_error_and_closes_nothing():
    fused, runs = counting_runs(torch.add)
    for size in 2, 3, 4, 5:
        with pytest.raises(RuntimeError, match="broadcast"):
            fused(sample(size), sample(size + 1))
    fused(sample(6), sample(6))
    before, x = runs(), sample(7)
    assert_close(fused(x, x + 1), 2 * x + 1)
    assert runs() == before


def test_integers_and_floats_that_change_with_the_sizes():
    calls = [[sample(size + 3), size, 1 / size] for size in range(2, 8)]
    assert traces_among(lambda x, count, rate: x[:count] * rate + count, calls) == [0, 1, 2]


def test_an_open_integer_may_become_negative():
    calls = [[sample(3), each] for each in (3, 4, 5, -3)]
    assert traces_among(lambda x, n: x * int(abs(n) ** 0.5), calls)[-1] == 3


def inverse_or_zero(rate):
    try:
        return 1 / (1 - rate)
    except ZeroDivisionError:
        return 0.0


@pytest.mark.parametrize(("scale", "odd"), [(inverse_or_zero, 1.0), (lambda rate: rate**0.5, -4.0)])
def test_an_open_float_fails_where_python_would(scale, odd):
    def function(x, rate):
        return x * scale(rate)

    assert traces_among(function, [[sample(3), each] for each in (0.5, 0.25, 0.75, odd)]) == [0, 1, 3]
    assert traces_among(function, [[sample(3), each] for each in (0.5, odd)]) == [0, 1]


def handled(size):
    try:
        return {9: 2}.get(size, 1)
    except TypeError:
        return 1


@pytest.mark.parametrize(
    "scale",
    [
        lambda n: 2 if isinstance(n, int) and n > 8 else 1,
        lambda n: 2 if type(n) is int and n > 8 else 1,
        lambda n: 2 if (n > 8) is True else 1,
        lambda n: 2 if f"{n}" == "9" else 1,
        lambda n: 1 + isinstance(n, int),
        handled,
        lambda n: sum(range(n)),
        lambda n: math.sqrt(n) * n**-0.5 * (n // 2) * max(n, 5),
    ],
)
def test_python_cannot_tell_an_open_size_from_an_integer(scale):
    traces_among(lambda x: x * scale(x.shape[0]), [[sample(size)] for size in (3, 4, 9)])


def test_no_symbol_gets_out():
    state = types.SimpleNamespace()

    def keeps(x):
        state.shape = x.shape
        return x + 1

    for function in keeps, lambda x: (x + 1, x.shape[0]):
        traces_among(function, [[sample(size)] for size in (3, 4, 5)])
    assert [type(each) for each in state.shape] == [int]


def test_results_that_are_views_follow_the_sizes():
    def function(x):
        rows = x.shape[0]
        first, second = (x * 2).chunk(2, 1)
        return first.view(rows, 1, 2), second[rows // 2 :], x.view(2 * rows, 2)

    assert traces_among(function, [[leaf(rows, 4)] for rows in (4, 6, 9)]) == [0, 1]


def test_writes_follow_sizes_and_overlaps():
    def function(a, b):
        return a.add_(1) * b

    fused = nvfuser.fuse(function)
    for size, start in (2, 6), (3, 6), (4, 6), (5, 1), (4, 2):
        ours, theirs = (sample(12).fill_(1).cumsum(0) for _ in range(2))
        results = [each(x[:size], x[start : start + size]) for each, x in ((fused, ours), (function, theirs))]
        assert_close([results[0], ours], [results[1], theirs])


def test_an_unused_result_adds_nothing_at_any_size():
    fused = nvfuser.fuse(lambda x: (x * 2, (x * 0).sqrt()))
    for size in 3, 4, 5:
        x = leaf(size)
        assert_close(torch.autograd.grad(fused(x)[0].sum(), x)[0], torch.full_like(x, 2))


def test_a_module_takes_any_batch_and_a_warm_call_is_native():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)).to(sample(1).device)
    fused, runs = counting_runs(lambda module, x: module(x))
    for rows in 2, 3, 9:
        before, x = runs(), sample(rows, 4)
        assert_close(fused(model, x), model(x), rtol=1e-4, atol=1e-4)
    assert runs() == before
    assert takes_the_shortcut(lambda: fused(model, x))


def test_without_dynamic_each_size_is_traced(capsys):
    fused = nvfuser.fuse(dynamic=False)(lambda x: print(type(x.shape[0]).__name__, len(x)) or x + 1)
    for size in 2, 3, 4:
        fused(sample(size))
    assert set(capsys.readouterr().out.splitlines()) == {"int 2", "int 3", "int 4"}
