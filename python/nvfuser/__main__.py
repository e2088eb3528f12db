"""`python -m nvfuser`: doctor, profile, explain, build and cache."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import torch

from . import _C
from ._messages import counted
from ._profile.session import target_named
from ._tools.build_kernels import build
from ._tools.doctor import doctor
from ._tools.explain_script import Explainer
from ._tools.profile_script import ScriptProfiler


def _path(text: str) -> Path:
    """A path with `~` expanded, which a shell does not do in `--draw=~/graphs`."""
    return Path(os.path.expanduser(text))


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m nvfuser")
    add_command = parser.add_subparsers(dest="command", required=True).add_parser
    add_command("doctor", help="report what nvfuser finds on this machine, and test that it works")

    add = add_command("profile", help="run a script, and show where the time of one of its steps goes").add_argument
    add("--html", type=_path, metavar="FILE", help="write a page with a timeline there")
    add("--stop", action="store_true", help="end the script once its step has been profiled")
    add("--target", metavar="GPU", help="without a GPU, estimate for this, such as A100 or sm_80; by default sm_90")
    add("script", type=_path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="for the script").required = False

    add = add_command("explain", help="run a script, and explain every fusion that it runs; needs no GPU").add_argument
    add("--target", metavar="GPU", help="plan for this, such as A100 or sm_80; by default the script's GPU, or sm_90")
    add("--source", action="store_true", help="print each kernel too")
    add("--draw", type=_path, metavar="DIR", help="write each fusion's graph there, for Graphviz")
    add("script", type=_path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="for the script").required = False

    add = add_command("build", help="run a script, and pack the kernels that it needs; needs no GPU").add_argument
    add("--target", action="append", required=True, metavar="GPU", help="such as H100 or sm_80; it may be repeated")
    add("-o", "--output", type=_path, required=True, metavar="FILE", help="the kernel pack to write")
    add("--writable", type=_path, action="append", default=[], metavar="DIR", help="let the script change this folder")
    add("--without-landlock", action="store_true", help="run even if Linux cannot make your files read-only to it")
    add("script", type=_path, metavar="SCRIPT")
    add("arguments", nargs=argparse.REMAINDER, metavar="...", help="for the script").required = False

    add = add_command("cache", help="describe the folder of compiled kernels, or delete them").add_argument
    add("action", choices=["info", "clear"])
    return parser


def _profile(options: argparse.Namespace) -> None:
    if not options.script.is_file():
        sys.exit(f"profile: there is no file {options.script}")
    page = options.html and options.html.absolute()  # the script may change the folder
    if page and (page.is_dir() or not page.parent.is_dir() or (page.exists() and page.samefile(options.script))):
        sys.exit(f"profile: cannot write {options.html}: it is a folder or the script, or its folder does not exist")
    try:
        profiler = ScriptProfiler(target_named(options.target), page, options.stop)
    except RuntimeError as error:
        sys.exit(f"profile: {error}")
    try:
        profiler.run(options.script.absolute(), options.arguments)
    except SystemExit as end:
        if end.code or profiler.is_done:
            raise
    if not profiler.is_done:
        sys.exit(
            f"profile: {options.script} ended too soon. It must call something from torch.compile in a loop, at "
            f"least {12 if torch.cuda.is_available() else 3} times after the last compile. "
            "Otherwise call nvfuser.profile(step) in it"
        )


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
    elif chosen.command == "profile":
        _profile(chosen)
    elif chosen.command == "explain":
        _explain(chosen)
    elif chosen.command == "build":
        build(
            chosen.target, chosen.output, chosen.script, chosen.arguments, chosen.writable, not chosen.without_landlock
        )
    else:
        _cache(chosen.action)
