"""Linux's Landlock, by which a process gives up its right to change files, for itself and all that it starts."""

from __future__ import annotations

import ctypes
import os
import struct
from collections.abc import Iterable
from pathlib import Path

# These system calls have the same numbers on x86-64 and on Arm.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_PR_SET_NO_NEW_PRIVS = 38

_WRITE_FILE, _REMOVE_FOLDER, _REMOVE_FILE, _MAKE_FOLDER, _MAKE_FILE, _MAKE_LINK, _MOVE, _TRUNCATE = (
    1 << bit for bit in (1, 4, 5, 7, 8, 12, 13, 14)
)

_libc = ctypes.CDLL(None, use_errno=True)


def _call(name: str, *arguments: int | bytes) -> int:
    result: int = getattr(_libc, name)(*(ctypes.c_long(each) if isinstance(each, int) else each for each in arguments))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def is_available() -> bool:
    try:
        _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    except OSError:
        return False
    return True


def write_only_in(folders: Iterable[Path]) -> None:
    """It binds this thread and those that it starts later. Raises OSError if the system has no Landlock."""
    version = _call("syscall", _CREATE_RULESET, 0, 0, _ASK_VERSION)
    rights = _WRITE_FILE | _REMOVE_FOLDER | _REMOVE_FILE | _MAKE_FOLDER | _MAKE_FILE | _MAKE_LINK
    rights |= (_MOVE if version >= 2 else 0) | (_TRUNCATE if version >= 3 else 0)
    rules = _call("syscall", _CREATE_RULESET, struct.pack("=Q", rights), 8, 0)
    try:
        for folder in filter(os.path.isdir, folders):
            opened = os.open(folder, os.O_PATH)
            try:
                _call("syscall", _ADD_RULE, rules, _PATH_BENEATH, struct.pack("=Qi", rights, opened), 0)
            finally:
                os.close(opened)
        _call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        _call("syscall", _RESTRICT_SELF, rules, 0)
    finally:
        os.close(rules)
