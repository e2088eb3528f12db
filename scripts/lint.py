"""The linters that scripts/test runs. Each prints its findings and returns whether there were none."""

from __future__ import annotations

import functools
import hashlib
import json
import re
import subprocess
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from environment import BUILD, CORES, ROOT, succeeds

CSRC = ROOT / "csrc"
PACKAGE = ROOT / "python" / "nvfuser"

# A folder of csrc/ may include itself and the folders before it.
LAYERS = [
    *("support", "target", "index", "ir", "ops", "graph", "partition", "plan", "schedule", "kernel", "lower"),
    *("driver", "emulator", "runtime", "explain", "compiler", "executor", "upstream", "python"),
]
# The loop IR and what runs it know nothing of how a kernel was planned or scheduled.
UNSEEN = dict.fromkeys(("kernel", "driver", "emulator"), ("partition", "plan", "schedule"))
# Outside headers that only one folder may see.
CONFINED = {
    "python": re.compile(r"(pybind11|torch|ATen|c10)/.*|Python\.h"),
    "driver": re.compile(r"(cuda|nvrtc)\w*\.h"),
}


def _cpp_files(*suffixes: str) -> list[Path]:
    folders = (ROOT / name for name in ("csrc", "include", "tests", "examples", "benchmarks"))
    return sorted(path for folder in folders for path in folder.rglob("*") if path.suffix in suffixes)


@functools.cache
def _included_by(file: Path) -> list[str]:
    return re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE)


def ruff() -> bool:
    scripts = [path for path in (ROOT / "scripts").iterdir() if path.is_file() and not path.suffix]
    return succeeds("ruff", "check", ".", *scripts) & succeeds("ruff", "format", "--diff", ".", *scripts)


def mypy() -> bool:
    return succeeds("mypy")


def _imports_the_top(file: Path) -> bool:
    """Whether it takes a public name from `nvfuser` itself, which imports every layer."""
    top = r"\." * len(file.relative_to(PACKAGE).parts)
    pattern = rf"^ *(import nvfuser\b|from ({top}|nvfuser) import (?!_\w+(, _\w+)*$))"
    return re.search(pattern, file.read_text(), re.MULTILINE) is not None


def imports() -> bool:
    """The contracts in pyproject.toml, and the one kind of import that they have to ignore."""
    private = (file for pattern in ("_[a-z]*.py", "_*/**/*.py") for file in PACKAGE.glob(pattern))
    faults = [file for file in private if _imports_the_top(file)]
    for file in faults:
        print(f"{file.relative_to(ROOT)}: imports from nvfuser itself; name the module that defines it", flush=True)
    return succeeds("lint-imports", "--no-cache") and not faults


def clang_format() -> bool:
    return succeeds("clang-format", "--dry-run", "--Werror", *_cpp_files(".cpp", ".cc", ".h", ".cu", ".cuh"))


def _include_faults(file: Path) -> Iterator[str]:
    folder = file.relative_to(CSRC).parts[0]
    for header in _included_by(file):
        source = header.split("/")[0]
        owner = next((name for name, pattern in CONFINED.items() if pattern.fullmatch(header)), None)
        if folder not in LAYERS:
            yield f"includes {header}, but only these folders may include anything: {', '.join(LAYERS)}"
        elif source in LAYERS and LAYERS.index(source) > LAYERS.index(folder):
            yield f"includes {header}, but {source}/ is built on {folder}/"
        elif source in UNSEEN.get(folder, ()):
            yield f"includes {header}, but {folder}/ must not depend on {source}/"
        elif owner and owner != folder:
            yield f"includes {header}, which only {owner}/ may see"
        elif owner == "driver" and file.suffix != ".cpp":
            yield f"includes {header}, which a header would pass on to other folders"


def includes() -> bool:
    files = (file for file in _cpp_files(".cpp", ".h", ".cu", ".cuh") if file.is_relative_to(CSRC))
    faults = [f"{file.relative_to(ROOT)}: {fault}" for file in files for fault in _include_faults(file)]
    print("\n".join(faults) or "Includes point one way", flush=True)
    return not faults


def _with_project_headers(source: Path) -> list[Path]:
    found = [source]
    for file in found:  # grows as it is read
        candidates = (folder / header for header in _included_by(file) for folder in (file.parent, CSRC))
        found += [path for path in dict.fromkeys(candidates) if path.is_file() and path not in found]
    return found


def clang_tidy(sources: Iterable[Path] | None = None) -> bool:
    """Skips a file if it has passed with the same text, project headers, flags, checks and clang-tidy."""
    commands = {
        Path(entry["file"]).resolve(): entry["command"]
        for entry in json.loads((BUILD / "compile_commands.json").read_text())
    }
    version = subprocess.run(["clang-tidy", "--version"], capture_output=True, check=True).stdout
    passed = BUILD / "clang-tidy-passed"
    passed.mkdir(exist_ok=True)

    def stamp_of(source: Path) -> Path:
        texts = [file.read_bytes() for file in (ROOT / ".clang-tidy", *_with_project_headers(source))]
        return passed / hashlib.sha256(b"\0".join([version, commands.get(source, "").encode(), *texts])).hexdigest()

    def check(source: Path) -> bool:
        command = ["clang-tidy", "--quiet", "-p", str(BUILD), str(source)]
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
        if result.returncode:
            print(result.stdout, flush=True)
        else:
            stamps[source].touch()
        return result.returncode == 0

    # Programs on torch are no part of the build, and its headers would take longer to check than all of ours.
    built = [source for source in _cpp_files(".cpp") if source.resolve() in commands]
    stamps = {source: stamp_of(source) for source in sources or built}
    stale = [source for source, stamp in stamps.items() if not stamp.exists()]
    print(f"Checking {len(stale)} files; {len(stamps) - len(stale)} are unchanged since they passed", flush=True)
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(check, stale))
    return all(results)
