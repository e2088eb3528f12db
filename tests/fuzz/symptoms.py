"""How a test fails when each of some faults is planted in its kernel."""

import json
import os

from support import run_python

from .faulty_compiler import command_with


def symptom_of(test, fault):
    os.environ["CXX"] = command_with(fault)
    try:
        test()
    except (AssertionError, RuntimeError) as failure:
        return str(failure)
    return "it went unnoticed"


def symptoms_of(test, faults, cache_folder):
    """A process keeps the kernels that it has loaded, so each fault gets a fork of one that has loaded none."""
    finished = run_python(
        f"""
        import json, multiprocessing
        from fuzz.symptoms import symptom_of
        from {test.__module__} import {test.__name__} as test

        with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
            print(json.dumps({{fault: pool.apply(symptom_of, [test, fault]) for fault in {list(faults)}}}))
        """,
        NVFUSER_CACHE_DIR=str(cache_folder),
        OMP_NUM_THREADS="1",
    )
    assert finished.returncode == 0, finished.stderr
    return json.loads(finished.stdout)
