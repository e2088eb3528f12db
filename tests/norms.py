"""Normalisations written with `fd.ops`, for the tests that run them and those that only compile them."""

from nvfuser import DataType

EPSILON = 1e-5


def mean(ops, x, axes):
    total = ops.sum(x, axes, True)
    for axis in axes:
        total = ops.div(total, x.size(axis))
    return total


def standardize(ops, x, axes):
    variance, centre = ops.var_mean(ops.cast(x, DataType.Float), axes, 0, True)
    return ops.mul(ops.sub(x, centre), ops.rsqrt(ops.add(variance, EPSILON)))


def softmax(ops, x, axis=-1):
    powers = ops.exp(ops.sub(x, ops.max(x, [axis], True)))
    return ops.div(powers, ops.sum(powers, [axis], True))


def softmax_backward(ops, grad, y):
    return ops.mul(y, ops.sub(grad, ops.sum(ops.mul(grad, y), [-1], True)))


def layer_norm(ops, x, weight, bias):
    return ops.add(ops.mul(standardize(ops, x, [-1]), weight), bias)


def rms_norm(ops, x, weight):
    return ops.mul(ops.mul(x, ops.rsqrt(ops.add(mean(ops, ops.mul(x, x), [-1]), EPSILON))), weight)
