"""Every enum has what pybind11 gives upstream's."""

import pickle

import pytest

import nvfuser
import nvfuser_direct

ENUMS = {
    name: kind
    for module in (nvfuser, nvfuser_direct)
    for name in module.__all__
    if hasattr(kind := getattr(module, name), "__members__")
}


def test_all_are_found():
    assert len(ENUMS) == 13


@pytest.mark.parametrize("kind", ENUMS.values(), ids=ENUMS)
def test_entries_int_and_truth(kind):
    assert kind.__entries == {name: (member, None) for name, member in kind.__members__.items()}
    for member in kind.__members__.values():
        assert member
        assert type(int(member)) is int
        assert kind(int(member)) == member == pickle.loads(pickle.dumps(member))


def test_scheduler_types_have_upstreams_numbers():
    names = "none no_op pointwise matmul reduction inner_persistent inner_outer_persistent outer_persistent"
    names += " transpose expr_eval resize"
    assert [int(getattr(nvfuser.SchedulerType, name)) for name in names.split()] == list(range(11))
