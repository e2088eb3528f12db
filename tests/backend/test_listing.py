"""A compiled graph is a list of steps as data, which survives pickling and frees each value at its last use."""

import gc
import operator
import pickle
import weakref

import pytest
import torch
from support import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx

from nvfuser._backend.lowering.compiled import compile_graph
from nvfuser._backend.lowering.listing import Listing
from nvfuser._backend.lowering.precompile import Precompiler
from nvfuser._backend.running.steps import Step


def listing_of(function, *inputs):
    module = make_fx(function, tracing_mode="symbolic")(*inputs)
    with Precompiler() as precompiler:
        return pickle.loads(pickle.dumps(compile_graph(module, "inference", precompiler, False, {}).listing))


def test_values_reach_torch_in_lists_and_keywords():
    def function(x, order):
        found = torch.searchsorted(x, x.sin(), sorter=order)
        return found, torch.ops.aten.index_put(x, [order[:1]], x[:1].cos()), None

    x = torch.randn(5, device=DEVICE)
    inputs = [x, x.argsort()]
    expected = function(*inputs)
    torch.testing.assert_close(tuple(listing_of(function, *inputs).load(may_plan=False)(inputs)), expected)
    assert inputs == []


def test_only_equal_regions_share_a_definition():
    def function(x):
        for factor in 0.0, 0.0, -0.0:
            x = (x * factor).sort()[0]
        return (x,)

    assert len(listing_of(function, torch.ones(5, device=DEVICE)).fusions) == 2


def test_a_value_is_freed_at_its_last_use():
    def function(x, _unused):
        return (x.sort()[0].sort()[0],)

    inputs = [torch.randn(5, device=DEVICE), torch.randn(5, device=DEVICE)]
    listing = listing_of(function, *inputs)
    references, alive = [weakref.ref(each) for each in inputs], []

    def noting(*args):
        alive.append([each() is not None for each in references])
        return torch.sort(*args)

    sorts = [step for step in listing.steps if step.function not in (tuple, operator.getitem)]
    for step in sorts:
        step.function = noting
    listing.load(may_plan=False)(inputs)
    assert alive == [[True, False], [False, False]]


def test_a_graph_of_one_fusion_empties_its_inputs_too():
    x, y = torch.randn(2, 5, device=DEVICE)
    for function in (lambda x, y: (y - x,), lambda x, y: (y - x, x), lambda x, y: (y * 2, None)):
        inputs = [x.clone(), y.clone()]
        torch.testing.assert_close(tuple(listing_of(function, *inputs).load(may_plan=False)(inputs)), function(x, y))
        assert inputs == []


def test_a_step_that_fails_frees_every_value():
    steps = [Step(torch.neg, [0], 1), Step(torch.mm, [0, 1], 2)]
    run, inputs = Listing([None, None], steps, [2]).load(may_plan=False), [torch.ones(2)]
    reference = weakref.ref(inputs[0])
    with pytest.raises(RuntimeError, match="matrix"):
        run(inputs)
    assert reference() is None


def test_a_fusion_that_fails_frees_its_inputs_at_once():
    run = listing_of(lambda x: (x.sin(),), torch.ones(2, device=DEVICE)).load(may_plan=False)
    inputs = [torch.ones(2, 2, device=DEVICE)]
    reference = weakref.ref(inputs[0])
    gc.disable()
    try:
        with pytest.raises(RuntimeError, match="input 0"):
            run(inputs)
        assert reference() is None
    finally:
        gc.enable()


def test_a_wrong_number_of_inputs_or_results_is_refused():
    run = Listing([None, None], [Step(list, [0], slice(1, 3))], [1, 2]).load(may_plan=False)
    assert run(["ab"]) == ("a", "b")
    with pytest.raises(ValueError, match="a list of 2 values"):
        run(["abc"])
    with pytest.raises(TypeError, match="only 0 inputs"):
        run([])


def test_a_fault_of_ours_gets_a_script(monkeypatch):
    run = listing_of(lambda x: (x.sin(),), torch.ones(2, device=DEVICE)).load(may_plan=False)
    monkeypatch.setattr("nvfuser._define.repro.OUR_FAULTS", RuntimeError)
    with pytest.raises(RuntimeError, match="A script that repeats this call"):
        run([torch.ones(2, 2, device=DEVICE)])
