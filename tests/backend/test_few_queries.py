"""Compiled attention with a few queries is one generated kernel, however it is spelt."""

import math
import re

import pytest
import torch
import transformers
from attending import operands
from support import DEVICE, assert_close, sample
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend

import nvfuser

from .comparing import assert_like_eager, compiled, left_to_torch

pytestmark = pytest.mark.skipif(
    DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0), reason="older GPUs use torch's kernels"
)
both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])
TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def check(function, inputs, wrap=compiled, kernels=1, dtype=None):
    tolerance = TOLERANCES[dtype or inputs[0].dtype]
    report = assert_like_eager(function, inputs, wrap=wrap, kernels=kernels, rtol=tolerance, atol=tolerance)
    assert left_to_torch(report) == set()
    assert not any(graph.formulas for graph in report.graphs)


def repeated(x, group):
    return x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2)


def by_hand(q, k, v, bias):
    scores = torch.tanh(q @ repeated(k, 2).mT / 8) * 2 + bias
    weights = scores.softmax(-1, dtype=torch.float32).to(q.dtype)
    return (weights @ repeated(v, 2)).transpose(1, 2).flatten(2), weights


@both_routes
def test_a_mask_from_a_position(wrap):
    def function(q, k, v, position):
        return attend(q, k, v, torch.arange(37, device=DEVICE).view(1, -1) <= position, enable_gqa=True)

    check(function, [*operands(batch=2, dtype=torch.bfloat16), torch.tensor(20, device=DEVICE)], wrap)


@pytest.mark.parametrize(
    ("sizes", "function"),
    [
        ({"queries": 3}, lambda q, k, v: attend(q, k, v, is_causal=True, scale=0.7, enable_gqa=True)),
        ({"queries": 8, "dtype": torch.float16}, lambda q, k, v: attend(q, repeated(k, 2), repeated(v, 2))),
        ({"group": 1, "width": 5}, lambda q, k, v: attend(q[0], k[0], v[0])),
        ({"group": 1}, lambda q, k, v: attend(q[0, 0], k[0, 0], v[0, 0])),
        ({"group": 1, "batch": 3}, lambda q, k, v: attend(q, k[:1], v[:1])),
    ],
    ids=["causal", "repeated", "three_axes", "two_axes", "shared_by_the_batch"],
)
def test_each_form_of_the_call(sizes, function):
    check(function, operands(**sizes))


@pytest.mark.parametrize("is_bias", [False, True])
def test_a_row_that_is_all_hidden_gives_zeros(is_bias):
    mask = sample(2, 1, 2, 37, dtype=torch.bool)
    mask[0], mask[1, 0, 1] = False, False
    inputs = [*operands(batch=2, group=1, queries=2), sample(37).where(mask, -math.inf) if is_bias else mask]
    with nvfuser.report() as report:
        result = compiled(attend)(*inputs)
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(result, attend(*inputs), rtol=1e-4, atol=1e-4)
    assert not result[0].any()
    assert left_to_torch(report) == set()


def test_autocast():
    with torch.autocast(DEVICE, torch.bfloat16):
        check(attend, [*operands(group=1), sample(1, 37)], dtype=torch.bfloat16)


def test_one_trace_serves_a_growing_cache():
    def function(q, k, v, new):
        k, v = torch.cat([k, new], 2), torch.cat([v, new], 2)
        return attend(q, k, v, enable_gqa=True), k, v

    fast = compiled(function, dynamic=True)
    for keys in 19, 45:
        check(function, [*operands(heads=3, keys=keys), sample(1, 3, 1, 16)], lambda _: fast, kernels=...)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@both_routes
def test_attention_that_is_written_by_hand(wrap):
    inputs = [*operands(batch=2, queries=2, dtype=torch.bfloat16), sample(2, 37, dtype=torch.bfloat16)]
    check(lambda *given: by_hand(*given)[0], inputs, wrap)


@pytest.mark.parametrize(
    "function",
    [lambda *given: by_hand(*given, 0)[0], lambda q, k, v: attend(q, repeated(k, 2), repeated(v, 2))],
    ids=["by_hand", "by_call"],
)
def test_sizes_that_tracing_reads_off_the_scores(function):
    fast = compiled(function, dynamic=True)
    for batch, keys in (2, 19), (3, 45):
        check(function, operands(batch=batch, heads=batch, keys=keys, dtype=torch.bfloat16), lambda _: fast)


@pytest.mark.parametrize(
    "weigh",
    [
        lambda scores: scores.softmax(-1).nan_to_num(),
        lambda scores: scores.log_softmax(-1).exp(),
        lambda scores: scores.softmax(-2),
        lambda scores: (scores / 4).exp(),
    ],
    ids=["changed_weights", "two_exponentials", "over_the_queries", "no_maximum"],
)
def test_other_weights_keep_the_librarys_products(weigh):
    report = assert_like_eager(lambda q, k, v: weigh(q @ k.mT) @ v, operands(group=1, queries=3), rtol=1e-4, atol=1e-4)
    assert left_to_torch(report) == {"aten.bmm"}


@pytest.mark.parametrize("trains", [False, True])
def test_two_calls_with_the_same_scores_store_none(trains):
    def function(q, k, v, gain):
        return (attend(q, k, v) + attend(q, k, v * v)) * gain

    with nvfuser.PythonProfiler() as profiler:
        report = assert_like_eager(
            function, [*operands(group=1), sample(1).requires_grad_(trains)], rtol=1e-4, atol=1e-4
        )
    names = [kernel.name for profile in profiler.profiles for kernel in profile.kernel_profiles]
    assert sum(name.startswith("nvfuser_attention") for name in names) == 1
    assert "aten.bmm" not in left_to_torch(report)


def test_scores_of_keys_that_are_then_overwritten():
    def function(q, k, v, slot):
        weights = (q @ k.mT).softmax(-1)
        for cache in k, v:
            cache.index_copy_(2, slot, q)
        return weights @ v

    check(function, [*operands(group=1), torch.tensor([3], device=DEVICE)], kernels=...)


def test_repeated_heads_are_not_stored_before_a_torch_call():
    def function(x, k, v, slot):
        k, v = (repeated(cache.index_copy_(2, slot, x[:, :2] * 2), 2) for cache in (k, v))
        return attend(x.sort().values, k, v)

    inputs = [*operands(keys=100, dtype=torch.bfloat16), torch.tensor([3], device=DEVICE)]
    with nvfuser.PythonProfiler() as profiler:
        assert_like_eager(function, inputs, rtol=3e-2, atol=3e-2)
    written = [kernel.output_bytes for call in profiler.profiles for kernel in call.kernel_profiles]
    assert sum(written) < inputs[1].nbytes / 4


def only(*backends):
    def function(*inputs):
        with sdpa_kernel(list(backends)):
            return attend(*inputs)

    return function


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(
    ("function", "sizes", "needs_gradient"),
    [
        (attend, {"group": 1, "queries": 9}, False),
        (attend, {"group": 1}, True),
        (attend, {"group": 1, "dtype": torch.float64}, False),
        (only(SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION), {"group": 1}, False),
        (only(SDPBackend.MATH), {"group": 1}, False),
        (lambda *given: attend(*given, enable_gqa=True), {"group": 17, "dtype": torch.float16}, False),
        (lambda *given: by_hand(*given, 0), {}, False),
        (lambda *given: by_hand(*given, 0)[0], {}, True),
    ],
    ids=["many_queries", "gradient", "float64", "kernels", "formula", "large_group", "weights", "gradient_by_hand"],
)
def test_what_stays_with_torch(function, sizes, needs_gradient):
    inputs = [each.requires_grad_(needs_gradient) for each in operands(**sizes)]
    report = assert_like_eager(function, inputs, kernels=..., rtol=4e-3, atol=4e-3)
    assert any(re.search("bmm|scaled_dot_product", op) for op in left_to_torch(report))


@pytest.mark.parametrize(("name", "spelling"), [("Llama", "sdpa"), ("Qwen3", "sdpa"), ("Gemma2", "eager")])
def test_a_model_attends_in_one_kernel_for_each_layer(name, spelling):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(
        **sizes, head_dim=16, num_hidden_layers=2, vocab_size=50, attn_implementation=spelling
    )
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    prompt, room = torch.randint(5, 50, (2, 9), device=DEVICE), 600
    caches = [transformers.StaticCache(config=config, max_cache_len=room) for _ in range(2)]
    fast = compiled(model, fullgraph=True)
    with torch.no_grad():
        for cache in caches:
            model(input_ids=prompt, past_key_values=cache)
        token = prompt[:, :1].clone()
        with nvfuser.PythonProfiler() as profiler:
            found = fast(input_ids=token, past_key_values=caches[0]).logits
        assert_close(found, model(input_ids=token, past_key_values=caches[1]).logits, rtol=1e-4, atol=1e-5)
    kernels = [kernel for call in profiler.profiles for kernel in call.kernel_profiles]
    assert sum(kernel.name.startswith("nvfuser_attention") for kernel in kernels) == 2
    # So no kernel stores a mask, the scores, or a copy of a cache.
    assert max(kernel.output_bytes for kernel in kernels) < room
