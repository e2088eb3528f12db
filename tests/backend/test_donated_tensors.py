"""A backward graph writes over a saved tensor, in the calls where nothing else can reach that."""

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, sample
from torch._dynamo import compiled_autograd
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.lowering import listing, spare

from .comparing import compiled, growth

routes = pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled], ids=["fuse", "compile"])
ROWS, WIDTH, WORDS = 32, 4, 64
LOGITS_BYTES = ROWS * WORDS * 4
LABELS = torch.arange(ROWS, device=DEVICE)


@pytest.fixture(autouse=True)
def verdicts(monkeypatch):
    """Whether each call of a backward graph that could overwrite saved tensors was allowed all of them."""
    found, decide = [], listing.still_in_use

    def noting(*given):
        found.append(not (kept := decide(*given)))
        return kept

    monkeypatch.setattr(spare, "_LEAST_BYTES", LOGITS_BYTES)
    monkeypatch.setattr(listing, "still_in_use", noting)
    return found


@pytest.fixture
def inputs():
    return [(sample(*shape) / 4).requires_grad_() for shape in [(ROWS, WIDTH), (WIDTH, WORDS)]] + [LABELS]


def loss_of(x, head, labels):
    return functional.cross_entropy(x @ head, labels)


def assert_right_gradients(loss, inputs, function=loss_of, **options):
    expected = torch.autograd.grad(function(*inputs), inputs[:2])
    assert_close(torch.autograd.grad(loss, inputs[:2], **options), expected, rtol=1e-4, atol=1e-5)


def is_logits(x):
    return x.shape == (ROWS, WORDS)


def saved_logits(loss):
    """It goes around the node's own attribute, so that only the reference protects them."""
    return next(filter(is_logits, torch._C._FunctionBase.saved_tensors.__get__(loss.grad_fn)))


@routes
def test_the_gradient_of_the_logits_takes_their_memory(wrap, inputs, verdicts, recordings):
    fast = wrap(loss_of)
    for _ in range(6):  # singly, recorded, planned and, on a GPU, replayed
        assert_right_gradients(fast(*inputs), inputs)
    assert verdicts == [True] * 6
    assert growth(recordings[-1]) <= (ROWS + WORDS) * WIDTH * 4


def test_a_graph_from_the_disk_cache_does_so_too(inputs, verdicts):
    counts = torch._dynamo.utils.counters["aot_autograd"]
    for _ in range(2):
        torch.compiler.reset()
        counts.clear()
        loss = compiled(loss_of)(*inputs)
        assert_right_gradients(loss, inputs, retain_graph=True)
        assert_right_gradients(loss, inputs)
    assert counts["autograd_cache_hit"] == 1
    assert verdicts == [False, True] * 2


@routes
def test_a_graph_may_be_retained_after_one_that_was_not(wrap, inputs, verdicts):
    fast = wrap(loss_of)
    for _ in range(3):
        assert_right_gradients(fast(*inputs), inputs)
    loss = fast(*inputs)
    for retains in True, True, True, True, False:
        assert_right_gradients(loss, inputs, retain_graph=retains)
    assert verdicts == [True] * 3 + [False] * 4 + [True]


def test_a_backward_pass_that_is_recorded_leaves_them(inputs, verdicts):
    loss = compiled(loss_of)(*inputs)
    assert_right_gradients(loss, inputs, create_graph=True)
    assert_right_gradients(loss, inputs)
    assert not verdicts[0]


HOLDS = {
    "tensor": (lambda x: x, lambda x: x),
    "view": (lambda x: x[None], lambda x: x[0]),
    "detached": (torch.Tensor.detach, lambda x: x),
    "storage": (torch.Tensor.untyped_storage, lambda x: torch.empty(0, device=DEVICE).set_(x, 0, (ROWS, WORDS))),
    "capsule": (torch.utils.dlpack.to_dlpack, torch.from_dlpack),
}


@pytest.mark.parametrize("name", HOLDS)
def test_a_saved_tensor_that_the_program_holds_stays(name, inputs, verdicts):
    hold, read = HOLDS[name]
    loss = compiled(loss_of)(*inputs)
    held = hold(saved_logits(loss))
    assert_right_gradients(loss, inputs)
    assert_close(read(held), (inputs[0] @ inputs[1]).detach())
    assert verdicts == [False]


def test_one_that_is_held_does_not_keep_the_others(inputs, recordings):
    def two_heads(x, head, labels):
        return ((x @ head) * (x.flip(0) @ head)).square().sum()

    fast = compiled(two_heads)
    for _ in range(3):
        loss = fast(*inputs)
        held = saved_logits(loss)
        before = held.clone()
        assert_right_gradients(loss, inputs, two_heads)
        assert_equal(held, before)
    assert LOGITS_BYTES <= growth(recordings[-1]) < 2 * LOGITS_BYTES


def test_what_a_hook_has_seen_stays(inputs, verdicts):
    """The hook may have started a copy on another stream, which holds no reference."""
    with saved_tensors_hooks(lambda x: x, lambda x: x):
        loss = compiled(loss_of)(*inputs)
    assert_right_gradients(loss, inputs)
    assert verdicts == [False]


@pytest.mark.parametrize(
    ("unpack", "is_donated"),
    [
        (torch.clone, True),
        (lambda x: x.t().contiguous().t(), False),
        (lambda x: torch.stack([x, x])[1].detach(), False),
        (torch.from_dlpack, False),
        (torch._lazy_clone, False),
        (lambda x: x, False),
    ],
    ids=["copy", "view", "part", "borrowed", "lazy_copy", "kept"],
)
def test_only_a_tensor_that_a_hook_made_for_the_call_is_overwritten(unpack, is_donated, inputs, verdicts):
    packed = []
    with saved_tensors_hooks(
        lambda x: packed.append(x.clone()) or packed[-1], lambda x: unpack(x) if is_logits(x) else x
    ):
        loss = compiled(loss_of)(*inputs)
    assert_right_gradients(loss, inputs)
    assert_close(next(filter(is_logits, packed)), (inputs[0] @ inputs[1]).detach())
    assert verdicts == [is_donated]


@pytest.mark.parametrize("reentrant", [False, True])
def test_what_checkpointing_computes_again_is_overwritten(reentrant, inputs, verdicts):
    checkpoint(compiled(loss_of), *inputs, use_reentrant=reentrant).backward()
    assert_close([x.grad for x in inputs[:2]], list(torch.autograd.grad(loss_of(*inputs), inputs[:2])))
    assert verdicts == [True]


@pytest.mark.parametrize("shown", [lambda y: y, lambda y: y[1:], torch.Tensor.detach], ids=["whole", "view", "alias"])
def test_a_saved_result_stays(shown, inputs, verdicts):
    def function(x, head, labels):
        return functional.cross_entropy(logits := x @ head, labels), shown(logits)

    loss, logits = compiled(function)(*inputs)
    before = logits.detach().clone()
    assert_right_gradients(loss, inputs)
    assert_equal(logits.detach(), before)
    assert_right_gradients(compiled(function)(*inputs)[0], inputs)
    assert not any(verdicts)


@torch.library.custom_op("donation_tests::total", mutates_args=())
def total(x: torch.Tensor) -> torch.Tensor:
    return x.sum()


total.register_fake(lambda x: x.new_empty(()))


def test_what_a_custom_op_has_seen_stays(inputs, verdicts):
    def function(x, head, labels):
        return functional.cross_entropy(logits := x @ head, labels) + total(logits.detach())

    assert_right_gradients(compiled(function)(*inputs), inputs)
    assert not verdicts


def test_a_saved_input_stays(inputs, verdicts):
    x, head, labels = inputs
    assert_right_gradients(compiled(functional.cross_entropy)(x @ head, labels), inputs)
    assert not verdicts


def test_a_graph_without_its_unused_results_overwrites_too(inputs, verdicts):
    fast = compiled(lambda x, head, labels: (loss_of(x, head, labels), head.abs().sqrt()))
    assert_right_gradients(fast(*inputs)[0], inputs)
    assert verdicts == [True]


def test_compiled_autograd_may_retain_the_graph(inputs):
    loss, expected = compiled(loss_of)(*inputs), torch.autograd.grad(loss_of(*inputs), inputs[:2])
    for retains in True, True, False:
        with compiled_autograd._enable(compiled):
            found = torch.autograd.grad(loss, inputs[:2], retain_graph=retains)
        assert_close(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.gpu
def test_torchs_cuda_graphs_never_overwrite_them(inputs, verdicts):
    fast = compiled(loss_of, mode="reduce-overhead")
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        assert_right_gradients(fast(*inputs), inputs)
    assert not verdicts


def test_nothing_is_overwritten_away_from_the_peak(inputs, verdicts):
    def function(x, head, _labels):
        return ((x @ head).sin() @ torch.cat([head.t()] * 64, 1).detach()).sum(1).square().sum()

    assert_right_gradients(compiled(function)(*inputs), inputs, function)
    assert not verdicts


@routes
@pytest.mark.parametrize("name", ["saved_tensors", "_raw_saved_tensors"])
def test_tensors_that_were_taken_from_the_node_stay_though_nothing_holds_them(wrap, name, inputs, verdicts):
    """Another stream may still be reading them."""
    fast = wrap(loss_of)
    for is_taken in True, False, True:
        loss = fast(*inputs)
        if is_taken:
            getattr(loss.grad_fn, name)
        assert_right_gradients(loss, inputs)
    assert verdicts == [False, True, False]
