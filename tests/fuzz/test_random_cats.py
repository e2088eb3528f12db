"""Random graphs that start with a cat of many pieces give what plain torch gives."""

import pytest

from .check import check_graph


@pytest.mark.parametrize("first", [0, 8])
def test_random_cats(first, pytestconfig):
    base = pytestconfig.getoption("fuzz_seed") * 10**7 + first
    reached = [check_graph(seed, 1 + seed % 6, starts_with_cat=True) for seed in range(base, base + 8)]
    assert any(counts["plan: table of pieces"] for counts in reached)
