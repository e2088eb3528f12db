"""The stated limits are refused at once, and below them nothing recurses with the depth of a graph."""

import functools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import assert_equal, define, execute, run_on_reference, sample

import nvfuser_direct
from nvfuser import FusionCache, FusionDefinition


def test_rank():
    x = sample(*[1] * 28, 2, 3, 2, 3, dtype=torch.int64)
    fd = define(lambda ops, x: ops.sum(ops.permute(x, list(range(32))[::-1]), [1]), [x])
    assert_equal(execute(fd, [x])[0].squeeze(), x.squeeze().permute(3, 2, 1, 0).sum(1))
    with (
        pytest.raises(RuntimeError, match="define_tensor: tensors have at most 32 axes, but got 33"),
        FusionDefinition() as fd,
    ):
        fd.define_tensor([-1] * 33)
    with pytest.raises(RuntimeError, match="broadcast: tensors have at most 32 axes"):
        define(lambda ops, x: ops.broadcast(x, [True] + [False] * 32), [x])


def test_inputs():
    with pytest.raises(RuntimeError, match="at most 65536 inputs, but got 1000000000000"), FusionDefinition() as fd:
        fd.define_vector(10**12)


def test_more_parameters_than_fit_in_4_kilobytes():
    x, factors = sample(8, dtype=torch.complex128), [complex(i % 7, 1) for i in range(270)]

    def body(ops, x, *factors):
        return [functools.reduce(ops.add, factors[start : start + 90], x) for start in (0, 90, 180)]

    fd = define(body, [x, *factors])
    expected = [functools.reduce(torch.add, factors[start : start + 90], x) for start in (0, 90, 180)]
    assert_equal(execute(fd, [x, *factors], kernels=1), expected)


def on_a_small_stack(work):
    """Lowering recurses, but only as deep as one kernel has ops."""
    usual = threading.stack_size(1 << 20)
    try:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(work).result()
    finally:
        threading.stack_size(usual)


def chain(step, length, value):
    for _ in range(length):
        value = step(value)
    return value


CHAINS = {
    "arithmetic": (lambda ops, x, n: chain(lambda v: ops.add(v, x), n, x), lambda x, n: x * (n + 1)),
    "views": (lambda ops, x, n: ops.neg(chain(lambda v: ops.permute(v, [1, 0]), n, x)), lambda x, n: -x),
    "reductions": (
        lambda ops, x, n: chain(lambda v: ops.sub(v, ops.min(v, [1], True)), n // 3, x),
        lambda x, n: x - x.amin(1, True),
    ),
    "scalars": (lambda ops, x, n: ops.add(x, chain(lambda s: ops.add(s, 1), n, x.size(0))), lambda x, n: x + 4 + n),
    "sizes": (
        lambda ops, x, n: ops.neg(ops.reshape(x, [chain(ops.neg, n, x.size(1)), -1])),
        lambda x, n: -x.view(8, 4),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_long_chain_runs(name, is_soak):
    body, expected_of = CHAINS[name]
    length, x = 100_000 if is_soak else 3000, sample(4, 8, dtype=torch.int64)

    def work():
        fd = define(lambda ops, x: body(ops, x, length), [x])
        assert min(repr(fd).count("\n"), fd.fusion_ir().count("\n")) > length // 2
        return [*execute(fd, [x]), *run_on_reference(lambda ops, x: body(ops, x, length), [x])]

    assert_equal(on_a_small_stack(work), [expected_of(x, length)] * 2)
    FusionCache.reset()


def test_a_long_chain_in_a_schedule_is_refused_unless_it_is_kept_somewhere():
    def scheduled(keeps):
        with nvfuser_direct.FusionDefinition() as fd:
            middle = chain(fd.ops.neg, 1024, fd.from_pytorch(x))
            fd.add_output(chain(fd.ops.neg, 3, middle))
            if keeps:
                middle.set_memory_type(nvfuser_direct.MemoryType.shared)
        return fd

    x = sample(4, 8, dtype=torch.int64)
    with pytest.raises(RuntimeError, match="by hand has at most 1024 ops in a row"):
        scheduled(keeps=False).manual_execute([x])
    assert_equal(scheduled(keeps=True).manual_execute([x]), -x)


def test_a_cat_of_1000_inputs_runs_as_small_kernels():
    pieces = [sample(3, 4) for _ in range(1000)]
    fd = define(lambda ops, *each: ops.cat(list(each), 1), pieces)
    assert_equal(execute(fd, pieces), torch.cat(pieces, 1))
    kernels = fd._executor.last_program().kernels
    assert len(kernels) <= 8
    assert max(kernel._text.count("const float* in_") for kernel in kernels) <= 16
