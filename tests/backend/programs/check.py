"""Running one program both ways."""

import traceback
from collections import Counter

import torch
from support import DEVICE

import nvfuser

from .generator import COMPILE, FUSE, random_program
from .program import observe

OUR_REFUSALS = ["inputs that share memory, of which one is written", "has a history of its own"]
TORCHS_REFUSALS = ["modified by an inplace operation", "a view of a leaf Variable that requires grad is being used"]


class Mismatch(Exception):
    pass


def _compare(program, expectations, route, backend):
    torch.compiler.reset()
    fast = eval(route, {"torch": torch, "nvfuser": nvfuser, "BACKEND": backend, "function": program.function()})
    for number, (call, expected) in enumerate(zip(program.calls, expectations, strict=True)):
        if call.resets:
            torch.compiler.reset()
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            actual = observe(fast, program, call, DEVICE)
        for fact, value in expected.items():
            if actual.get(fact) != value:
                raise Mismatch(f"call {number}, {fact}:\n  ours:  {actual.get(fact)}\n  eager: {value}")


def _torch_refuses(program, expectations, reason):
    """Whether it gives this reason with none of our code in the way."""
    try:
        _compare(program, expectations, COMPILE if program.route == FUSE else program.route, "aot_eager")
    except Exception as error:
        return reason in str(error)
    return False


def _refusal(program, expectations, error):
    ours = (f"refused: {reason}" for reason in OUR_REFUSALS if reason in str(error))
    theirs = (x for x in TORCHS_REFUSALS if x in str(error) and _torch_refuses(program, expectations, x))
    return next(ours, None) or next((f"refused by torch: {reason}" for reason in theirs), None)


def check_program(seed):
    """Return counts of what the program reached, or raise an AssertionError that shows it."""
    program = random_program(seed)
    try:
        expectations = [observe(program.function(), program, call, DEVICE) for call in program.calls]
    except RuntimeError as error:
        if "not implemented for" not in str(error) and "view size is not compatible" not in str(error):
            raise AssertionError(f"Eager failed on program {seed}: {error}") from error
        return Counter(["refused by eager on this device"])
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    try:
        with nvfuser.report() as report:
            _compare(program, expectations, program.route, "nvfuser")
    except Mismatch as mismatch:
        problem = f"Mismatch in {mismatch}"
    except Exception as error:
        if refusal := _refusal(program, expectations, error):
            return Counter([refusal])
        cause = getattr(error, "inner_exception", error)
        problem = "".join(traceback.format_exception(cause, limit=-4, chain=False))
    else:
        reached = {
            "passed": True,
            "with fuse": program.route == FUSE,
            "with fusions": any(graph.fusions for graph in report.graphs),
            "with torch calls": any(graph.left for graph in report.graphs),
            "with gradients": any(graph.kind == "backward" for graph in report.graphs),
            "with a trace from disk": torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] > hits,
        }
        return Counter(name for name, holds in reached.items() if holds)
    replay = f"pytest tests/backend/programs --programs-replay {seed}"
    raise AssertionError(f"{problem}\n\n{program}\n\nReplay with: {replay}")
