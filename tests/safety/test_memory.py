"""Memory stays level, because every cache is bounded."""

import ctypes
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, define, sample
from test_updates import define_updates

from nvfuser import FusionCache
from nvfuser._frontend.caches import DEFAULT_CAPACITY


class _MallocInfo(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "e", "f", "in_use", "g", "h")]


def bytes_in_use():
    """By malloc, by Python's own allocator (at least) and on the GPU."""
    gc.collect()
    query = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    query.restype = _MallocInfo
    heap = query()
    on_gpu = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
    return heap.mapped + heap.in_use + 16 * sys.getallocatedblocks() + on_gpu


def growth(step, settle, count):
    for number in range(settle):
        step(number)
    before = bytes_in_use()
    for number in range(settle, settle + count):
        step(number)
    return bytes_in_use() - before


def test_the_measure_sees_a_small_leak():
    kept = []
    assert growth(lambda _: kept.append(torch.empty(0)), 10, 1000) > 64 << 10


def test_warm_calls(is_soak):
    x, w = sample(4), sample(4, 4)

    def body(ops, x, w, k):
        return [ops.add(ops.rand_like(x), k), ops.permute(ops.matmul(w, w), [1, 0])]

    fd = define(body, [x, w, 1.0])
    step = define_updates(lambda ops, x: ops.neg(x), [x])

    def call(number):
        fd.execute([x, w, float(number)]) if number % 2 else step.execute([x])

    call(0), call(1)
    # A thread that has planned would also keep up to 1 MiB of freed blocks.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(growth, call, 1500, 1_000_000 if is_soak else 3000).result() < 24 << 10


def test_refused_calls():
    fd, wrong = define(lambda ops, x: ops.neg(x), [sample(4)]), [sample(4, 4), sample(4).to_sparse()]

    def call(number):
        with pytest.raises(RuntimeError, match="input 0"):
            fd.execute([wrong[number % 2]])

    assert growth(call, 100, 1000) < 24 << 10


def test_distinct_shapes(is_soak):
    pool = sample(4 * 110_000 + 8)
    fd = define(lambda ops, x: ops.neg(x), [pool.as_strided((2, 4), (8, 1))])
    count = 100_000 if is_soak else 1000
    # A launch plan takes over 1 KiB. A thread that plans keeps up to 1 MiB of freed blocks.
    allowed = min(400 * count, 2 << 20)
    assert growth(lambda number: fd.execute([pool.as_strided((2, 4), (4 * number + 8, 1))]), 1100, count) < allowed


def test_distinct_definitions(is_soak):
    x = sample(4)
    FusionCache.get(max_fusions=50)
    try:
        assert (
            growth(lambda k: define(lambda ops, x: ops.add(x, k), [x]), 200, 100_000 if is_soak else 1000) < 200 << 10
        )
    finally:
        FusionCache.get(max_fusions=DEFAULT_CAPACITY)
