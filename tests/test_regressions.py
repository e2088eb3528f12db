"""Faults found by the fuzzer or in use, each cut down to a few ops."""

import re
import sys

import pytest
import torch
from support import DEVICE, assert_equal, define, execute, on_both_evaluators, sample

import nvfuser_direct
from nvfuser import _C, DataType, FusionDefinition


@pytest.mark.parametrize("y_shape", [(4, 4), (3, 4, 4)])
def test_an_update_through_a_temporary_beside_one_that_reads_its_target(y_shape):
    a, b = sample(4, 4), sample(*y_shape)
    expected = [-a.t(), a + b]
    with FusionDefinition() as fd:
        x, y = fd.from_pytorch(a), fd.from_pytorch(b)
        fd.add_output(fd.ops.neg(fd.ops.permute(x, [1, 0])), alias_input=x)
        fd.add_output(fd.ops.add(x, y), alias_input=y)
    execute(fd, [a, b])
    assert_equal([a, b], expected)


def test_partial_sums_of_different_splits_are_different_fusions():
    x = sample(3, 8, dtype=torch.int64)
    for factor in (2, 4):
        with nvfuser_direct.FusionDefinition() as fd:
            total = fd.ops.sum(fd.from_pytorch(x), [1])
            fd.add_output(total.split(1, factor).rfactor([1]))
        with pytest.warns(UserWarning, match="execute plans automatically"):
            assert_equal(execute(fd, [x]), x.view(3, -1, factor).sum(1))


@pytest.mark.parametrize(
    ("length", "expected"),
    [
        (lambda ops, n: ops.pow(2, n), 64),
        (lambda ops, n: ops.pow(-1, -n) + ops.pow(n, -1), 1),
        (lambda ops, n: ops.gcd(n, 4), 2),
        (lambda ops, n: ops.relu(-n) + ops.sign(n), 1),
        (lambda ops, n: ~(-n), 5),
        (lambda ops, n: ops.where(~(n > 3), 1, 2), 2),
        (lambda ops, n: ops.cast(ops.clamp(n * 0.75, 0.0, 3.0), DataType.Int), 3),
        (lambda ops, n: ops.cast(ops.fmod(n, 4.0) + ops.remainder(n, 5.0), DataType.Int), 3),
    ],
)
@on_both_evaluators
def test_sizes_from_exact_arithmetic(evaluate, length, expected):
    assert_equal(evaluate(lambda ops, n: ops.iota(length(ops, n)), [6]), torch.arange(expected))


@on_both_evaluators
def test_indexing_a_tensor_of_rank_0(evaluate):
    def body(ops, x, first):
        x, index = ops.sum(x), ops.squeeze(first, [0])
        picked = [ops.gather(x, index, 0), ops.take_along_axis(x, index, -1), ops.index_select(x, first, 0)]
        return [*picked, ops.scatter(x, index, 2, 0), ops.scatter(x, index, ops.neg(x), 0)]

    outputs = evaluate(body, [torch.tensor([3, 4], device=DEVICE), torch.tensor([0], device=DEVICE)])
    assert_equal(outputs, [*torch.tensor([7, 7, 7, 2, -7])])


@on_both_evaluators
def test_the_largest_step_keeps_the_first_element(evaluate):
    x = sample(9)
    assert_equal(evaluate(lambda ops, x: -ops.slice(x, [2], [sys.maxsize], [sys.maxsize]), [x]), -x[2:3])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda ops, x: ops.cat([ops.expand(ops.sum(x), [2**55])] * 600), "cat: .* too large"),
        (lambda ops, x: ops.iota(2**62), "iota: .* too large"),
        (lambda ops, x: ops.matmul(x, x), r"matmul, on tensors of sizes \[\[4, 6\], \[4, 6\]\]"),
        (lambda ops, x: ops.broadcast_in_dim(x, [4, 6], [1, 0]), "broadcast_dims must increase"),
    ],
)
def test_refusals_name_their_op(body, message):
    inputs = [sample(4, 6)]
    with pytest.raises(RuntimeError, match=message):
        define(body, inputs).execute(inputs)


def test_idle_threads_do_not_check_an_index_that_is_being_overwritten():
    with FusionDefinition() as fd:
        table, index = fd.define_tensor([-1], dtype=DataType.Int), fd.define_tensor([1], dtype=DataType.Int)
        fd.add_output(fd.ops.gather(table, index, 0), alias_input=index)
    for _ in range(4):
        index = torch.tensor([1], device=DEVICE)
        execute(fd, [torch.tensor([50, 60], device=DEVICE), index], kernels=1)
        assert index.item() == 60


@pytest.mark.skipif(DEVICE == "cuda", reason="torch makes no such tensor on a GPU")
@pytest.mark.parametrize("offset", [1, 2, 13])
def test_a_tensor_may_start_inside_an_element(offset):
    x = torch.frombuffer(bytearray(offset + 256), dtype=torch.float32, offset=offset).copy_(torch.arange(64))
    for view in x, x[3::2].expand(3, -1):
        assert_equal(execute(define(lambda ops, x: ops.neg(x), [view]), [view]), -view.clone())


def test_a_rounding_is_kept_after_a_sum_of_one_element():
    def body(ops, x, narrow):
        doubled = ops.mul(ops.sum(x, [0]), 2.0)
        total = ops.add(doubled, ops.cast(narrow, DataType.Float))
        return [total, ops.cast(ops.cast(doubled, DataType.BFloat16), DataType.Float)]

    x, narrow = sample(1, 8), sample(8, dtype=torch.bfloat16)
    expected = [x[0] * 2 + narrow, (x[0] * 2).bfloat16().float()]
    assert_equal(execute(define(body, [x, narrow]), [x, narrow]), expected)


def test_a_cooperative_grid_fits_in_shared_memory():
    x = torch.empty(1 << 20, 33, device="meta")
    fd = define(lambda ops, x: [ops.sum(ops.gt(x, float(level)), [0]) for level in range(5)], [x])
    plan = str(fd.compile_for([x], target="sm_75"))
    assert "cooperative" in plan
    across, down, shared_bytes = map(int, re.search(r"grid (\d+) x (\d+) .* (\d+) bytes of shared", plan).groups())
    target = _C.Target("sm_75")
    assert across * down <= target.sm_count * (target.shared_bytes_per_block // shared_bytes)
