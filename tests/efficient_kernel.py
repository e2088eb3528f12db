"""Torch's memory-efficient attention for the CPU, with the CUDA kernel's demands and its treatment of hidden rows."""

import contextlib
import math

import torch
from torch.nn import functional

LOG2_E = torch.tensor(1 / math.log(2))


def _scores(query, key, value, bias, is_causal, scale):
    assert query.shape[:2] == key.shape[:2] == value.shape[:2]
    for x in (query, key, value) if bias is None else (query, key, value, bias):
        assert (x.ndim, x.dtype, x.stride(-1), x.data_ptr() % 16) == (4, query.dtype, 1, 0)
        assert all(
            size == 1 or stride * x.itemsize % 16 == 0 for size, stride in zip(x.shape[:3], x.stride(), strict=False)
        )
    scores = query.float() @ key.float().mT * scale
    if bias is not None:
        assert bias.shape == scores.shape
        scores += bias
    return scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -math.inf) if is_causal else scores


def _kept(scores, dropout_p, seed, offset):
    generator = torch.Generator().manual_seed(int(seed) + int(offset))
    return (torch.rand(scores.shape, generator=generator) >= dropout_p) / (1 - dropout_p)


def _heads_inside_rows(x, dtype):
    return x.to(dtype).transpose(1, 2).contiguous().transpose(1, 2)


def _forward(query, key, value, bias, keeps_logsumexp, dropout_p=0.0, is_causal=False, *, scale=None):
    scores = _scores(query, key, value, bias, is_causal, scale or query.shape[-1] ** -0.5) * LOG2_E
    peaks = scores.amax(-1, keepdim=True).nan_to_num(neginf=0)
    raised = (scores - peaks).exp2()
    sums = raised.sum(-1, keepdim=True).clamp_min(1)
    state = torch.randint(1 << 30, (2,)).unbind()
    output = (raised / sums * _kept(scores, dropout_p, *state)) @ value.float()
    logsumexp = functional.pad((peaks / LOG2_E + sums.log()).squeeze(-1), (0, -query.shape[2] % 32), value=math.inf)
    return _heads_inside_rows(output, query.dtype), logsumexp if keeps_logsumexp else logsumexp[..., :0], *state


def _backward(
    grad, query, key, value, bias, output, logsumexp, seed, offset, dropout_p, wanted, is_causal=False, *, scale=None
):
    assert output.transpose(1, 2).is_contiguous()
    assert logsumexp.is_contiguous()
    assert logsumexp.shape[-1] == math.ceil(query.shape[2] / 32) * 32
    scale = scale or query.shape[-1] ** -0.5
    weights = (_scores(query, key, value, bias, is_causal, scale) - logsumexp[..., : query.shape[2], None]).exp()
    kept, grad = _kept(weights, dropout_p, seed, offset), grad.float()
    of_scores = weights * (grad @ value.float().mT * kept - (grad * output).sum(-1, keepdim=True))
    gradients = of_scores @ key.float() * scale, of_scores.mT @ query.float() * scale, (weights * kept).mT @ grad
    keys = key.shape[2]
    of_bias = functional.pad(of_scores.to(query.dtype), (0, -keys % 16))[..., :keys] if wanted[3] else None
    return *(_heads_inside_rows(each, query.dtype) for each in gradients), of_bias


@contextlib.contextmanager
def efficient_kernel_on_cpu():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_efficient_attention", _forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", _backward, "CPU")
        yield
