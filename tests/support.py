"""What the tests share. A `body` is a function of `fd.ops` and one handle for each input, which returns the outputs."""

import math
import os
import re
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch

import nvfuser
from nvfuser import _C, DataType, FusionDefinition

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TMA = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
needs_tma = pytest.mark.skipif(not HAS_TMA, reason="this GPU has no TMA")

DATA_TYPES = {
    torch.float64: DataType.Double,
    torch.float32: DataType.Float,
    torch.float16: DataType.Half,
    torch.bfloat16: DataType.BFloat16,
    torch.int64: DataType.Int,
    torch.int32: DataType.Int32,
    torch.bool: DataType.Bool,
}
SCALAR_TYPES = {bool: DataType.Bool, int: DataType.Int, float: DataType.Double, complex: DataType.ComplexDouble}


def dtype_name(dtype):
    return str(dtype).removeprefix("torch.")


def edge_values(dtype):
    """A CPU tensor of the values where arithmetic goes wrong, with a few ordinary ones."""
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        return torch.tensor([0, 1, -1, 2, -2, 3, 7, -7, 12, 31, 32, 63, 64, limits.min, limits.max]).to(dtype)
    limits = torch.finfo(dtype)
    sizes = [0.0, limits.tiny * limits.eps, limits.tiny, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 20.25, limits.max, math.inf]
    return torch.tensor([math.nan, *sizes, *(-size for size in sizes)], dtype=torch.float64).to(dtype)


def sample(*shape, dtype=torch.float32):
    """Random values of modest size, on the device that runs kernels."""
    if dtype == torch.bool:
        return torch.rand(shape, device=DEVICE) < 0.5
    if dtype.is_floating_point or dtype.is_complex:
        return torch.randn(shape, dtype=dtype if dtype.itemsize >= 4 else torch.float32, device=DEVICE).to(dtype)
    return torch.randint(-9, 10, shape, device=DEVICE).to(dtype)


def shrunken_target(**limits):
    """An H100 with lower limits, so that small tensors get the plans of large ones."""
    target = _C.Target("sm_90")
    for name, limit in limits.items():
        setattr(target, name, limit)
    return target


def define(body, inputs, *, static_sizes=False, **options):
    """Define `body` over inputs like these tensors and numbers. `options` are fields of `_C.Options`."""
    with FusionDefinition() as fd:
        for name, value in options.items():
            setattr(fd._options, name, value)
        handles = [
            fd.from_pytorch(each, static_sizes) if torch.is_tensor(each) else fd.define_scalar(SCALAR_TYPES[type(each)])
            for each in inputs
        ]
        for output in as_list(body(fd.ops, *handles)):
            fd.add_output(output)
    return fd


def as_list(values):
    return list(values) if isinstance(values, list | tuple) else [values]


@contextmanager
def counting():
    """Yield a dict that holds, after the block, how much each of `nvfuser.stats()` grew in it."""
    growth, before = {}, nvfuser.stats()
    yield growth
    growth.update({name: count - before[name] for name, count in nvfuser.stats().items()})


def execute(fd, inputs, *, kernels=None):
    """Return the outputs, having checked that exactly `kernels` kernels launched, or by default at least one."""
    with counting() as counts:
        outputs = fd.execute(inputs, device=DEVICE)
    launches = counts["kernel_launches"]
    if kernels and launches > kernels:  # a kernel whose rows are shared by the grid is launched more than once
        launches -= sum(int(count) - 1 for count in re.findall(r"over (\d+) launches", plan_of(fd)))
    assert launches > 0 if kernels is None else launches == kernels, f"{launches} launches of:\n{plan_of(fd)}"
    return outputs


def run(body, inputs, *, kernels=None, **options):
    """Define `body` and execute it through generated kernels."""
    return execute(define(body, inputs, **options), inputs, kernels=kernels)


def run_on_reference(body, inputs):
    """Define `body` and execute it on the reference evaluator, with the inputs moved to the CPU."""
    inputs = [each.cpu() if torch.is_tensor(each) else each for each in inputs]
    with mock.patch.dict(os.environ, NVFUSER_ENABLE=""), counting() as counts:
        outputs = define(body, inputs).execute(inputs, device="cpu")
    assert counts["kernel_launches"] == 0
    return outputs


on_both_evaluators = pytest.mark.parametrize("evaluate", [run, run_on_reference], ids=["kernel", "reference"])


def plan_of(fd):
    return str(fd._executor.last_program())


def assert_close(actual, expected, **tolerances):
    """Compare lists of tensors in shape, dtype and value, wherever they are. NaN equals NaN."""
    torch.testing.assert_close(as_list(actual), as_list(expected), equal_nan=True, check_device=False, **tolerances)


def assert_equal(actual, expected):
    assert_close(actual, expected, rtol=0, atol=0)


def run_python(script, **environment):
    """Run a script, which may import this module, in a new process with these variables added."""
    search_path = os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]))
    return subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, "PYTHONPATH": search_path, **environment},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
