"""`flex_attention` runs Inductor's kernel, or else says that it does not."""

import functools

import pytest
import torch
from support import DEVICE, assert_close, sample
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx
from torch.fx.experimental.symbolic_shapes import _get_placeholder_expr, free_symbols
from torch.nn.attention import flex_attention as flex

import nvfuser

from .comparing import compiled, leaf, outcome

FUSED = "Inductor's fused kernel for it is used"


def causal(_batch, _head, row, column):
    return row >= column


def attention_for(length):
    mask = flex.create_block_mask(causal, None, None, length, length, device=DEVICE)

    def attention(q, k, v, bias):
        def biased(score, _batch, _head, row, column):
            return score.tanh() + bias[row, column]

        return flex.flex_attention(q * 2, k, v, biased, mask).sin()

    return attention


def formula(q, k, v, bias):
    scores = (q * 2 @ k.mT / q.shape[-1] ** 0.5).tanh() + bias
    return (scores.masked_fill(torch.ones_like(bias).triu(1) > 0, -torch.inf).softmax(-1) @ v).sin()


def inputs_for(make, length, batch=2, width=16):
    return [*(make(batch, 2, length, width) for _ in "qkv"), make(length, length)]


def reasons(report):
    return {op: reason for graph in report.graphs for op, reason in graph.left}


@pytest.fixture
def handed_over(monkeypatch):
    """The graphs that reach Inductor's code generator. Without a GPU torch's formula stands in for that."""
    graphs = []

    def generate(module, inputs, **options):
        graphs.append(module)
        return compile_fx.compile_fx_inner(module, inputs, **options) if DEVICE == "cuda" else make_boxed_func(module)

    monkeypatch.setattr(compile_fx, "compile_fx", functools.partial(compile_fx.compile_fx, inner_compile=generate))
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)  # it refuses gradients on the CPU
    return graphs


@pytest.mark.filterwarnings("error:nvfuser")
def test_both_passes_go_to_inductor(handed_over, on_reference):
    inputs = inputs_for(leaf, 40)
    with nvfuser.report() as report:
        assert_close(outcome(compiled(attention_for(40)), inputs), outcome(formula, inputs), rtol=2e-3, atol=2e-3)
    assert reasons(report) == {"flex_attention": FUSED, "flex_attention_backward": FUSED}
    assert "aten.sin" in report.graphs[0].fused
    assert handed_over


@pytest.mark.filterwarnings("error:nvfuser")
def test_sizes_may_vary(handed_over, on_reference):
    attention = attention_for(40)
    function = compiled(lambda q, k, v, bias: attention(*(torch.cat([x, x]) for x in (q, k, v)), bias)[: len(q)])
    for batch in 3, 5, 7:
        inputs = inputs_for(sample, 40, batch)
        with nvfuser.report() as report:
            assert_close(function(*inputs), formula(*inputs), rtol=2e-3, atol=2e-3)
        assert reasons(report) == {"flex_attention": FUSED}
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 2
    # Inductor's wrapper cannot solve a size of 2 * n for n, so an input must bind that very symbol.
    examples = [node.meta["val"] for node in handed_over[-1].graph.find_nodes(op="placeholder")]
    bound = {_get_placeholder_expr(each.node) for each in examples if isinstance(each, torch.SymInt)}
    assert set() < set(free_symbols(examples)) <= bound


def test_a_refusal_is_a_warning_and_is_in_the_report(monkeypatch, on_reference):
    def refuse(*_args, **_options):
        raise NotImplementedError("heads are too narrow\nand more detail")

    monkeypatch.setattr(compile_fx, "compile_fx", refuse)
    inputs = inputs_for(sample, 8)
    for _ in range(2):  # no cache swallows the warning
        torch.compiler.reset()
        with pytest.warns(UserWarning, match=r"runs unfused.*\(heads are too narrow\)"), nvfuser.report() as report:
            assert_close(compiled(attention_for(8))(*inputs), formula(*inputs), rtol=1e-4, atol=1e-4)
        assert "stores every score" in reasons(report)["flex_attention"]


def test_a_graph_on_the_cpu_warns(monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    q = torch.randn(1, 2, 8, 16)
    with pytest.warns(UserWarning, match="runs unfused.*on a GPU"), nvfuser.report() as report:
        result = compiled(flex.flex_attention)(q, q, q)
    assert_close(result, torch.nn.functional.scaled_dot_product_attention(q, q, q))
    assert "stores every score" in reasons(report)["flex_attention"]


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:nvfuser")
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_no_scores_are_stored(mode):
    length = 4096
    mask = flex.create_block_mask(causal, None, None, length, length, device=DEVICE)
    function = compiled(lambda q: flex.flex_attention(q, q, q, block_mask=mask) * 2, mode=mode)
    q = sample(1, 8, length, 64, dtype=torch.bfloat16)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True) * 2
    function(q)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    for _ in range(3):
        assert_close(function(q), expected, rtol=0.05, atol=0.05)
    assert torch.cuda.max_memory_allocated() - before < 8 * length * length
