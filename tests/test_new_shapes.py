"""A new shape replays a recorded lowering, and lengths that vary share general kernels.

The tests set NVFUSER_VERIFY, so every replay is also compared with a fresh lowering.
"""

from random import Random

import pytest
import torch
from norms import softmax, standardize
from support import DEVICE, assert_close, assert_equal, define, execute, plan_of, sample, shrunken_target

from nvfuser import _C, DataType


def new_executor(body, inputs, **options):
    """Equal definitions share an executor, and with it a history. This one has none."""
    runner = define(body, inputs, **options)._ready()
    return _C.Executor(runner._fusion, runner._options)


def replays_in(executor, inputs):
    before = _C.replayed_lowerings()
    outputs = executor.execute(inputs, None)
    return outputs, _C.replayed_lowerings() - before


def layer_norm(ops, x, weight):
    return ops.mul(standardize(ops, x, [1]), weight)


def test_new_rows_and_columns_replay_the_lowering():
    executor = new_executor(layer_norm, [sample(2, 2), sample(2)])
    counts = []
    for rows, columns in [(9, 200), (11, 200), (35, 200), (13, 216), (21, 248)]:
        x, weight = sample(rows, columns), sample(columns)
        outputs, replays = replays_in(executor, [x, weight])
        assert_close(outputs, torch.layer_norm(x, [columns], weight), rtol=1e-4, atol=1e-4)
        counts.append(replays)
    assert counts == [0, 1, 1, 1, 1]


def test_a_size_that_is_decided_otherwise_is_lowered_again():
    executor = new_executor(lambda ops, x: ops.neg(x), [sample(2)])
    counts = []
    for length in 1000, 1001, 1004, 1003:  # the last vector of an odd one is ragged
        outputs, replays = replays_in(executor, [x := sample(length)])
        assert_equal(outputs, -x)
        counts.append(replays)
    assert counts == [0, 0, 1, 1]


def test_a_replay_finds_new_divisors_and_constants():
    def body(ops, x, bias):
        return ops.mul(ops.add(x, ops.broadcast(bias, [True, False, True])), ops.size(x, 0))

    executor = new_executor(body, [sample(2, 2, 2), sample(2)])
    total = 0
    for sizes in (3, 5, 28), (7, 11, 44), (5, 13, 76):
        x, bias = sample(*sizes), sample(sizes[1])
        outputs, replays = replays_in(executor, [x, bias])
        assert_equal(outputs, (x + bias[:, None]) * sizes[0])
        total += replays
    assert total == 2


def test_a_replay_does_not_outgrow_32_bit_indices():
    executor = new_executor(lambda ops, x: ops.cast(x, DataType.Bool), [sample(4, 4)[:, :2]])
    texts = []
    for pitch in 2**20, 2**21, 2**31:
        # Nothing is run, so the storage need only claim to be this large.
        memory = sample(4)
        storage = torch._C._construct_storage_from_data_pointer(memory.data_ptr(), memory.device, 16 * pitch)
        x = memory.new_empty(0).set_(storage, 0, (3, 64), (pitch, 1))
        executor.prepare([x], None, _C.LaunchParams())
        texts.append(executor.last_program().kernels[0]._text)
    assert ["using Index = int64" in text for text in texts] == [False, False, True]


def masked(ops, x, mask):
    return softmax(ops, ops.where(mask, x, -1e4), 2)


def softmax_backward(ops, grad, y):
    return ops.mul(y, ops.sub(grad, ops.sum(ops.mul(grad, y), [1], True)))


@pytest.mark.parametrize(
    ("body", "inputs_of"),
    [
        (lambda ops, x: softmax(ops, x, 1), lambda length: [torch.empty(512, length, device=DEVICE)]),
        (softmax_backward, lambda length: [torch.empty(512, length, dtype=torch.bfloat16, device=DEVICE)] * 2),
        (masked, lambda length: [torch.empty(8, 3, length, device=DEVICE), sample(3, length, dtype=torch.bool)]),
    ],
    ids=["softmax", "backward", "masked"],
)
@pytest.mark.parametrize(("step", "most"), [(1, 4), (8, 3)])
def test_lengths_that_vary_compile_few_kernels(body, inputs_of, step, most):
    executor = new_executor(body, inputs_of(2))
    texts = set()
    for length in Random(0).sample(range(64, 2049, step), 40):
        executor.prepare(inputs_of(length), None, _C.LaunchParams())
        texts.add(executor.last_program().kernels[0]._text)
    assert len(texts) <= most


def test_the_widths_of_a_model_keep_their_own_kernels():
    executor = new_executor(lambda ops, x: ops.sum(x, [1]), [sample(2, 2)])
    for width in 768, 128, 1000, 256, 2048:
        executor.prepare([sample(3, width)], None, _C.LaunchParams())
        assert "general" not in str(executor.last_program())
    executor.prepare([sample(3, 40)], None, _C.LaunchParams())
    assert "general" in str(executor.last_program())
    executor.prepare([sample(5, 768)], None, _C.LaunchParams())
    assert "general" not in str(executor.last_program())


@pytest.mark.parametrize(
    ("dtype", "sm_count", "lengths"),
    [
        (torch.float32, 132, [8, 36, 100, 252, 500, 1000, 2044]),
        (torch.float32, 1, [21, 77, 333, 1111, 2047]),
        (torch.bfloat16, 1, [48, 1000, 4000]),
    ],
)
def test_a_general_kernel_gives_the_bits_of_each_length_s_own(dtype, sm_count, lengths):
    target = shrunken_target(sm_count=sm_count, cluster_size=1) if DEVICE == "cpu" else None

    def body(ops, x):
        x = ops.cast(x, DataType.Float)
        return [softmax(ops, x, 1), standardize(ops, x, [1])]

    varying = new_executor(body, [sample(2, 2, dtype=dtype)], target=target)
    varying.prepare([sample(3, 3, dtype=dtype)], None, _C.LaunchParams())
    for length in lengths:
        x = sample(133, length, dtype=dtype)
        outputs = varying.execute([x], None)
        assert "general" in str(varying.last_program()), length
        assert_equal(outputs, new_executor(body, [x], target=target).execute([x], None))


def test_separate_definitions_and_fixed_sizes_keep_their_own_kernels():
    rows = [sample(3, length) for length in (49, 196, 96)]
    for x in rows:
        fd = define(lambda ops, x: ops.max(x, [1]), [x])
        execute(fd, [x])
        assert "general" not in plan_of(fd)
    fd = define(lambda ops, x: ops.max(x, [1]), rows[:1], has_fixed_sizes=True)
    for x in rows:
        execute(fd, [x])
        assert "general" not in plan_of(fd)


def test_edited_parameters_are_never_replaced():
    x = sample(3, 100)
    constraints = _C.Constraints()
    constraints.fix(new_executor(softmax, [x]).candidates([x], _C.Target("sm_80"))[0])
    fd = define(softmax, [x], constraints=constraints)
    for length in 100, 104, 20:
        assert_close(execute(fd, [x := sample(3, length)]), x.softmax(1))
        assert "general" not in plan_of(fd)
