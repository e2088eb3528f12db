"""Under a memory budget, the backward graph makes a wide product again in chunks, and no graph holds it whole."""

import functools

import pytest
import torch
from support import DEVICE, sample
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser._backend.passes import chunking

from .comparing import compiled, growth, left_to_torch, outcome

BF16 = torch.bfloat16
ROWS, DEPTH, WIDTH, WORDS = 144, 16, 256, 768

both_routes = pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])
on_hopper = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")


@pytest.fixture(autouse=True)
def _narrow_chunks(monkeypatch):
    monkeypatch.setattr(chunking, "_WIDTH", WIDTH)


def budget(share):
    return torch._functorch.config.patch(activation_memory_budget=share)


def operands(words=WORDS, rows=ROWS, dtype=BF16, frozen=()):
    """Hidden states of two sequences, a weight, a bias and labels, of which some are ignored."""
    floats = (sample(2, rows // 2, DEPTH), sample(words, DEPTH) * DEPTH**-0.5, sample(words))
    labels = (words - 1 - torch.arange(rows, device=DEVICE) * 37 % words).view(2, -1)
    labels[:, 3::7] = -100
    return [*(each.to(dtype).requires_grad_(place not in frozen) for place, each in enumerate(floats)), labels]


def loss(x, w, b, labels, **options):
    logits = functional.linear(x, w, b).float()
    return functional.cross_entropy(logits.view(-1, logits.shape[-1]), labels.view(-1), **options)


def check(function, inputs, wrap=compiled, exact=None):
    """Hold the gradients to eager's error, and return how many products of chunks went into them."""
    wanted = outcome(exact or function, [each.float() if each.is_floating_point() else each for each in inputs])[1]
    with nvfuser.report() as report:
        ours = outcome(wrap(function), inputs)[1]
    for mine, eagers, want in zip(ours, outcome(function, inputs)[1], wanted, strict=True):
        assert (mine.dtype, mine.stride()) == (eagers.dtype, eagers.stride())
        assert torch.dist(mine.float(), want) <= 1.15 * torch.dist(eagers.float(), want)
    return sum(count for each in report.graphs for (op, _), count in each.left.items() if op == "nvfuser.mm_into")


@on_hopper
@pytest.mark.parametrize(("share", "wrap"), [(0.99, compiled), (0.5, nvfuser.fuse), (0, compiled)])
def test_the_logits_are_neither_saved_nor_made_whole_again(share, wrap, recordings, monkeypatch):
    monkeypatch.setenv("NVFUSER_DISABLE", "matmul_expr_eval")
    words = 6 * WIDTH
    inputs, function = operands(words), wrap(loss)
    with budget(share), nvfuser.report() as report:
        for _ in range(3):  # the last call takes planned runs
            assert check(loss, inputs, lambda _: function) == 2 * 6
    assert left_to_torch(report).isdisjoint({"aten.mm", "aten.addmm"})
    backward = recordings[1]
    chunk, weight, sums = ROWS * WIDTH * 2, words * DEPTH * 2, ROWS * DEPTH * 4
    assert backward.records[0].live_bytes < weight + chunk / 2
    assert growth(backward) < 1.5 * chunk + weight + sums


@on_hopper
def test_a_budget_overrules_the_cost_of_the_forward_kernel():
    for share in 1, 0.5:
        with budget(share), nvfuser.report() as report:
            compiled(loss)(*operands())
        assert ("aten.addmm" in left_to_torch(report)) == (share == 1)


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("words", [65536, 50257])
def test_the_peak_of_a_step(words, monkeypatch):
    monkeypatch.undo()
    rows, depth = 8192, 256
    x, w = sample(rows, depth, dtype=BF16), sample(words, depth, dtype=BF16) * depth**-0.5
    inputs = [x.requires_grad_(), w.requires_grad_(), None, torch.randint(words, (rows,), device=DEVICE)]
    function = compiled(loss)
    with budget(0.5):
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            ours = torch.autograd.grad(function(*inputs), (x, w))
    assert torch.cuda.max_memory_allocated() - before < rows * words * 2 / 3
    for mine, eagers in zip(ours, torch.autograd.grad(loss(*inputs), (x, w)), strict=True):
        assert torch.dist(mine.float(), eagers.float()) < 0.005 * eagers.float().norm()


def test_equal_chunks_share_a_fusion(recordings):
    def separate_bias(x, w, b, labels):
        return functional.cross_entropy((x @ w.T + b).flatten(0, 1), labels.view(-1))

    def fusions(words):
        torch.compiler.reset()
        function = compiled(separate_bias)
        for _ in range(2):
            outcome(function, operands(words))
        return len({id(step.executor) for step in recordings[-1].steps if step.executor})

    with budget(0.5):
        assert fusions(2 * WIDTH) == fusions(5 * WIDTH)


def shifted(x, w, b, labels):
    logits = functional.linear(x, w, b).float()[..., :-1, :].contiguous()
    return functional.cross_entropy(logits.view(-1, logits.shape[-1]), labels[..., 1:].reshape(-1))


def capped(x, w, b, labels):
    logits = (functional.linear(x, w, b) / 3).tanh() * 3
    weights = torch.arange(len(w), device=x.device) % 3 + 1.0
    return functional.cross_entropy(logits.flatten(0, 1).float(), labels.view(-1), weights, label_smoothing=0.1)


def classes_second(x, w, b, labels):
    return functional.cross_entropy(functional.linear(x, w, b).transpose(1, 2), labels, reduction="none")


def by_hand(x, w, b, labels):
    logits = functional.linear(x, w, b).float()
    return logits.logsumexp(-1) - logits.gather(-1, labels.clamp(min=0)[..., None])[..., 0]


def picked(x, w, b, labels):
    return functional.linear(x, w, b).float().log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])


def entropy(x, w, b, _labels):
    logarithms = functional.linear(x, w, b).float().log_softmax(-1)
    return (logarithms.exp() * logarithms).sum(-1)


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("function", [shifted, capped, classes_second, by_hand, picked, entropy])
def test_spellings(function):
    with budget(0.99):
        assert check(function, operands()) == 2 * 3


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize(("frozen", "products"), [((1, 2), 3), ((0,), 3), ((0, 1), 0)])
def test_frozen_operands(frozen, products):
    with budget(0.5):
        assert check(loss, operands(frozen=frozen, dtype=torch.float16)) == products


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("is_transposed", [False, True])
def test_an_odd_vocabulary_ends_in_a_tiny_chunk(is_transposed):
    x, w, b, labels = operands(WORDS + 1)
    w = w.detach().t().contiguous().t().requires_grad_() if is_transposed else w
    with budget(0.5):
        assert check(loss, [x, w, b, labels]) == 2 * 4


@pytest.mark.usefixtures("on_reference")
@both_routes
def test_autocast(wrap):
    with budget(0.5):
        assert check(torch.autocast(DEVICE, BF16)(loss), operands(dtype=torch.float32), wrap, exact=loss) == 2 * 3


@pytest.mark.usefixtures("on_reference")
def test_rows_may_vary():
    function = compiled(loss, dynamic=True)

    def with_fixed_head(x, w, b, labels):
        torch._dynamo.mark_static(w)
        torch._dynamo.mark_static(b)
        return function(x, w, b, labels)

    with budget(0.5):
        for rows in ROWS, 40:
            assert check(loss, operands(rows=rows), lambda _: with_fixed_head) == 2 * 3
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.usefixtures("on_reference")
def test_a_model_with_tied_weights_drops_its_logits_before_larger_tensors():
    def model(x, w, b, labels, up):
        hidden = x + functional.embedding(labels.clamp(min=0), w)
        hidden = hidden + (hidden.flatten(0, 1) @ up).view(2, -1, 64, DEPTH).sin().mean(2)
        return loss(hidden, w, b, labels)

    with budget(0.99):
        assert check(model, [*operands(), (sample(DEPTH, 64 * DEPTH, dtype=BF16) / 4).requires_grad_()]) == 2 * 3


@pytest.mark.usefixtures("on_reference")
def test_a_recomputed_layer_is_chunked_too():
    def layer(x, up, b, _labels, down):
        return functional.gelu(functional.linear(x, up, b)) @ down

    with budget(0):
        assert check(layer, [*operands(), (sample(WORDS, DEPTH, dtype=BF16) / 16).requires_grad_()]) == 3 * 3


def running_sums(x, w, b, _labels):
    return functional.linear(x, w, b).float().cumsum(-1).sin().sum(-1)


def matched(x, w, b, _labels):
    return functional.linear(x, w, b).amax(-1)


@pytest.mark.usefixtures("on_reference")
@pytest.mark.parametrize("function", [running_sums, matched])
def test_what_needs_whole_rows_is_left_alone(function):
    with budget(0), nvfuser.report() as report:
        outcome(compiled(function), operands())
    assert "aten.addmm" in {op for op, _ in report.graphs[1].left}
    assert "nvfuser.mm_into" not in left_to_torch(report)


@pytest.mark.usefixtures("on_reference")
@both_routes
def test_only_the_budget_asks_for_chunks_and_a_new_one_traces_again(wrap):
    function = wrap(functools.partial(checkpoint, loss, use_reentrant=False) if wrap is compiled else loss)
    for share, products in (1, 0), (0.5, 2 * 3), (1, 0):
        with budget(share):
            assert check(loss, operands(), lambda _: function) == products


@pytest.mark.usefixtures("on_reference")
def test_a_graph_that_is_pruned_later_keeps_its_budget():
    function, inputs = compiled(lambda x, *rest: (loss(x, *rest), x.sqrt())), operands()
    with budget(0.5):
        result, _ = function(*inputs)
    with nvfuser.report() as report:
        [gradient] = torch.autograd.grad(result, inputs[0])
    assert "nvfuser.mm_into" in left_to_torch(report)
    torch.testing.assert_close(gradient, torch.autograd.grad(loss(*inputs), inputs[0])[0], rtol=0.02, atol=1e-4)


@pytest.mark.usefixtures("on_reference")
def test_a_bias_that_is_updated_afterwards_and_an_accuracy():
    def function(x, w, b, labels):
        logits = functional.linear(x, w, b).float().flatten(0, 1)
        b.mul_(2)
        return functional.cross_entropy(logits, labels.view(-1)), logits.argmax(-1), logits.detach().max(-1).values

    with budget(0.5):
        assert check(function, operands(frozen=(2,))) == 2 * 3


@pytest.mark.usefixtures("on_reference")
def test_the_logits_may_be_returned_too():
    def function(x, w, b, labels):
        logits = functional.linear(x, w, b)
        return functional.cross_entropy(logits.flatten(0, 1), labels.view(-1)), logits

    with budget(0.99):
        check(function, operands())
