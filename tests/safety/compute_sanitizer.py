"""Runs every kind of plan under compute-sanitizer's four tools. It needs a GPU, and that program on the PATH."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TOOLS = ("memcheck", "racecheck", "synccheck", "initcheck")
OUR_KERNELS = ("nvfuser_", "strided_copy")
FOUND_ERRORS = 86
SECONDS = 300


def run(function, cache, tool=None):
    command = [sys.executable, "-c", f"from safety import plan_kinds; plan_kinds.{function}()"]
    if tool:
        # Torch asks the driver things that it expects to fail.
        options = [f"--tool={tool}", f"--error-exitcode={FOUND_ERRORS}", "--report-api-errors=no", "--print-limit=20"]
        if tool == "memcheck":
            options.append("--padding=4096")  # or a stray access may land in the next allocation
        filters = [word for name in OUR_KERNELS for word in ("--kernel-name", f"kns={name}")]
        command = ["compute-sanitizer", *options, *filters, *command]
    variables = {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")])),
        "PYTORCH_NO_CUDA_MEMORY_CACHING": "1",  # or every tensor would lie inside one large allocation
        "NVFUSER_CACHE_DIR": cache,
        "OMP_NUM_THREADS": "1",
    }
    start = time.monotonic()
    finished = subprocess.run(
        ["timeout", "--kill-after=5", str(SECONDS), *command],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        check=False,
    )
    print(
        f"{function} under {tool or 'no tool'}: status {finished.returncode} in {time.monotonic() - start:.0f} s",
        flush=True,
    )
    return finished


def main():
    if not shutil.which("compute-sanitizer"):
        sys.exit("compute-sanitizer is not on the PATH; it comes with the CUDA toolkit")
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(len(TOOLS) + 1) as pool:
        planted = pool.submit(run, "launch_a_stray_read", cache, "memcheck")
        plain = run("launch_each", cache)  # fills the cache, so that nothing is compiled under a tool
        if plain.returncode != 0:
            sys.exit(plain.stdout)
        results = dict(zip(TOOLS, pool.map(lambda tool: run("launch_each", cache, tool), TOOLS), strict=True))
    failed = [tool for tool, result in results.items() if result.returncode != 0]
    for tool in failed:
        print(f"==== {tool}\n{results[tool].stdout}")
    if "Invalid __global__ read" not in planted.result().stdout:
        sys.exit(f"memcheck missed a planted fault, so it is not watching our kernels:\n{planted.result().stdout}")
    if failed:
        sys.exit(f"not clean: {', '.join(failed)}")
    print(f"{plain.stdout.count('ran ')} cases are clean under {', '.join(TOOLS)}")


if __name__ == "__main__":
    main()
