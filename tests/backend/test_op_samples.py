"""Every op that is translated or decomposed, with its gradient, on the samples of torch's OpInfo database."""

import contextlib
import functools

import pytest
import torch
from support import DEVICE, dtype_name
from torch.utils import _pytree as pytree

import nvfuser

from .comparing import assert_like_eager

FLOATING = """
    T __getitem__ __rdiv__ __rpow__ __rsub__ _softmax_backward_data abs acos acosh add addcdiv addcmul all amax amin
    aminmax any argmax argmin asin asinh atan atan2 atanh bool cat ceil chunk clamp clamp_max clamp_min clone
    constant_pad_nd contiguous cos cosh count_nonzero cumprod cumsum deg2rad div.floor_rounding div.no_rounding_mode
    div.trunc_rounding eq erf erfc erfinv exp exp2 expand expm1 fill flip floor floor_divide fmod frac full_like gather
    ge gt half heaviside index_select isinf isnan isneginf isposinf le lerp lgamma linalg.vector_norm log log10 log1p
    log2 log_softmax logaddexp logical_and logical_not logical_or logical_xor logit logsumexp long lt masked_fill
    max.reduction_no_dim max.reduction_with_dim maximum mean min.reduction_no_dim min.reduction_with_dim minimum mul
    nan_to_num nansum native_batch_norm native_dropout_backward native_layer_norm ne neg new_full new_ones new_zeros
    ones_like permute pow prod rad2deg reciprocal remainder repeat reshape roll round rsqrt rsub select select_scatter
    sgn sigmoid sign signbit sin sinc sinh slice slice_scatter softmax split split_with_sizes sqrt squeeze
    squeeze.multiple stack std sub sum t tan tanh transpose tril triu trunc unbind unsqueeze var var_mean view where
    xlogy zeros_like index_add index_copy scatter scatter_add diagonal diagonal_scatter masked_scatter
"""
LAYERS = """
    avg_pool2d batch_norm binary_cross_entropy_with_logits celu conv1d conv2d conv_transpose2d cross_entropy elu
    embedding gelu glu group_norm hardshrink hardsigmoid hardswish hardtanh huber_loss instance_norm interpolate.bicubic
    interpolate.bilinear interpolate.linear interpolate.nearest interpolate.nearest-exact layer_norm leaky_relu
    logsigmoid max_pool2d mish mse_loss nll_loss normalize pixel_shuffle pixel_unshuffle prelu relu rms_norm silu
    smooth_l1_loss softplus softshrink threshold
"""
INTEGER = """
    add arange bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor clamp cumsum
    div.floor_rounding div.no_rounding_mode div.trunc_rounding fmod full gcd ones pow remainder scalar_tensor sum zeros
"""
CASES = [
    *((name, torch.float32) for name in FLOATING.split()),
    *((f"nn.functional.{name}", torch.float32) for name in LAYERS.split()),
    *((name, torch.int32) for name in INTEGER.split()),
]
MORE_DTYPES = torch.float64, torch.int64, torch.uint8, torch.bool
QUICK_SAMPLES = 2
MOST_SAMPLES = 60


@functools.cache
def op_infos():
    with contextlib.ExitStack() as stack:
        # Importing it would otherwise freeze torch.backends for every other test.
        stack.callback(setattr, torch.backends, "__allow_nonbracketed_mutation_flag", True)
        from torch.testing._internal.common_methods_invocations import op_db
    return {info.full_name: info for info in op_db}


def as_function_of_tensors(info, sample):
    leaves, structure = pytree.tree_flatten((sample.input, sample.args, sample.kwargs), lambda x: type(x) is torch.Size)

    def function(*tensors):
        given = iter(tensors)
        first, args, kwargs = structure.unflatten([next(given) if torch.is_tensor(x) else x for x in leaves])
        results = pytree.tree_leaves(info.op(first, *args, **kwargs))
        return [*results, *(each.clone() for each in results)]  # a view alone would need no kernel

    return function, [each for each in leaves if torch.is_tensor(each)]


@pytest.mark.parametrize(("name", "dtype"), CASES, ids=lambda x: x if isinstance(x, str) else dtype_name(x))
def test_samples(name, dtype, request):
    info, is_thorough = op_infos()[name], request.config.getoption("all_samples", False)
    launches = nvfuser.stats()["kernel_launches"]
    for each in dtype, *(other for other in MORE_DTYPES if is_thorough and other in info.supported_dtypes(DEVICE)):
        if each == torch.uint8 and ".bi" in name:  # torch's CPU kernels work in fixed point, unlike its decompositions
            continue
        # Torch's own gradient of a product branches on its elements.
        has_gradient = each.is_floating_point and info.supports_autograd and "prod" not in name
        samples = list(info.sample_inputs(DEVICE, each, requires_grad=has_gradient))
        # On a GPU, some ask for a result on the CPU, or for a mix of dtypes that eager itself refuses.
        samples = [x for x in samples if str(x.kwargs.get("device", DEVICE)).startswith(DEVICE)]
        samples = [x for x in samples if not any(argument is torch.float16 for argument in x.args)]
        if name == "__getitem__":  # `fuse` refuses a mask, since it decides a size
            samples = [x for x in samples if "True" not in str(x.args) and "False" not in str(x.args)]
        count = MOST_SAMPLES if is_thorough else QUICK_SAMPLES
        if not is_thorough:
            samples = [x for x in samples if not torch.is_tensor(x.input) or x.input.numel() > 1] or samples
        for sample in samples[:: -(-len(samples) // count)]:
            function, tensors = as_function_of_tensors(info, sample)
            assert_like_eager(function, tensors, wrap=nvfuser.fuse, kernels=..., rtol=1e-4, atol=1e-4)
    assert nvfuser.stats()["kernel_launches"] > launches
