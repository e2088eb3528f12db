"""The manual's op reference and the stubs of `fd.ops` follow the op table."""

import runpy
from pathlib import Path

from nvfuser import FusionDefinition
from nvfuser_direct import ops

GENERATOR = Path(__file__).resolve().parent.parent / "scripts" / "generate_op_reference.py"


def test_generated_files_are_current():
    files = runpy.run_path(str(GENERATOR))["generated"]()
    assert [path.name for path, text in files.items() if path.read_text() != text] == [], f"run {GENERATOR.name}"


def test_both_modules_have_every_op_with_its_docstring():
    methods = FusionDefinition().ops
    assert dir(methods) == ops.__all__
    assert [name for name in ops.__all__ if not (getattr(methods, name).__doc__ and getattr(ops, name).__doc__)] == []
