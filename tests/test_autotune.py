"""Tuning by measurement, as users meet it. `tests/cpp/tuner_test.cpp` has what the tuner decides from given times."""

import logging
from pathlib import Path

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, define, run_python, sample
from test_products import linear, whole

import nvfuser
from nvfuser import _C, DataType, FusionDefinition


@pytest.fixture(autouse=True)
def _no_records():
    """Equal definitions share their programs too, so each test has sizes of its own."""
    yield
    for record in records():
        record.unlink()


def records():
    return list(Path(_C.cache_directory()).glob("*.tuned"))


def tuned(fd, inputs):
    """Return the outputs, and how many trials it took to get them."""
    with counting() as counts:
        outputs = fd.execute(inputs, autotune=True)
    return outputs, counts["tuning_trials"]


def doubled(ops, x):
    return ops.add(x, x)


def test_only_the_first_call_that_asks_is_tuned(caplog):
    x = sample(1000)
    fd = define(doubled, [x])
    with counting() as counts:
        fd.execute([x])
    assert counts["tuning_trials"] == 0
    with caplog.at_level(logging.INFO, "nvfuser"):
        outputs, trials = tuned(fd, [x])
    assert_equal(outputs, x + x)
    assert trials > 0
    assert "tuned among" in caplog.text
    assert tuned(fd, [x])[1] == tuned(fd, [x[:900]])[1] == 0
    assert tuned(fd, [x[:400]])[1] > 0


def test_a_later_process_has_the_same_plan_and_bits_without_trials():
    script = """
        import torch, nvfuser
        from support import define, plan_of, sample
        torch.manual_seed(0)
        x = sample(3, 64)
        fd = define(lambda ops, x: ops.sum(x, [1]), [x])
        print(fd.execute([x])[0].tolist(), plan_of(fd), nvfuser.stats()["tuning_trials"] > 0)
    """
    first, later = (run_python(script, NVFUSER_ENABLE="emulate,autotune") for _ in range(2))
    assert first.stdout.endswith("True\n"), first.stderr
    assert later.stdout == first.stdout.replace("True\n", "False\n")


def test_inputs_are_written_once():
    """A second step would take the position out of the cache."""
    storage = sample(9, 4)
    cache, position, row = storage[1:, 1:], torch.tensor([[6] * 3], device=DEVICE), sample(1, 3)
    expected = storage.clone()
    expected[8, 1:] += row[0]
    with FusionDefinition() as fd:
        old, place, values = map(fd.from_pytorch, (cache, position, row))
        following = fd.ops.add(place, 1)
        fd.add_output(following, alias_input=place)
        fd.add_output(fd.ops.scatter_add(old, following, values, 0), alias_input=old)
    version = storage._version
    assert tuned(fd, [cache, position, row])[1] > 0
    assert_close([storage, position], [expected, torch.tensor([[7] * 3])])
    assert storage._version == version + 1


def test_a_spare_input_is_overwritten_once():
    x = sample(1000)
    expected = x + x
    outputs, trials = tuned(define(doubled, [x], spare_inputs=[0]), [x])
    assert trials > 0
    assert outputs[0].data_ptr() == x.data_ptr()
    assert_equal(outputs, expected)


def test_trials_draw_nothing():
    x = sample(64)
    fd = define(lambda ops, x: ops.uniform(0.0, 1.0, x.shape(), dtype=DataType.Float), [x])
    draws = []
    for autotune in (False, True):
        torch.manual_seed(1)
        draws.append([*fd.execute([x], autotune=autotune), *fd.execute([x]), torch.rand(3, device=DEVICE)])
    assert records()
    assert_equal(*draws)


def test_attention_that_may_draw_is_left_alone_with_a_message(caplog):
    q = sample(1, 1, 16, 8)
    fd = define(lambda ops, q: ops.neg(ops.sdpfa_fwd(q, q, q, dropout_p=0.5)[0]), [q])
    assert tuned(fd, [q])[1] == 0
    assert "not tuned for these inputs, because its attention could draw" in caplog.text
    assert not records()


def test_a_product_is_timed_against_the_library():
    inputs = [whole(2, 32), whole(8, 32)]
    fd = define(linear, inputs)
    with counting() as counts:
        outputs = fd.execute(inputs, autotune=True)
    assert_equal(outputs, torch.nn.functional.linear(*inputs))
    assert counts["library_calls"] > 1
    assert counts["kernel_launches"] > 1
    assert ("library call" in str(fd._runner._last_program())) == any("library" in x.read_text() for x in records())


def test_compiling_ahead_builds_the_candidates_and_times_nothing():
    x = torch.empty(4096, 4096, device="meta")
    with counting() as counts:
        define(lambda ops, x: ops.mul(x, 0.123), [x], autotune=True).compile_for([x])
    assert counts["nvrtc_compiles"] > 2
    assert counts["tuning_trials"] == 0
    assert not records()


@pytest.mark.parametrize(
    ("wrap", "length"),
    [
        (lambda function: torch.compile(function, backend="nvfuser", mode="max-autotune"), 1000),
        (lambda function: torch.compile(function, backend="nvfuser", mode="max-autotune-no-cudagraphs"), 992),
        (nvfuser.fuse(autotune=True), 984),
    ],
    ids=["max-autotune", "no-cudagraphs", "fuse"],
)
def test_both_graphs_of_a_function_are_tuned(wrap, length):
    x = sample(length).requires_grad_()
    with counting() as forward:
        y = wrap(lambda x: x * x)(x)
    with counting() as backward:
        y.backward(torch.ones_like(x))
    assert forward["tuning_trials"] > 0
    assert backward["tuning_trials"] > 0
    assert_equal([y.detach(), x.grad], [x.detach() ** 2, 2 * x.detach()])
    torch.compiler.reset()


def test_records_outlast_eviction_but_not_clearing(monkeypatch, tmp_path):
    x = sample(968)
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    tuned(define(doubled, [x]), [x])
    monkeypatch.setenv("NVFUSER_CACHE_BYTES", "0")
    define(lambda ops, x: ops.sin(x), [x]).compile_for([x])
    assert _C.cache_contents()[:3] == (0, 0, 1)
    _C.clear_cache()
    assert not records()


@pytest.mark.gpu
def test_a_capture_runs_no_trial(caplog):
    x = sample(976)
    fd, graph = define(doubled, [x]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outputs, trials = tuned(fd, [x])
    graph.replay()
    assert trials == 0
    assert "capturing" in caplog.text
    assert_equal(outputs, x + x)


@pytest.mark.gpu
def test_without_memory_for_copies_the_call_still_runs():
    finished = run_python("""
        import torch
        from nvfuser import FusionDefinition
        x = torch.ones(2**26, device="cuda")
        torch.cuda.set_per_process_memory_fraction(1.5 * x.nbytes / torch.cuda.mem_get_info()[1])
        with FusionDefinition() as fd:
            old = fd.from_pytorch(x)
            fd.add_output(fd.ops.add(old, old), alias_input=old)
        fd.execute([x], autotune=True)
        print(x.min().item(), x.max().item())
    """)
    assert finished.stdout == "2.0 2.0\n", finished.stderr
    assert "too little memory" in finished.stderr


def test_a_kernel_too_small_to_matter_to_its_fusion_has_no_candidates():
    def kernels_built(elements):
        inputs = [torch.empty(elements, device="meta"), torch.empty(5, 77, device="meta")]
        fd = define(lambda ops, x, y: [ops.neg(x), ops.sum(y, [1])], inputs, autotune=True)
        with counting() as counts:
            fd.compile_for(inputs)
        return counts["nvrtc_compiles"] + counts["disk_cache_hits"]

    assert kernels_built(2**30) + 5 < kernels_built(2**24)
