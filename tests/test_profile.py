"""Profiles, and what nvfuser says unasked."""

import dataclasses
import logging
import os
import pty
import re
import subprocess
import sys
import threading
import time

import pytest
import torch
from safety.plan_kinds import CASES, ByHand
from support import DEVICE, assert_close, define, run, run_python, sample

import nvfuser
import nvfuser_direct
from nvfuser import PythonProfiler
from nvfuser_direct.benchmark_utils import FusionProfileTimer


def two_kernels_and_a_call(ops, x, w):
    return ops.softmax(ops.matmul(ops.erf(x), w), 1)


def test_every_field_is_filled(monkeypatch, tmp_path):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    nvfuser._C.forget_kernels(0 if DEVICE == "cuda" else -1)
    nvfuser.FusionCache.reset()
    define(lambda ops, x: ops.neg(x), [sample(1)])
    inputs = [sample(64, 100), sample(100, 200)]
    fd = define(two_kernels_and_a_call, inputs)
    start = time.monotonic()
    assert_close(fd.execute(inputs, profile=True), (inputs[0].erf() @ inputs[1]).softmax(1))
    elapsed_ms = (time.monotonic() - start) * 1e3
    cold = fd.profile()
    first, call, last = steps = cold.kernel_profiles

    assert [name for name, value in dataclasses.asdict(cold).items() if not value] == ["verbose"]
    assert (cold.fusion_id, cold.segments, cold.input_bytes, cold.output_bytes) == (fd.id(), 3, 105_600, 51_200)
    assert max(first.compile_time_ms, last.compile_time_ms) < cold.compile_time_ms < cold.host_time_ms < elapsed_ms
    assert min(first.compile_time_ms, last.compile_time_ms) > 0
    assert sum(step.time_ms for step in steps) == pytest.approx(cold.kernel_time_ms)
    assert cold.kernel_time_ms <= cold.cuda_evt_time_ms < elapsed_ms
    assert cold.effective_bandwidth_gbs == pytest.approx(156_800 / cold.kernel_time_ms / 1e6)

    assert [(step.segment_id, step.scheduler) for step in steps] == [
        *enumerate(["pointwise", "expr_eval", "inner_persistent"])
    ]
    assert [(step.input_bytes, step.output_bytes) for step in steps] == [
        (25_600, 25_600),
        (105_600, 51_200),
        (51_200, 51_200),
    ]
    assert [step.correlation_id - first.correlation_id for step in steps] == [0, 1, 2]
    assert (first.name, call.name, first.device) == ("nvfuser_pointwise_erf", "matmul", 0 if DEVICE == "cuda" else -1)
    assert all(step.time_ms > 0 and step.percentage_peak_bandwidth > 0 for step in steps)
    grid, threads, shared = re.findall(
        r"grid (\d+) x 1 x 1, (\d+) threads.*, (\d+) bytes of", fd.last_scheduled_fusion_ir()
    )[-1]
    assert (last.grid_str, last.block_str) == (f"[{grid}, 1, 1]", f"[{threads}, 1, 1]")
    assert (last.cluster_str, last.shared_mem_str, last.registers > 0) == (
        "[1, 1, 1]",
        f"[{shared}, 0]",
        DEVICE == "cuda",
    )
    assert all(step.name in str(cold) for step in steps)

    fd.execute(inputs, profile=True)
    assert [each.compile_time_ms for each in (fd.profile(), *fd.profile().kernel_profiles)] == [0] * 4


def test_only_the_latest_call_has_a_profile():
    x = sample(8)
    fd = define(lambda ops, x: ops.neg(x), [x])
    for _ in range(2):
        with pytest.raises(ValueError, match="did not have profile=True"):
            fd.profile()
        fd.execute([x], profile=True)
        assert fd.profile().segments == 1
        fd.execute([x])


def test_a_call_with_no_kernel_has_no_steps(monkeypatch):
    x = sample(8, 4)
    view = define(lambda ops, x: ops.permute(x, [1, 0]), [x])
    view.execute([x], profile=True)
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    on_reference = define(lambda ops, x: ops.neg(x), [x])
    on_reference.execute([x.cpu()], profile=True)
    for profile in view.profile(), on_reference.profile():
        assert (profile.segments, profile.kernel_time_ms, profile.host_time_ms > 0) == (0, 0, True)
        assert str(profile).startswith("fusion ")


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.fits_the_device][::3])
def test_profiling_changes_no_result(name):
    case = CASES[name]
    expected = case.run(case.definition(inputs := case.inputs()), inputs)
    with PythonProfiler() as profiler:
        assert_close(case.run(case.definition(inputs := case.inputs()), inputs), expected, rtol=0, atol=0)
    assert (profiler.profile.kernel_profiles[0].scheduler == "user") == isinstance(case, ByHand)


def test_a_profiler_sees_every_route_and_thread():
    x = sample(64).requires_grad_()
    fd = define(lambda ops, x: ops.erfc(x), [x])
    cache = nvfuser_direct.FusionExecutorCache(fd._fusion)
    fd.execute([x])
    with PythonProfiler() as outer:
        with PythonProfiler() as inner:
            fd.execute([x], profile=True)
        thread = threading.Thread(target=cache.execute, args=([x],))
        thread.start()
        thread.join()
        nvfuser.fuse(lambda x: x.sin())(x).backward(x.detach())
    fd.execute([x])
    names = [profile.kernel_profiles[0].name.removeprefix("nvfuser_pointwise_") for profile in outer.profiles]
    assert names == ["erfc", "erfc", "sin", "cos_mul"]
    assert inner.profiles == outer.profiles[:1]
    assert nvfuser_direct.get_fusion_profile() is outer.profile
    nvfuser_direct.reset_profiler()
    with pytest.raises(ValueError, match="no call has been profiled"):
        nvfuser_direct.get_fusion_profile()


def test_a_refused_call_leaves_no_profile():
    fd = define(lambda ops, x: ops.neg(x), [sample(8)])
    with PythonProfiler() as profiler:
        with pytest.raises(RuntimeError, match="input 0"):
            fd.execute([sample(8, 8)])
        with pytest.raises(RuntimeError, match="in use"):
            profiler.__enter__()
    with pytest.raises(ValueError, match="no fusion has run"):
        _ = profiler.profile


def test_the_timer_advances_by_kernel_time():
    timer = FusionProfileTimer()
    assert timer() == 0
    run(lambda ops, x: ops.neg(x), [sample(8)])
    seconds = timer()
    timer.cleanup()
    FusionProfileTimer()()
    assert nvfuser._runtime.watching.watchers == []
    assert seconds == nvfuser_direct.get_fusion_profile().kernel_time_ms / 1e3 > 0


@pytest.mark.gpu
def test_a_capture_is_not_profiled():
    x = sample(64)
    fd = define(lambda ops, x: ops.neg(x), [x])
    graph = torch.cuda.CUDAGraph()
    with PythonProfiler() as profiler, torch.cuda.graph(graph):
        (result,) = fd.execute([x])
        with pytest.raises(RuntimeError, match="CUDA graph is captured"):
            fd.execute([x], profile=True)
    graph.replay()
    assert profiler.profiles == []
    assert_close(result, -x)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        fd.execute([x], profile=True)
    assert fd.profile().kernel_profiles[0].stream == stream.cuda_stream


SCRIPT = """
    from support import run, sample
    run(lambda ops, x: ops.sinh(x), [sample(8)])
"""


@pytest.mark.parametrize(
    ("mode", "printed", "logged"),
    [
        ("enable.nocupti", "", ""),
        ("print", r"fusion 0: .*\nstep .* MB out  name\n +0 .* nvfuser_pointwise_sinh\n", ""),
        ("print.verbose", r"fusion 0: .*\nstep .* registers .*\n.* pointwise  nvfuser_pointwise_sinh\n", ""),
        ("yes", "", r"NVFUSER_PROF is 'yes', which is not one of enable, .*\n"),
    ],
    ids=lambda value: value[:14],
)
def test_the_variable(mode, printed, logged):
    check = "    import nvfuser_direct; assert nvfuser_direct.get_fusion_profile().segments == 1"
    finished = run_python(SCRIPT + ("" if logged else check), NVFUSER_PROF=mode)
    assert finished.returncode == 0, finished.stderr
    assert re.fullmatch(printed, finished.stdout)
    assert re.fullmatch(logged, finished.stderr)


def test_under_nsight_each_call_is_a_range(monkeypatch):
    events = []
    monkeypatch.setattr(torch.version, "cuda", torch.version.cuda or "13.0")
    monkeypatch.setattr(torch.cuda.nvtx, "range_push", events.append)
    monkeypatch.setattr(torch.cuda.nvtx, "range_pop", lambda: events.append("end"))
    x = sample(8)
    fd = define(lambda ops, x: ops.neg(x), [x])
    monkeypatch.setenv("NVTX_INJECTION64_PATH", "a tool's library")
    try:
        nvfuser._runtime.profiling.watch_as_the_environment_asks()
        monkeypatch.delenv("NVTX_INJECTION64_PATH")
        fd.execute([x])
        fd.execute([x], _disable_options=["nvtx"])
    finally:
        nvfuser._runtime.watching.watchers.clear()
    assert events == [f"nvfuser fusion {fd.id()}", "end"]


def test_a_compile_is_logged_and_not_printed(monkeypatch, tmp_path, caplog, capfd):
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(nvfuser._messages, "_PATIENCE", 0)
    with caplog.at_level(logging.INFO, "nvfuser"):
        run(lambda ops, x: ops.lgamma(ops.asinh(ops.erfc(x))), [sample(8)])
    (message,) = caplog.messages
    assert re.fullmatch(r"compiled nvfuser_pointwise_erfc_asinh_lgamma in \d+\.\d\d s", message)
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("patience", [0, 1000])
def test_a_long_compile_shows_progress_on_a_terminal(patience, tmp_path):
    script = f"""
import torch, nvfuser
nvfuser._messages._PATIENCE = {patience}
with nvfuser.FusionDefinition() as fd:
    fd.add_output(fd.ops.exp(fd.ops.segment_set(fd.ops.sin(fd.define_tensor([-1])))))
fd.compile_for([torch.empty(8)])
"""
    ours, theirs = pty.openpty()
    variables = os.environ | {"NVFUSER_CACHE_DIR": str(tmp_path), "TERM": "xterm"}
    subprocess.run([sys.executable, "-c", script], stderr=theirs, env=variables, check=True)
    os.write(theirs, b"$")
    shown = ""
    while not shown.endswith("$"):
        shown += os.read(ours, 1 << 16).decode()
    os.close(ours)
    os.close(theirs)
    erased = r"\r\x1b\[K"
    progress = rf"({erased}nvfuser: compiled \d of 2 kernels so far, in \d+ s)+{erased}"
    assert re.fullmatch((progress if patience == 0 else "") + r"\$", shown)
