"""Records what the compiler makes of a wide range of fusions, for scripts/compare-kernels. It needs no GPU.

From this folder: python corpus.py OUT.json
"""

import hashlib
import io
import json
import os
import re
import sys
from pathlib import Path
from random import Random

os.environ.update(
    NVFUSER_ENABLE="emulate", NVFUSER_VERIFY="1", CUDA_VISIBLE_DEVICES="", TORCHINDUCTOR_AUTOGRAD_CACHE="0"
)
sys.path.append(str(Path(__file__).parent.parent))

import test_schedulers as schedulers
import torch
from benchmarks import algebra
from benchmarks import inputs as benchmark_inputs
from benchmarks.cases import CASES as BENCHMARKS
from elftools.elf.constants import SH_FLAGS
from elftools.elf.elffile import ELFFile
from fuzz.exact_graphs import ExactGraph
from fuzz.generator import generate
from fuzz.inputs import View
from fuzz.schedules import Scheduler
from safety.plan_kinds import CASES as PLAN_KINDS
from support import define, shrunken_target
from torch import nn

import nvfuser
import nvfuser_direct as direct
from nvfuser import _C
from nvfuser._reference import evaluator
from nvfuser._runtime import watching

TARGETS = {
    "sm_80": _C.Target("sm_80"),
    "sm_90": _C.Target("sm_90"),
    "shrunken": shrunken_target(sm_count=4, threads_per_block=128, cluster_size=2, shared_bytes_per_block=24 << 10),
}
ON_H100 = {"sm_90": TARGETS["sm_90"]}

# The lines of an explanation that name a step or give its launch and its traffic, as opposed to a plan in words.
STEP_LINES = re.compile(r"^(?:\d+: |  (?:grid|moves|takes) ).*", re.MULTILINE)


def machine_code(cubin):
    """A digest of the sections that the GPU loads. The others hold the names of device functions and types."""
    loaded = (each for each in ELFFile(io.BytesIO(cubin)).iter_sections() if each["sh_flags"] & SH_FLAGS.SHF_ALLOC)
    return hashlib.sha256(b"".join(each.data() for each in loaded)).hexdigest()


def recorded(fusion, options, inputs, target):
    options = _C.Options(options)
    options.dump = {"kernel_args"}
    try:
        program = _C.Executor(fusion, options).compile_for(inputs, target)
    except RuntimeError as error:
        return {"refusal": str(error)}
    return {
        "steps": STEP_LINES.findall(str(program)),
        "arguments": re.findall(r"^  .*? = (.*)", program._dump_text, re.MULTILINE),
        "text": [kernel._text for kernel in program.kernels],
        "machine code": [machine_code(kernel.cubin) for kernel in program.kernels],
    }


def case(name, fd, inputs, targets=TARGETS):
    runner = fd._runner_to_compile(inputs)
    for target in targets:
        yield f"{name} for {target}", (runner._fusion, runner._options, inputs, targets[target])


def plan_kinds():
    for name, kind in PLAN_KINDS.items():
        inputs = kind.inputs()
        yield from case(name, kind.definition(inputs), inputs, ON_H100 if kind.limits else TARGETS)


def benchmarks():
    benchmark_inputs.DEVICE = "meta"
    for name, benchmark in BENCHMARKS.items():
        inputs = benchmark.inputs()
        yield from case(name, algebra.define(nvfuser, benchmark.formula, inputs).fd, inputs)


def random_graphs():
    for seed in range(150):
        graph = generate(seed, 3 + seed % 25)
        scope = {**vars(nvfuser), "shrunken_target": shrunken_target}
        exec(graph.source(graph.outputs), scope)
        given = [x.arguments[0] for x, _ in graph.needed_for(graph.outputs) if x.arguments]
        inputs = [each.of(each.storage) if isinstance(each, View) else each for each in given]
        yield from case(f"graph {seed}", scope["fd"], inputs, ON_H100)


def random_schedules():
    for seed in range(50):
        random = Random(seed)
        with direct.FusionDefinition() as fd:
            graph = ExactGraph(fd, random)
            Scheduler(fd.fusion, random).run()
        options = _C.Options()
        options.auto_schedule = False
        yield f"schedule {seed}", (fd.fusion, options, graph.inputs, TARGETS["sm_90"])


def edited_parameters():
    reductions = [
        {"threads_per_row": 16},
        {"threads_per_block": 64},
        {"unroll_factor": 16},
        {"vectorization_factor": 1},
        {"is_resident": False},
        {"is_resident": True},
        {"cluster_size": 4},
        {"maxrregcount": 32},
    ]
    bodies = [
        schedulers.centred,
        schedulers.column_sum,
        schedulers.rows_and_columns,
        lambda x: schedulers.centred(x, 0),
    ]
    cases = [(direct.ops.add, [(7, 5, 220), (220,)], edits) for edits, *_ in schedulers.POINTWISE_EDITS]
    shapes = [(4096, 1000), (8, 1 << 20)]
    cases += [(body, [shape], edits) for body in bodies for shape in shapes for edits in reductions]
    for number, (body, sizes, edits) in enumerate(cases):
        inputs = [schedulers.meta(*each) for each in sizes]
        fd = schedulers.define(body, inputs)
        try:
            params = schedulers.edited(fd, inputs, edits)
        except (AssertionError, IndexError):  # the planner chose that already, or makes several kernels
            continue
        direct.schedule.schedule(fd.fusion, params.scheduler_type, params)
        yield from case(f"edit {number} {edits}", fd, inputs, ON_H100)


def spills():
    def heavy_rows(ops, *operands):
        for _ in range(2):
            operands = [ops.softmax(ops.erfinv(a * b), 1) for a, b in zip(operands, operands[::-1], strict=True)]
        return operands

    def heavy_columns(ops, x, y, z):
        centred = ops.erfinv(x * y - ops.sum(x * z, [1], True)) * ops.lgamma(z)
        return centred, *(ops.sum(centred * each, [0]) for each in (x, y, z))

    for body in heavy_rows, heavy_columns:
        for shape in (4096, 3072), (4096, 18432), (512, 131072), (4, 1 << 22):
            inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta")] * 3
            yield from case(f"{body.__name__} {shape}", define(body, inputs), inputs, ON_H100)


def compiled_models():
    calls = []

    def watch(call, _proceed):
        calls.append((call.fusion, _C.Options(), list(call.inputs), TARGETS["sm_90"]))
        return evaluator.evaluate(call.fusion, call.inputs)

    convolutions = (
        nn.Conv2d(3, 32, 3),
        nn.BatchNorm2d(32),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.GroupNorm(4, 32),
        nn.Flatten(),
    )
    models = [
        (nn.TransformerEncoderLayer(256, 4, 1024, activation="gelu", batch_first=True), torch.randn(8, 128, 256)),
        (nn.Sequential(*convolutions, nn.LogSoftmax(1)), torch.randn(16, 3, 58, 58)),
    ]
    watching.watchers.append(watch)
    for model, x in models:
        torch.compile(model, backend="nvfuser")(x).sum().backward()
    torch.compile(torch.optim.AdamW(model.parameters(), foreach=True).step, backend="nvfuser")()
    watching.watchers.remove(watch)
    return ((f"compiled {number}", call) for number, call in enumerate(calls))


if __name__ == "__main__":
    torch.manual_seed(0)
    sources = plan_kinds, benchmarks, random_graphs, random_schedules, edited_parameters, spills, compiled_models
    records = {name: recorded(*call) for source in sources for name, call in source()}
    Path(sys.argv[1]).write_text(json.dumps(records, indent=1))
