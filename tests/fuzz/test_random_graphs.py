"""Random graphs give what plain torch gives."""

from collections import Counter

import hypothesis
import pytest
from hypothesis import strategies

from .check import check_graph

# Mostly small graphs: they are quicker to compile, and each fault has less to hide behind.
OP_COUNTS = strategies.one_of(strategies.integers(3, 10), strategies.integers(6, 20), strategies.integers(3, 40))


def test_random_graphs(batch, count, pytestconfig, request):
    shrink = pytestconfig.getoption("fuzz_shrink")
    if replay := pytestconfig.getoption("fuzz_replay"):
        check_graph(*map(int, replay.split(":")), shrink=shrink)
        return
    base = pytestconfig.getoption("fuzz_seed") * 10**7 + batch
    passed, failures = {}, {}

    # Hypothesis draws only a seed and a size, because drawing each choice would cost more than running the graph.
    @hypothesis.seed(base)
    @hypothesis.settings(
        max_examples=2 * count,  # it repeats itself now and then
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.integers(0, 999_999), OP_COUNTS)
    def run(draw, op_count):
        case = (base * 10**6 + draw, op_count)
        if len(passed) + len(failures) < count and case not in passed and case not in failures:
            print("{}:{}".format(*case), end=" ", flush=True)  # with -s, the last one names a crash
            try:
                passed[case] = check_graph(*case, shrink=shrink)
            except AssertionError as failure:
                failures[case] = str(failure)

    run()
    request.node.user_properties.append(("fuzzed", dict(sum(passed.values(), Counter()))))
    if failures:
        pytest.fail("\n\n".join(failures.values()), pytrace=False)
    assert len(passed) == count
