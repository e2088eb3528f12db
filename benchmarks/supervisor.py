"""Runs an engine in a process of its own with empty caches, and in another if a case kills or hangs that one."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from .results import Run

ROOT = Path(__file__).resolve().parent.parent

_CACHES = "NVFUSER_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH"


def environment_for(scratch: Path, engine: str) -> dict[str, str]:
    variables = {**os.environ, **{name: str(scratch / name) for name in _CACHES}}
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    if engine != "upstream":  # affects CPU tensors only
        variables["NVFUSER_ENABLE"] = ",".join(filter(None, [os.environ.get("NVFUSER_ENABLE"), "emulate"]))
    return variables


def kill_group(worker: subprocess.Popen[bytes]) -> None:
    """End a worker that has a session of its own, with its compilers."""
    with suppress(ProcessLookupError):
        os.killpg(worker.pid, signal.SIGKILL)
    worker.wait()


def _run_worker(scratch: Path, patience: float, **request: Any) -> tuple[list[dict[str, Any]], str]:
    """What the worker logged, and how it ended."""
    log = scratch / "log"
    log.write_text("")
    command = [sys.executable, "-m", f"{__package__}.worker", json.dumps({"log": str(log), **request})]
    worker = subprocess.Popen(command, env=environment_for(scratch, request["engine"]), start_new_session=True)
    try:
        while worker.poll() is None and time.time() - log.stat().st_mtime < patience:
            time.sleep(0.1)
        ending = f"no result in {patience:g} s" if worker.poll() is None else f"exit status {worker.returncode}"
    finally:
        kill_group(worker)
    return [json.loads(line) for line in log.read_text().splitlines()], ending


def measure(engine: str, *, upstream: str, only: str, is_small: bool, patience: float) -> Run | None:
    """Run an engine's cases, or return None if it cannot start."""
    run, names = None, []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        while run is None or len(run.rows) < len(names):
            done = list(run.rows) if run else []
            entries, ending = _run_worker(
                Path(scratch), patience, engine=engine, upstream=upstream, only=only, is_small=is_small, done=done
            )
            if run is None:
                if not entries:
                    return None
                run, names = Run(entries[0]["gpu"], entries[0]["versions"]), entries[0]["names"]
            run.rows.update({entry["name"]: entry["row"] for entry in entries if "row" in entry})
            left = [name for name in names if name not in run.rows]
            if not (entries and entries[-1].get("may_end_process")):
                run.rows.update({name: {"failed": ending} for name in (left[:1] if entries else left)})
    return run
