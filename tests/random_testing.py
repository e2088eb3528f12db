"""What the conftest files of the random testers share."""

from collections import Counter

import pytest
import torch


def keep_only(items, fixture):
    """Drop the collected tests that do not take this fixture, for a flag that runs one tester and no other test."""
    items[:] = [item for item in items if fixture in item.fixturenames]


def in_batches(seeds, size):
    return [seeds[start : start + size] for start in range(0, len(seeds), size)]


def reported(terminalreporter, name):
    """The sum of the counts, or of the listed values, that the tests gave as the property of this name."""
    total = Counter()
    for outcome in ("passed", "failed"):
        for report in terminalreporter.stats.get(outcome, []):
            total.update(dict(report.user_properties).get(name, ()))
    return total


@pytest.fixture(autouse=True)
def one_thread():
    """The tensors are small, and the other cores have workers of their own."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
