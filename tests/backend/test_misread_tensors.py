"""Python that asks a tensor for its shape and the like gets eager's answer, also where Dynamo's first one is wrong."""

import pytest
import torch
from support import DEVICE, sample
from torch._dynamo.comptime import comptime
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from .comparing import assert_like_eager, compiled, leaf

pytestmark = pytest.mark.usefixtures("on_reference")


def described(x):
    return x.new_ones(x.shape) * x.dim(), x.stride(), x.is_contiguous(), len(x)


def unsqueezed(x):
    v = x * 2
    v.clamp_(-1, 2)
    v.unsqueeze_(0)
    return described(v)


def transposed_under_another_name(x):
    v = x * 2
    v.contiguous().t_()
    return described(v)


def reshaped_and_restored(x):
    v = x * 2
    v.unsqueeze_(1)
    seen = described(v)
    v.squeeze_(1)
    return seen, described(v)


def branching_around_a_graph_break(x):
    v = x * 2
    v.add_(1).unsqueeze_(0)
    if v.ndim == 3:
        v = v + 1
        torch._dynamo.graph_break()
    return v - 3


def norm_of_a_column(x):
    column = x[:, :1]
    return described(column.norm(dim=-1)), described(torch.linalg.vector_norm(column, dim=-1))


def checkpointed_norm(x):
    return checkpoint(lambda y: y * y[:, :1].norm(dim=-1).dim(), x, use_reentrant=False)


def norm_under_vmap(x):
    return torch.vmap(lambda row: row * row[:, None].norm(dim=-1).dim())(x)


def dtype_of_a_loss(x):
    loss = functional.binary_cross_entropy_with_logits(x.double(), x.detach().sigmoid())
    return x.new_ones(2, dtype=loss.dtype) + x[0, 0]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return -gradient


def gaining_a_gradient_through_a_view(x):
    v = torch.zeros_like(x)
    v[0].add_(x[1])
    return x * (3 if v.requires_grad else 5)


def custom_gradient_of_such_a_tensor(x):
    v = torch.zeros(3, 4, device=x.device)
    v[0].add_(x[1])
    return Reversed.apply(v)


@pytest.mark.parametrize(
    "function",
    [
        unsqueezed,
        transposed_under_another_name,
        reshaped_and_restored,
        branching_around_a_graph_break,
        norm_of_a_column,
        checkpointed_norm,
        norm_under_vmap,
        dtype_of_a_loss,
        gaining_a_gradient_through_a_view,
        custom_gradient_of_such_a_tensor,
    ],
)
def test_python_sees_what_it_sees_in_eager(function):
    is_whole = function is not branching_around_a_graph_break
    assert_like_eager(function, [leaf(3, 4)], wrap=lambda f: compiled(f, fullgraph=is_whole), kernels=...)
    assert not torch._C._len_torch_function_stack()


@pytest.mark.parametrize("function", [unsqueezed, norm_of_a_column])
def test_it_holds_for_changing_sizes(function):
    fast = compiled(function, dynamic=True)
    for rows in 3, 5:
        assert_like_eager(function, [sample(rows, 4)], wrap=lambda _: fast, kernels=...)


readings = []


def count_reading(_):
    readings.append(None)


def test_an_ordinary_program_is_read_once():
    def function(x):
        comptime(count_reading)
        v = x * 2
        v += x.norm(dim=-1, keepdim=True)
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = functional.mse_loss(*v.bfloat16().split(2, -1))
        return loss if v.requires_grad else v

    compiled(function)(leaf(3, 4))
    assert len(readings) == 1
