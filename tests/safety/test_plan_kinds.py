"""The list that compute-sanitizer runs reaches every kind of plan, and each is right and repeats to the bit."""

import re
from pathlib import Path

import pytest
import torch
from support import DEVICE, assert_close

from .plan_kinds import CASES, ByHand, Case, InPlace, LargeProduct

CSRC = Path(__file__).resolve().parents[2] / "csrc"
# These have no result that could safely be written over their first input.
KEEPING_INPUT = {
    "attention",
    "attention_in_a_cluster",
    "attention_in_a_grid",
    "product",
    "product_in_a_cluster",
    "gather",
    "long_cat",
    "moved",
    "quantized_groups",
    "quantized_norm",
    "random",
    "regrouped",
    "scan",
    "scatter",
    "scatter_add",
}


@pytest.fixture(scope="module")
def programs():
    def program(case):
        inputs = case.inputs()
        return case.definition(inputs).compile_for(inputs)

    return {name: program(case) for name, case in CASES.items()}


def test_the_cases_reach_every_kind_of_plan(programs):
    assert [name for name, case in CASES.items() if not re.search(case.words, str(programs[name]))] == []

    describe = (CSRC / "plan/describe.cpp").read_text().partition("std::string describe(const Plan")[2]
    phrases = [phrase for literal in re.findall(r'"([^"]*)"', describe) for phrase in literal.split("{}")]
    plans = "\n".join(map(str, programs.values()))
    assert len(phrases) > 20
    assert [phrase for phrase in phrases if phrase not in plans] == []

    # Those in which threads meet, or that touch memory.
    headers = "memory", "reduction", "regroup", "online", "scan", "attention", "hopper", "matmul"
    library = "".join((CSRC / f"device/{name}.cuh").read_text() for name in headers)
    parts = re.findall(r"^//: (\w+)", library, re.MULTILINE)
    sources = "".join(kernel.source for program in programs.values() for kernel in program.kernels)
    assert len(parts) > 20
    assert [part for part in [*parts, "CopyQueue", "checked_index", "philox"] if part not in sources] == []


def bits(tensor):
    return tensor.flatten().view(torch.uint8)


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_plan_is_right_and_gives_the_same_bits(name, monkeypatch):
    case = CASES[name]
    if not case.fits_the_device:
        pytest.skip("this GPU has no clusters")
    inputs = case.inputs()
    definition = case.definition(inputs)
    first = case.run(definition, inputs)
    # The emulator runs threads in a new order each time. A GPU gets its runs back to back, so that they overlap.
    for outputs in [case.run(definition, inputs) for _ in range(100 if DEVICE == "cuda" else 2)]:
        assert all(torch.equal(bits(a), bits(b)) for a, b in zip(first, outputs, strict=True))

    monkeypatch.setenv("NVFUSER_ENABLE", "")
    on_cpu = [each.cpu() for each in inputs]
    if isinstance(case, ByHand):
        expected = case.formula(*on_cpu)
    elif isinstance(case, InPlace):
        expected = on_cpu[0].T
    else:
        expected = case.run(definition, on_cpu)
    assert_close(first, expected, rtol=2e-2 if first[0].element_size() == 2 else 1e-4, atol=1e-4)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if type(case) in (Case, LargeProduct)])
def test_each_kind_of_plan_may_write_over_its_spare_inputs(name):
    case = CASES[name]
    if not case.fits_the_device:
        pytest.skip("this GPU has no clusters")
    inputs = case.inputs()
    expected = case.run(case.definition(inputs), inputs)
    found = case.run(case.definition(inputs, spare_inputs=range(len(inputs))), inputs)
    assert_close(found, expected, rtol=2e-2 if found[0].element_size() == 2 else 1e-5, atol=1e-5)
    assert (found[0].data_ptr() != inputs[0].data_ptr()) == (name in KEEPING_INPUT)
