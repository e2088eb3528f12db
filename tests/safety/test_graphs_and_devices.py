"""Captured graphs, unloaded kernels, other devices and a full GPU."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from norms import softmax
from support import assert_close, assert_equal, define, execute, sample

from nvfuser import _C, DataType


def unshared(body, inputs):
    """With a target of its own, a definition's kernels are not kept by the FusionCache."""
    major, minor = torch.cuda.get_device_capability()
    return define(body, inputs, target=_C.Target(f"sm_{major}{minor}"))


def churn(kernels):
    """Load and forget one kernel many times over. It is read from disk, but each load is a module of its own."""
    x = sample(64)
    for _ in range(kernels):
        assert_equal(unshared(lambda ops, x: ops.mul(x, 4), [x]).execute([x]), x * 4)
        gc.collect(1)
        _C.forget_kernels(0)
    gc.collect()


@pytest.mark.gpu
@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_a_capture_replays_on_another_stream_with_fresh_random_numbers(is_warm):
    x = sample(64, 512)
    fd = define(lambda ops, x: [softmax(ops, ops.add(x, 0.375 + is_warm)), ops.rand_like(x)], [x])
    if is_warm:
        execute(fd, [x])
    graph, seen = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        output, noise = execute(fd, [x])
    for _ in range(3):
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(20_000_000)
            x.normal_()
            graph.replay()
            assert_close(output, x.softmax(-1))
            assert 0.49 < noise.mean() < 0.51
            assert all((noise == earlier).float().mean() < 0.01 for earlier in seen)
            seen.append(noise.clone())


@pytest.mark.gpu
def test_forgotten_kernels_are_unloaded_but_a_graph_keeps_its_own():
    x = sample(1000)
    fd, graph = unshared(lambda ops, x: ops.sub(x, 7031), [x]), torch.cuda.CUDAGraph()
    execute(fd, [x])
    with torch.cuda.graph(graph):
        (output,) = execute(fd, [x])
    del fd
    before = _C.kernel_unloads()
    for _ in range(3):
        churn(40)
    assert _C.kernel_unloads() - before >= 32
    x.normal_()
    graph.replay()
    assert_equal(output, x - 7031)


@pytest.mark.gpu
def test_unloading_does_not_spoil_another_threads_capture():
    x, stream, graph = sample(64), torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def launch_new_kernels(count):
        with torch.cuda.stream(stream):
            for _ in range(count):
                unshared(lambda ops, x: ops.mul(x, 4), [x]).execute([x])
                _C.forget_kernels(0)
                gc.collect(1)

    torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch_new_kernels, 40).result()
        before = _C.kernel_unloads()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            output = x + 1
            pool.submit(launch_new_kernels, 100).result()
    assert _C.kernel_unloads() > before
    graph.replay()
    assert_equal(output, x + 1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_tensor_on_a_device_that_is_not_the_current_one():
    x = torch.randn(64, 512, device="cuda:1")
    fd = define(lambda ops, x: [softmax(ops, x), ops.rand_like(x), ops.matmul(x, ops.permute(x, [1, 0]))], [x])
    for given in (x, x.to("cuda:0"), x):
        outputs = fd.execute([given])
        assert torch.cuda.current_device() == 0
        assert {each.device for each in outputs} == {given.device}
        assert_close(outputs[0], x.softmax(-1))
    with pytest.raises(RuntimeError, match="input 1 is on cuda:0, but input 0 is on cuda:1"):
        define(lambda ops, a, b: ops.add(a, b), [x, x]).execute([x, x.to("cuda:0")])


@pytest.mark.gpu
def test_out_of_memory_is_torchs_error_and_the_next_call_works():
    fd = define(lambda ops, length: ops.full([length], 2.0, DataType.Float), [1])
    with pytest.raises(torch.OutOfMemoryError):
        fd.execute([2**38])
    assert execute(fd, [3])[0].tolist() == [2, 2, 2]
