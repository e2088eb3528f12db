"""Telling when the Python of a function under `fuse` runs."""

import io

import nvfuser


def counting_runs(function):
    """The fused function, and a function that counts its runs. Printing is the one side effect that `fuse` allows."""
    log = io.StringIO()

    def printing(*args, **kwargs):
        print(file=log)
        return function(*args, **kwargs)

    return nvfuser.fuse(printing), log.tell
