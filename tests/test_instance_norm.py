"""`contrib.nn` against torch's modules."""

import pytest
import torch
from support import DEVICE, assert_close, sample

from nvfuser import DataType, FusionDefinition
from nvfuser.contrib import nn
from nvfuser.contrib.nn import normalization
from nvfuser.contrib.nn.normalization import NamedAxis

CASES = {
    "plain": ((2, 3, 17), {}),
    "affine, with statistics": ((2, 3, 4, 5), {"affine": True, "track_running_stats": True, "momentum": 0.3}),
    "one sample": ((1, 3, 2, 1, 5), {"affine": True, "eps": 0.1}),
}


@pytest.mark.parametrize("case", CASES)
def test_outputs_gradients_and_statistics(case):
    shape, options = CASES[case]
    name = f"InstanceNorm{len(shape) - 2}d"
    theirs = getattr(torch.nn, name)(3, device=DEVICE, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = getattr(nn, f"{name}NVFuser")(3, device=DEVICE, **options)
    ours.load_state_dict(theirs.state_dict())
    x, grad = sample(*shape).requires_grad_(), sample(*shape)

    def results(module):
        output = module(x)
        return [output, *torch.autograd.grad(output, [x, *module.parameters()], grad), *module.buffers()]

    for is_training in (True, False):
        assert_close(results(ours.train(is_training)), results(theirs.train(is_training)), atol=1e-4, rtol=1e-4)


def test_bad_shapes():
    module = nn.InstanceNorm1dNVFuser(3, affine=True, device=DEVICE)
    for shape, message in [((2, 4, 5), "expected 3 channels"), ((2, 3, 1), "more than one"), ((3,), "2D or 3D")]:
        with pytest.raises(ValueError, match=message):
            module(sample(*shape))


@pytest.mark.parametrize(
    ("stat_axes", "reduced", "unbiased"), [([NamedAxis.CHANNEL], (0, 2), False), ([NamedAxis.BATCH], (1, 2), True)]
)
def test_the_general_norm_and_its_gradients(stat_axes, reduced, unbiased, monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    x, weight, bias = leaves = [sample(*shape).requires_grad_() for shape in ((2, 3, 5), (3,), (3,))]
    var, mean = torch.var_mean(x, reduced, correction=int(unbiased), keepdim=True)
    expected = (x - mean) / (var + 0.1).sqrt() * weight[:, None] + bias[:, None]
    output = normalization.NormNVFuserFunction.apply(*leaves, None, None, True, 0.0, 0.1, unbiased, stat_axes)
    grad = sample(2, 3, 5)
    assert_close(
        *([each, *torch.autograd.grad(each, leaves, grad)] for each in (output, expected)), atol=1e-4, rtol=1e-4
    )


def test_a_batch_norm_with_its_channels_last_joins_a_definition():
    x, *running = inputs = [sample(4, 5, 3), sample(3), sample(3).abs()]
    expected_running = [each.clone() for each in running]
    expected = torch.nn.functional.batch_norm(x.mT, *expected_running, training=True, momentum=0.3).mT
    with FusionDefinition() as fd:
        values, *statistics = (normalization.partially_contig_tensor(fd, each) for each in inputs)
        settings = 1e-5, True, 0.3, True, DataType.Float
        results = normalization.norm_fusion_forward(
            fd, inputs, values, None, None, *statistics, *settings, stat_axes=[NamedAxis.CHANNEL]
        )
        fd.add_output(results[0])
    assert_close([*fd.execute(inputs), *running], [expected, *expected_running])
