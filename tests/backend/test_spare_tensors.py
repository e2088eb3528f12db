"""A fusion writes a result over a tensor that the graph made and no longer needs."""

import pytest
import torch
from support import DEVICE, sample
from torch.nn import functional
from torch.testing import assert_close

from nvfuser import _C
from nvfuser._backend.lowering import spare
from nvfuser._backend.running import recording

from .comparing import compiled


@pytest.fixture(autouse=True)
def _small_tensors_count(monkeypatch):
    monkeypatch.setattr(spare, "_LEAST_BYTES", 1)


@pytest.fixture
def recordings(monkeypatch):
    made, run = [], recording.Recording.run
    monkeypatch.setattr(recording.Recording, "run", lambda self, *given: made.append(self) or run(self, *given))
    monkeypatch.setattr("nvfuser._backend.running.planned._LEAST_STEPS", 1)
    return made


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
    assert recordings[0].peak_bytes - recordings[0].records[0].live_bytes == 4 * 8 * 64 * 4
    result = compiled(activated)(sample(4, 8, 16), sample(16, 64), sample(64))
    assert not result._is_view()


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
    "given to another op": (lambda x, w: (y := x @ w).sort().values.sum(0) + y, 0),
}


@pytest.mark.parametrize("name", TAKING)
def test_only_dead_tensors_are_taken_over(name, recordings):
    function, count = TAKING[name]
    assert takeovers(function, recordings, (16, 16), (16, 16)) == count


def test_a_saved_tensor_stays_for_every_backward_pass():
    def function(x, w):
        return ((x @ w).sin() @ w).tanh().sum()

    inputs = [(sample(16, 16) / 4).requires_grad_() for _ in range(2)]
    loss, expected = compiled(function)(*inputs), torch.autograd.grad(function(*inputs), inputs)
    for _ in range(4):
        assert_close(torch.autograd.grad(loss, inputs, retain_graph=True), expected, rtol=1e-4, atol=1e-4)
