"""What `compile_for` says of a program, in words and as a picture."""

import re
import shutil
from xml.etree import ElementTree

import pytest
import torch
from safety.plan_kinds import CASES
from support import define, run, sample

import nvfuser
import nvfuser_direct
from nvfuser import DataType, FusionDefinition


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def compiled(body, *inputs, target="sm_90"):
    return define(body, inputs).compile_for(inputs, target)


def steps_of(program):
    return re.split(r"\n(?=\d+: |In all)", str(program))[1:]


def two_sums(ops, x):
    return ops.sum(ops.exp(ops.sub(x, ops.max(x, [1], keepdim=True))), [0]), ops.permute(x, [1, 0])


def test_a_kernel_is_explained_whole():
    program = compiled(lambda ops, x, y: ops.tanh(ops.add(x, y)), meta(1000, 1000), meta(1000))
    (kernel,) = program.kernels
    title, ops, plan, launch, traffic = str(program).splitlines()[1:]
    assert title == "0: nvfuser_pointwise_add_tanh" == f"0: {kernel.name}"
    assert re.fullmatch(r"  ops: view( x\d)?, add, tanh", ops)
    assert "lanes" in plan
    assert re.fullmatch(
        rf"  grid \d+ x 1 x 1, \d+ threads in a block, no clusters, 0 bytes of shared memory, {kernel.registers} "
        "registers, 0 bytes spilled",
        launch,
    )
    assert (
        traffic
        == "  moves 8 MB (reads 4 MB, writes 4 MB), where the fewest possible is 8 MB; that takes 2.39 us at 3.35 TB/s"
    )


def halves_swapped(ops, x):
    return ops.cat([ops.neg(ops.slice(x, [0, 64], [1000, 128])), ops.slice(x, [0, 0], [1000, 64])], 1)


def test_a_library_call_claims_no_time():
    (step,) = steps_of(compiled(lambda ops, x, w: ops.matmul(x, w), meta(100, 200), meta(200, 50)))
    assert step.splitlines() == [
        "0: matmul, a library call",
        "  takes 120 kB and gives 20 kB; torch may move more",
        "  not generated: its operands are not 16-bit floats",
    ]


def test_the_time_is_the_targets():
    assert "takes 25 us at 320 GB/s" in str(compiled(lambda ops, x: ops.neg(x), meta(1000, 1000), target="sm_75"))


@pytest.mark.parametrize(
    ("body", "inputs", "words"),
    [
        (lambda ops, x: ops.neg(ops.slice(x, [0, 0], [1000, 10])), [meta(1000, 1000)], "reads 40 kB, writes 40 kB"),
        (lambda ops, x: ops.neg(x), [meta(1000).expand(500, 1000)], "reads 4 kB,"),
        (lambda ops, x: ops.cast(x, DataType.Half), [meta(1000)], "reads 4 kB, writes 2 kB"),
        (lambda ops, x: ops.add(x, ops.permute(x, [1, 0])), [meta(100, 100)], "reads 40 kB,"),
        (lambda ops, x: ops.sum(x, [1]), [meta(1000, 500)], "reads 2 MB, writes 4 kB"),
        (lambda ops, x: ops.pad(x, [0, 900]), [meta(10, 100)], "reads 4 kB, writes 40 kB"),
        (lambda ops, x, i: ops.index_select(x, i, 0), [meta(10**5, 98), meta(10, dtype=torch.int64)], "reads 4 kB,"),
        (lambda ops, x: ops.pad(ops.slice(x, [0], [1000]), [0, 99_000]), [meta(100_000)], "reads 4 kB,"),
        (halves_swapped, [meta(1000, 384)], "reads 512 kB,"),
        (lambda ops, x: ops.sum(x, [1]), [meta(10_000).unfold(0, 100, 1)], "reads 40 kB,"),
    ],
    ids=["slice", "expanded", "cast", "twice", "sum", "pad", "lookup", "padded_slice", "halves", "overlapping"],
)
def test_bytes_are_those_touched(body, inputs, words):
    (step,) = steps_of(compiled(body, *inputs))
    assert words in step
    moved, fewest = re.search(r"moves (.*?) \(.* is (.*?);", step).groups()
    assert moved == fewest


def test_waste_shows_against_the_fewest():
    cut = compiled(lambda ops, x: ops.exp(ops.segment_set(ops.sin(x))), meta(250_000))
    assert "moves 4 MB (reads 2 MB, writes 2 MB), where the fewest possible is 2 MB" in steps_of(cut)[-1]
    twice = compiled(
        lambda ops, x: (ops.sum(s := ops.slice(x, [0, 0], [100, 100]), [0]), ops.sum(s, [1])), meta(999, 999)
    )
    assert "moves 80.8 kB (reads 80 kB, writes 800 B), where the fewest possible is 40.8 kB" in steps_of(twice)[-1]
    streamed = compiled(lambda ops, x: ops.softmax(x, 1), meta(250, 10**7))
    assert re.search(
        r"reads 10 GB and 9\.\d+ GB again, writes 10 GB\), where the fewest possible is 20 GB", str(streamed)
    )


def many_outputs(ops, x):
    return [ops.add(x, float(number)) for number in range(1, 60)]


def long_chain(ops, x):
    for _ in range(600):
        x = ops.abs(ops.sub(x, 1.5))
    return x


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (lambda ops, x: ops.exp(ops.matmul(x, x)), "not fused with 0: nothing fuses with a library call"),
        (lambda ops, x: ops.exp(ops.segment_set(ops.sin(x))), "segment_set asks for a cut"),
        (lambda ops, x: (ops.sum(x, [0]), ops.sum(x, [1])), r"\[\w* ?64, \w* ?64\] cannot be laid over that one's \["),
        (lambda ops, x: ops.sum(ops.cumsum(x, 1), [1]), "a scan shares no kernel with a reduction"),
        (lambda ops, x: ops.scatter(x, ops.cast(x, DataType.Int), x, 0), "a scatter writes only some elements"),
        (lambda ops, x: (ops.neg(x), ops.iota(7)), "they share no tensor"),
        (
            lambda ops, x: ops.slice(ops.sum(x, [1]), [1], [64]) * ops.slice(ops.sum(x, [1]), [0], [63]),
            "cannot be laid|other threads",
        ),
        (
            lambda ops, x: (y := ops.cumsum(x, 1)) * ops.permute(y, [1, 0]),
            r"that one's Float\[64, 64\] that other threads compute",
        ),
        (many_outputs, "more tensors than one kernel may"),
        (long_chain, "so many ops"),
    ],
    ids=["library", "cut", "axes", "scan", "scatter", "unrelated", "shifted", "transposed", "tensors", "ops"],
)
def test_it_says_why_a_kernel_stands_alone(body, words):
    assert re.search(words, steps_of(compiled(body, meta(64, 64)))[1].splitlines()[-1])


def test_it_says_why_an_update_and_partial_sums_take_a_second_kernel():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.permute(x, [1, 0]), alias_input=x)
    assert "only after every read of it" in steps_of(fd.compile_for([meta(64, 64)]))[1]
    assert "written over input 0" in fd.compile_for([meta(64, 64)]).to_dot()
    both = compiled(lambda ops, x: (ops.sum(x, [0]), ops.softmax(x, 1)), meta(8192, 1024))
    assert "combines the partial sums" in steps_of(both)[1]


def test_a_schedule_that_reduces_across_blocks_is_explained():
    with nvfuser_direct.FusionDefinition() as fd:
        total = fd.ops.sum(fd.ops.abs(fd.define_tensor([-1], contiguity=True)), [0])
        fd.add_output(total)
        total.split(0, 128)
        total.axis(0).parallelize(nvfuser_direct.ParallelType.grid_x)
        total.axis(1).parallelize(nvfuser_direct.ParallelType.block_x)
    program = fd.compile_for([meta(128_000)])
    first, second, _ = steps_of(program)
    assert first.startswith("0: nvfuser_scheduled_abs_sum\n  ops: abs, sum")
    assert "reads 512 kB, writes 4 kB" in first
    assert "the schedule leaves this to a later kernel" in second
    assert re.search(r'step0_\d+ -> step1_\d+ \[label=" Float\[1000\]"', program.to_dot())


def test_a_name_says_what_its_kernel_holds():
    def names(body, x):
        return [kernel.name for kernel in compiled(body, x).kernels]

    assert names(lambda ops, x: ops.silu(x), meta(64, dtype=torch.bfloat16)) == ["nvfuser_pointwise_silu"]
    assert names(lambda ops, x: ops.cast(x, DataType.Half), meta(64)) == ["nvfuser_pointwise_copy"]
    assert names(lambda ops, x: ops.cat([x, x]), meta(64)) == ["nvfuser_pointwise_cat"]
    assert names(lambda ops, x: ops.mul(x, ops.rand_like(x)), meta(64)) == ["nvfuser_pointwise_uniform_mul"]
    assert names(lambda ops, x: ops.add(x, x), meta(64, dtype=torch.int32)) == ["nvfuser_pointwise_add"]
    assert names(lambda ops, x: ops.cumsum(x, 0), meta(64)) == ["nvfuser_scan_cumsum"]
    assert names(lambda ops, x: ops.min(ops.abs(x), [0]), meta(64)) == ["nvfuser_reduction_abs_min"]
    assert names(lambda ops, x: ops.softmax(x, 0), meta(64)) == ["nvfuser_normalization_max_exp_sum_reciprocal"]


@pytest.mark.gpu
def test_torchs_profiler_shows_the_name():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        run(lambda ops, x: ops.erf(x), [sample(1000)])
        torch.cuda.synchronize()
    assert "nvfuser_pointwise_erf" in {event.name for event in profiler.events()}


def test_a_drawing_has_kernels_as_clusters_and_shapes_on_edges():
    program = compiled(two_sums, meta(64, 100))
    dot = program.to_dot()
    assert re.findall(r'subgraph cluster_\d+ {\s+label="\d+: (\w+)"', dot) == [
        kernel.name for kernel in program.kernels
    ]
    assert re.search(r'input0 -> step0_\d+ \[label=" Float\[64, 100\]", style=bold', dot)
    assert re.search(r'step0_\d+ -> step1_\d+ \[label=" Float\[64\]", style=bold', dot)
    assert re.search(r'step1_\d+ -> output0 \[label=" Float\[100\]"', dot)
    assert 'input0 -> output1 [label=" view [100, 64]"' in dot


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_plan_is_explained_and_drawn(name):
    inputs = CASES[name].inputs()
    program = CASES[name].definition(inputs).compile_for(inputs)
    for position, step in enumerate(steps_of(program)[: len(program.kernels)]):
        assert re.search(r"ops: \w", step)
        assert "writes 0 B" not in step
        assert ("not fused with" in step) == (position > 0)
    dot = program.to_dot()
    assert name != "by_hand" or "sum" in steps_of(program)[0].partition("\n")[0]
    ends = {end for edge in re.findall(r"(\S+) -> (\S+)", dot) for end in edge}
    assert ends == set(re.findall(r"^ +(\w+) \[label", dot, re.MULTILINE))


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_a_notebook_gets_a_picture():
    program = compiled(two_sums, meta(64, 100))
    shown = program._repr_mimebundle_(include=None, exclude=None)
    assert f"0: {program.kernels[0].name}" in ElementTree.fromstring(shown["image/svg+xml"]).itertext()
    assert shown["text/plain"] == str(program)


def test_without_graphviz_a_notebook_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    program = compiled(two_sums, meta(64, 100))
    ((kind, text),) = program._repr_mimebundle_().items()
    assert (kind, text.startswith(str(program)), "install Graphviz" in text) == ("text/plain", True, True)


@pytest.mark.parametrize(("option", "section"), [("kernel_lineinfo", b".debug_line"), ("kernel_debug", b".debug_info")])
def test_debug_information_leads_to_the_source(option, section, monkeypatch, tmp_path):
    def body(ops, x):
        return ops.softmax(x, 1)

    assert section not in compiled(body, meta(8, 64)).kernels[0].cubin
    monkeypatch.setenv("NVFUSER_ENABLE", option)
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    (kernel,) = compiled(body, meta(8, 64)).kernels
    (source,) = tmp_path.glob("*.cu")
    assert source.read_text() == kernel.source
    assert section in kernel.cubin
    assert source.name.encode() in kernel.cubin


@pytest.mark.parametrize("option", ["kernel_lineinfo", "kernel_debug"])
def test_debug_information_changes_no_result(option, monkeypatch, tmp_path):
    x = sample(8, 1000)
    fd = define(lambda ops, x: ops.softmax(ops.add(x, 0.375), 1), [x])
    expected = fd.execute([x])
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    torch.testing.assert_close(fd.execute([x], _enable_options=[option]), expected)
    assert [file.suffix for file in tmp_path.glob("*.c*")] == [".cu" if x.is_cuda else ".cpp"]
    before = nvfuser.stats()["kernel_launches"]
    torch.testing.assert_close(fd.execute([x]), expected)
    assert nvfuser.stats()["kernel_launches"] == before + 1
