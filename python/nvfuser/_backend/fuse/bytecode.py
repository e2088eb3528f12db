"""Watching a function's instructions as it runs, to learn what it reads.

Python shows a tracer no operands, so each frame's tracer keeps its own copy of the top of the stack. An instruction
that it does not know lets all of that copy escape, which at worst costs a needless trace.
"""

from __future__ import annotations

import dis
import importlib.util
import operator
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from .guards import MISSING
from .reads import UNKNOWN, Reads, is_library

_IDLE = {"NOP", "RESUME", "PUSH_NULL", "PRECALL", "NOT_TAKEN"}
_REFLECTION = getattr, hasattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller
_REFLECTIVE_METHODS = {"__getattribute__", "__setattr__", "__reduce_ex__", "__getstate__", "format"}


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

    def on_library(self, frame: types.FrameType) -> None:
        """The function calls Python code that is not watched."""


class Watcher:
    def __init__(self, reads: Reads, observer: Observer) -> None:
        self.reads = reads
        self.observer = observer
        self.saw_everything = True
        """A debugger may take the tracer's place."""
        self._instructions: dict[types.CodeType, dict[int, dis.Instruction]] = {}
        self._is_printing = False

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
            self.saw_everything &= now is tracer
            if now is tracer or now is None:
                sys.settrace(before)

    def _on_call(self, frame: types.FrameType, _event: str, _argument: Any) -> Any:
        code, caller = frame.f_code, frame.f_back
        if self._is_printing:
            return None
        if _writes_to_console(frame):
            self._is_printing = True
            return self._until_printed
        if id(code) not in self.reads.codes and (caller is None or type(caller.f_trace) is not _FrameTracer):
            return None
        if is_library(frame.f_globals.get("__name__")):
            self.observer.on_library(frame)
            return None
        self.reads.enter(code)
        if code not in self._instructions:
            self._instructions[code] = _instructions_of(code)
        frame.f_trace = tracer = _FrameTracer(self.reads, self.observer, self._instructions[code])
        frame.f_trace_lines, frame.f_trace_opcodes = False, True
        return tracer

    def _until_printed(self, _frame: types.FrameType, event: str, _argument: Any) -> Any:
        self._is_printing = event != "return"
        return self._until_printed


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
    def __init__(self, reads: Reads, observer: Observer, instructions: dict[int, dis.Instruction]) -> None:
        self._reads = reads
        self._observer = observer
        self._instructions = instructions
        self._stack: list[Any] = []
        self._imported = ""
        self._reflects = False
        """Whether a call in this frame may read an attribute that no instruction names."""

    def __call__(self, frame: types.FrameType, event: str, _argument: Any) -> _FrameTracer:
        if event != "opcode":
            self._forget()
        elif (instruction := self._instructions.get(frame.f_lasti)) and instruction.opname not in _IDLE:
            self._step(frame, instruction)
        return self

    def _pop(self) -> Any:
        return self._stack.pop() if self._stack else UNKNOWN

    def _forget(self) -> None:
        values, self._stack = [each.mapping if type(each) is _Getter else each for each in self._stack], []
        self._observer.on_use(values)
        for value in values:
            self._reads.escape(self._observer.original(value))
        self._reflects |= any(value is each for value in values for each in _REFLECTION)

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
            self._replace(2, self._reads.item(*stack[-2:]) if len(stack) > 1 else UNKNOWN)
        elif name == "CONTAINS_OP" and len(stack) > 1 and type(stack[-1]) is dict:
            if self._reads.item(stack[-1], stack[-2]) is not UNKNOWN:
                del stack[-2:]
            self._forget()
        elif name in ("CALL", "CALL_FUNCTION", "CALL_METHOD"):
            self._replace(
                argument + 1, self._call(frame, *stack[-argument - 1 :]) if len(stack) > argument else UNKNOWN
            )
            if self._reflects:
                self._reads.all_attributes()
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
            reads.attribute_of_any(argument)
        self._forget()
        if name == "MATCH_CLASS" or (name.startswith("CALL") and self._reflects):
            reads.all_attributes()

    def _replace(self, count: int, result: Any) -> None:
        if result is UNKNOWN or result is MISSING:
            self._forget()
        else:
            self._stack[-count:] = [result]

    def _global(self, frame: types.FrameType, name: str, is_local: bool) -> Any:
        value = frame.f_locals[name] if is_local else self._reads.global_variable(frame.f_globals, name)
        return frame.f_builtins.get(name, UNKNOWN) if value is MISSING else value

    def _attribute(self, owner: Any, name: str, is_written: bool = False) -> Any:
        self._reflects |= name in _REFLECTIVE_METHODS
        if owner is UNKNOWN or type(owner) is _Getter:
            self._reads.attribute_of_any(name, is_written)
            return UNKNOWN
        if name == "__class__":
            return self._observer.on_call(type, [owner])
        if name == "get" and type(owner) is dict:
            return _Getter(owner)
        self._observer.on_use([owner])
        self._observer.on_attribute(owner, name)
        return self._reads.attribute(self._observer.original(owner), name)

    def _call(self, frame: types.FrameType, function: Any, *arguments: Any) -> Any:
        if type(function) is _Getter and arguments:
            value = self._reads.item(function.mapping, arguments[0])
            return [*arguments, None][1] if value is MISSING else value
        if function is globals:
            self._reads.all_constants(frame.f_globals)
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

    def __init__(self, mapping: dict[Any, Any]) -> None:
        self.mapping = mapping
