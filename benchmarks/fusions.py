"""Each workload as a fusion. `eager.py` has a function of the same name for each."""

from __future__ import annotations

from .algebra import Value

EPSILON = 1e-5
GROUPS = 32
DROP_RATE = 0.1

Shape = tuple[int, ...]


def bias_gelu(x: Value, bias: Value) -> Value:
    x = x + bias.along(x, 1)
    curve = ((x + x * x * x * 0.044715) * 0.7978845608).tanh()
    return (x * 0.5 * (curve + 1.0)).bfloat16()


def swiglu(gate: Value, up: Value) -> Value:
    return (gate * gate.sigmoid() * up).bfloat16()


def adamw(weight: Value, grad: Value, first: Value, second: Value) -> tuple[Value, ...]:
    first = first * 0.9 + grad * 0.1
    second = second * 0.999 + grad * grad * 0.001
    return weight * 0.9999 - first * 1e-3 / (second.sqrt() + 1e-8), first, second


def transpose_add(a: Value, b: Value) -> Value:
    return (a + b.permute([1, 0])).relu().bfloat16()


def rope(x: Value, cos: Value, sin: Value, *, shape: Shape) -> Value:
    *outer, width = shape
    front = x.slice([0, 0, 0, 0], [*outer, width // 2])
    back = x.slice([0, 0, 0, width // 2], [*outer, width])
    rotated = x.recording.call("cat", [back.neg(), front], -1)
    return (x * cos.along(x, 2, 3) + rotated * sin.along(x, 2, 3)).bfloat16()


def sum_rows(x: Value) -> Value:
    return x.sum([1]).bfloat16()


def sum_columns(x: Value) -> Value:
    return x.sum([0]).bfloat16()


def bias_relu_backward(grad: Value, x: Value, bias: Value) -> tuple[Value, ...]:
    passed = (x + bias.along(x, 1)).gt(0.0).where(grad, 0.0)
    return passed.bfloat16(), sum_columns(passed)


def rms_norm(x: Value, weight: Value) -> Value:
    scale = ((x * x).row_mean() + EPSILON).rsqrt()
    return (x * scale.along(x, 0) * weight.along(x, 1)).bfloat16()


def add_rms_norm(x: Value, residual: Value, weight: Value) -> tuple[Value, ...]:
    total = x + residual
    return rms_norm(total, weight), total.bfloat16()


def _standardized(x: Value, kept: list[int], reduced: list[int]) -> Value:
    variance, mean = x.var_mean(reduced, 0)
    return (x - mean.along(x, *kept)) * (variance + EPSILON).rsqrt().along(x, *kept)


def layer_norm(x: Value, weight: Value, bias: Value) -> Value:
    return (_standardized(x, [0], [1]) * weight.along(x, 1) + bias.along(x, 1)).bfloat16()


def dropout_add_layer_norm(x: Value, residual: Value, weight: Value, bias: Value) -> Value:
    dropped = x.uniform_like().lt(1 - DROP_RATE).where(x * (1 / (1 - DROP_RATE)), 0.0)
    return layer_norm(dropped + residual, weight, bias)


def _probabilities(x: Value, axis: int) -> Value:
    raised = (x - x.max([axis]).along(x, *range(axis))).exp()
    return raised * raised.sum([axis]).reciprocal().along(x, *range(axis))


def softmax(x: Value) -> Value:
    return _probabilities(x, 1).bfloat16()


def masked_softmax(scores: Value, mask: Value) -> Value:
    return _probabilities(mask.along(scores, 2, 3).where(scores * 0.125, -1e4), 3).bfloat16()


def softmax_backward(grad: Value, y: Value) -> Value:
    return (y * (grad - (grad * y).sum([1]).along(y, 0))).bfloat16()


def layer_norm_backward(grad: Value, x: Value, weight: Value, mean: Value, scale: Value) -> tuple[Value, ...]:
    scale = scale.along(x, 0, 1)
    unit = (x - mean.along(x, 0, 1)) * scale
    weighted = grad * weight.along(x, 1)
    projection = weighted.row_mean().along(x, 0) + unit * (weighted * unit).row_mean().along(x, 0)
    return ((weighted - projection) * scale).bfloat16(), sum_columns(grad * unit), sum_columns(grad)


def rms_norm_backward(grad: Value, x: Value, weight: Value, scale: Value) -> tuple[Value, ...]:
    scale = scale.along(x, 0, 1)
    unit = x * scale
    weighted = grad * weight.along(x, 1)
    projection = unit * (weighted * unit).row_mean().along(x, 0)
    return ((weighted - projection) * scale).bfloat16(), sum_columns(grad * unit)


def batch_norm(x: Value, weight: Value, bias: Value) -> Value:
    variance, mean = x.var_mean([0, 2, 3], 0)
    scale = (variance + EPSILON).rsqrt() * weight
    return ((x - mean.along(x, 1)) * scale.along(x, 1) + bias.along(x, 1)).relu().bfloat16()


def group_norm_silu(x: Value, weight: Value, bias: Value, *, shape: Shape) -> Value:
    batch, channels, *image = shape
    unit = _standardized(x.reshape([batch, GROUPS, channels // GROUPS, *image]), [0, 1], [2, 3, 4])
    y = unit.reshape(list(shape)) * weight.along(x, 1) + bias.along(x, 1)
    return (y * y.sigmoid()).bfloat16()


def cross_entropy(logits: Value, labels: Value) -> Value:
    peak = logits.max([1])
    normalizer = (logits - peak.along(logits, 0)).exp().sum([1]).log() + peak
    return normalizer - logits.take_along_axis(labels.broadcast([False, True]), 1).squeeze([1])


def cross_entropy_gradient(logits: Value, labels: Value) -> Value:
    one_hot = logits.column_numbers().eq(labels.along(logits, 0))
    return (_probabilities(logits, 1) - one_hot.float()).bfloat16()


def embedding_rms_norm(table: Value, tokens: Value, weight: Value) -> Value:
    return rms_norm(table.index_select(tokens, 0), weight)


def sinkhorn(x: Value) -> Value:
    for step in range(8):
        x = x / x.sum([step % 2]).along(x, 1 - step % 2)
    return x
