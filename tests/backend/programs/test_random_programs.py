"""Random programs give what eager gives."""

import logging
from collections import Counter

import pytest

from .check import check_program
from .conftest import BATCH
from .planning import plan_every_call


def test_random_programs(program_seeds, pytestconfig, request, monkeypatch):
    if pytestconfig.getoption("programs_on_reference"):
        request.getfixturevalue("on_reference")
    if program_seeds[0] // BATCH % 2:
        plan_every_call(monkeypatch)
    # Pytest listens to every logger, and for any listener to this one torch prints each graph.
    logging.getLogger("torch.__trace").handlers.clear()
    counts, failures = Counter(), {}
    for seed in program_seeds:
        print(seed, end=" ", flush=True)  # with -s, the last one names a crash
        try:
            counts += check_program(seed)
        except AssertionError as failure:
            failures[seed] = str(failure)
    request.node.user_properties += [("programs", dict(counts)), ("failed programs", list(failures))]
    if failures:
        pytest.fail("\n\n".join(failures.values()), pytrace=False)
    assert len(program_seeds) - counts["passed"] <= 3, f"too many were refused: {counts}"
