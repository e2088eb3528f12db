"""Writing a file that other processes may be reading or writing."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import glob
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

_ABANDONED_AFTER_SECONDS = 3600
_PATIENCE_SECONDS = 30


def publish(content: bytes, path: Path) -> None:
    """Write a file under another name and rename it, so that no other process reads half of it.

    A new file is for this user alone.
    """
    if path.exists():
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
        if not path.is_file() or path.stat().st_nlink > 1:  # renaming would replace a device, or break a hard link
            path.write_bytes(content)
            return
    path = Path(os.path.realpath(path))
    if not path.parent.is_dir():
        raise FileNotFoundError(errno.ENOENT, "there is no such folder", str(path.parent))
    prefix = f"{path.name}.partial-"
    for left in path.parent.glob(glob.escape(prefix) + "[a-z0-9_]" * 8):  # as mkstemp names them
        with contextlib.suppress(OSError):
            if left.lstat().st_mtime < time.time() - _ABANDONED_AFTER_SECONDS:
                left.unlink()
    descriptor, aside = tempfile.mkstemp(prefix=prefix, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
        with contextlib.suppress(FileNotFoundError):
            shutil.copymode(path, aside)
        os.replace(aside, path)
    finally:
        Path(aside).unlink(missing_ok=True)


@contextlib.contextmanager
def locked_folder(folder: Path) -> Iterator[None]:
    """Hold the folder's lock, where the file system has locks. Waiting times out, in case the holder is stopped."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not _took_lock(descriptor):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held the lock on {folder} for {_PATIENCE_SECONDS} s")
            time.sleep(0.01)
        yield
    finally:
        os.close(descriptor)


def _took_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True
