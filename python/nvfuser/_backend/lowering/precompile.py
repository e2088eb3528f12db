"""Filling the disk cache with a graph's kernels on all cores, where its first run would compile them in turn."""

from __future__ import annotations

import os
from collections.abc import Container, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch.fx import Node

from ... import _C
from ..common.tensors import example
from .definitions import Recipe, RegionWriter
from .examples import example_input, signature_of

_MOST_THREADS = 16


def _compile(recipe: Recipe, signatures: tuple[Any, ...], device: torch.device) -> None:
    target = _C.target_of(device.index)
    recipe.build()._executor.compile_for([example_input(each) for each in signatures], target)


class Precompiler:
    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "nvfuser")
        self._started: set[Hashable] = set()
        self._is_open = True  # under `fuse`, torch asks for the backward graph only when it first runs

    def start(self, region: RegionWriter, repeating: Container[Node] = ()) -> None:
        """Start compiling a region's kernels in the background. The `repeating` inputs are taken to be one element.

        A failure here is dropped: the sizes may be guesses, and a real fault shows again when the graph runs.
        """
        if not self._is_open or region.device.type != "cuda" or not torch.cuda.is_available():
            return
        signatures = tuple(signature_of(example(node), node in repeating) for node in region.inputs)
        if (region.key, signatures) not in self._started:
            self._started.add((region.key, signatures))
            self._pool.submit(_compile, region.recipe, signatures, region.device)

    def __enter__(self) -> Precompiler:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._is_open = False
        self._pool.shutdown(wait=kind is None, cancel_futures=kind is not None)
