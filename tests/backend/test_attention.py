"""Which of torch's kernels compiled attention asks for, and with what."""

import contextlib
import functools
import math

import pytest
import torch
import transformers
from efficient_kernel import efficient_kernel_on_cpu
from support import DEVICE, assert_close, sample
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.attention import remedies
from nvfuser._backend.lowering.compiled import CompiledGraph

from .comparing import assert_like_eager, compiled, copied, leaf, outcome, traced_graphs

pytestmark = pytest.mark.usefixtures("on_reference")
both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])

# On a GPU only the kernels for 16 bits share heads.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float32
TOLERANCES = {torch.float32: {"rtol": 1e-3, "atol": 1e-4}, torch.bfloat16: {"rtol": 0.05, "atol": 0.05}}


class Kernels(TorchDispatchMode):
    """The arguments of each fused kernel that runs."""

    supports_higher_order_operators = True

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        # Checkpointing passes a kernel to an op that looks after the generator.
        called = [op, *args] if isinstance(op, torch._ops.HigherOrderOperator) else [op]
        if kernel := next((each for each in called if str(each).startswith("aten._scaled_dot_product")), None):
            own = args[[each is kernel for each in called].index(True) :]
            given = dict(zip((each.name for each in kernel._schema.arguments), own, strict=False)) | (kwargs or {})
            self.calls.append({"is_causal": False, "bias": given.get("attn_bias", given.get("attn_mask"))} | given)
        return op(*args, **kwargs or {})


@pytest.fixture
def kernels(monkeypatch):
    """Only compiled graphs are watched, since neither route compiles under a mode."""
    watcher, call = Kernels(), CompiledGraph.__call__

    def watched(graph, inputs):
        with watcher:
            return call(graph, inputs)

    monkeypatch.setattr(CompiledGraph, "__call__", watched)
    return watcher.calls


@pytest.fixture
def efficient(monkeypatch):
    """The kernel that gives a bias its gradient, of which the CPU has only a model."""
    with efficient_kernel_on_cpu() if DEVICE == "cpu" else contextlib.nullcontext():
        if DEVICE == "cpu":
            monkeypatch.setattr(remedies, "suits_efficient_kernel", lambda call: call.attn_mask.stride(-1) == 1)
        yield


def operands(length=6, heads=4, dtype=torch.float32):
    return [leaf(2, count, length, 8, dtype=dtype) for count in (4, heads, heads)]


def positions(q):
    return torch.arange(q.shape[-2], device=q.device)


def causal(q):
    return positions(q) <= positions(q)[:, None]


def formulas(report):
    return {reason: count for graph in report.graphs for reason, count in graph.formulas.items()}


def check(function, inputs, wrap=compiled):
    report = assert_like_eager(function, inputs, wrap=wrap, kernels=..., **TOLERANCES[inputs[0].dtype])
    assert not formulas(report)
    return report


def stored(x):
    """How many elements its memory spans."""
    return max(size * stride for size, stride in zip(x.shape, x.stride(), strict=True))


@both_routes
@pytest.mark.parametrize("is_causal", [False, True])
def test_a_mask_that_is_proved_is_dropped(wrap, kernels, is_causal):
    def function(q, k, v):
        return attend(q, k, v, causal(q) if is_causal else (positions(q)[:, None] >= 0).expand(2, 1, 6, 6))

    check(function, operands(), wrap)
    assert [(call["bias"], call["is_causal"]) for call in kernels] == [(None, is_causal)] * 2


def test_inference_mode(kernels):
    with torch.inference_mode():
        check(lambda q, k, v: attend(q, k, v, causal(q)), [each.detach() for each in operands(16)])
    assert [call["is_causal"] for call in kernels] == [True]


def test_a_proof_holds_for_every_size_of_its_trace(kernels):
    def function(q, k, v):
        window = causal(q) & (positions(q) > positions(q)[:, None] - 20)
        return attend(q, k, v, causal(q)), attend(q, k, v, window)

    fast = compiled(function, dynamic=True)
    for length in 16, 32:
        check(function, [each.detach() for each in operands(length)], lambda _: fast)
    assert [call["is_causal"] for call in kernels] == [True, False] * 2
    assert traced_graphs() == 1


def test_a_mask_is_read_as_it_is_at_the_call(kernels):
    def function(q, k, v):
        mask = causal(q)
        first = attend(q, k, v, mask[None, None])
        mask[:, 1].fill_(True)
        return first, attend(q, k, v, mask[None, None])

    check(function, [each.detach() for each in operands(16)])
    assert [call["is_causal"] for call in kernels] == [True, False]


def test_the_repeats_of_a_mask_are_not_stored(kernels):
    def function(q, k, v, lengths):
        return attend(q, k, v, ((positions(q) < lengths) & (positions(q)[:, None] >= 0)).expand(2, 4, 16, 16))

    check(function, [*operands(16), torch.tensor([16, 3], device=DEVICE).view(2, 1, 1, 1)])
    assert [stored(call["bias"]) for call in kernels] == [2 * 16] * 2


@both_routes
@pytest.mark.parametrize("length", [8, 11])
def test_a_learned_bias_is_made_dense_once_for_the_batch(wrap, kernels, efficient, length):
    def function(q, k, v, table):
        bias = torch.where((positions(q)[:, None] >= 0).expand(2, 1, length, length), table.permute(2, 0, 1), -1e38)
        return attend(q, k, v, bias, scale=1.0)

    check(function, [*operands(length), leaf(length, length, 4)], wrap)
    assert [stored(call["bias"]) for call in kernels] == [4 * length * math.ceil(length / 8) * 8] * 2


def test_an_expanded_bias_gets_a_gradient_for_each_element(kernels, efficient):
    inputs = [*operands(), sample(6, 6).t().expand(2, 4, 6, 6).requires_grad_()]
    gradients = (torch.autograd.grad(each(*inputs).square().sum(), inputs) for each in (compiled(attend), attend))
    assert_close(*gradients, **TOLERANCES[torch.float32])
    assert stored(kernels[0]["bias"]) == 6 * 8


def test_autocast_does_not_store_the_repeats(kernels, efficient):
    def function(q, k, v, bias):
        with torch.autocast(DEVICE, torch.bfloat16):
            return attend(q, k, v, bias.t().expand(2, 4, 8, 8))

    assert_like_eager(function, [*operands(8), leaf(8, 8)], kernels=..., **TOLERANCES[torch.bfloat16])
    assert (kernels[0]["bias"].dtype, stored(kernels[0]["bias"])) == (torch.bfloat16, 8 * 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["mask", "bias", "learned"])
def test_hidden_rows_are_as_in_the_formula(kernels, request, kind, dtype):
    if kind == "learned":
        request.getfixturevalue("efficient")
    bias = sample(2, 1, 6, 6, dtype=dtype)
    bias[0, 0, 1] = bias[1, 0, 4, 4:] = -math.inf
    bias[0, 0, 3] = bias[1, 0, 4, :4] = torch.finfo(dtype).min
    bias[1, 0, 2] = -1e12
    given = bias.isfinite() if kind == "mask" else bias.requires_grad_(kind == "learned")

    def function(q, k, v, given):  # no kernel takes such a query, so eager runs the formula
        return attend(q.mT.contiguous().mT, k, v, given).mul_(2)

    check(function, [*operands(dtype=dtype), given])
    assert len(kernels) == 2


def test_operands_may_be_written_afterwards_as_with_the_formula(kernels, efficient):
    def function(q, k, v, bias):
        q, k = q * 2, k * 2
        return attend(q, k, v, bias.t()).add_(1) + q.mul_(3) + k.mul_(3)

    check(function, [*operands(), leaf(6, 6)])
    assert len(kernels) == 2


def test_operands_without_heads_reach_a_kernel(kernels):
    check(lambda q, k, v: attend(q, k, v, causal(q)), [each[0].detach().requires_grad_() for each in operands()])
    assert [call["is_causal"] for call in kernels] == [True] * 2


def test_nothing_is_copied_around_the_kernel(efficient):
    def function(q, k, v, bias, weight):
        return attend(q + 1, k + 1, v + 1, bias.t()).transpose(1, 2).reshape(16, 32) @ weight

    forward, _ = check(function, [*operands(8), leaf(8, 8), leaf(32, 3)]).graphs
    assert forward.fused["aten.clone"] == 1  # of the bias


def test_a_returned_result_is_not_the_one_that_the_kernel_saved(efficient):
    def function(q, k, v, bias):
        return attend(q, k, v, bias.t()).transpose(1, 2).reshape(12, 32)

    inputs = [*operands(), leaf(6, 6)]
    gradients = (torch.autograd.grad(each(*inputs).mul_(3).sum(), inputs) for each in (compiled(function), function))
    assert_close(*gradients, **TOLERANCES[torch.float32])


def repeated(x):
    return x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


def shared_heads(kernels):
    return [call["key"].shape[1] == call["value"].shape[1] == 2 for call in kernels]


@both_routes
@pytest.mark.parametrize("repeat", [repeated, lambda x: x.repeat_interleave(2, 1)], ids=["expand", "interleave"])
def test_repeated_heads_are_shared(wrap, kernels, repeat):
    check(lambda q, k, v: attend(q, repeat(k), repeat(v * 2), causal(q)), operands(heads=2, dtype=HALF), wrap)
    assert shared_heads(kernels) == [True, True]


def test_tiled_heads_are_not_shared(kernels):
    def tiled(x):
        return x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)

    check(lambda q, k, v: attend(q, tiled(k), tiled(v)), operands(heads=2, dtype=HALF))
    assert shared_heads(kernels) == [False, False]


def test_a_hook_sees_the_gradient_of_each_repeat(kernels):
    def function(q, k, v, factors):
        keys = repeated(k)
        keys.register_hook(lambda gradient: gradient * factors)
        return attend(q, keys, repeated(v))

    check(function, [*operands(heads=2, dtype=HALF), sample(4, 1, 1, dtype=HALF)], nvfuser.fuse)
    assert shared_heads(kernels) == [True, False]


@pytest.mark.gpu
def test_heads_stay_repeated_for_a_kernel_that_cannot_share_them(kernels):
    inputs = [*operands(16, 2, HALF), sample(16, 16, dtype=HALF)]
    with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        check(lambda q, k, v, bias: attend(q, repeated(k), repeated(v), bias), inputs)
        check(functools.partial(attend, enable_gqa=True), inputs)
    assert len(kernels) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 128])
def test_shared_heads_with_a_mask(queries):
    def function(q, k, v, lengths):
        mask = torch.arange(128, device=DEVICE) < lengths
        return attend(q, repeated(k * 2), repeated(v * 2), mask.expand(2, 1, queries, 128))

    inputs = [leaf(2, 4, queries, 64, dtype=HALF), *(leaf(2, 2, 128, 64, dtype=HALF) for _ in "kv")]
    inputs.append(torch.tensor([128, 50], device=DEVICE).view(2, 1, 1, 1))
    assert not formulas(assert_like_eager(function, inputs, rtol=0.05, atol=0.15))


@both_routes
def test_checkpointing_replays_the_same_call(wrap, kernels):
    def block(q, k, v, mask):
        return attend(q, repeated(k), repeated(v), mask).sin()

    check(
        lambda q, k, v: checkpoint(block, q, k, v, causal(q), use_reentrant=False), operands(heads=2, dtype=HALF), wrap
    )
    assert {(call["bias"], call["is_causal"]) for call in kernels} == {(None, True)}


@both_routes
def test_torchs_own_module(wrap, kernels):
    module = torch.nn.MultiheadAttention(16, 2, device=DEVICE)

    def function(x, parameters):
        options = {"attn_mask": ~causal(x[:, 0]), "need_weights": False}
        return torch.func.functional_call(module, parameters, (x, x, x), options)[0]

    check(function, [leaf(6, 3, 16), copied(dict(module.named_parameters()))], wrap)
    assert [(call["bias"], call["is_causal"]) for call in kernels] == [(None, True)] * 2


@both_routes
def test_the_report_says_why_the_formula_runs(wrap):
    def twice(q, k, v):
        return attend(attend(q, k, v), k, v)

    q, k, v = operands()
    report = assert_like_eager(twice, [q, k[:1], v[:1]], wrap=wrap, kernels=...)
    assert formulas(report) == {"query, key and value are broadcast along the batch or the heads": 2}
    assert "slow: 2 attention as the formula, which stores every score, because query" in str(report)


def test_the_users_choice_of_the_formula_stands(kernels):
    with sdpa_kernel(SDPBackend.MATH), nvfuser.report() as report:
        outcome(compiled(lambda q, k, v: attend(q, k, v, causal(q))), operands())
    assert (kernels, formulas(report)) == ([], {"torch's fused kernels are switched off": 1})


def test_frozen_operands_keep_the_formula_for_a_learned_bias(efficient):
    inputs = [*(each.detach() for each in operands()), leaf(6, 6)]
    report = assert_like_eager(lambda q, k, v, bias: attend(q, k, v, bias.t()), inputs, kernels=...)
    assert formulas(report) == {"only its bias needs a gradient": 1}


def test_a_language_model_gets_causal_attention_with_shared_heads(kernels):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(vocab_size=32, num_hidden_layers=1, head_dim=8, use_cache=False, **sizes)
    model, ids = transformers.Qwen3Model(config).to(DEVICE, HALF), torch.randint(32, (2, 12), device=DEVICE)
    with torch.no_grad():
        assert_close(*(each(ids).last_hidden_state for each in (compiled(model), model)), **TOLERANCES[HALF])
    assert [(call["bias"], call["is_causal"]) for call in kernels] == [(None, True)]
    assert shared_heads(kernels) == [True]
