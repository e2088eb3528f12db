"""Products of few rows fuse with their neighbours in compiled models."""

import pytest
import torch
from support import DEVICE, assert_close, counting, sample
from torch.nn import functional

import nvfuser

from .comparing import assert_like_eager, compiled, leaf, left_to_torch

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 0), reason="needs sm_80")

BF16 = torch.bfloat16
ROUGHLY = {"rtol": 3e-2, "atol": 3e-2}
both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])


def narrow(*shape):
    return sample(*shape, dtype=BF16)


def weight(features, depth):
    return narrow(features, depth) * depth**-0.5


def block(attended, hidden, out, gain, gate, up, down):
    hidden = hidden + functional.linear(attended, out)
    normed = functional.rms_norm(hidden, gain.shape, gain, 1e-6)
    return hidden + functional.linear(
        functional.silu(functional.linear(normed, gate)) * functional.linear(normed, up), down
    )


@both_routes
@pytest.mark.parametrize("rows", [1, 8])
def test_a_gated_block_is_three_kernels(rows, wrap):
    inputs = [
        narrow(rows, 64),
        narrow(rows, 64),
        weight(64, 64),
        narrow(64),
        weight(96, 64),
        weight(96, 64),
        weight(64, 96),
    ]
    assert not left_to_torch(assert_like_eager(block, inputs, wrap=wrap, kernels=3, **ROUGHLY))


def int8_linear(x, packed, scale):
    return functional.linear(x, packed.to(x.dtype)) * scale[:, 0]


def int8_as_torchao_writes_it(x, packed, scale):
    return torch.mm(x, packed.t().to(x.dtype)) * scale[:, 0]


def int4_linear(x, packed, scale):
    nibbles = torch.stack((packed & 15, packed >> 4), -1).flatten(1).unflatten(1, (2, -1))
    return functional.linear(x, ((nibbles.to(x.dtype) - 8) * scale[..., None]).flatten(1))


def float8_linear(x, packed, scale):
    return functional.linear(x, packed.to(x.dtype) * scale[:, :1])


@pytest.mark.parametrize(
    ("function", "dtype", "length"),
    [
        (int8_linear, torch.int8, 128),
        (int8_as_torchao_writes_it, torch.int8, 128),
        (int4_linear, torch.uint8, 64),
        (float8_linear, torch.float8_e4m3fn, 128),
    ],
)
def test_quantised_weights_are_never_stored(function, dtype, length):
    packed = torch.randint(120, (24, length), device=DEVICE).to(dtype)
    inputs = narrow(2, 128), packed, narrow(24, 2) / 512
    with counting() as counts:
        assert_close(compiled(function)(*inputs), function(*inputs), **ROUGHLY)
    assert counts["kernel_launches"] == 1


@torch.no_grad()
def test_a_batch_of_single_tokens_may_vary():
    model = torch.nn.Sequential(torch.nn.RMSNorm(32), torch.nn.Linear(32, 64), torch.nn.SiLU(), torch.nn.Linear(64, 8))
    fast = compiled(model.to(DEVICE, BF16), dynamic=True)
    with nvfuser.report() as report:
        for batch, library_calls in (3, 0), (9, 0), (70, 2), (70, 2), (70, 2):
            x = narrow(batch, 1, 32)
            with counting() as counts:
                assert_close(fast(x), model(x), **ROUGHLY)
            assert counts["library_calls"] == library_calls
    assert [graph.left for graph in report.graphs] == [{}]


def test_a_vector_and_a_bias():
    def function(matrix, vector, x, bias):
        return torch.mv(matrix, vector), functional.linear(x, matrix, bias)

    assert_like_eager(function, [weight(24, 32), narrow(32), narrow(2, 3, 32), narrow(24)], kernels=2, **ROUGHLY)


def test_gradients_flow_through_a_generated_product():
    inputs = [leaf(4, 32, dtype=BF16), weight(24, 32).requires_grad_(), leaf(24, dtype=BF16)]
    report = assert_like_eager(lambda *operands: functional.gelu(functional.linear(*operands)), inputs, **ROUGHLY)
    assert report.graphs[0].fused["aten.addmm"] == 1


@pytest.mark.parametrize(
    ("function", "rows", "dynamic", "reason"),
    [
        (functional.linear, 100, False, "it has too few tiles to fill the GPU"),
        (functional.linear, 4, True, "its sizes may vary"),
        (torch.mm, 4, False, "its weight is not stored with the summed axis innermost"),
    ],
)
def test_the_report_says_why_torch_runs_a_product(function, rows, dynamic, reason):
    with nvfuser.report() as report:
        compiled(lambda x, w: function(x, w) + 1, dynamic=dynamic)(narrow(rows, 32), weight(32, 32))
    assert report.graphs[0].left == {("aten.mm", reason): 1}


@torch.no_grad()
@pytest.mark.parametrize("batch", [1, 2])
def test_a_decoding_step_has_five_launches_for_each_layer(batch):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=100, **sizes)
    model = transformers.LlamaForCausalLM(config).to(DEVICE, BF16).eval()
    tokens = torch.randint(100, (batch, 8), device=DEVICE)

    def decoded(step):
        cache = transformers.StaticCache(config=config, max_cache_len=16)
        model(input_ids=tokens[:, :5], past_key_values=cache)
        logits = [step(input_ids=tokens[:, at : at + 1].clone(), past_key_values=cache).logits for at in (5, 6, 7)]
        return [*logits, *(layer.keys for layer in cache.layers), *(layer.values for layer in cache.layers)]

    with nvfuser.report() as report, nvfuser.PythonProfiler() as profiler:
        assert_close(decoded(compiled(model, fullgraph=True, dynamic=False)), decoded(model), **ROUGHLY)
    assert report.graphs[0].fused["aten.mm"] == 7 * 2 + 1
    names = [kernel.name for profile in profiler.profiles for kernel in profile.kernel_profiles]
    assert sum(name.startswith("nvfuser_product") for name in names) == 3 * (4 * 2 + 1)
    assert sum(name.startswith("nvfuser_attention") for name in names) == 3 * 2
    # The embedding, the logits and the caches' positions take one more each.
    assert len(names) == 3 * (5 * 2 + 3)
    assert not report.graphs[0].left
