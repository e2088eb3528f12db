"""A call of each op that is translated or decomposed, as an expression for `promises.Call`."""


def _lines(text):
    return [each.strip() for line in text.splitlines() for each in line.split(";") if each.strip()]


_METHODS = """
    abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh deg2rad erf erfc erfinv exp exp2 expm1 floor frac
    isinf isnan isneginf isposinf lgamma log log10 log1p log2 logical_not logit nan_to_num neg rad2deg reciprocal relu
    round rsqrt sgn sigmoid sign signbit sin sinc sinh sqrt tan tanh trunc bool half
"""
_ACTIVATIONS = """
    celu elu gelu hardshrink hardsigmoid hardswish hardtanh
    leaky_relu logsigmoid mish relu6 selu silu softplus softshrink
"""
UNARY = [
    *(f"x.{name}()" for name in _METHODS.split()),
    *(f"F.{name}(x)" for name in _ACTIVATIONS.split()),
    *(f"x ** {exponent}" for exponent in (0, 1, 2, 3, 4, 0.5, -0.5, -1, -2, 2.5)),
    *_lines("""
        F.gelu(x, approximate='tanh'); F.threshold(x, 0.5, -2); F.threshold(x, -1.5, 2.5); x.logit(0.25); 2 ** x
        F.softplus(x, 2, 1); F.elu(x.clone(), 0.5, True); x.clamp(-0.5, 1)
        x.clamp(2, 1); x.clamp_min(nan); x.clamp_max(1)
        x + 0; x - 0; 0 - x; x * 0; x * 1.5; x / 3; x / 0; 3 / x; x // 2; x // -0.5; 2 // x; x % 2; x % -1.5; x.fmod(2)
        x.div(2, rounding_mode='trunc'); x.div(-0.5, rounding_mode='trunc'); x == -1; x < 300; x >= 0.5
        x.xlogy(2); torch.xlogy(0, x); x.masked_fill(x > 0, -0.0); torch.where(x > 0, x, 2.5); x.nan_to_num(1, 2, 3)
        torch.full_like(x, 2.5); x.new_ones(2); x.clone().fill_(-0.0); x.long() << 2
        x & 3; x.clamp(-1, 5); x * -3; x - 200 > 0
    """),
]

_BINARY_METHODS = """
    add atan2 bitwise_and bitwise_or bitwise_xor clamp_max clamp_min div eq floor_divide fmod gcd ge gt heaviside le
    logaddexp logical_and logical_or logical_xor lt maximum minimum mul ne pow remainder sub xlogy
"""
BINARY = [
    *(f"x.{name}(y)" for name in _BINARY_METHODS.split()),
    *_lines("""
        x.add(y, alpha=2); x.sub(y, alpha=-2); torch.rsub(x, y, alpha=2); x.addcmul(x, y, value=2); x.addcdiv(x, y)
        x.div(y, rounding_mode='floor'); x.div(y, rounding_mode='trunc'); x.lerp(y, 0.25); x.lerp(y, y); x.clamp(y, -y)
        torch.where(x > y, x, y); x.clone().copy_(y); x.clone().add_(y); x.masked_fill(x > 0, y); F.prelu(x, y)
        F.mse_loss(x, y, reduction='none'); F.huber_loss(x, y, reduction='none', delta=0.5)
        F.smooth_l1_loss(x, y, reduction='none', beta=0.5); F.binary_cross_entropy_with_logits(x, y, reduction='none')
    """),
]

LOSSES = _lines("""
    F.mse_loss(x, y); F.huber_loss(x, y)
    F.smooth_l1_loss(x, y); F.smooth_l1_loss(x, y, reduction='sum'); F.l1_loss(x, y)
    F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid()); F.binary_cross_entropy_with_logits(x, y)
    F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), pos_weight=y.detach())
    F.binary_cross_entropy_with_logits(x, x.detach().sigmoid(), y.detach(), reduction='none')
    F.soft_margin_loss(x, y.detach().sign()); F.binary_cross_entropy(x.sigmoid(), x.detach().sigmoid(), y.detach())
    F.cross_entropy(x, x.argmax(min(x.ndim - 1, 1))); F.cross_entropy(x, y.softmax(0))
    F.cross_entropy(x, x.argmin(min(x.ndim - 1, 1)), label_smoothing=0.25, ignore_index=0, reduction='sum')
    F.nll_loss(x, x.argmax(-1), reduction='none'); F.nll_loss(x, x.argmax(-1), y.detach().flatten()[: x.size(-1)].abs())
""")

NORMS = _lines("""
    F.layer_norm(x, x.shape[-1:]); F.layer_norm(x, x.shape, y, y); F.layer_norm(x, x.shape, None, y)
    F.rms_norm(x, x.shape[-1:]); F.rms_norm(x, x.shape, y); F.group_norm(x, 1); F.instance_norm(x)
    F.group_norm(x, 1, y.flatten()[: x.size(1)], y.flatten()[: x.size(1)])
    F.batch_norm(x, None, None, y.flatten()[: x.size(1)], training=True)
    F.batch_norm(x, m := y.new_zeros(x.size(1)), v := y.new_ones(x.size(1)), training=True), m, v
    F.batch_norm(x, y.new_zeros(x.size(1)), y.new_ones(x.size(1)), y.flatten()[: x.size(1)])
""")

WHOLE = _lines("""
    x.sum(); x.mean(); x.max(); x.min(); x.argmax(); x.argmin(keepdim=True); x.any(); x.all(); x.var(); x.norm()
    x.sum([]); x.amax([]); x.count_nonzero(); x.aminmax(); x.nansum(); x.detach().prod(); x.t(); x.squeeze(); x.roll(1)
    x.tril(); x.triu(-1); x.repeat(2, 1, 2)
    x.expand(2, *x.shape); x.view(-1); F.pad(x, [1, 2], value=2.5); F.pad(x, [-1, 1])
    x[..., None]; x[y.long() * 0]; x[..., y.long() * 0 - 1]; F.embedding(y.long() * 0, x); x.clone().fill_(y)
    F.pixel_shuffle(x, 1); F.pixel_unshuffle(x, 1); F.avg_pool2d(x, (1, 2)); F.max_pool2d(x, 2, padding=1)
    F.avg_pool1d(x, 2); F.max_pool1d(x, 1); F.interpolate(x, scale_factor=2); F.dropout(x, 0.0)
    F.conv1d(x, x.new_ones(2, x.size(-2), 1), y.new_ones(2))
""")

ALONG_AN_AXIS = _lines("""
    x.sum(d); x.sum(d, dtype=y.dtype); x.mean(d, True); x.mean(d, dtype=y.dtype); x.detach().prod(d); x.nansum(d)
    x.amax(d); x.amin(d, True); x.max(d); x.min(d, True)
    x.argmax(d); x.detach().aminmax(dim=d); x.any(d); x.all(d, True)
    x.var(d); x.var(d, correction=0); x.var(d, correction=2); x.std(d, keepdim=True); torch.var_mean(x, d, correction=0)
    x.count_nonzero(d); x.cumsum(d); x.cumsum(d, dtype=y.dtype); x.detach().cumprod(d); x.logsumexp(d)
    x.softmax(d); x.log_softmax(d); x.softmax(d, dtype=y.dtype); aten._safe_softmax(x, d); F.glu(x, d)
    x.norm(dim=d); x.norm(1, d, True); x.norm(0, d); x.norm(inf, [d]); x.norm(-1, d); torch.norm(x, 3, d, dtype=y.dtype)
    torch.linalg.vector_norm(x, dim=d); torch.linalg.norm(x, None, d)
    torch.linalg.norm(x, dim=(d, d - 1)); aten.norm(x, 2, [d])
    torch.linalg.matrix_norm(x); torch.frobenius_norm(x, [d])
    F.pairwise_distance(x, y); F.triplet_margin_loss(x, y, -y)
    F.normalize(x, dim=d); F.cosine_similarity(x, y, d); torch._weight_norm(x, torch.norm_except_dim(y, 2, d), d)
    x.flip(d); x.roll(-4, d); x.squeeze(d); x.unsqueeze(d); x.transpose(d, 0); x.select(d, -1); x.narrow(d, -1, 1)
    x.split(2, d); x.chunk(2, d); x.unbind(d); x.split([0, x.size(d)], d); torch.cat([x, y], d); torch.stack([x, y], d)
    x.gather(d, y.long() * 0); x.index_select(d, y.new_zeros(2).long()); x.index_select(d, y.new_zeros(()).long())
    x.scatter_add(d, y.long() * 0, y); x.scatter(d, y.long() * 0, 2); x.index_fill(d, y.new_zeros(2).long() - 1, 2)
    x.index_add(d, y.new_zeros(1).long(), y.narrow(d, 0, 1), alpha=2); x.index_put([y.new_zeros(2).long()], y[0], True)
    x.select_scatter(y.select(d, 0), d, -1); x.slice_scatter(aten.slice(y, d, -9, 9, 2), d, -9, 9, 2)
    x.slice_scatter(aten.slice(y, d, 2, 1), d, 2, 1); x.slice_scatter(aten.slice(y, d, 5, 9, 2), d, 5, 9, 2)
""")
