"""Eight threads at once. tests/cpp/threads_test.cpp does the same under ThreadSanitizer."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from support import DEVICE, assert_equal, define, sample

import nvfuser
from nvfuser._support.bounded import remember

THREADS = 8


@pytest.fixture(autouse=True)
def _switch_threads_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def at_once(work):
    start = threading.Barrier(THREADS)

    def in_thread(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(in_thread, range(THREADS)))


def scaled(x, factor):
    return define(lambda ops, x: ops.mul(x, factor), [x]).execute([x])[0]


class Scale(torch.autograd.Function):
    """On a GPU, `backward` defines, compiles and runs on autograd's own thread."""

    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return scaled(x, factor)

    @staticmethod
    def backward(ctx, grad):
        return scaled(grad, -ctx.factor), None


def test_threads_define_compile_and_run_with_autograd():
    shared = define(lambda ops, x: ops.sum(ops.add(x, 6151), [1]), [sample(2, 2, dtype=torch.int64)])

    def work(number):
        with torch.cuda.stream(torch.cuda.Stream()) if DEVICE == "cuda" and number % 2 else nullcontext():
            for rows in range(33, 53, 4):
                x, factor = sample(rows + 2 * number, 8, dtype=torch.int64), 6160 + number % 3
                assert_equal(shared.execute([x]), (x + 6151).sum(1))
                leaf = x.float().requires_grad_()
                Scale.apply(leaf, factor).backward(x.float())
                assert_equal(leaf.grad, x.float() * -factor)

    at_once(work)


def test_threads_never_draw_the_same_numbers():
    x = sample(4)
    fd = define(lambda ops, x: ops.rand_like(x), [x])
    draws = at_once(lambda _: [tuple(fd.execute([x])[0].tolist()) for _ in range(25)])
    assert len({each for own in draws for each in own}) == THREADS * 25


def test_threads_share_a_bounded_dict():
    cache = {}
    at_once(lambda number: [remember(cache, (number, i), i, 4) for i in range(2000)])
    assert len(cache) == 4
    assert [remember(cache, key, value, 2) for key, value in ["a1", "b2", "a3", "c4"]] == list("1214")
    assert cache == {"b": "2", "c": "4"}


def test_fuse_traces_on_many_threads_and_leaves_torch_as_it_was():
    def gradient(_number):
        x = torch.ones(8, device=DEVICE, requires_grad=True)
        return torch.autograd.grad(nvfuser.fuse(lambda y: y * y * 3)(x).sum(), x)[0]

    for each in at_once(gradient):
        assert_equal(each, torch.full_like(each, 6))
    assert not torch.fx._symbolic_trace._is_fx_tracing_flag


def test_the_first_use_of_a_subclass_may_be_on_many_threads():
    class Counting(nvfuser.FusionDefinition):
        def definition(self):
            total = self.define_tensor([-1], dtype=nvfuser.DataType.Int)
            for _ in range(100):
                total = total + 1
            self.add_output(total)

    fd, x = Counting(), torch.arange(4, device=DEVICE)
    for outputs in at_once(lambda _: fd.execute([x])):
        assert_equal(outputs, x + 100)
