"""`sdpfa_fwd` and `sdpfa_bwd` on the memory-efficient kernel. Without a GPU, a model of that kernel stands in."""

import math

import pytest
import torch
from efficient_kernel import efficient_kernel_on_cpu
from support import DEVICE, assert_close, define, dtype_name, sample
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from nvfuser._library import attention, efficient_attention

TOLERANCES = {torch.float32: 1e-4, torch.float16: 6e-3, torch.bfloat16: 5e-2}


@pytest.fixture(autouse=True)
def _kernel(monkeypatch):
    if DEVICE == "cuda":
        yield
        return
    monkeypatch.setattr(efficient_attention, "is_available", lambda _: True)
    with efficient_kernel_on_cpu():
        yield


class Watching(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.biases, self.most_bytes = [], 0

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if "efficient_attention" in op.__name__:
            self.biases.append(args[4 if "backward" in op.__name__ else 3])
        elif torch.is_tensor(result):
            self.most_bytes = max(self.most_bytes, result.untyped_storage().nbytes())
        return result


def both_directions(dropout_p=None, is_causal=None, kind="bias"):
    def body(ops, grad, q, k, v, given):
        extra = {kind: given}
        output, logsumexp, *state = ops.sdpfa_fwd(q, k, v, dropout_p=dropout_p, is_causal=is_causal, **extra)
        return (
            output,
            logsumexp,
            *ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, dropout_p, is_causal, *state, **extra),
        )

    return body


def run(inputs, **options):
    kind = "mask" if inputs[-1].dtype == torch.bool else "bias"
    return define(both_directions(kind=kind, **options), inputs).execute(inputs, device=DEVICE)


def by_formula(grad, q, k, v, bias, is_causal):
    if bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -math.inf)
    bias = bias.float().expand(*q.shape[:-1], k.shape[-2])
    if is_causal:
        bias = bias.masked_fill(torch.ones_like(bias).triu(1).bool(), -math.inf)
    leaves = [each.detach().float().requires_grad_() for each in (q, k, v)]
    wide = [each.repeat_interleave(q.shape[-3] // each.shape[-3], -3) for each in leaves]
    with sdpa_kernel(SDPBackend.MATH):
        output = functional.scaled_dot_product_attention(*wide, bias)
    logsumexp = (wide[0] @ wide[1].mT * q.shape[-1] ** -0.5 + bias).logsumexp(-1)
    return output, logsumexp, *torch.autograd.grad(output, leaves, grad.float())


def hiding_rows(dtype):
    bias = sample(2, 1, 6, 11, dtype=dtype)
    bias[0, 0, 1] = -math.inf
    if dtype != torch.float16:  # whose least value absorbs no score
        bias[0, 0, 3] = bias[1, 0, 4, :7] = torch.finfo(dtype).min
        bias[1, 0, 2], bias[1, 0, 4, 7:] = -1e12, -math.inf
    return bias


BIASES = {
    "transposed": lambda dtype: sample(11, 6, 4, dtype=dtype).permute(2, 1, 0),
    "padding": lambda _: torch.arange(11, device=DEVICE) < torch.tensor([7, 0], device=DEVICE).view(2, 1, 1, 1),
    "one_for_each_row": lambda dtype: sample(6, 1, dtype=dtype),
    "hidden_rows": hiding_rows,
}


@pytest.mark.parametrize(
    ("dtype", "is_causal"), [(torch.float32, False), (torch.bfloat16, True), (torch.float16, False)], ids=str
)
@pytest.mark.parametrize("name", BIASES)
def test_results_are_the_formulas(name, dtype, is_causal):
    q, grad = sample(2, 4, 6, 8, dtype=dtype), sample(2, 4, 6, 16, dtype=dtype)
    k, v = sample(2, 2, 11, 8, dtype=dtype), sample(2, 2, 11, 16, dtype=dtype)
    inputs = [grad, q, k, v, BIASES[name](dtype)]
    actual = [each.float() for each in run(inputs, is_causal=is_causal)]
    assert_close(actual, by_formula(*inputs, is_causal), rtol=TOLERANCES[dtype], atol=TOLERANCES[dtype])


@pytest.mark.parametrize("shape", [(2, 1, 1, 5, 9), (3, 2, 1, 9), (5, 9)], ids=str)
def test_two_batch_axes(shape):
    inputs = [*(sample(2, 3, 2, length, 8) for length in (5, 5, 9, 9)), sample(*shape)]
    assert_close(run(inputs), by_formula(*inputs, False), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=dtype_name)
def test_no_score_is_stored(dtype):
    q, bias = sample(4, 4, 67, 8, dtype=dtype), sample(67, 67, dtype=dtype).t().expand(4, 4, 67, 67)
    with Watching() as seen:
        results = attention.forward(q, q, q, bias)
        attention.backward(q, q, q, bias, q, *results)
    assert [each.stride() for each in seen.biases] == [(0, 0, 72, 1)] * 2
    assert seen.most_bytes <= 4 * 4 * 67 * 8 * 4


def dropping():
    q, k = sample(2, 2, 16, 16), sample(2, 2, 16, 16)
    identity = torch.eye(16, device=DEVICE).repeat(2, 2, 1, 1)
    return [identity, q, k, identity, sample(16, 16)]


def assert_dropped_alike(inputs, results):
    (_, q, k, _, bias), (dropped, *_, grad_v) = inputs, results
    assert (dropped != 0).float().mean().item() == pytest.approx(0.75, abs=0.07)
    assert_close(dropped, (q @ k.mT / 4 + bias).softmax(-1) * (dropped != 0) / 0.75, rtol=1e-3, atol=1e-4)
    assert_close(grad_v, dropped.mT, rtol=1e-3, atol=1e-4)


def test_both_directions_drop_the_same_weights():
    inputs = dropping()
    assert_dropped_alike(inputs, run(inputs, dropout_p=0.25))


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_drops_other_weights():
    inputs, graph = dropping(), torch.cuda.CUDAGraph()
    fd = define(both_directions(0.25), inputs)
    fd.execute(inputs)
    with torch.cuda.graph(graph):
        results = fd.execute(inputs)
    graph.replay()
    first = results[0].clone()
    graph.replay()
    assert_dropped_alike(inputs, results)
    assert not torch.equal(first, results[0])
