"""Calls on side streams, under graph capture and from other threads."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from norms import softmax
from support import assert_close, assert_equal, counting, define, execute, plan_of, sample

BUSY_CYCLES = 200_000_000


@pytest.mark.gpu
def test_kernels_launch_on_the_current_stream():
    x = sample(1024)
    fd = define(lambda ops, x: ops.neg(x), [x])
    execute(fd, [x])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(BUSY_CYCLES)  # a kernel on any other stream would overtake the fill
        x.fill_(3)
        (output,) = execute(fd, [x])
    torch.cuda.synchronize()
    assert_equal(output, torch.full_like(x, -3))


@pytest.mark.gpu
def test_small_intermediates_share_one_allocation():
    def body(ops, x):
        for axis in (0, 1, 0):
            x = ops.sub(x, ops.max(x, [axis], True))
        return x

    x = sample(96, 64)
    fd = define(body, [x])
    before = torch.cuda.memory_stats()["allocation.all.allocated"]
    outputs = execute(fd, [x], kernels=3)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] - before == 2
    for axis in (0, 1, 0):
        x = x - x.amax(axis, True)
    assert_equal(outputs, x)


@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "plan"), [((64, 512), "in registers"), ((1, 2**22), "blocks of the grid")], ids=str)
def test_a_captured_call_replays_on_new_values(shape, plan):
    x = sample(*shape)
    fd = define(softmax, [x])
    execute(fd, [x])
    assert plan in plan_of(fd)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        (output,) = execute(fd, [x])
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(output, x.double().softmax(-1).float(), rtol=2e-6, atol=0)


@pytest.mark.parametrize("is_warm", [False, True], ids=["cold", "warm"])
def test_a_call_from_a_fresh_thread(is_warm):
    # On a GPU, such a thread has no current CUDA context.
    x = sample(100)
    fd = define(lambda ops, x: ops.sub(x, 41 + is_warm), [x])
    if is_warm:
        execute(fd, [x])
    with ThreadPoolExecutor(1) as pool:
        assert_equal(pool.submit(execute, fd, [x]).result(), x - (41 + is_warm))


def test_threads_share_one_definition():
    inputs = [sample(rows, 64) for rows in range(9, 41, 4)]
    fd = define(softmax, inputs[:1])
    with counting() as counts, ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: fd.execute([x])[0], inputs))
    assert counts["kernel_launches"] == len(inputs)
    assert_close(outputs, [x.softmax(-1) for x in inputs])


@pytest.mark.gpu
def test_inputs_on_different_devices_are_refused():
    inputs = [sample(4), torch.ones(4)]
    with pytest.raises(RuntimeError, match="input 1 is on cpu, but input 0 is on cuda:0"):
        define(lambda ops, a, b: ops.add(a, b), inputs).execute(inputs)
