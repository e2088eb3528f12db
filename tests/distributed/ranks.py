"""Starts a group of ranks once, and runs many cases in it. To run some by hand, from `tests`:

python -m distributed.ranks RANKS [PART_OF_A_NAME ...]
"""

import contextlib
import datetime
import importlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

MODULES = ("dtensor_cases", "mesh_cases", "random_cases", "training_cases")
SECONDS = int(os.environ.get("NVFUSER_TEST_SECONDS", "600"))
"""For a whole group, after which it counts as hung."""


def on_ranks(*counts):
    """Marks a case: a function that each rank calls, in groups of these sizes."""

    def mark(function):
        function.rank_counts = counts
        return function

    return mark


def _run_cases(folder, backend, rank, count, wanted):
    import torch
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=SECONDS)
    dist.init_process_group(backend, f"file://{folder}/rendezvous", timeout, world_size=count, rank=rank)
    if count == 1:  # one rank has no need of collectives, but they are what it is here to try
        importlib.import_module("nvfuser._distributed.layouts").Grid.is_idle = lambda self, dim: False
    for module in MODULES:
        for name, case in list(vars(importlib.import_module(f"distributed.{module}")).items()):
            if count in getattr(case, "rank_counts", ()) and (not wanted or any(each in name for each in wanted)):
                print(f"{name} ...", end="", flush=True)
                start = time.process_time()
                torch.manual_seed(0)
                case()
                print(f" passed in {time.process_time() - start:.1f} s", flush=True)
    dist.destroy_process_group()


def run_group(count, backend="gloo", wanted=()):
    """Return what rank 0 printed, or raise with what the first rank to fail did."""
    tests = Path(__file__).parent.parent
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        variables = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(tests), os.environ.get("PYTHONPATH")])),
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/graphs",
            "GLOO_SOCKET_IFNAME": "lo",
            "NCCL_SOCKET_IFNAME": "lo",
            "OMP_NUM_THREADS": "1",
        }
        variables |= {"NVFUSER_ENABLE": "emulate", "CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {}
        logs, processes = [Path(folder, f"{rank}.log") for rank in range(count)], []
        for rank, log in enumerate(logs):
            call = f"from distributed.ranks import _run_cases; _run_cases{(folder, backend, rank, count, wanted)}"
            output = stack.enter_context(log.open("w"))
            command = [sys.executable, "-X", "faulthandler", "-c", call]
            processes.append(
                stack.enter_context(subprocess.Popen(command, env=variables, stdout=output, stderr=output))
            )
            stack.callback(processes[-1].kill)
        deadline = time.monotonic() + SECONDS
        while True:
            codes = [process.poll() for process in processes]
            if any(codes) or time.monotonic() > deadline:
                reports = (
                    f"--- rank {rank}, exit code {codes[rank]}\n{log.read_text()[-5000:]}"
                    for rank, log in enumerate(logs)
                )
                raise AssertionError("\n".join(["a rank failed" if any(codes) else "the ranks hung", *reports]))
            if None not in codes:
                return logs[0].read_text()
            time.sleep(0.1)


if __name__ == "__main__":
    print(run_group(int(sys.argv[1]), wanted=sys.argv[2:]))
