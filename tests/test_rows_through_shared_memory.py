"""Reductions of short rows, whose blocks move tensors in the order of memory and deal them out in shared memory."""

import pytest
import torch
from support import assert_close, assert_equal, define, execute, plan_of, run_on_reference, sample, shrunken_target
from torch.nn import functional

from nvfuser import DataType, FusionDefinition

ONE_SM = shrunken_target(sm_count=1)
AS_ONE_RUN, TRANSPOSED = "move as one run", "transposed in shared memory"


def lowered(ops, x, y):
    total = ops.add(x, y)
    return [total, ops.sub(total, ops.max(total, [-1], True))]


def check_lowered(x, y):
    """Returns the plan."""
    fd = define(lowered, [x, y], target=ONE_SM)
    assert_equal(execute(fd, [x, y], kernels=1), [x + y, x + y - (x + y).amax(-1, True)])
    return plan_of(fd)


@pytest.mark.parametrize(
    ("dtype", "length"),
    [(torch.int8, 13), (torch.int16, 3), (torch.int16, 10), (torch.int16, 77), (torch.int16, 19)],
    ids=str,
)
def test_odd_rows_move_as_one_run_up_to_a_ragged_end(dtype, length):
    rows = 4200 // length | 1
    assert AS_ONE_RUN in check_lowered(sample(rows, length, dtype=dtype), sample(rows, length, dtype=dtype))


@pytest.mark.parametrize("layout", ["gaps", "misaligned", "repeated"])
def test_an_operand_that_is_no_run_is_read_singly_beside_those_that_are(layout):
    y = {
        "gaps": sample(401, 16, dtype=torch.int16)[:, :13],
        "misaligned": sample(401 * 13 + 1, dtype=torch.int16)[1:].view(401, 13),
        "repeated": sample(13, dtype=torch.int16).expand(401, 13),
    }[layout]
    assert AS_ONE_RUN in check_lowered(sample(401, 13, dtype=torch.int16), y)


def test_a_run_that_is_written_in_place_leaves_the_memory_after_it_alone():
    memory = sample(401 * 13 + 20, dtype=torch.int16)
    x, expected = memory[: 401 * 13].view(401, 13), memory.clone()
    expected[: x.numel()] = (x - x.amax(1, True)).flatten()

    with FusionDefinition() as fd:
        fd._options.target = ONE_SM
        own = fd.from_pytorch(x)
        fd.add_output(fd.ops.sub(own, fd.ops.max(own, [1], True)), own)
    fd.execute([x])
    assert AS_ONE_RUN in plan_of(fd)
    assert torch.equal(memory, expected)


@pytest.mark.parametrize(
    ("dtype", "length"), [(torch.int16, 57), (torch.int16, 216), (torch.int16, 233), (torch.int32, 64)], ids=str
)
@pytest.mark.parametrize("tokens", [37, 48])
def test_an_operand_that_runs_down_the_rows_is_transposed(tokens, dtype, length):
    x, y = sample(5, tokens, length, dtype=dtype), sample(5, length, tokens, dtype=dtype).mT
    plan = check_lowered(x, y)
    assert TRANSPOSED in plan
    assert (AS_ONE_RUN in plan) == (length == 57)


def test_a_norm_after_token_mixing_is_right():
    def body(ops, x, mixed, weight):
        return ops.layer_norm(ops.add(ops.cast(x, DataType.Float), ops.permute(mixed, [0, 2, 1])), [192], weight)

    x, mixed, weight = sample(3, 50, 192, dtype=torch.bfloat16), sample(3, 192, 50, dtype=torch.bfloat16), sample(192)
    fd = define(body, [x, mixed, weight], target=ONE_SM)
    expected = functional.layer_norm(x.double() + mixed.double().mT, [192], weight.double())
    assert_close(execute(fd, [x, mixed, weight], kernels=1), expected.float())
    assert TRANSPOSED in plan_of(fd)


def test_small_operands_do_not_make_a_norm_scatter_its_stores():
    def body(ops, x, weight):
        centred = ops.sub(x, ops.max(x, [2], True))
        return ops.stride_order(ops.mul(centred, ops.broadcast_in_dim(weight, ops.shape(x), [1])), [2, 1, 0])

    inputs = [sample(3, 196, 32).mT, sample(32)]
    fd = define(body, inputs, target=shrunken_target(sm_count=1))
    assert_close(execute(fd, inputs, kernels=1), run_on_reference(body, inputs))
    assert "transposed in shared memory" in plan_of(fd)
