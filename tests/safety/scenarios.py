"""Things that only a process of its own can try. Importing torch is slow, so one process forks a child for each."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch

import nvfuser
from nvfuser import FusionCache, FusionDefinition, _random

SECONDS = 120


def adding(constant):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.add(fd.define_tensor([-1]), constant))
    return fd


def compile_one(constant):
    return adding(constant).compile_for([torch.empty(8, device="meta")]).kernels[0].cubin[:4] == b"\x7fELF"


def slow_compile():
    pieces = [torch.empty(64, 1 + i % 13, device="meta") for i in range(90)]
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cat([fd.from_pytorch(each) for each in pieces], 1))
    return lambda: fd.compile_for(pieces)


def threads():
    return len(os.listdir("/proc/self/task"))


def wait_until(holds):
    while not holds():
        time.sleep(0.005)


def ctrl_c_ends_a_long_compile():
    compile_slowly, alone = slow_compile(), threads()

    def interrupt():
        wait_until(lambda: threads() > alone + 1)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    try:
        compile_slowly()
    except KeyboardInterrupt:
        assert nvfuser.stats()["nvrtc_compiles"] == 0, "it waited for the compiler"
    else:
        raise AssertionError("it was not interrupted")
    assert compile_one(1)


def compiling_leaves_signal_handlers_alone():
    def handlers():
        actions = [(ctypes.c_uint64 * 19)() for _ in range(2)]
        for number, action in zip((signal.SIGINT, signal.SIGTERM), actions, strict=True):
            assert ctypes.CDLL(None).sigaction(number, None, action) == 0
        return tuple((action[0], action[17] & 0xFFFFFFFF) for action in actions)  # the function and the flags

    seen = {handlers()}
    compiling = threading.Thread(target=compile_one, args=[1])
    compiling.start()
    while compiling.is_alive():
        seen.add(handlers())
    assert nvfuser.stats()["nvrtc_compiles"] == 1
    assert seen == {handlers()}, seen


def forked_workers_compile_while_a_thread_of_the_parent_does():
    is_done = threading.Event()

    def compile_on():
        constant = 100
        while not is_done.is_set():
            compile_one(constant := constant + 1)

    busy = threading.Thread(target=compile_on)
    busy.start()
    for first in range(0, 8, 2):
        with multiprocessing.get_context("fork").Pool(2) as pool:
            assert pool.map(compile_one, [first, first + 1]) == [True, True]
    is_done.set()
    busy.join()
    assert not torch.cuda.is_initialized()


def a_child_finds_the_locks_of_other_threads_open():
    is_held, is_done = threading.Event(), threading.Event()

    def hold():
        with FusionCache.get()._lock, FusionCache._creation_lock, _random._lock:
            is_held.set()
            is_done.wait()

    threading.Thread(target=hold).start()
    is_held.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(compile_one, [1])
        assert pool.apply(_random.next_state, [-1, 1])
    is_done.set()


def can_trace():
    return torch._dynamo.convert_frame.compile_lock.acquire(timeout=5)


def a_child_can_trace_though_another_thread_was_tracing():
    from nvfuser._backend.aot.autograd import aot_settings

    is_tracing = threading.Event()

    def trace():
        with aot_settings({}):
            is_tracing.set()
            threading.Event().wait(0.5)

    threading.Thread(target=trace).start()
    is_tracing.wait()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(can_trace)


def run_one(device):
    return adding(2).execute([torch.ones(2, device=device)])[0].tolist()


def spawned_workers_run_kernels():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert run_one(device) == [3, 3]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(run_one, [device]) == [3, 3]


def exit_while_daemon_threads_compile():
    inputs = [torch.empty(8, device="meta")]  # torch itself aborts if a daemon thread is inside it at exit

    def compile_on(constant):
        while True:
            adding(constant := constant + 1).compile_for(inputs)

    for first in (1000, 2000):
        threading.Thread(target=compile_on, args=[first], daemon=True).start()
    wait_until(lambda: nvfuser.stats()["nvrtc_compiles"] >= 2)


def exit_with_kernels_in_flight():
    x = torch.ones(1 << 26, device="cuda")
    kept = adding(1)
    for _ in range(200):
        kept.execute([x])


def a_child_forked_after_a_compile_can_start_cuda():
    assert compile_one(1)
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(run_one, ["cuda"] * 2) == [[3, 3]] * 2


def a_child_forked_after_cuda_started_is_told_to_spawn():
    x, fd = torch.ones(8, device="cuda"), adding(1)
    for _ in ("torch alone has started it", "so have we"):
        if (child := os.fork()) == 0:
            signal.alarm(SECONDS // 4)
            try:
                fd.execute([x])
            except RuntimeError as error:
                print(error, flush=True)
                os._exit("use multiprocessing's 'spawn'" not in str(error) or not compile_one(5))
            os._exit(2)
        assert os.waitpid(child, 0)[1] == 0
        assert fd.execute([x])[0].tolist() == [2] * 8


ANYWHERE = [
    ctrl_c_ends_a_long_compile,
    compiling_leaves_signal_handlers_alone,
    forked_workers_compile_while_a_thread_of_the_parent_does,
    a_child_finds_the_locks_of_other_threads_open,
    a_child_can_trace_though_another_thread_was_tracing,
    spawned_workers_run_kernels,
    exit_while_daemon_threads_compile,
]
ON_A_GPU = [
    exit_with_kernels_in_flight,
    a_child_forked_after_a_compile_can_start_cuda,
    a_child_forked_after_cuda_started_is_told_to_spawn,
]


def main(names):
    """Print the status and the output of each. A child returns from here, and so exits as any program does."""
    results = {}
    for name in names:
        folder = Path(tempfile.mkdtemp(dir=os.environ["NVFUSER_CACHE_DIR"]))
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            os.environ["NVFUSER_CACHE_DIR"] = str(folder)
            log = os.open(folder / "log", os.O_WRONLY | os.O_CREAT)
            for stream in (sys.stdout, sys.stderr):
                os.dup2(log, stream.fileno())
            signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
            signal.alarm(SECONDS)
            globals()[name]()
            return
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == -signal.SIGALRM:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(child, signal.SIGKILL)  # the workers that it left
        results[name] = status, (folder / "log").read_text()
    print(json.dumps(results))
