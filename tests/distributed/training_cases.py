"""`torch.compile(backend="nvfuser")` trains as one process does."""

import copy
import re
from unittest import mock

import torch
import torch.distributed as dist
from backend.comparing import assert_like_eager, compiled
from support import DEVICE, assert_close, counting, sample
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.lowering.listing import FusionNumber, Listing

from .placing import line, square
from .ranks import on_ranks

WIDTH, LENGTH = 8, 4


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def _whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def _train(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, foreach=False)
    for batch in batches:
        optimizer.zero_grad()
        with counting() as forward:
            loss = model(batch).square().mean()
        with counting() as backward:
            loss.backward()
        optimizer.step()
        yield min(forward["kernel_launches"], backward["kernel_launches"])


def _check(distribute, data_mesh=None):
    """`distribute` compiles and spreads a model. The ranks of `data_mesh` share each batch."""
    torch.compiler.reset()
    alone = nn.Sequential(Block(), Block()).to(DEVICE)
    spread = copy.deepcopy(alone)
    batches = [sample(4, LENGTH, WIDTH) for _ in range(3)]
    shares = [each.chunk(data_mesh.size())[data_mesh.get_local_rank()] if data_mesh else each for each in batches]
    assert not any(_train(alone, batches))
    launches = list(_train(distribute(spread), shares))
    assert all(launches), launches
    for ours, theirs in zip(spread.parameters(), alone.parameters(), strict=True):
        assert_close([_whole(ours), _whole(ours.grad)], [theirs, theirs.grad])


def _compile_blocks(model):
    for block in model:
        block.compile(backend="nvfuser", fullgraph=True)
    return model


def _split_blocks(model, mesh):
    """Megatron's layout, with the norms and residuals sharded along the sequence."""
    for block in model:
        plan = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan)
    rank, count = mesh.get_local_rank(), mesh.size()
    model.register_forward_pre_hook(lambda _, inputs: inputs[0].chunk(count, 1)[rank].contiguous())
    model.register_forward_hook(lambda _, inputs, y: DTensor.from_local(y, mesh, [Shard(1)]).full_tensor())
    return model


def _shard_blocks(model, mesh):
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model


@on_ranks(1, 2)
def ddp():
    def distribute(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.001), backend="nvfuser")

    # With small buckets, Dynamo splits the graph to overlap their all-reduces.
    with mock.patch.object(dist, "_DEFAULT_FIRST_BUCKET_BYTES", 1024), nvfuser.report() as report:
        _check(distribute, line())
    assert sum(graph.kind == "forward" for graph in report.graphs) > 1, report


@on_ranks(1, 2)
def fsdp2_around_compiled_blocks():
    _check(lambda model: _shard_blocks(_compile_blocks(model), line()), line())


@on_ranks(1, 2)
def fsdp2_compiled_whole():
    _check(lambda model: torch.compile(_shard_blocks(model, line()), backend="nvfuser"), line())


@on_ranks(1, 2)
def tensor_parallel():
    def distribute(model):
        for block in model:
            parallelize_module(block, line(), {"up": ColwiseParallel(), "down": RowwiseParallel()})
        return torch.compile(model, backend="nvfuser", fullgraph=True)

    _check(distribute)


@on_ranks(4)
def fsdp2_with_tensor_and_sequence_parallel():
    data, model = square()["data"], square()["model"]
    _check(lambda each: _shard_blocks(_compile_blocks(_split_blocks(each, model)), data), data)


@on_ranks(1, 2)
def checkpointed_dropout_after_a_sharded_layer():
    """The backward graph needs both the mesh and a random state."""
    layer = parallelize_module(nn.Linear(WIDTH, 4 * WIDTH, device=DEVICE), line(), ColwiseParallel())

    def function(x):
        return checkpoint(lambda y: nn.functional.dropout(y).sin(), layer(x), use_reentrant=False)

    x = sample(LENGTH, WIDTH).requires_grad_()
    y = compiled(function, fullgraph=True)(x)
    assert 0 < (y == 0).sum() < y.numel()
    expected = (2 * layer(x) * (y != 0)).sin()
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [expected, *torch.autograd.grad(expected.sum(), x)])


@on_ranks(1, 2)
def an_unused_sharded_result_adds_nothing_to_any_gradient():
    x, y = (distribute_tensor(torch.arange(4.0, device=DEVICE), line(), [Shard(0)]).requires_grad_() for _ in range(2))
    used, _ = compiled(lambda x, y: (x * 2, (x * y).sqrt()))(x, y)
    used.full_tensor().sum().backward()
    assert x.grad.full_tensor().tolist() == [2] * 4
    assert y.grad is None


def _steps(function, inputs):
    """The fusions, products, collectives and waits of the compiled function, in order. It must match eager."""
    torch.compiler.reset()
    with mock.patch.object(Listing, "load", autospec=True, side_effect=Listing.load) as load:
        assert_like_eager(function, inputs)
    functions = [step.function for step in load.call_args.args[0].steps]
    names = ["fusion" if isinstance(each, FusionNumber) else getattr(each, "path", "") for each in functions]
    return re.findall(r"\b(fusion|mm|all_reduce|wait)(?:\b|_)", " ".join(names))


def _start(x):
    return torch.ops._c10d_functional.all_reduce(x, "sum", dist.group.WORLD.group_name)


_wait = torch.ops._c10d_functional.wait_tensor


@on_ranks(1, 2)
def work_between_a_collective_and_its_wait_stays_there():
    def function(x):
        started = _start(x.sin())
        meanwhile = x.cos()
        return _wait(started) + meanwhile

    steps = _steps(function, [sample(8, 8)])
    assert steps == ["fusion", "all_reduce", "fusion", "wait", "fusion"], steps


@on_ranks(1, 2)
def a_wait_is_as_late_as_in_eager():
    def function(x):
        total = functional.all_reduce(x, "sum", dist.group.WORLD).t()
        product = x @ x
        return total + product

    steps = _steps(function, [sample(8, 8)])
    assert steps == ["all_reduce", "mm", "wait", "fusion"], steps


@on_ranks(1, 2)
def an_input_is_not_written_while_it_is_sent():
    def function(x):
        following = x.sin()
        total = _wait(_start(x))
        x.copy_(following)
        return total

    steps = _steps(function, [sample(8, 8)])
    assert steps[-2:] == ["wait", "fusion"], steps


@on_ranks(1, 2)
def storage_is_read_before_it_is_freed():
    """As FSDP2 does to a parameter, where its hooks are traced."""

    def function(weight, x):
        y = (x * weight).sin() + x @ weight
        weight.untyped_storage().resize_(0)
        return y

    x, original = sample(8, 8).requires_grad_(), sample(8, 8)
    weight, expected = original.clone(), (x * original).sin() + x @ original
    y = compiled(function, fullgraph=True)(weight, x)
    assert weight.untyped_storage().size() == 0
    weight.untyped_storage().resize_(original.nbytes)
    weight.data.copy_(original)
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [expected, *torch.autograd.grad(expected.sum(), x)])
