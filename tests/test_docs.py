"""The documentation's Python blocks and the examples run."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))


def code_of(page):
    """The page with all but its Python blocks blanked, so that a traceback gives the page's line numbers."""
    lines, inside = [], False
    for line in page.read_text().splitlines():
        is_fence = line.startswith("```")
        lines.append(line if inside and not is_fence else "")
        if is_fence:
            inside = line == "```python"
    return "\n".join(lines)


def run_as_reader(script):
    """In a process of its own, without the switches that the suite sets."""
    variables = {name: value for name, value in os.environ.items() if name not in ("NVFUSER_ENABLE", "NVFUSER_DISABLE")}
    result = subprocess.run([sys.executable, script], env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page).strip()], ids=lambda page: page.name)
def test_python_blocks_run(page, tmp_path):
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(code_of(page))
    run_as_reader(script)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:)([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs(example):
    assert run_as_reader(example)
