"""Convolutions get channels-last images, and nothing else can tell."""

import pytest
import torch
from support import DEVICE, assert_close, sample
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.passes import channels_last

from .comparing import assert_like_eager, compiled, leaf, left_to_torch, outcome, traced_graphs

CLOSE = {"rtol": 1e-3, "atol": 1e-3}


@pytest.fixture
def as_on_tensor_cores(monkeypatch):
    """The layouts of TF32, without its rounding."""
    monkeypatch.setattr(channels_last, "convolutions_use_tf32", lambda: True)


@pytest.fixture
def images_seen(monkeypatch):
    """The images that compiled graphs give to forward convolutions."""
    seen, convolution = [], torch.convolution

    def watched(x, weight, *settings):
        seen.append(x)
        return convolution(x, weight, *settings)

    monkeypatch.setattr(torch, "convolution", watched)
    return seen


def are_channels_last(images):
    return {each.movedim(1, -1).is_contiguous() for each in images}


def between_convolutions(layer):
    def function(x, first, bias, second):
        return functional.conv2d(layer(functional.conv2d(x, first, bias, padding=1)), second)

    return function


def inputs(dtype=torch.float32, batch=2):
    return [leaf(*shape, dtype=dtype) for shape in [(batch, 3, 6, 8), (4, 3, 3, 3), (4,), (5, 4, 2, 2)]]


LAYERS = {
    "batch_norm": lambda y: functional.batch_norm(y, None, None, training=True).relu(),
    "group_norm": lambda y: functional.silu(functional.group_norm(y, 2)),
    "pools": lambda y: functional.max_pool2d(y, 3, 2, 1) + functional.avg_pool2d(y, 2),
    "large_pool": lambda y: functional.max_pool2d(y, 4, 1),
    "upsampling": lambda y: functional.interpolate(y, scale_factor=2),
    "shuffle": lambda y: y.view(2, 2, 2, 6, 8).transpose(1, 2).contiguous().view(y.shape),
    "flattening": lambda y: y.view(2, -1).softmax(1).view(y.shape),
    "slices": lambda y: torch.cat([y[:, 2:] * y[:, :2], y[:, 1:3].flip(3)], 1),
    "torch_call": lambda y: functional.pad(y.tanh(), (1, 1, 1, 1), mode="reflect"),
    "product": lambda y: y @ y[0, 0].t(),
    "as_strided": lambda y: (y * 2).as_strided((2, 4, 3, 3), (192, 48, 9, 1), 2) + 1,
    "checkpoint": lambda y: checkpoint(
        lambda y: functional.conv2d(y.sin(), y[:, :, :1, :1].repeat(2, 1, 1, 1)).cos(), y, use_reentrant=False
    ),
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.usefixtures("as_on_tensor_cores")
def test_images_stay_channels_last_through(layer, images_seen):
    assert_like_eager(between_convolutions(LAYERS[layer]), inputs(), **CLOSE)
    assert are_channels_last(images_seen) == {True}


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.usefixtures("as_on_tensor_cores")
def test_results_keep_their_strides_and_what_they_share(requires_grad):
    def function(x, weight, kept):
        y = functional.conv2d(x, weight).tanh()
        kept.copy_(y.detach())
        return y, y[:, 1:], y.permute(0, 2, 3, 1), y.flatten(1), y.amax((2, 3), keepdim=True)

    given = [
        sample(2, 3, 5, 6),
        sample(4, 3, 1, 1).requires_grad_(requires_grad),
        torch.zeros(2, 4, 5, 6, device=DEVICE),
    ]
    expected, actual = outcome(function, given), outcome(compiled(function), given)
    assert_close(actual, expected, **CLOSE)
    for ours, theirs in zip(actual[0] + actual[1], expected[0] + expected[1], strict=True):
        assert (ours.stride(), ours.storage_offset()) == (theirs.stride(), theirs.storage_offset())
    assert len({each.untyped_storage().data_ptr() for each in actual[0][:4]}) == 1


@pytest.mark.parametrize(("dtype", "is_changed"), [(torch.bfloat16, True), (torch.float32, False)], ids=str)
def test_only_convolutions_on_tensor_cores_gain_from_it(dtype, is_changed, images_seen):
    nvfuser.fuse(between_convolutions(torch.relu))(*inputs(dtype))
    assert are_channels_last(images_seen) == {is_changed}


@pytest.mark.usefixtures("as_on_tensor_cores")
def test_volumes_and_transposed_convolutions(images_seen):
    def function(x, weight, bias):
        return functional.conv_transpose3d(functional.conv3d(x, weight, bias).relu(), weight, bias[:3], stride=2)

    assert_like_eager(function, [leaf(2, 3, 4, 5, 6), leaf(4, 3, 2, 2, 2), leaf(4)], **CLOSE)
    assert are_channels_last(images_seen) == {True}


@pytest.mark.usefixtures("as_on_tensor_cores")
def test_sizes_that_vary_share_one_trace(images_seen):
    function = between_convolutions(lambda y: y * y.flatten(1).softmax(1).view(y.shape))
    fast = compiled(function, dynamic=True)
    for shape in (7, 3, 9, 11), (6, 3, 13, 10):
        assert_like_eager(function, [leaf(*shape), *inputs()[1:]], wrap=lambda _: fast, **CLOSE)
    assert traced_graphs() == 1
    assert are_channels_last(images_seen) == {True}


@pytest.mark.usefixtures("as_on_tensor_cores")
def test_dropout_masks_the_gradient_as_it_did_the_image():
    x, identity = leaf(2, 4, 6, 8), torch.eye(4, device=DEVICE).view(4, 4, 1, 1)
    y = compiled(lambda x: functional.conv2d(functional.dropout(functional.conv2d(x, identity), 0.5), identity))(x)
    (gradient,) = torch.autograd.grad(y.sum(), x)
    assert_close(y, x * gradient, **CLOSE)
    assert 0.3 < (gradient == 0).float().mean() < 0.7


def test_the_bias_and_its_gradient_are_fused():
    with nvfuser.report() as report:
        outcome(compiled(between_convolutions(torch.relu)), inputs())
    forward, backward = report.graphs
    assert forward.fused["aten.add"] == backward.fused["aten.sum"] == 1
    assert left_to_torch(report) == {"aten.convolution", "aten.convolution_backward"}


@pytest.mark.usefixtures("as_on_tensor_cores")
def test_saved_images_are_channels_last():
    def joined(y):
        enlarged = functional.interpolate(functional.conv2d(y, y[:, :, :1, :1], stride=2), scale_factor=2)
        return functional.silu(functional.group_norm(torch.cat([y[:, :2], enlarged], 1), 2))

    def pack(tensor):
        saved.extend([tensor] if tensor.shape == (2, 4, 6, 8) else [])
        return tensor

    function, saved = compiled(between_convolutions(joined)), []
    function(*inputs())
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        function(*inputs())
    assert are_channels_last(saved) == {True}


@pytest.mark.usefixtures("as_on_tensor_cores")
def test_no_copy_of_a_filter_is_saved():
    given, saved = inputs(), []
    function = compiled(between_convolutions(torch.relu))
    function(*given)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        function(*given)
    for weight in given[1], given[3]:
        assert [each.data_ptr() for each in saved if each.shape == weight.shape] == [weight.data_ptr()]


def test_an_image_without_channels():
    given = [sample(2, 0, 5, 5), sample(4, 0, 3, 3), sample(4)]
    assert_like_eager(lambda *each: functional.conv2d(*each) + 1, given, kernels=...)
