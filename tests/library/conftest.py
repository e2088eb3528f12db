"""An installed wheel, as a user has it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import nvfuser

ROOT = Path(__file__).resolve().parents[2]


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """xdist deals out runs of neighbouring tests, so put each test that compiles in a run of its own, early."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    slow = [item for item in items if "site" in getattr(item, "fixturenames", ())]
    if workers < 2 or not slow:
        return
    first_run = len(items) // workers // 4
    gap = max(1, min(first_run, len(items) // len(slow) // 2))
    items[:] = [item for item in items if item not in slow]
    for place, item in enumerate(slow):
        items.insert(place * gap, item)


class User:
    """Runs commands in a folder of its own, where Python sees the wheel and nothing of the checkout's package."""

    def __init__(self, site, folder):
        self.package = site / "nvfuser"
        self.folder = folder
        others = [path for path in sys.path if path and Path(path).resolve() != ROOT / "python"]
        self._variables = {name: value for name, value in os.environ.items() if name != "NVFUSER_ENABLE"}
        self._variables["PYTHONPATH"] = os.pathsep.join([str(site), *others])
        self._variables["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])

    def attempt(self, *command, **variables):
        variables = self._variables | variables
        return subprocess.run(command, cwd=self.folder, env=variables, capture_output=True, text=True, check=False)

    def run(self, *command, **variables):
        result = self.attempt(*command, **variables)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def python(self, *arguments, **variables):
        # -S leaves out the hook of an editable install, which would take precedence.
        return self.run(sys.executable, "-S", *arguments, **variables)


def install_wheel(site):
    def pip(*arguments):
        subprocess.run([sys.executable, "-m", "pip", "--quiet", *arguments, "--no-deps", "--no-index"], check=True)

    # What is in build/dev is up to date, so nothing is compiled.
    wheels = site.with_name("wheels")
    pip("wheel", ROOT, "--no-build-isolation", f"--config-settings=build-dir={ROOT / 'build' / 'dev'}", "-w", wheels)
    pip("install", *wheels.glob("*.whl"), "--target", site)


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """The folder that the wheel is installed in: that of the package under test, unless it is the checkout's."""
    package = Path(nvfuser.__file__).resolve().parent
    if package != ROOT / "python" / "nvfuser":
        return package.parent
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with FileLock(shared / "site.lock"):
        if not (shared / "site").exists():
            install_wheel(shared / "site")
    return shared / "site"


@pytest.fixture
def user(site, tmp_path):
    return User(site, tmp_path)
