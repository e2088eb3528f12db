"""Running a user's script in this process."""

from __future__ import annotations

import contextlib
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from .cpu_for_cuda import cpu_for_cuda


def run_script(script: Path, arguments: Sequence[str]) -> None:
    """As `python SCRIPT ARGUMENTS` would. Without a GPU, the CPU stands in for one."""
    sys.argv = [str(script), *arguments]
    sys.path[0] = str(script.resolve().parent)
    with contextlib.nullcontext() if torch.cuda.is_available() else cpu_for_cuda():
        runpy.run_path(str(script), run_name="__main__")
