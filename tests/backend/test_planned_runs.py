"""From its third call with some sizes, a graph runs as planned runs, which on a GPU become CUDA graphs."""

import gc
import itertools
import threading
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import nvfuser
from nvfuser import _C
from nvfuser._backend.running import capturing, planned, runs


def compiled(function, **settings):
    torch._dynamo.reset()
    return torch.compile(function, backend="nvfuser", fullgraph=True, **({"dynamic": False} | settings))


def counted(call):
    """The result, with how many planned runs, captures and graph launches it took."""
    before = _C.run_counts()
    result = call()
    return result, *(now - then for now, then in zip(_C.run_counts(), before, strict=True))


def layers(x, w, b):
    for _ in range(3):
        x = F.linear((x * 0.5).tanh(), w, b)
    return x.softmax(-1)


def inputs_of(rows=8, width=16, **options):
    return [torch.randn(shape, device=DEVICE, **options) / 4 for shape in ((2, rows, width), (width, width), (width,))]


def warm(function, *inputs, calls=2):
    for _ in range(calls):
        function(*inputs)
    return function


@pytest.fixture
def planned_runs(monkeypatch):
    made = []

    def noting(recording):
        made.extend(found := list(runs.runs_of(recording)))
        return found

    monkeypatch.setattr(planned, "runs_of", noting)
    return made


@pytest.fixture
def capturing_products(monkeypatch):
    monkeypatch.setattr(capturing, "_WORKSPACE_BYTES", 0)


def test_kernels_and_products_are_one_run_with_the_same_bits(planned_runs):
    fast, inputs = compiled(layers), inputs_of()
    first = fast(*inputs)
    assert counted(lambda: fast(*inputs))[1] == 0
    before = nvfuser.stats()["kernel_launches"]
    result, count, *_ = counted(lambda: fast(*inputs))
    assert (count, nvfuser.stats()["kernel_launches"] - before) == (1, 4)
    assert_close(result, first, rtol=0, atol=0)
    other = inputs_of()
    assert_close(fast(*other), layers(*other))
    assert_close(result, first, rtol=0, atol=0)
    # Seven values take turns in the result's buffer and one other.
    assert [len(each.allocations) for each in planned_runs] == [2]


def test_training_gives_eagers_gradients_in_every_step():
    fast = compiled(layers)
    for step in range(5):
        inputs = [each.requires_grad_() for each in inputs_of()]

        def gradients(function, inputs=inputs):
            return torch.autograd.grad(function(*inputs).square().sum(), inputs)

        found, count, *_ = counted(lambda: gradients(fast))
        assert_close(found, gradients(layers))
        assert (count >= 2) == (step >= 2)


def test_results_alias_as_they_did_unplanned():
    def viewed(x, w, b):
        y = layers(x, w, b)
        return y[1], y.transpose(1, 2), x[:, 2:], (y @ w).unsqueeze(0)

    def aliasing(results):
        shared = [[torch._C._is_alias_of(a, b) for a in (*results, *inputs)] for b in results]
        return shared, [(each._is_view(), each.stride(), each.storage_offset()) for each in results]

    fast, inputs = compiled(viewed), inputs_of()
    first = fast(*inputs)
    results, count, *_ = counted(lambda: fast(*inputs) and fast(*inputs))
    assert count > 0
    assert aliasing(results) == aliasing(first)
    assert_close(results, viewed(*inputs))


def test_an_input_is_written_once_in_each_call():
    def update(state, x, w, b):
        y = layers(x + state, w, b)
        state.add_(y)
        return y @ w

    fast, inputs = compiled(update), inputs_of()
    ours, eagers = (torch.zeros_like(inputs[0]) for _ in range(2))
    for _ in range(6):
        version = ours._version
        result, count, *_ = counted(lambda: fast(ours, *inputs))
        assert_close((result, ours), (update(eagers, *inputs), eagers))
        assert ours._version > version
    assert count > 0


def test_one_fusion_of_many_tensors_is_planned_too():
    tensors = [torch.ones(size, device=DEVICE) for size in range(1, 21)]
    fast = warm(compiled(lambda each: torch._foreach_mul_(each, 2.0)), tensors)
    assert counted(lambda: fast(tensors))[1] == 1
    assert_close(tensors, [torch.full_like(each, 8) for each in tensors])


def test_random_numbers_are_those_of_the_single_steps(monkeypatch):
    def dropping(x, w, b):
        return layers(F.dropout(layers(x, w, b)) + torch.rand_like(x), w, b)

    def five_calls():
        fast = compiled(dropping)
        torch.manual_seed(0)
        return [fast(*inputs) for _ in range(5)], torch.rand(3, device=DEVICE)

    inputs = inputs_of()
    results, count, *_ = counted(five_calls)
    monkeypatch.setenv("NVFUSER_DISABLE", "planned_runs")
    expected, unplanned, *_ = counted(five_calls)
    assert (count > 0, unplanned) == (True, 0)
    assert_close(results, expected, rtol=0, atol=0)


@pytest.mark.parametrize("is_on", [False, True])
def test_an_option_overrides_the_environment(monkeypatch, is_on):
    monkeypatch.setenv("NVFUSER_DISABLE", "planned_runs" if is_on else "")
    fast, inputs = compiled(layers, options={"planned_runs": is_on}), inputs_of()
    _, count, *_ = counted(lambda: [fast(*inputs) for _ in range(4)])
    assert (count > 0) == is_on


def test_changing_sizes_and_numbers_get_their_own_results():
    def sliced(x, w, b, start, scale):
        return layers(x[:, start:] * scale, w, b).flatten(0, 1)

    fast, planned_calls = compiled(sliced, dynamic=True), 0
    for rows, start, scale in [(8, 2, 0.5), (9, 2, 0.5), (8, 3, 0.5), (8, 2, 1.5)] * 4:
        inputs = (*inputs_of(rows), start, scale)
        result, count, *_ = counted(lambda inputs=inputs: fast(*inputs))
        assert_close(result, sliced(*inputs))
        planned_calls += count > 0
    assert planned_calls >= 6


def test_a_misaligned_or_shrunken_input_is_not_taken_for_the_recorded_one():
    x, w, b = inputs_of()
    fast = warm(compiled(layers), x, w, b, calls=5)
    shifted = torch.randn(x.numel() + 1, device=DEVICE)[1:].view(x.shape)
    assert_close(fast(shifted, w, b), layers(shifted, w, b))
    x.untyped_storage().resize_(16)
    with pytest.raises(RuntimeError, match="storage"):
        fast(x, w, b)


def test_a_run_ends_before_it_would_raise_the_peak(planned_runs, monkeypatch):
    def shrinking(x, *weights):
        for weight in weights:
            x = (x @ weight).relu()
        return x

    monkeypatch.setattr(runs, "_SLACK_BYTES", 0)
    widths = [64, 56, 48, 40, 32, 24]
    inputs = [torch.randn(256, 64, device=DEVICE)]
    inputs += [torch.randn(shape, device=DEVICE) / 8 for shape in itertools.pairwise(widths)]
    assert_close(warm(compiled(shrinking), *inputs)(*inputs), shrinking(*inputs))
    assert len(planned_runs) > 1
    # The steps peak at the first product and its activation. The pool's rounding adds nothing at these sizes.
    assert max(sum(runs.Allocation(each).bytes for each in run.allocations) for run in planned_runs) <= 2 * 256 * 56 * 4


def test_a_dispatch_mode_and_a_profile_see_every_step():
    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    inputs, seen = [each.requires_grad_() for each in inputs_of()], []
    fast = compiled(layers)
    losses = [fast(*inputs).square().sum() for _ in range(4)]
    for loss in losses[:3]:
        loss.backward()
    with Seeing():
        losses[3].backward()
    assert seen.count(torch.ops.aten.mm.default) == 6
    with nvfuser.PythonProfiler():
        assert counted(lambda: fast(*inputs))[1] == 0


@pytest.mark.parametrize("calls_before", [1, 4], ids=["while recording", "once planned"])
def test_an_error_in_a_torch_op_is_torchs_own_and_leaks_nothing(calls_before):
    held, is_failing = [], False

    @torch.library.custom_op(f"planned_runs::fussy{calls_before}", mutates_args=())
    def fussy(x: torch.Tensor) -> torch.Tensor:
        held.append(weakref.ref(x))
        if is_failing:
            raise torch.OutOfMemoryError("no room")
        return x.clone()

    fussy.register_fake(torch.empty_like)
    inputs = inputs_of()
    fast = warm(compiled(lambda x, w, b: layers(fussy(layers(x, w, b)), w, b)), *inputs, calls=calls_before)
    is_failing = True
    with pytest.raises(torch.OutOfMemoryError, match="no room"):
        fast(*inputs)
    gc.collect()
    assert [each() for each in held] == [None] * (calls_before + 1)
    is_failing = False
    for _ in range(3):
        assert_close(fast(*inputs), layers(layers(*inputs), *inputs[1:]))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_steady_loop_replays_one_graph_on_fresh_values(capturing_products, dtype):
    fast, inputs = compiled(layers), inputs_of(256, 512, dtype=dtype)
    values = [torch.randn_like(inputs[0]) for _ in range(2)]
    expected = [fast(each, *inputs[1:]).cpu() for each in values]
    for call in range(12):
        inputs[0].copy_(values[call % 2])
        result, *counts = counted(lambda: fast(*inputs).cpu())
        assert_close(result, expected[call % 2], rtol=0, atol=0)
        if call == 6:
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
    assert counts == [1, 0, 1]


@pytest.mark.gpu
def test_results_that_are_kept_are_never_overwritten(capturing_products):
    inputs = inputs_of(256, 512)
    fast, kept = warm(compiled(layers), *inputs, calls=8), []
    for _ in range(6):
        inputs[0].normal_()
        kept.append((fast(*inputs), layers(*inputs)))
    assert_close(*zip(*kept, strict=True))


@pytest.mark.gpu
def test_peak_memory_stays_as_it_was():
    inputs = [each.requires_grad_() for each in inputs_of(4096, 1024)]
    fast, peaks = compiled(layers), []
    for _ in range(8):
        torch.cuda.reset_peak_memory_stats()
        torch.autograd.grad(fast(*inputs).square().sum(), inputs)
        peaks.append(torch.cuda.max_memory_allocated())
    allowed = capturing._MOST_SHARE * torch.cuda.memory_reserved() + 0.01 * peaks[1]
    assert max(peaks[2:]) <= peaks[1] + allowed


@pytest.mark.gpu
def test_a_change_of_precision_reaches_a_replayed_graph(capturing_products, monkeypatch):
    def loss_and_backward():
        return torch.autograd.grad(result, inputs[1], ones, retain_graph=True)[0].cpu()

    inputs = [each.requires_grad_() for each in inputs_of(256, 512)]
    result = compiled(layers)(*inputs)
    ones = torch.randn_like(result)
    precise = [loss_and_backward() for _ in range(8)][-1]
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    assert not torch.equal(loss_and_backward(), precise)


@pytest.mark.gpu
def test_streams_threads_and_users_captures_get_right_results(capturing_products):
    inputs = inputs_of(256, 512)
    fast, expected, results = warm(compiled(layers), *inputs, calls=6), layers(*inputs), []
    torch.cuda.synchronize()

    def work():
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(20):
                results.append(fast(*inputs).cpu())
                torch.cuda.synchronize()

    threads = [threading.Thread(target=work) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_close(results, [expected.cpu()] * 60)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = fast(*inputs)
    inputs[0].normal_()
    graph.replay()
    assert_close(captured, layers(*inputs))
