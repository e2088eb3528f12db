"""Torch's logs and profiler lead to our kernels and to the user's lines, and the report weighs ops by their bytes."""

import inspect
import io
import logging
import runpy

import torch
from support import sample

import nvfuser

from .comparing import compiled


def gated(x):
    return (x * x.sigmoid()).sort().values


LINE = f"test_torchs_tools.py:{inspect.getsourcelines(gated)[1] + 1}"


def test_output_code_prints_each_kernel_once():
    logger, handler = logging.getLogger("torch._dynamo"), logging.StreamHandler(printed := io.StringIO())
    torch._logging.set_logs(output_code=True)
    logger.addHandler(handler)
    try:
        fast = compiled(gated)
        for _ in range(3):
            fast(sample(8, 64))
    finally:
        logger.removeHandler(handler)
        torch._logging.set_logs()
    assert printed.getvalue().count("__global__") == 1
    assert f"aten.sort from {LINE}, because" in printed.getvalue()


def labels_of(function, x, **options):
    with torch.profiler.profile(**options) as recorded:
        function(x)
    return [each.name for each in recorded.events() if each.name.startswith("nvfuser ")]


def test_torchs_profiler_names_the_lines_when_it_records_stacks():
    fast, x = compiled(gated), sample(8, 64)
    for _ in range(3):
        fast(x)
    labels = labels_of(fast, x, with_stack=True)
    assert len(labels) == 2
    assert all(LINE in each for each in labels)
    assert labels_of(fast, x) == []


def test_a_graph_from_the_disk_cache_has_the_lines_of_this_file(tmp_path):
    found = []
    for name, gap in ("first.py", ""), ("second.py", "\n\n"):
        (tmp_path / name).write_text(f"{gap}def function(x):\n    return x.cos() * 3\n")
        torch.compiler.reset()
        fast, x = compiled(runpy.run_path(str(tmp_path / name))["function"]), sample(8, 64)
        fast(x)
        found += [each.rpartition(" from ")[2] for each in labels_of(fast, x, with_stack=True)]
    assert torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"] == 1
    assert found == ["first.py:2", "second.py:4"]


def test_the_report_weighs_by_bytes():
    small, large = sample(16), sample(64, 64)
    with nvfuser.report() as report:
        compiled(lambda x, y: (x.sin().cos().exp(), y.sort().values))(small, large)
    (graph,) = report.graphs
    assert graph.fused_bytes == 2 * small.nbytes
    assert list(graph.left_bytes.values()) == [4 * large.nbytes]  # the indices take eight bytes each
    assert "the fusions move 0%" in str(report)
