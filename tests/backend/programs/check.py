"""Running one program both ways."""

import re
import traceback
from collections import Counter

import torch
from support import DEVICE

import nvfuser

from .generator import COMPILE, FUSE, random_program
from .program import observe

OUR_REFUSALS = [
    "inputs that share memory, of which one is written",
    "has a history of its own",
    "changed its shape in place",
    "resizes a view",
    "a write through `expand`",
]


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


def _refusal(program, expectations, error):
    """Why it counts as refused: for a reason of ours, or one that torch gives with none of our code in the way."""
    if ours := next((reason for reason in OUR_REFUSALS if reason in str(error)), None):
        return f"refused: {ours}"
    reason = re.match(r"[^\d\n]{0,70}", str(error).strip())[0]
    try:
        _compare(program, expectations, COMPILE if program.route == FUSE else program.route, "aot_eager")
    except Exception as other:
        if len(reason) > 15 and reason in str(other):
            return f"refused by torch: {reason}"
    return None


def check_program(seed):
    """Return counts of what the program reached, or raise an AssertionError that shows it."""
    program = random_program(seed)
    try:
        expectations = [observe(program.function(), program, call, DEVICE) for call in program.calls]
    except RuntimeError as error:
        return Counter([f"refused by eager: {str(error)[:70]}"])
    hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
    try:
        with nvfuser.report() as report:
            _compare(program, expectations, program.route, "nvfuser")
    except Mismatch as mismatch:
        problem = f"Mismatch in {mismatch}"
    except Exception as error:
        cause = getattr(error, "inner_exception", error)
        if refusal := _refusal(program, expectations, cause):
            return Counter([refusal])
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
