"""The native evaluator of the guards of `fuse`."""

import gc
import sys
import types
import weakref

import pytest

from nvfuser._backend.fuse.guards import MISSING, Guard, Read, check_of

FIRST = Read("argument", (0,))


class Thing:
    pass


def passes(value, kind, expected, read=FIRST):
    return check_of([Guard(kind, (read, expected), "label")])([value]) is None


@pytest.mark.parametrize(
    ("constant", "alike"),
    [(0.0, -0.0), (1, True), (1, 1.0), (True, False), ((1, 0.0), (1, -0.0)), (0j, -0j), ("a", "b")],
)
def test_equal_constants_are_not_always_the_same(constant, alike):
    assert passes(eval(repr(constant)), "same", constant)
    assert not passes(alike, "same", constant)
    assert passes([constant], "same_items", (constant,))
    assert not any(passes(each, "same_items", (constant,)) for each in ([alike], [], [constant] * 2, None))


def test_what_is_absent_reads_as_missing():
    for owner, kind, key in (
        (Thing(), "attribute", "a"),
        ({}, "entry", "a"),
        (vars(Thing), "entry", "a"),
        (len, "cell", 0),
    ):
        assert passes(owner, "is", MISSING, Read(kind, (FIRST, key)))


def test_a_dead_reference_does_not_match_none():
    thing = Thing()
    reference = weakref.ref(thing)
    assert passes(thing, "is_referent", reference)
    del thing
    assert not passes(None, "is_referent", reference)


def test_a_read_runs_once_and_only_after_the_guards_before_it():
    calls = []
    read = Read("call", (calls.append, FIRST))
    check = check_of([Guard("type_is", (FIRST, int), "type"), *[Guard("is", (read, None), "call")] * 2])
    assert [check(["a"]), check([1]), calls] == ["type", None, [1]]


def test_an_error_is_a_change_but_an_interrupt_goes_on():
    def throw(error):
        raise error

    check = check_of([Guard("is", (Read("call", (throw, FIRST)), None), "label")])
    assert check([ValueError]) == "label"
    with pytest.raises(KeyboardInterrupt):
        check([KeyboardInterrupt])


def test_no_reference_is_leaked_however_a_check_ends():
    thing = Thing()
    owner = types.SimpleNamespace(thing=thing)
    many = [Guard("is", (Read("attribute", (FIRST, "thing")), thing), "thing") for _ in range(300)]
    for last in [], [Guard("is", (FIRST, None), "fails")], [Guard("is", (Read("item", (FIRST, 0)), None), "raises")]:
        check = check_of(many + last)
        before = sys.getrefcount(thing), sys.getrefcount(owner)
        assert check([owner]) == (last[0].label if last else None)
        assert (sys.getrefcount(thing), sys.getrefcount(owner)) == before


def test_a_cycle_through_a_check_is_collected():
    thing = Thing()
    thing.check, reference = check_of([Guard("is", (FIRST, thing), "thing")]), weakref.ref(thing)
    del thing
    gc.collect()
    assert reference() is None


@pytest.mark.parametrize(
    ("kind", "operands"), [("equal", (1, 1)), ("is", ()), ("item", (1, 1)), ("same_items", (1, 1))]
)
def test_a_malformed_guard_is_refused(kind, operands):
    with pytest.raises(ValueError, match="guard"):
        check_of([Guard(kind, operands, "label")])
