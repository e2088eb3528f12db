"""A copy of the checkout for each check, with none of the caller's settings."""

import pytest

pytest.register_assert_rewrite("project")

from project import Project  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--whole", action="store_true", help="also run the checks that build everything")


def pytest_configure(config):
    config.addinivalue_line("markers", "whole: builds everything, and runs only with --whole")


def pytest_runtest_setup(item):
    if item.get_closest_marker("whole") and not item.config.getoption("--whole"):
        pytest.skip("needs --whole")


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
