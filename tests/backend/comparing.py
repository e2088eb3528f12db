"""Running a function both ways."""

import functools

import torch
from support import assert_close, counting, sample
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import nvfuser

compiled = functools.partial(torch.compile, backend="nvfuser")


class Watching(TorchDispatchMode):
    """Shows `see(op, args, result)` the calls that compiled graphs leave to torch."""

    def __init__(self, see):
        super().__init__()
        self.see = see

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        self.see(op, args, result)
        return result


def leaf(*shape, dtype=torch.float32):
    return sample(*shape, dtype=dtype).requires_grad_()


def copied(inputs):
    return tree_map_only(torch.Tensor, lambda x: x.detach().clone().requires_grad_(x.requires_grad), inputs)


def outcome(function, inputs):
    """The results on copies of the inputs, the gradients of those copies, and the copies as the function left them."""
    inputs = copied(inputs)
    results = tree_leaves(function(*inputs))
    tensors = [each for each in tree_leaves(inputs) if torch.is_tensor(each)]
    recorded = [each for each in results if torch.is_tensor(each) and each.requires_grad]
    # The same in every floating dtype.
    weights = [
        (torch.arange(x.numel(), device=x.device) * 7 % 11 / 8 - 0.5).view(x.shape).to(x.dtype) for x in recorded
    ]
    sources = [each for each in tensors if each.requires_grad]
    gradients = torch.autograd.grad(recorded, sources, weights, materialize_grads=True) if recorded else []
    return results, list(gradients), tensors


def long_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1 and tensor.numel()]


def assert_like_eager(function, inputs, *, wrap=compiled, kernels=None, **tolerances):
    """Compare values, dtypes and strides with eager's, and return the report. `kernels=...` allows any count."""
    expected = outcome(function, inputs)
    with nvfuser.report() as report, counting() as counts:
        actual = outcome(wrap(function), inputs)
    assert_close(actual, expected, **tolerances)
    for ours, theirs in zip(actual[0], expected[0], strict=True):
        assert not torch.is_tensor(ours) or long_strides(ours) == long_strides(theirs)
    assert counts["kernel_launches"] > 0 if kernels is None else kernels in (..., counts["kernel_launches"]), report
    return report


def left_to_torch(report):
    return {op for graph in report.graphs for op, _ in graph.left}


def traced_graphs():
    return torch._dynamo.utils.counters["aot_autograd"]["total"]


def growth(recording):
    """The most bytes that a graph had alive, beyond its inputs."""
    return recording.peak_bytes - recording.records[0].live_bytes
