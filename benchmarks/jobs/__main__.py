"""Time training, optimiser and inference steps beside Inductor. A whole run rewrites them in docs/performance.md."""

from __future__ import annotations

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from ..chart import headline
from ..models import BACKENDS, parser_for
from ..page import replace_results
from ..supervisor import environment_for, kill_group
from ..tables import bars_table, figures_table
from .catalog import JOBS
from .report import bars, failures, jobs_table, steps_of

_MEASURING_SECONDS = 60
# All the jobs compile at once, and would each start a worker for every core.
_SHARE_OF_CORES = {"TORCHINDUCTOR_COMPILE_THREADS": "4", "OMP_NUM_THREADS": "1"}


class _Failure(Exception):
    pass


class _Worker:
    def __init__(self, folder: Path, process: subprocess.Popen[bytes]) -> None:
        self._folder = folder
        self._process = process

    def wait_until(self, stage: str, deadline: float) -> Any:
        """What the worker says once it has "compiled" or "measured"."""
        while True:
            status = self._process.poll()
            if (self._folder / stage).exists():
                return json.loads((self._folder / stage).read_text())
            if status is not None:
                raise _Failure(f"exit status {status}")
            if time.monotonic() > deadline:
                raise _Failure(f"not {stage} in time")
            time.sleep(0.1)

    def measure(self) -> Any:
        if self._process.poll() is None and self._process.stdin:
            self._process.stdin.write(b"\n")
        return self.wait_until("measured", time.monotonic() + _MEASURING_SECONDS)

    def end(self) -> None:
        if self._process.stdin and not self._process.stdin.closed:
            self._process.stdin.close()
            kill_group(self._process)


@contextmanager
def _started(name: str, options: argparse.Namespace) -> Iterator[_Worker]:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        request = json.dumps({"folder": folder, "name": name, "backends": options.backends, "is_small": options.small})
        command = [sys.executable, "-m", f"{__package__}.worker", request]
        variables = _SHARE_OF_CORES | environment_for(Path(folder), "nvfuser")
        process = subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=variables, start_new_session=True)
        worker = _Worker(Path(folder), process)
        try:
            yield worker
        finally:
            worker.end()


def _measure(options: argparse.Namespace, saved: Path) -> None:
    """Compile the jobs side by side, and then time each while the others are idle."""
    results: dict[str, Any] = {"setting": "an unknown machine", "rows": {name: {} for name in options.jobs}}
    start = time.monotonic()
    with ExitStack() as stack:
        workers = {name: stack.enter_context(_started(name, options)) for name in results["rows"]}
        for is_timing in False, True:
            for name, worker in list(workers.items()):
                try:
                    if is_timing:
                        results["rows"][name] = worker.measure()
                    else:
                        results["setting"] = worker.wait_until("compiled", start + options.timeout)
                except _Failure as failure:
                    results["rows"][name] = {backend: {"failed": str(failure)} for backend in options.backends}
                if results["rows"][name]:
                    workers.pop(name).end()
                    saved.write_text(json.dumps(results, indent=1) + "\n")
            print(f"{'measured' if is_timing else 'compiled'} after {time.monotonic() - start:.0f} s", flush=True)


def main() -> int:
    parser = parser_for("jobs", __doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS), metavar="NAME", help=", ".join(JOBS))
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="how long compiling may take")
    options = parser.parse_args()
    saved = (options.report or options.out) / "jobs.json"
    if not options.report:
        options.out.mkdir(parents=True, exist_ok=True)
        _measure(options, saved)
    if not saved.exists():
        sys.exit(f"there is no {saved}")
    results = json.loads(saved.read_text())
    rows, setting = results["rows"], f"Measured on {results['setting']}."
    failed = [f"{name}: {why}" for name, why in failures(rows).items()]
    print(jobs_table(rows), *failed, setting, bars_table(bars(rows)), sep="\n\n")
    is_whole = options.jobs == list(JOBS) and options.backends == BACKENDS and not options.small
    if options.report or (is_whole and not failed):
        replace_results(options.page, "benchmarks.jobs", [setting, figures_table(bars(rows)), jobs_table(rows)])
        if steps := steps_of(rows):
            options.page.with_name("headline.svg").write_text(headline(steps, results["setting"]), encoding="utf-8")
    return 1 if failed and not options.report else 0


if __name__ == "__main__":
    sys.exit(main())
