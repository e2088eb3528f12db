"""Each code block of the README and the manual runs, and prints what the page says. So does each example."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hub import DECODER, pretrained
from manual import PAGES, ROOT, blocks_of

import nvfuser
from nvfuser._tools import landlock

EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
OUTPUTS = ("text", "cuda")
IS_THE_CHECKOUTS = Path(nvfuser.__file__).resolve().parent == ROOT / "python" / "nvfuser"

# tests/library builds the first two pages' blocks, and scripts/check-builds the third's.
BUILT_ELSEWHERE = {"cpp.md": ("cpp", "cmake"), "cpp-fusion.md": ("cpp",), "building.md": ("cmake",)}


def run_as_reader(command, folder):
    """In a process of its own, without the switches that the suite sets. pip must leave this environment alone."""
    variables = {name: value for name, value in os.environ.items() if name not in ("NVFUSER_ENABLE", "NVFUSER_DISABLE")}
    search_path = [str(Path(each).resolve()) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
    variables |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(search_path),
        "NVFUSER_CACHE_DIR": str(folder / "cache"),
        "PIP_DRY_RUN": "1",
    }
    result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def python_of(page):
    """With the page's line numbers, for tracebacks."""
    script = ""
    for block in blocks_of(page, "python"):
        script += "\n" * (block.offset - script.count("\n")) + block.text
    return script


def lacks_a_tool(commands):
    needs_checkout = "scripts/" in commands and not IS_THE_CHECKOUTS
    needs_landlock = "nvfuser build" in commands and not landlock.is_available()
    return needs_checkout or needs_landlock or ("gdb " in commands and not shutil.which("gdb"))


def without_what_varies(text, page):
    if page.name == "tutorial.md":  # its figures and line numbers depend on the versions of torch and transformers
        return " ".join(re.sub(r"\d[\d.]*", "0", text).split())
    return re.sub(r"\d+ registers", "some registers", text)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks_of(page, "python", "sh")], ids=lambda page: page.name
)
def test_blocks_run(page, tmp_path):
    for name in "scripts", "benchmarks", "python", "pyproject.toml", "CMakeLists.txt", "README.md":
        (tmp_path / name).symlink_to(ROOT / name)
    script = tmp_path / f"{page.stem}_page.py"
    script.write_text(python_of(page))
    printed, is_skipped = run_as_reader([sys.executable, script], tmp_path), False
    for block in blocks_of(page):
        if block.language in OUTPUTS and not is_skipped:
            assert without_what_varies(block.text, page) in without_what_varies(printed, page)
        is_skipped = block.language == "sh" and lacks_a_tool(block.text)
        if block.language == "sh" and not is_skipped:
            commands = block.text.replace("scripts/test ", "scripts/test --only includes ")  # the rest is running now
            printed += run_as_reader(["bash", "-ec", commands], tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_block_is_of_a_kind_that_nothing_runs(page):
    known = ("python", "sh", *OUTPUTS, *BUILT_ELSEWHERE.get(page.name, ()))
    assert [block.language for block in blocks_of(page) if block.language not in known] == []


def headings_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, heading in re.findall(r"\]\((?!https?:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        assert not heading or heading in headings_of(target)


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*\]\(docs/(.*)\) \|", PAGES[0].read_text(), re.MULTILINE)
    assert sorted(listed) == [page.name for page in PAGES[1:]]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_example_runs(example, tmp_path):
    if example.name == "generate.py":
        pretrained(DECODER)
    assert run_as_reader([sys.executable, example], tmp_path)
