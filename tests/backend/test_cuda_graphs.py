"""What may be captured, and our calls of torch's CUDA graph trees. Most of it needs no GPU."""

import inspect
from collections import defaultdict
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting
from torch._guards import TracingContext, tracing
from torch._inductor import config, cudagraph_trees
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from nvfuser._backend.lowering import cuda_graphs
from nvfuser._backend.lowering.cuda_graphs import Capture

from .comparing import compiled


def capture_of(function, *devices, kind="inference"):
    """Of a graph of scalars, which are fake CUDA tensors where `devices` says so."""
    mode = FakeTensorMode()
    module = make_fx(function)(*(torch.ones(()) for _ in devices))
    for node, device in zip(module.graph.nodes, [*devices, *["cuda:0"] * len(module.graph.nodes)], strict=False):
        node.meta["val"] = mode.fake_tensor_converter.from_meta_and_device(
            mode, torch.empty((), device="meta"), torch.device(device)
        )
    context = TracingContext(mode)
    context.fw_metadata = SimpleNamespace(static_input_indices=[1])
    with tracing(context):
        return Capture.of(module, kind)


@pytest.mark.parametrize("inductor_uses_graphs", [False, True])
@pytest.mark.parametrize("device", ["cuda:0", "cpu"])
def test_a_graph_with_a_cpu_scalar_is_not_captured(device, inductor_uses_graphs):
    with config.patch({"triton.cudagraphs": inductor_uses_graphs, "graph_partition": True}):
        capture = capture_of(lambda x, scale: x * scale, "cuda:0", device)
    assert capture.is_possible == (device != "cpu")


@pytest.mark.parametrize("kind", ["inference", "forward", "backward"])
def test_the_trees_take_our_arguments(kind, monkeypatch):
    signature, given = inspect.signature(cudagraph_trees.cudagraphify), {}

    def record(model, inputs, *args, **kwargs):
        given.update(signature.bind(model, inputs, *args, **kwargs).arguments)
        return model, model(inputs)

    monkeypatch.setattr(cudagraph_trees, "cudagraphify", record)
    capture = capture_of(lambda x, y: [x.add_(y)], "cuda:0", "cuda:0", kind=kind)
    inputs = [torch.tensor(2.0), torch.tensor(3.0)]
    assert_equal(capture.wrap(lambda inputs: (sum(inputs),), inputs)(inputs), torch.tensor(5.0))
    assert (given["is_inference"], given["is_backward"]) == (kind == "inference", kind == "backward")
    assert list(given["static_input_idxs"]) == ([0, 1] if kind == "backward" else [1])
    assert given["mutated_input_idxs"] == (0,)


@pytest.mark.parametrize(
    ("starts_a_step", "takes_the_gradient", "is_copied", "is_replayed"),
    [(True, False, True, True), (True, True, False, False), (False, False, False, True), (False, True, False, True)],
)
def test_a_pooled_gradient_is_copied_only_between_steps(
    starts_a_step, takes_the_gradient, is_copied, is_replayed, monkeypatch
):
    weight, gradient, replays = torch.nn.Parameter(torch.ones(())), torch.tensor(2.0), []
    node = SimpleNamespace(path_live_weakrefs=lambda: [gradient.untyped_storage()])
    manager = SimpleNamespace(current_node=node, can_start_new_generation=lambda: starts_a_step)
    monkeypatch.setattr(cudagraph_trees, "get_manager", lambda *_args, **_kwargs: manager)
    monkeypatch.setattr(cuda_graphs, "_gradients_by_device", defaultdict(cuda_graphs._KeptGradients))

    def replaying(run, *_args, **_kwargs):
        return lambda inputs: (replays.append(run), run(inputs))

    def call(kind, tensor):
        capture_of(torch.neg, "cuda:0", kind=kind).wrap(list, [tensor])([tensor])

    monkeypatch.setattr(cudagraph_trees, "cudagraphify_impl", replaying)
    call("forward", weight)
    call("backward", torch.ones(()))
    weight.grad = gradient
    call("inference", gradient if takes_the_gradient else torch.ones(()))
    assert (weight.grad is not gradient, len(replays) == 3) == (is_copied, is_replayed)
    assert weight.grad == 2


def test_a_backward_graph_that_cannot_be_captured_runs_as_it_is():
    capture = capture_of(lambda x, scale: x * scale, "cuda:0", "cpu", kind="backward")
    assert capture.wrap(sum, [2, 3])([2, 3]) == 5


@pytest.mark.gpu
def test_a_cpu_scalar_is_read_at_each_call():
    function, x = compiled(lambda x, scale: x * scale, mode="reduce-overhead"), torch.ones(8, device="cuda")
    with config.patch({"triton.cudagraphs": True}):
        assert [function(x, torch.tensor(float(scale)))[0].item() for scale in range(5)] == list(range(5))


def test_seeding_reaches_checkpointed_dropout_under_cuda_graphs():
    def block(x):
        return checkpoint(lambda x: functional.dropout(x * x, 0.25) * x, x, use_reentrant=False)

    function = compiled(block, mode="reduce-overhead", fullgraph=True)
    x = torch.ones(50, 40, device=DEVICE, requires_grad=True)

    def step(seed):
        torch.manual_seed(seed)
        y = function(x)
        kept = y.detach().clone()
        assert_close(torch.autograd.grad(y.sum(), x), 3 * kept)
        return kept

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.dtype) or x, lambda x: x):
        step(0)
    assert sorted(saved, key=str) == [torch.bool, torch.float32]
    for _ in range(3):  # until it is replayed
        step(0)
    with counting() as counts:
        first, other, again = step(1), step(2), step(1)
    assert (counts["kernel_launches"] == 0) == (DEVICE == "cuda")
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_a_memory_budget_does_not_draw_dropouts_mask_again():
    x, unit = torch.ones(32, 32, device=DEVICE, requires_grad=True), torch.eye(32, device=DEVICE)
    with torch._functorch.config.patch(activation_memory_budget=0.05):
        y = compiled(lambda x: functional.dropout(x @ unit, 0.5) * (x @ unit))(x)
    assert_close(torch.autograd.grad(y.sum(), x), 2 * y)


def test_replays_return_views_of_the_inputs_of_each_call():
    function = compiled(lambda x: (x.add_(1)[1:], x * 2), mode="reduce-overhead")
    for step in range(5):
        x = torch.full((12,), float(step), device=DEVICE)[step % 2 * 4 :][:8]
        view, doubled = function(x)
        assert view.data_ptr() == x[1:].data_ptr()
        assert_equal((x, doubled), (torch.full_like(x, step + 1), torch.full_like(x, 2 * step + 2)))


def test_replays_write_inputs_that_overlap():
    def eager(a, b):
        a.mul_(2)
        return b + 1

    function = compiled(eager, mode="reduce-overhead")
    for step in range(5):
        ours, theirs = (torch.arange(12.0, device=DEVICE) + step for _ in range(2))
        assert_equal((function(ours[:8], ours[4:]), ours), (eager(theirs[:8], theirs[4:]), theirs))


def test_replays_leave_an_unused_result_out_of_the_gradient():
    function = compiled(lambda x: (x * x, x.log()), mode="reduce-overhead")
    for step in range(5):
        x = torch.tensor([0.0, step], device=DEVICE, requires_grad=True)
        function(x)[0].sum().backward()
        assert x.grad.tolist() == [0, 2 * step]


@pytest.mark.gpu
@pytest.mark.parametrize("set_to_none", [True, False])
def test_gradients_outlive_the_next_replay(set_to_none):
    first, second = (torch.nn.Linear(64, 64).cuda() for _ in range(2))
    both, batches = torch.nn.ModuleList([first, second]), torch.randn(8, 16, 64, device="cuda")

    def loss_of(x):
        x = first(x).tanh()
        torch._dynamo.graph_break()  # the first graph's replay reuses the second one's memory too
        return second(x).square().mean()

    def accumulated(function):
        both.zero_grad()
        sums = []
        for number, x in enumerate(batches):
            function(x).backward()
            with torch.no_grad():
                function(x)
            if number % 2:
                sums += [each.grad.clone() for each in both.parameters()]
                both.zero_grad(set_to_none)
        return sums

    fast = torch.compile(loss_of, backend="nvfuser", mode="reduce-overhead")
    assert_close(accumulated(fast), accumulated(loss_of))


@pytest.mark.gpu
@pytest.mark.parametrize("is_one_call", [True, False])
def test_a_compiled_graph_may_write_the_gradients(is_one_call):
    weight, x = torch.nn.Parameter(torch.ones(64, device="cuda")), torch.full((64,), 3.0, device="cuda")

    def differentiate():
        (weight * x).square().sum().backward()

    @torch.no_grad()
    def clip():
        weight.grad.clamp_(-1, 1)

    parts = [lambda: (differentiate(), clip())] if is_one_call else [differentiate, clip]
    parts = [torch.compile(each, backend="nvfuser", mode="reduce-overhead") for each in parts]
    for _ in range(4):
        weight.grad = None
        for part in parts:
            part()
        assert_equal(weight.grad, torch.ones_like(x))
