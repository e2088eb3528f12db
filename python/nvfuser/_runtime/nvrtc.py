"""Tells the core where NVRTC may be. It loads the first that opens, when it first compiles."""

from __future__ import annotations

import sys
from pathlib import Path

import torch

from .. import _C

_PACKAGE_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}


def register_candidates() -> None:
    # The driver is known to run torch's version of CUDA, so that one goes first.
    majors = [int(torch.version.cuda.split(".")[0])] if torch.version.cuda else []
    candidates = [f"libnvrtc.so.{major}" for major in majors]
    for major in sorted(_PACKAGE_FOLDERS, key=lambda major: major not in majors):
        paths = (Path(root, _PACKAGE_FOLDERS[major], f"libnvrtc.so.{major}") for root in sys.path)
        candidates += [str(path) for path in paths if path.exists()]
    _C.set_nvrtc_candidates(candidates)
