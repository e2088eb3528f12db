"""Watching a function's instructions as it runs, to learn what it reads.

Python shows a tracer no operands, so each frame's tracer keeps its own copy of the top of the stack. An instruction
that it does not know lets all of that copy escape, which at worst costs a needless trace.
"""

from __future__ import annotations

import dis
import functools
import importlib.util
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, Protocol

from .calls import CallListener
from .guards import MISSING
from .lookups import is_a, is_reflective, is_reflective_method
from .names import builder_of, built, is_builder
from .opaque import is_library
from .reads import UNKNOWN, Reads
from .reflection import Reflection

_IDLE = {"NOP", "RESUME", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
# These instructions and builtins may read every attribute of a `SimpleNamespace`.
_SHOWING = {"COMPARE_OP", "CONTAINS_OP", "BINARY_OP", "FORMAT_VALUE", "CONVERT_VALUE"}
_SHOWERS = str, repr, ascii, format


class Observer(Protocol):
    """What is told of the things that only torch can make sense of."""

    def original(self, value: Any) -> Any:
        """The argument that `value` is the example input for, or else `value`."""

    def on_use(self, values: list[Any]) -> None:
        """These values are operands of one instruction, or lie below those on the stack."""

    def on_call(self, function: Any, arguments: list[Any]) -> Any:
        """Returns the result if it is known, and the call reads nothing else. Otherwise, UNKNOWN."""

    def on_attribute(self, owner: Any, name: str) -> None:
        """This attribute is about to be read or written."""

    def on_library(self, frame: types.FrameType) -> Callable[[list[Any]], None] | None:
        """The function calls Python code that is not watched. It may return a function, as `on_enter` does."""

    def on_enter(self, frame: types.FrameType) -> Callable[[list[Any]], None] | None:
        """The function calls other Python code, which is watched unless this returns a function.

        That function is called when the caller goes on, with a list that holds the code's result.
        """


class Watcher:
    def __init__(self, reads: Reads, observer: Observer) -> None:
        self.reads = reads
        self.reflection = Reflection(reads)
        self.observer = observer
        self.calls = CallListener(self._on_heard_call)
        self.missed_calls = False
        """A profiler may have the listener's place."""
        self.route = 0
        """A hash of the instructions that have run, but for those of the standard library, which caches may skip."""
        self._was_displaced = False
        self._instructions: dict[types.CodeType, dict[int, dis.Instruction]] = {}
        self._is_paused = False
        self._open_ops = 0

    @contextmanager
    def in_torch_op(self) -> Iterator[None]:
        """What torch asks of the standard library there is its own business, even if the function uses that too."""
        self._open_ops += 1
        try:
            yield
        finally:
            self._open_ops -= 1

    @property
    def saw_everything(self) -> bool:
        """A debugger may take the tracer's place."""
        return not self._was_displaced and not (self.missed_calls and self.reads.needs_calls)

    @contextmanager
    def watching(self) -> Iterator[None]:
        before, tracer = sys.gettrace(), self._on_call
        frame = sys._getframe()
        frame.f_trace_opcodes = True  # Python 3.12 reports no instructions unless some frame has asked beforehand
        sys.settrace(tracer)
        frame.f_trace_opcodes = False
        del frame
        try:
            yield
        finally:
            now = sys.gettrace()
            self._was_displaced |= now is not tracer
            if now is tracer or now is None:
                sys.settrace(before)
            self.calls.close()

    def _on_heard_call(self, frame: types.FrameType, operands: list[Any]) -> None:
        if type(frame.f_trace) is _FrameTracer and frame.f_trace.watcher is self:
            self.observer.on_use(operands[:1])
            self.reads.judge(*operands)

    def _on_call(self, frame: types.FrameType, _event: str, _argument: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if self._is_paused:
            return None
        if _writes_to_console(frame):
            return self._pause([])
        if caller is None or type(caller.f_trace) is not _FrameTracer:
            if id(code) not in self.reads.codes:
                return None
            if self._open_ops and _is_standard(frame):
                return None
        is_unwatched = is_library(frame.f_globals.get("__name__"))
        callers_tracer = caller.f_trace if caller and type(caller.f_trace) is _FrameTracer else None
        then = self.observer.on_library(frame) if is_unwatched else callers_tracer and self.observer.on_enter(frame)
        if callers_tracer and then:
            result: list[Any] = []
            callers_tracer.pending.append(functools.partial(then, result))
            return self._pause(result)
        if is_unwatched:
            return None
        self.reads.enter(code)
        self.calls.enter(code)
        if code not in self._instructions:
            self._instructions[code] = _instructions_of(code)
        frame.f_trace = tracer = _FrameTracer(self, self._instructions[code], not _is_standard(frame))
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return tracer

    def _pause(self, result: list[Any]) -> Any:
        """A tracer for a frame, until whose return nothing is watched."""

        def until_returned(_frame: types.FrameType, event: str, argument: Any) -> Any:
            if event == "return":
                self._is_paused = False
                result.append(argument)
            return until_returned

        self._is_paused = True
        return until_returned


def _is_standard(frame: types.FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in sys.stdlib_module_names


def _writes_to_console(frame: types.FrameType) -> bool:
    """A notebook's streams are Python objects, whose buffers and clocks are not the function's state."""
    code = frame.f_code
    if code.co_name not in ("write", "flush") or not code.co_argcount:
        return False
    stream = frame.f_locals.get(code.co_varnames[0])
    return stream is sys.stdout or stream is sys.stderr


def _instructions_of(code: types.CodeType) -> dict[int, dis.Instruction]:
    """Each instruction, by the offset of its first prefix, which is the only one that every Python reports."""
    found, start = {}, None
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        if instruction.opname != "EXTENDED_ARG":
            found[start], start = instruction, None
    return found


class _FrameTracer:
    def __init__(self, watcher: Watcher, instructions: dict[int, dis.Instruction], is_on_route: bool) -> None:
        self.watcher = watcher
        self._is_on_route = is_on_route
        self.pending: list[Callable[[], None]] = []
        """What to do once the present instruction is over."""
        self._reads = watcher.reads
        self._reflection = watcher.reflection
        self._observer = watcher.observer
        self._instructions = instructions
        self._stack: list[Any] = []
        self._imported = ""
        self._namespaces: list[Any] = []
        """Each `SimpleNamespace` that was forgotten on this line, and so may still be an operand."""
        self._line: int | None = None
        self._reflects = False
        """Whether a call in this frame may read an attribute that no instruction names."""

    def __call__(self, frame: types.FrameType, event: str, _argument: Any) -> _FrameTracer:
        while self.pending:
            self.pending.pop()()
        if event != "opcode":
            self._forget()
        elif (instruction := self._instructions.get(frame.f_lasti)) and instruction.opname not in _IDLE:
            if frame.f_lineno != self._line:
                self._line, self._namespaces = frame.f_lineno, []
            if self._is_on_route:
                self.watcher.route = hash((self.watcher.route, frame.f_lasti))
            self._step(frame, instruction)
        return self

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _forget(self) -> None:
        values: list[Any] = [each.mapping if type(each) is _Getter else each for each in self._stack]
        self._stack = []
        self._observer.on_use(values)
        for value in values:
            self._reads.escape(self._observer.original(value))
        for function, owner in itertools.pairwise(values):
            if (function is getattr or function is vars) and is_a(owner, types.ModuleType):
                self._reflection.any_variable(owner)
        self._namespaces += [value for value in values if type(value) is types.SimpleNamespace]
        self._reflects |= self._reads.met_reflection or any(map(is_reflective, values))
        self._reads.met_reflection = False
        if any(value is attrgetter or type(value) is attrgetter for value in values):
            for value in values:
                self._reflection.note_spelling(value)
        if any(value is each for value in values for each in _SHOWERS):
            self._show(values)

    def _listen(self) -> None:
        """For a call of which some operand is not known."""
        self.watcher.missed_calls |= not self.watcher.calls.expect_call()
        self.pending.append(self.watcher.calls.end_call)

    def _show(self, values: list[Any]) -> None:
        for value in values:
            if type(value) is types.SimpleNamespace:
                self._reads.escape(self._reads.attribute(value, "__dict__"))

    def _reflect(self) -> None:
        """The call may run a generator that hands it more objects, so their attributes are read afterwards too."""
        readers = [self._reflection.spelt_attributes, *([self._reflection.all_attributes] if self._reflects else [])]
        for read in readers:
            read()
        self.pending += readers

    def _step(self, frame: types.FrameType, instruction: dis.Instruction) -> None:
        name, argument, stack = instruction.opname, instruction.argval, self._stack
        if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(argument)
        elif name == "LOAD_DEREF" or (name.startswith("LOAD_FAST") and name != "LOAD_FAST_AND_CLEAR"):
            variables = frame.f_locals
            stack += [variables.get(each, UNKNOWN) for each in (argument if type(argument) is tuple else [argument])]
        elif name == "STORE_FAST":
            if stack and type(stack[-1]) is _Getter:
                self._forget()
            self._pop()  # it is seen again if it is loaded
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack.append(self._global(frame, argument, is_local=name == "LOAD_NAME" and argument in frame.f_locals))
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            value = self._attribute(self._pop(), argument)
            self._stack.append(value)
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            self._replace(2, self._item(*stack[-2:]) if len(stack) > 1 else UNKNOWN)
        elif name == "CONTAINS_OP" and len(stack) > 1 and type(stack[-1]) is dict:
            if self._reads.item(stack[-1], stack[-2]) is not UNKNOWN:
                del stack[-2:]
            self._forget()
        elif name in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            operands = stack[-argument - 1 :] if len(stack) > argument else [UNKNOWN]
            self._replace(argument + 1, self._call(frame, *operands) if len(stack) > argument else UNKNOWN)
            self._reflect()
            if any(each is UNKNOWN for each in operands[:2]):
                self._listen()
        elif builder := builder_of(instruction):
            count, build = builder
            result = built(build, stack[-count:]) if len(stack) >= count else None
            self._show(stack[-count:])
            self._replace(count, UNKNOWN if result is None else result)
        else:
            self._step_blindly(frame, name, argument)

    def _step_blindly(self, frame: types.FrameType, name: str, argument: Any) -> None:
        """What is about to be written counts as read, so that the check notices the write."""
        reads, stack = self._reads, self._stack
        if name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            reads.global_variable(frame.f_globals, argument)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            self._attribute(self._pop(), argument, is_written=True)
        elif name == "IMPORT_NAME":
            level = stack[-2] if len(stack) > 1 and type(stack[-2]) is int else 0
            package = frame.f_globals.get("__package__")
            self._imported = importlib.util.resolve_name("." * level + argument, package) if package else argument
        elif name == "IMPORT_FROM" and self._imported in sys.modules:
            stack.append(reads.attribute(sys.modules[self._imported], argument))
        elif name == "STORE_FAST_LOAD_FAST":
            stack.append(frame.f_locals.get(argument[1], UNKNOWN))
        elif name == "LOAD_SUPER_ATTR":
            self._forget()
            self._reflection.attribute_of_any(argument)
        elif name in _SHOWING:
            self._show(stack[-2:] + (self._namespaces if argument in ("==", "!=") else []))
        self._forget()
        if name == "MATCH_CLASS":
            self._reflection.all_attributes()
        elif name.startswith("CALL"):
            self._reflect()
            self._listen()

    def _replace(self, count: int, result: Any) -> None:
        stack = self._stack
        if result is UNKNOWN or result is MISSING:
            result = UNKNOWN
            self._forget()
        self._stack = [*stack[:-count], result]

    def _item(self, container: Any, key: Any) -> Any:
        if key is UNKNOWN:
            self.pending.append(functools.partial(self._reflection.any_item, container))
        return self._reads.item(container, key)

    def _global(self, frame: types.FrameType, name: str, is_local: bool) -> Any:
        value = frame.f_locals[name] if is_local else self._reads.global_variable(frame.f_globals, name)
        return frame.f_builtins.get(name, UNKNOWN) if value is MISSING else value

    def _attribute(self, owner: Any, name: str, is_written: bool = False) -> Any:
        if is_reflective_method(owner, name):
            self._reflects = True
            self._reflection.note_spelling(owner)
        if owner is UNKNOWN or type(owner) is _Getter:
            self._reflection.attribute_of_any(name, is_written)
            return UNKNOWN
        if name == "__class__":
            return self._observer.on_call(type, [owner])
        if name == "get" and self._reads.is_mapping(owner):
            return _Getter(owner)
        if type(owner) is str and is_builder(method := getattr(owner, name, None)):
            return method
        self._observer.on_use([owner])
        self._observer.on_attribute(owner, name)
        return self._reads.attribute(self._observer.original(owner), name)

    def _call(self, frame: types.FrameType, function: Any, *arguments: Any) -> Any:
        if type(function) is _Getter and arguments:
            value = self._item(function.mapping, arguments[0])
            return [*arguments, None][1] if value is MISSING else value
        is_import = function is __import__ or function is importlib.import_module
        if is_import and len(arguments) == 1 and type(name := arguments[0]) is str:
            return sys.modules.get(name.partition(".")[0] if function is __import__ else name, UNKNOWN)
        self._reads.needs_calls |= is_import
        if function is globals:
            return self._reads.root(frame.f_globals, "globals()", frame.f_globals).value
        if is_builder(function) and (result := built(function, list(arguments))) is not None:
            return result
        if function is vars and len(arguments) == 1 and is_a(arguments[0], (types.ModuleType, type)):
            return self._attribute(arguments[0], "__dict__")
        if function is getattr and len(arguments) > 1 and arguments[1] is UNKNOWN:
            # The search comes last, when all that the look-up could reach has been read.
            self.pending.append(functools.partial(self._reflection.any_attribute, arguments[0]))
        names_attribute = len(arguments) > 1 and type(arguments[1]) is str
        if names_attribute and any(function is each for each in (getattr, hasattr, setattr, delattr)):
            value = self._attribute(arguments[0], arguments[1], is_written=True)
            if function is getattr and value is not UNKNOWN:
                return value
            self._stack[-len(arguments) - 1] = UNKNOWN if function is hasattr else value
            return UNKNOWN
        return self._observer.on_call(function, list(arguments))


class _Getter:
    """The method `get` of a dict, which reads one item where any other method lets all escape."""

    def __init__(self, mapping: Any) -> None:
        self.mapping = mapping
