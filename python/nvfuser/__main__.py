"""`python -m nvfuser`: doctor, explain and cache."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from . import _C
from ._messages import counted
from ._tools.doctor import doctor
from ._tools.explain_script import Explainer


def _path(text: str) -> Path:
    """A path with `~` expanded, which a shell does not do in `--draw=~/graphs`."""
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nvfuser")
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    add_command("doctor", help="report what nvfuser finds on this machine, and test that it works")

    add = add_command("explain", help="run a script, and explain every fusion that it runs; needs no GPU").add_argument
    add("--target", metavar="ARCH", help="plan for this, such as sm_80; by default for the script's GPU, or sm_90")
    add("--source", action="store_true", help="print each kernel too")
    add("--draw", type=_path, metavar="DIR", help="write each fusion's graph there, for Graphviz")
    add("script", type=_path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="for the script").required = False

    add = add_command("cache", help="describe the folder of compiled kernels, or delete them").add_argument
    add("action", choices=["info", "clear"])
    return parser


def _explain(options: argparse.Namespace) -> None:
    if not options.script.is_file():
        sys.exit(f"explain: there is no file {options.script}")
    try:
        explainer = Explainer(_C.Target(options.target) if options.target else None, options.source, options.draw)
        if options.draw:
            options.draw.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError) as error:
        sys.exit(f"explain: {error}")
    explainer.run(options.script.absolute(), options.arguments)
    if explainer.count == 0:
        print(f"{options.script} ran no fusion in its own process")


def _cache(action: str) -> None:
    folder = _C.cache_directory()
    if not folder:
        sys.exit("cache: there is no home folder to keep kernels in; set NVFUSER_CACHE_DIR")
    if Path(folder).is_file():
        sys.exit(f"cache: {folder} is a file, so no kernel is kept; set NVFUSER_CACHE_DIR to a folder")
    try:
        kernels, debugging_files, records, size, limit = _C.cache_contents()
    except RuntimeError as error:
        sys.exit(f"cache: {error}")
    contents = f"{counted(kernels, 'kernel')} and {counted(debugging_files, 'file')} for debuggers, {size / 1e6:.1f} MB"
    if records:
        contents = f"{counted(records, 'record')} of tuning, {contents}"
    if action == "info":
        print(f"{folder}: {contents} of at most {limit / 1e6:.1f} MB")
        return
    _C.clear_cache()
    if left := sum(_C.cache_contents()[:3]):
        sys.exit(f"cache: {left} files are still in {folder}; it may be read-only, or in use")
    print(f"{folder}: deleted {contents}")


if __name__ == "__main__":
    chosen = _parser().parse_args()
    if chosen.command == "doctor":
        sys.exit(0 if doctor() else 1)
    elif chosen.command == "explain":
        _explain(chosen)
    else:
        _cache(chosen.action)
