"""Attention as `fd.ops` calls, and as plain torch in float64. Tensors are [batch, heads, length, width]."""

import math

import torch
from support import DATA_TYPES, DEVICE, sample

from nvfuser import _C, DataType


def widened(ops, x):
    return ops.cast(x, DataType.Float)


def narrowed(body, dtype):
    return lambda ops, *given: ops.cast(body(ops, *given), DATA_TYPES[dtype])


def for_each_head(ops, x, q):
    """Repeats the heads of keys or values as Hugging Face's models do."""
    batch, heads, length, width = x.shape()
    repeated = ops.broadcast_in_dim(x, [batch, heads, ops.div(q.size(1), heads), length, width], [0, 1, 3, 4])
    return ops.reshape(repeated, [batch, q.size(1), length, width])


def new_axis(ops, x, axis):
    return ops.broadcast(widened(ops, x), [each == axis for each in range(5)])


def dots(ops, q, k):
    return ops.sum(new_axis(ops, q, 3) * new_axis(ops, for_each_head(ops, k, q), 2), [4])


def weighted(ops, weights, v):
    return ops.sum(new_axis(ops, weights, 4) * new_axis(ops, for_each_head(ops, v, weights), 2), [3])


def attention(ops, q, k, v, change=lambda scores: scores):
    return weighted(ops, ops.softmax(change(dots(ops, q, k) * 0.25), 3), v)


def up_to_position(ops, q, k, v, position):
    """Decoding from a static cache, whose later slots are hidden."""
    return attention(ops, q, k, v, lambda scores: ops.where(ops.le(ops.iota(k.size(2)), position), scores, -math.inf))


def fixing(**choices):
    constraints = _C.Constraints()
    for name, value in choices.items():
        setattr(constraints.attention, name, value)
    return constraints


def in_torch(q, k, v, change=lambda scores: scores):
    k, v = (x.double().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    return change(q.double() @ k.mT * 0.25).softmax(-1) @ v


def hiding_after(position):
    return lambda scores: scores.masked_fill(torch.arange(scores.shape[-1], device=DEVICE) > position, -math.inf)


def operands(batch=1, heads=2, group=2, queries=1, keys=37, depth=16, width=None, dtype=torch.float32):
    shapes = (heads * group, queries, depth), (heads, keys, depth), (heads, keys, width or depth)
    return [sample(batch, *shape, dtype=dtype) for shape in shapes]
