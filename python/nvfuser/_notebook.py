"""Showing a program in a notebook."""

from __future__ import annotations

import subprocess

from . import _C

# Graphviz can take minutes over thousands of nodes.
_MOST_SECONDS = 20


def shown(program: _C.Program) -> dict[str, str]:
    """By MIME type: the drawing, and the explanation for wherever there are no pictures."""
    try:
        drawn = subprocess.run(
            ["dot", "-Tsvg"], input=program.to_dot(), capture_output=True, text=True, check=True, timeout=_MOST_SECONDS
        )
    except FileNotFoundError:
        return {"text/plain": f"{program}\n\nTo see it drawn, install Graphviz, so that `dot` is on the PATH."}
    except (OSError, subprocess.SubprocessError) as error:
        return {"text/plain": f"{program}\n\nGraphviz could not draw it: {getattr(error, 'stderr', None) or error}"}
    return {"text/plain": str(program), "image/svg+xml": drawn.stdout[drawn.stdout.index("<svg") :]}
