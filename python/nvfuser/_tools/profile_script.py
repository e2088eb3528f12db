"""Running a script, finding its steps, and profiling one of them."""

from __future__ import annotations

import contextlib
import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters

from .. import _C
from .._backend.running.following import is_in_backward
from .._profile.callers import call_site
from .._profile.session import Session, session
from .._profile.standing_in import standing_in
from .._profile.tracing import StandIn
from .patching import Function, wrapping_compiled
from .scripts import run_script


class ScriptProfiler:
    """A step runs from one call of something compiled to the next call from the same place.

    The profile moves on only between such calls, because Dynamo undoes changes to the dispatcher that are made in one.
    """

    def __init__(self, target: _C.Target, page: Path | None, stops: bool) -> None:
        self.is_done = False
        self._target, self._page, self._stops = target, page, stops
        self._depth = 0
        self._graphs = 0
        self._calls: Counter[Hashable] = Counter()
        self._start_of_step: Hashable = None
        self._session: Session | None = None
        self._outside_the_session = contextlib.ExitStack()

    def run(self, script: Path, arguments: Sequence[str]) -> None:
        with standing_in(), wrapping_compiled(self._announcing), self._outside_the_session:
            self._outside_the_session.enter_context(StandIn())
            try:
                run_script(script, arguments)
            finally:
                if self._session:
                    self._session.close()

    def _announcing(self, compiled: Function) -> Function:
        def call(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self.is_done or self._depth or is_in_backward():
                return compiled(*args, **kwargs)
            self._note_call(call_site())
            self._depth += 1
            try:
                return compiled(*args, **kwargs)
            finally:
                self._depth -= 1

        return call

    def _note_call(self, site: Hashable) -> None:
        if self._session is None:
            if self._graphs != (graphs := counters["stats"]["unique_graphs"]):
                self._graphs, self._calls = graphs, Counter()
            self._calls[site] += 1
            if self._calls[site] == 2:  # a whole step has gone by with no compile
                self._start_of_step, self._session = site, session(self._target)
                self._outside_the_session.close()
        if self._session and site == self._start_of_step:
            self._advance(self._session)

    def _advance(self, runs: Session) -> None:
        try:
            next(runs)
        except StopIteration as end:
            self.is_done = True
            print(end.value, flush=True)
            if self._page:
                end.value.save(self._page)
                print(f"The timeline is in {self._page}", flush=True)
            if self._stops:
                sys.exit(0)
            if end.value.is_estimate:
                self._outside_the_session.enter_context(StandIn())
