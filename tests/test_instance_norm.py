"""`contrib.nn` against torch's modules."""

import pytest
import torch
from support import DEVICE, assert_close, sample

from nvfuser.contrib import nn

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
