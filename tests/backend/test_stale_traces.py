"""No trace serves a call whose settings or memory would have given another, in one process or through the disk."""

import contextlib

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close, assert_equal, sample
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import nvfuser

from .comparing import compiled, leaf, left_to_torch, traced_graphs


def through_the_disk(function):
    """Each call forgets what Dynamo knows, as a new process would."""
    return lambda *inputs: torch.compiler.reset() or compiled(function)(*inputs)


routes = pytest.mark.parametrize("wrap", [nvfuser.fuse, compiled, through_the_disk], ids=["fuse", "compile", "disk"])


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


def counted(*shape):
    return torch.arange(torch.Size(shape).numel(), dtype=torch.float32, device=DEVICE).view(shape)


@routes
def test_the_dtype_of_autocast_is_followed(wrap):
    def square(x):
        return (x @ x).relu()

    def square_in_own_block(x):
        with torch.autocast(DEVICE):
            return square(x)

    x = torch.full((8, 8), 100.0, device=DEVICE)  # the result overflows float16
    for function, is_on in (square, True), (square_in_own_block, False):
        fast = wrap(function)
        for dtype in torch.float16, torch.bfloat16:
            with torch.autocast(DEVICE, dtype, enabled=is_on):
                assert_equal(fast(x), function(x))


@routes
def test_the_default_dtype_is_followed(wrap):
    fast, x = wrap(lambda y: y / 3), torch.arange(8, device=DEVICE)
    for dtype in torch.float32, torch.float64:
        with default_dtype(dtype):
            assert_close(fast(x), x / 3)


@routes
def test_the_default_device_is_followed(wrap):
    fast, x = wrap(lambda y: (y + 1, torch.ones(2))), sample(4)
    assert fast(x)[1].device.type == "cpu"
    with torch.device("meta"):
        assert fast(x)[1].device.type == "meta"
    assert fast(x)[1].device.type == "cpu"


@routes
def test_the_backend_of_attention_is_followed(wrap):
    fast, x = wrap(lambda y: functional.scaled_dot_product_attention(y, y, y) + 1), sample(1, 2, 8, 16)
    quick = SDPBackend.EFFICIENT_ATTENTION if DEVICE == "cuda" else SDPBackend.FLASH_ATTENTION
    for backend in SDPBackend.MATH, quick, SDPBackend.MATH:
        with sdpa_kernel(backend), nvfuser.report() as report:
            fast(x)
        assert any("attention" in op for op in left_to_torch(report)) == (backend == quick)


@pytest.mark.parametrize(
    "setting",
    [
        torch.inference_mode,
        torch.no_grad,
        lambda: torch.device(DEVICE),
        lambda: torch.autocast(DEVICE, cache_enabled=False),
        lambda: sdpa_kernel([SDPBackend.MATH], set_priority=True),
    ],
)
def test_a_setting_that_stays_costs_no_new_trace(setting):
    def function(x):
        with sdpa_kernel(SDPBackend.MATH):
            return x + 1

    fast, x = compiled(function), sample(4)
    for _ in range(3):
        with setting():
            fast(x)
    assert traced_graphs() == 1


def test_a_setting_that_the_function_asks_for_is_followed():
    fused, x = nvfuser.fuse(lambda y: y * (1 + torch.backends.cudnn.enabled) * torch.get_num_threads()), sample(4)
    threads = torch.get_num_threads()
    try:
        for is_on, count in (True, 1), (False, 1), (False, 2):
            torch.set_num_threads(count)
            with torch.backends.cudnn.flags(enabled=is_on):
                assert_close(fused(x), x * (1 + is_on) * count)
    finally:
        torch.set_num_threads(threads)


@routes
def test_overlaps_of_a_written_input_are_followed(wrap):
    def function(a, b):
        a.mul_(3)
        return b + 1

    fast = wrap(function)
    for first, second in (0, 6), (0, 3), (0, 2), (3, 1), (6, 0):
        ours, theirs = counted(12), counted(12)
        results = [f(x[first : first + 6], x[second : second + 6]) for f, x in ((fast, ours), (function, theirs))]
        assert_equal([results[0], ours], [results[1], theirs])


@pytest.mark.parametrize("number", [float, np.float32])
def test_overlaps_are_followed_beside_a_number_that_varies(number):
    def function(scale, a, b):
        a.mul_(3)
        return b * scale

    fast = compiled(function)
    for scale, start in (2, 6), (3, 6), (4, 3), (5, 6):
        ours, theirs = counted(12), counted(12)
        results = [f(number(scale), x[:6], x[start : start + 6]) for f, x in ((fast, ours), (function, theirs))]
        assert_equal([results[0], ours], [results[1], theirs])


def test_parts_of_one_buffer_that_do_not_overlap_share_a_trace():
    def function(a, b):
        a.mul_(3)
        return b + 1

    fast, ours, theirs = compiled(function), counted(4, 3, 4), counted(4, 3, 4)
    for i, j in (0, 1), (3, 1), (2, 0):
        results = [f(x[i, :, :2], x[j, :, :2]) for f, x in ((fast, ours), (function, theirs))]
        assert_equal([results[0], ours], [results[1], theirs])
    assert traced_graphs() == 1


@torch.library.custom_op("test_stale_traces::increment", mutates_args=("x",))
def increment(x: torch.Tensor) -> None:
    x.add_(100)


@routes
@pytest.mark.parametrize(
    "function", [lambda x: increment(x[1]) or x + 1, lambda x: x.as_strided((2,), (1,), 3) * 2], ids=["op", "strided"]
)
def test_the_storage_offset_is_followed(function, wrap):
    fast = wrap(function)
    for start in 0, 1, 0:
        ours, theirs = counted(4, 2), counted(4, 2)
        assert_equal([fast(ours[start : start + 3]), ours], [function(theirs[start : start + 3]), theirs])


def test_the_gradient_of_a_custom_op_is_not_recalled_from_disk():
    @torch.library.custom_op("test_stale_traces::copy", mutates_args=())
    def copy(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    copy.register_fake(torch.empty_like)
    fast, x = through_the_disk(lambda y: copy(y) + 1), leaf(4)
    for slope in 2, 3:
        copy.register_autograd(lambda _, gradient, slope=slope: gradient * slope)
        assert_equal(torch.autograd.grad(fast(x).sum(), x), torch.full_like(x, slope))
