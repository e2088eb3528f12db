"""A fusion writes a result over a tensor that the graph made and no longer needs."""

import pytest
import torch
from support import DEVICE, counting, sample
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from nvfuser import _C
from nvfuser._backend.lowering import placement, spare

from .comparing import Watching, compiled, growth, leaf


@pytest.fixture(autouse=True)
def _small_tensors_count(monkeypatch):
    monkeypatch.setattr(spare, "_LEAST_BYTES", 1)


def takeovers(function, recordings, *shapes):
    """Compare with eager singly, while recording and once planned, and count the results that took no new memory."""
    fast = compiled(function)
    for _ in range(5):
        inputs = [torch.randn(shape, device=DEVICE) / 4 for shape in shapes]
        before, count = [each.clone() for each in inputs], _C.run_counts()[0]
        found, expected = fast(*inputs), function(*inputs)
        assert_close(found, expected, rtol=1e-4, atol=1e-4, check_stride=True)
        assert_close(inputs, before, rtol=0, atol=0)
    assert _C.run_counts()[0] > count
    return sum(len(record.takeovers) for each in recordings for record in each.records)


def test_an_activation_takes_no_more_memory_than_its_product(recordings):
    def activated(x, w, b):
        return functional.gelu(x @ w + b)

    assert takeovers(activated, recordings, (4, 8, 16), (16, 64), (64,)) == 1
    assert growth(recordings[0]) == 4 * 8 * 64 * 4
    result = compiled(activated)(sample(4, 8, 16), sample(16, 64), sample(64))
    assert not result._is_view()


ROWS = torch.tensor([1, 0], device=DEVICE)
TAKING = {
    "norm": (lambda x, w: functional.layer_norm(x @ w, [16]), 1),
    "chain": (lambda x, w: (((x @ w).relu() @ w).softmax(-1) @ w).sin(), 3),
    "two results": (lambda x, w: ((y := x @ w).sin(), y.cos()), 1),
    "after a convolution": (lambda x, w: functional.conv1d(x[None], w[..., None]).relu()[0].t() @ w, 1),
    "only at its last use": (lambda x, w: ((y := x @ w).relu() @ w) * y, 1),
    "an input": (lambda x, w: x.sin() @ w, 0),
    "returned": (lambda x, w: (y := x @ w, y.sin()), 0),
    "returned as a view": (lambda x, w: ((y := x @ w)[1:], y.sin()), 0),
    "read at another index": (lambda x, w: (y := x @ w) + y.t(), 0),
    "shifted": (lambda x, w: (x @ w).roll(1, 0), 0),
    "read by a later kernel": (lambda x, w: (y := x @ w) - y.sum(0) * y.amax(1, keepdim=True), 1),
    "wider": (lambda x, w: (x @ w).double().sin(), 0),
    "scattered into": (lambda x, w: (x @ w).index_add(0, ROWS, w[:2]), 1),
    "scattered into after other work": (lambda x, w: (x @ w).sin().index_add(0, ROWS, w[:2]), 1),
    "scattered from": (lambda x, w: (y := x @ w).index_add(0, ROWS, y[:2]), 0),
    "beside a scatter": (lambda x, w: ((y := x @ w).sin(), w[:4].index_add(0, ROWS, w[:2]) + y.sum()), 1),
    "given to another op": (lambda x, w: (y := x @ w).sort().values.sum(0) + y, 0),
}


@pytest.mark.parametrize("name", TAKING)
def test_only_dead_tensors_are_taken_over(name, recordings):
    function, count = TAKING[name]
    assert takeovers(function, recordings, (16, 16), (16, 16)) == count


def test_a_scatter_into_a_dead_tensor_does_not_copy_it_even_in_the_first_call():
    fast, inputs = compiled(TAKING["scattered into"][0]), (sample(16, 16), sample(16, 16))
    with counting() as counts:
        fast(*inputs)
    assert counts["kernel_launches"] == 1


def test_a_dispatch_mode_may_keep_the_results_of_torch_calls():
    fast, x, w, kept = compiled(lambda x, w: (x @ w).sin()), sample(16, 16), sample(16, 16), []
    fast(x, w)
    with Watching(lambda op, _, result: op is torch.ops.aten.mm.default and kept.append(result)):
        found = fast(x, w)
    assert_close([found, *kept], [(x @ w).sin(), x @ w], rtol=1e-4, atol=1e-4)


def test_selective_checkpointing_replays_a_product_as_it_was():
    def function(x, w):
        return (x @ w).relu().add(1) @ w

    def saving_products():
        return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

    inputs = leaf(16, 16), leaf(16, 16)
    found = checkpoint(compiled(function), *inputs, use_reentrant=False, context_fn=saving_products)
    gradients = (torch.autograd.grad(each.sum(), inputs) for each in (found, function(*inputs)))
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_a_fusion_that_frees_memory_runs_before_products_that_take_more(recordings, monkeypatch):
    def projections(x, q, k, v):
        q, k, v = x @ q, x @ k, x @ v
        return q.roll(1, 1), k.roll(1, 1), v

    monkeypatch.setattr(placement, "_LEAST_HURRIED_BYTES", 1)
    takeovers(projections, recordings, (16, 8), (8, 64), (8, 16), (8, 16))
    assert growth(recordings[0]) == 2 * 16 * 64 * 4


def test_a_fusion_waits_for_a_call_that_frees_memory(recordings, monkeypatch):
    def function(x, wide, square):
        large, y = x @ wide, x @ square
        return large @ wide.t()[:, :1], y.roll(1, 1)

    monkeypatch.setattr(placement, "_LEAST_HURRIED_BYTES", 1)
    takeovers(function, recordings, (16, 8), (8, 64), (8, 8))
    assert growth(recordings[0]) == 16 * (64 + 8 + 1) * 4


def test_pooling_stores_no_padded_copy_of_a_costly_operand():
    def stem(x, mean, variance, weight, bias):
        return functional.max_pool2d(functional.batch_norm(x, mean, variance.abs(), weight, bias).relu(), 3, 2, 1)

    inputs = [sample(*shape).bfloat16() for shape in [(2, 4, 12, 12), *[(4,)] * 4]]
    fast = compiled(stem)
    with counting() as counts:
        assert_close(fast(*inputs), stem(*inputs), rtol=2e-2, atol=2e-2)
    assert counts["kernel_launches"] == 1
