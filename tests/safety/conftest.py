"""What a long job needs. With --soak, the tests that repeat or grow something do so at full size."""

import pytest


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="a million calls, 100,000 shapes and ops, and so on")


@pytest.fixture
def is_soak(request):
    return request.config.getoption("--soak", default=False)
