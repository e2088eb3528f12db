"""The tester notices when the backend is damaged."""

import pytest

from nvfuser._backend.aliasing import traced_views
from nvfuser._backend.lowering import definitions

from .check import check_program
from .generator import FUSE, random_program


def forget_updates(patch):
    patch.setattr(definitions.RegionWriter, "_write_update", definitions.RegionWriter._write_output)


def copy_views(patch):
    take = traced_views.View.take
    patch.setattr(traced_views.View, "take", lambda *both: take(*both).clone())


def detach_views(patch):
    take = traced_views.View.take
    patch.setattr(traced_views.View, "take", lambda *both: take(*both).detach())


FAULTS = {forget_updates: "values of", copy_views: "aliasing of", detach_views: "requires_grad of"}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_caught(plant, on_reference):
    # No cache on disk keeps a damaged trace of `fuse`.
    for seed in (seed for seed in range(100) if random_program(seed).route == FUSE):
        with pytest.MonkeyPatch.context() as patch:
            plant(patch)
            try:
                check_program(seed)
            except AssertionError as failure:
                report = str(failure)
            else:
                continue
        if FAULTS[plant] in report.partition("\n")[0]:
            assert str(random_program(seed)) in report
            assert check_program(seed)["passed"]  # so the fault is the cause
            return
    pytest.fail("no program failed")
