"""What the tests of TMA and of rings share."""

import re

import torch
from support import DEVICE, assert_equal
from test_schedules import bind, output, scheduled

from nvfuser_direct import LoadStoreOpType, MemoryType, schedule


def numbered(*shape, dtype=torch.float32):
    """Neighbouring elements differ, even in 16 bits."""
    return (torch.arange(torch.Size(shape).numel()) % 251).reshape(shape).to(DEVICE, dtype)


def in_shared(cache):
    cache.set_memory_type(MemoryType.shared)
    return cache


def tma_load(tensor):
    return in_shared(tensor.cache_after(LoadStoreOpType.tma))


def tma_store(tensor):
    return in_shared(tensor.cache_before(LoadStoreOpType.tma))


def kernel_of(fd, inputs, target="sm_90"):
    """NVRTC compiles it."""
    (kernel,) = fd.compile_for(inputs, target=target).kernels
    assert kernel.cubin
    return kernel


def check(body, inputs, expected):
    """Return the text of the kernel, having run it and compiled it for a GPU."""
    fd = scheduled(body, inputs)
    assert_equal(fd.manual_execute(inputs), expected)
    return kernel_of(fd, inputs).source.rpartition("__global__")[2]


def ranks_of(text):
    """The number of coordinates of each load and store."""
    return [corner.count(",") - corner.count("(") + 1 for corner in re.findall(r"map_\d+, \{(.*?)\}", text)]


def through_a_ring(add_ring, threads=128, stores=True):
    """The sum of two matrices. A block takes a row, and each trip a box of it."""

    def body(fd, x, y):
        out = output(fd, fd.ops.add(x, y))
        loads = [tma_load(x), tma_load(y)]
        total = tma_store(out) if stores else out
        schedule.transform_like(out.split(1, 256))
        for tensor in loads + [out] * stores:
            bind(tensor, "grid_x", "serial", "tma")
        bind(total.split(2, threads), "grid_x", "serial", "serial", "block_x")
        schedule.inline_most()
        for load in loads:
            add_ring(load)

    return body
