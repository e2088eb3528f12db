"""Work on many small tensors shares its launches."""

import pytest
import torch
from support import assert_close, counting, sample

import nvfuser

from .comparing import assert_like_eager, compiled, left_to_torch

SHAPES = [(40, 16), (16,), (16, 48), (48,), (16, 16), (16,)]


def clipped_steps(optimizer, layers, wrap):
    """The parameters after three steps, and how many kernels the last launched."""
    torch.manual_seed(0)
    parameters = [sample(*shape).requires_grad_() for shape in SHAPES * layers]
    for each in parameters:
        each.grad = torch.randn_like(each)
    stepper = optimizer(parameters, lr=1e-2, foreach=True)

    @wrap
    def step():
        torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        stepper.step()

    for _ in range(3):
        with counting() as counts:
            step()
    return parameters, counts["kernel_launches"]


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD])
def test_an_optimisers_launches_do_not_grow_with_its_tensors(optimizer):
    parameters, launches = clipped_steps(optimizer, 3, compiled)
    assert_close(parameters, clipped_steps(optimizer, 3, lambda step: step)[0])
    assert 0 < launches <= 6


@pytest.mark.parametrize("order", [1, 2, torch.inf])
def test_norms_of_a_list(order):
    inputs = [sample(*shape) for shape in [*SHAPES, (7, 3), ()]]
    report = assert_like_eager(lambda *tensors: torch._foreach_norm(tensors, order), inputs)
    assert not left_to_torch(report)


def test_norms_of_narrow_tensors_in_a_wider_type():
    inputs = [sample(*shape, dtype=torch.bfloat16) for shape in SHAPES]
    assert_like_eager(
        lambda *tensors: torch._foreach_norm(tensors, 2, torch.float32), inputs, wrap=nvfuser.fuse, kernels=1
    )
