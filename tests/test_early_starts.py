"""What a memory-bound kernel does while the one before it drains."""

import re

import pytest
import torch
from norms import standardize
from support import define

from nvfuser import DataType


def source_of(body, *shapes, target="H100"):
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in shapes]
    return define(body, inputs).compile_for(inputs, target).kernels[0]._text


def prefetched_early(source):
    early, _ = source.split("wait_for_previous_kernel();")
    assert set(re.findall(r"(\w+)\S*in_\d\[", early)) <= {"prefetch"}  # nothing may be read before the wait
    return re.findall(r"prefetch\(&(in_\d)", early)


def layer_norm(ops, x, weight):
    return ops.layer_norm(x, [x.size(1)], weight)


def test_the_first_blocks_ask_for_their_tiles():
    assert prefetched_early(source_of(layer_norm, (4096, 1024), (1024,))) == ["in_0", "in_1"]


def test_a_tensor_that_repeats_along_the_loop_is_not_asked_for():
    assert prefetched_early(source_of(lambda ops, x, bias: ops.add(x, bias), (4096, 1024), (1024,))) == ["in_0"]


def test_scattered_elements_are_not_asked_for():
    assert prefetched_early(source_of(lambda ops, x: ops.sum(x, [1]), (400000, 15))) == []


def test_a_gpu_without_early_starts_asks_for_nothing():
    assert "prefetch" not in source_of(layer_norm, (4096, 1024), (1024,), target="A100")


@pytest.mark.parametrize(("rows", "admits"), [(100000, True), (20000, False)])
def test_a_second_launch_is_admitted_early_only_where_it_cannot_crowd(rows, admits):
    source = source_of(lambda ops, x: standardize(ops, x, [0]), (rows, 64 if rows < 50000 else 256))
    assert "grid_collect" in source
    assert ("admit_next_kernel" in source) == admits


def launch_on(target, fd, inputs):
    return [*map(int, re.search(r"grid (\d+) .* (\d+) bytes of shared", str(fd.compile_for(inputs, target))).groups())]


@pytest.mark.parametrize(("blocks_for_sm", "is_padded"), [(4, False), (8, False), (9, True), (15, True), (17, False)])
def test_one_wave_that_fills_over_half_the_gpu_cannot_crowd(blocks_for_sm, is_padded):
    inputs = [torch.empty(blocks_for_sm * 132 * 2048, dtype=torch.bfloat16, device="meta")]
    fd = define(lambda ops, x: ops.cast(ops.neg(x), DataType.BFloat16), inputs)
    blocks, shared_bytes = launch_on("H100", fd, inputs)
    assert blocks == 132 * blocks_for_sm
    assert 228 * 1024 // (shared_bytes + 1024) == blocks_for_sm if is_padded else shared_bytes == 0
    assert launch_on("A100", fd, inputs)[1] == 0
