"""The process that measures one engine. It logs a line of JSON as it goes, so that a crash loses only one case."""

from __future__ import annotations

import importlib
import json
import re
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import engines
from .cases import CASES
from .inputs import DEVICE
from .results import OURS, Row


def _load(engine: str, upstream: str, is_small: bool) -> tuple[dict[str, Callable[[], Row]], dict[str, str]]:
    """The measurements, and the versions of what they run. Ours and upstream cannot share a process."""
    cases = {name: case.shrunken() if is_small else case for name, case in CASES.items()}
    versions = {"torch": str(torch.__version__)}
    if engine == "latency":
        return importlib.import_module(".latency", __package__).measurements(cases, is_small), versions
    if engine in (OURS, "upstream"):
        package = importlib.import_module(upstream if engine == "upstream" else OURS)
        measure = partial(engines.measure_fusion, package)
        with suppress(AttributeError):
            versions[engine] = str(package.__version__)
    else:
        measure = getattr(engines, f"measure_{engine}")
    if engine == "inductor":
        with suppress(ImportError):
            versions["triton"] = importlib.import_module("triton").__version__
    return {name: partial(measure, case) for name, case in cases.items()}, versions


def main(log: str, engine: str, upstream: str, only: str, is_small: bool, done: list[str]) -> None:
    def record(**entry: Any) -> None:
        with Path(log).open("a") as file:
            print(json.dumps(entry), file=file)

    if DEVICE != "cuda" and not is_small:
        sys.exit(f"{engine}: there is no GPU; --small runs without one")
    try:
        measurements, versions = _load(engine, upstream, is_small)
    except ImportError as error:
        sys.exit(f"{engine}: {error}")
    names = [name for name in measurements if re.search(only, name) and name not in done]
    record(gpu=torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU (emulated)", versions=versions, names=names)
    for name in names:
        torch.manual_seed(0)
        try:
            record(name=name, row=measurements[name]())
        except Exception as error:
            traceback.print_exc(limit=-3)
            record(name=name, row={"failed": f"{type(error).__name__}: {error}"[:300]}, may_end_process=True)
            # After a fault or a broken capture this raises too, and a new process takes the other cases.
            torch.rand(1, device=DEVICE).item()
            record(may_end_process=False)


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
