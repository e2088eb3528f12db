"""Attention of random sizes, layouts and masks, under random choices of the planner."""

import math
import random

import pytest
import torch
from attending import attention, fixing, in_torch, narrowed, operands
from support import DEVICE, assert_close, assert_equal, define, execute, plan_of, sample

WIDTHS = [2, 5, 8, 16, 24, 36, 40, 64, 72, 128, 136]
CHOICES = {"queries": [1, 2, 3, 8], "keys_in_flight": [1, 3, 4, 8], "threads": [32, 64], "blocks": [1, 2, 3, 4, 8, 18]}


def laid_out_at_random(choose, x):
    """It may have its axes in another order, start off a vector's boundary, and have gaps between its rows."""
    order = choose.choice([[0, 1, 2, 3], [0, 1, 2, 3], [0, 2, 1, 3], [0, 1, 3, 2]])
    before, after = choose.choice([(0, 0), (0, 0), (8, 8), (1, 2)])
    stored = torch.constant_pad_nd(x.permute(order).contiguous(), [before, after], math.nan)
    return stored[..., before : stored.shape[-1] - after].permute(order)


def check(seed):
    choose = random.Random(seed)
    dtype = choose.choice([torch.bfloat16, torch.float16, torch.float32])
    counts = {name: choose.choice([1, 1, 2, 3]) for name in ("batch", "heads", "group", "queries")}
    keys = choose.randint(2, choose.choice([20, 100, 400]))
    q, k, v = operands(**counts, keys=keys, depth=choose.choice(WIDTHS), width=choose.choice(WIDTHS), dtype=dtype)
    mask = sample(*(choose.choice([1, size]) for size in q.shape[:3]), keys, dtype=torch.bool) | (choose.random() < 0.5)
    start, end = sorted(choose.sample(range(keys + 1), 2))
    unseen = torch.tensor([*range(start), *range(end, keys)], dtype=torch.long, device=DEVICE)
    mask.index_fill_(3, unseen, False)[..., start] = True
    bias = sample(*mask.shape).masked_fill(~mask, -math.inf) if choose.random() < 0.5 else None
    expected = in_torch(q, k, v, lambda x: x.masked_fill(~mask, -math.inf) if bias is None else x + bias)

    def body(ops, q, k, v, hider):
        return attention(ops, q, k, v, lambda x: ops.where(hider, x, -math.inf) if bias is None else x + hider)

    stale = (x.index_fill(2, unseen, math.nan) for x in (k, v))
    inputs = [*(laid_out_at_random(choose, x) for x in (q, *stale)), mask if bias is None else bias]
    choices = {name: choose.choice(values) for name, values in CHOICES.items() if choose.random() < 0.4}
    fd = define(narrowed(body, dtype), inputs, constraints=fixing(**choices))
    first, second = (execute(fd, inputs, kernels=1) for _ in range(2))
    assert "attention over" in plan_of(fd)
    assert_close(first, expected.to(dtype), rtol=max(torch.finfo(dtype).eps, 1e-5), atol=1e-4)
    assert_equal(first, second)


@pytest.mark.parametrize("seed", range(12))
def test_random_attention(seed):
    check(seed)
