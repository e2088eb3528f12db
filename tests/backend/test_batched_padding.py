"""Batched products with odd sides are padded where that takes no extra pass over memory."""

import pytest
import torch
from support import DEVICE, assert_close, sample
from torch.nn import functional

import nvfuser
from nvfuser._backend.passes import batched_padding

from .comparing import Watching, assert_like_eager, compiled, leaf, outcome

SIDE = 25
ROUGHLY = {"rtol": 0.02, "atol": 0.02}


@pytest.fixture(autouse=True)
def _small_batches_count(monkeypatch):
    monkeypatch.setattr(batched_padding, "_LEAST_ELEMENTS", 1)


def aligned_products(function, inputs, fast=None):
    """Compare with eager, and say of each product whether all its rows start on 16 bytes."""

    def note(op, args, result):
        if op is torch.ops.aten.bmm.default:
            are_aligned.append(all(max(each.stride()[1:]) % 8 == 0 for each in (*args, result)))

    fast, are_aligned = fast or compiled(function), []
    assert_like_eager(function, inputs, wrap=lambda _: fast, kernels=..., **ROUGHLY)
    with Watching(note):
        outcome(fast, inputs)
    return are_aligned


def half(*shape):
    return (leaf(*shape) / 2).half().detach().requires_grad_()


def attending(weigh):
    def function(packed, bias):
        q, k, v = packed.permute(2, 0, 3, 1, 4)
        return (weigh((q / 4) @ k.mT, bias) @ v).transpose(1, 2).flatten(2)

    return function


def windows(count=4):
    return [half(count, SIDE, 3, 2, 32), half(2, SIDE, SIDE)]


def softmax(scores, bias):
    return (scores + bias).float().softmax(-1).half()


WEIGHINGS = {
    "softmax": softmax,
    "by_window": lambda x, bias: softmax(x.view(-1, 2, 2, SIDE, SIDE), bias[:, None]).view(x.shape),
    "expanded_mask": lambda x, bias: x.masked_fill((bias > 1).expand(x.shape), -torch.inf).softmax(-1),
    "negative_scores": lambda x, bias: (x.float() - 200 + bias).softmax(-1).half(),
    "nan_in_padding": lambda x, bias: softmax(x / (bias.detach().abs() + 1), bias),
    "least_in_row": lambda x, bias: (y := (x.float() + bias).exp()).sub(y.amin(-1, keepdim=True)).half() / 8,
    "mean_of_row": lambda x, bias: (x - x.mean(-1, keepdim=True)) * bias,
    "down_columns": lambda x, bias: (x + bias).softmax(-2),
    "transposed": lambda x, bias: softmax(x, bias).mT,
}


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("name", WEIGHINGS)
def test_both_products_of_attention_and_their_gradients(name):
    assert aligned_products(attending(WEIGHINGS[name]), windows()) == [True] * 6


@pytest.mark.usefixtures("on_reference")
def test_a_batch_that_varies():
    fast = compiled(function := attending(softmax))
    for count in 3, 5, 6:
        assert aligned_products(function, windows(count), fast) == [True] * 6


@pytest.mark.usefixtures("on_reference")
def test_both_directions_drop_the_same_weights():
    def function(q, k, v):
        weights = functional.dropout(((q * 2) @ (k * 2).mT).softmax(-1), 0.25)
        return (weights @ (v * 1)) * 1

    v = torch.eye(SIDE, 32, device=DEVICE).half().repeat(4, 1, 1).requires_grad_()
    dropped, gradient = compiled(function)(half(4, SIDE, 32) / 4, half(4, SIDE, 32), v), sample(4, SIDE, 32).half()
    assert (dropped[..., :SIDE] == 0).float().mean().item() == pytest.approx(0.25, abs=0.05)
    assert_close(torch.autograd.grad(dropped, v, gradient), [dropped[..., :SIDE].mT @ gradient], **ROUGHLY)


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(("side", "is_padded"), [(SIDE, False), (257, True)])
def test_only_large_inputs_are_copied(side, is_padded):
    inputs = [sample(2, side, side, dtype=torch.int32).remainder(2).half() for _ in range(2)]
    assert aligned_products(torch.bmm, inputs) == [is_padded]


def costs(function, inputs):
    """How many kernels read as much as the scores, and the bytes that the forward pass saves."""
    saved = {}

    def note(x):
        saved[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    torch.compiler.reset()
    fast = compiled(function)
    assert_like_eager(function, inputs, wrap=lambda _: fast, **ROUGHLY)
    with nvfuser.PythonProfiler() as profiler, torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        outcome(fast, inputs)
    kernels = [kernel for call in profiler.profiles for kernel in call.kernel_profiles]
    return sum(kernel.input_bytes >= 8 * 2 * 49 * 49 * 2 for kernel in kernels), sum(saved.values())


def test_padding_adds_no_pass_and_no_memory(monkeypatch):
    inputs = [half(8, 49, 3, 2, 32), half(2, 49, 49)]
    with torch._functorch.config.patch(enable_autograd_cache=False):
        passes, saved = costs(attending(softmax), inputs)
        monkeypatch.setattr(batched_padding, "_LEAST_ELEMENTS", 1 << 60)
        plain_passes, plain_saved = costs(attending(softmax), inputs)
    assert passes <= plain_passes
    assert saved < plain_saved
