"""Hearing of each call that a watched frame makes, however the frame came by what it calls."""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable
from typing import Any, TypeAlias

from .lookups import is_a

#: Takes the calling frame, and what it calls followed by the first argument, if Python tells that.
OnCall: TypeAlias = Callable[[types.FrameType, list[Any]], None]

_METHODS = types.MethodDescriptorType, types.WrapperDescriptorType

if sys.version_info >= (3, 12):

    class CallListener:
        """It is a tool of `sys.monitoring`, beside any others."""

        def __init__(self, on_call: OnCall) -> None:
            self._on_call = on_call
            self._codes: dict[int, types.CodeType] = {}
            self._tool: int | None = None
            self._is_expecting = False

        def enter(self, code: types.CodeType) -> None:
            """An instruction that is already being traced would not notice a new event."""
            if self._tool is None:
                self._tool = self._claim_tool()
            if self._tool is not None and id(code) not in self._codes:
                self._codes[id(code)] = code
                sys.monitoring.set_local_events(self._tool, code, sys.monitoring.events.CALL)

        def expect_call(self) -> bool:
            """For the instruction that is about to run. Returns whether its call will be heard."""
            self._is_expecting = True
            return self._tool is not None

        def end_call(self) -> None:
            self._is_expecting = False

        def close(self) -> None:
            if self._tool is not None:
                while self._codes:
                    sys.monitoring.set_local_events(self._tool, self._codes.popitem()[1], 0)
                sys.monitoring.register_callback(self._tool, sys.monitoring.events.CALL, None)
                sys.monitoring.free_tool_id(self._tool)
                self._tool = None

        def _claim_tool(self) -> int | None:
            for tool in 3, 4:  # the other ids are meant for debuggers, coverage, profilers and optimisers
                with contextlib.suppress(ValueError):
                    sys.monitoring.use_tool_id(tool, "nvfuser.fuse")
                    sys.monitoring.register_callback(tool, sys.monitoring.events.CALL, self._hear)
                    return tool
            return None

        def _hear(self, _code: types.CodeType, _offset: int, function: Any, first: Any) -> None:
            if not self._is_expecting:
                return
            if type(function) in _METHODS and is_a(first, function.__objclass__):
                function, first = function.__get__(first, type(first)), sys.monitoring.MISSING
            self._on_call(sys._getframe(1), [function] if first is sys.monitoring.MISSING else [function, first])

else:

    class CallListener:
        """It is the thread's profiler until the call begins, unless there is one. It hears only of builtins."""

        def __init__(self, on_call: OnCall) -> None:
            self._on_call = on_call

        def enter(self, _code: types.CodeType) -> None:
            """A profiler hears all code."""

        def expect_call(self) -> bool:
            if sys.getprofile() is not None:  # one that is compiled could not be put back
                return False
            sys.setprofile(self)
            return True

        def end_call(self) -> None:
            if sys.getprofile() is self:
                sys.setprofile(None)

        close = end_call

        def __call__(self, frame: types.FrameType, event: str, function: Any) -> None:
            self.end_call()
            if event == "c_call":
                self._on_call(frame, [function])
