"""Ops that move, pick or make elements, and outputs that need no kernel."""

import pytest
import torch
from support import (
    DATA_TYPES,
    assert_close,
    assert_equal,
    define,
    execute,
    on_both_evaluators,
    run,
    run_python,
    sample,
)
from torch.nn.functional import pad

from nvfuser import DataType

# Each case moves a tensor of sizes (4, 6, 8), first with our ops and then with torch's.
VIEWS = {
    "reshape_merging": (lambda ops, x: ops.reshape(x, [-1, 8]), lambda x: x.reshape(-1, 8)),
    "reshape_splitting": (lambda ops, x: ops.reshape(x, [4, 2, 3, 1, 8]), lambda x: x.reshape(4, 2, 3, 1, 8)),
    "reshape_across_axes": (lambda ops, x: ops.reshape(x, [3, 64]), lambda x: x.reshape(3, 64)),
    "reshape_by_sizes": (lambda ops, x: ops.reshape(x, [x.size(2), -1]), lambda x: x.reshape(8, -1)),
    "permute": (lambda ops, x: ops.permute(x, [2, 0, -2]), lambda x: x.permute(2, 0, 1)),
    "slice": (lambda ops, x: ops.slice(x, [1, 0, 3], [3, 99, 7]), lambda x: x[1:3, :, 3:7]),
    "slice_stepped": (lambda ops, x: ops.slice(x, [0, 1, 0], [4, 6, 8], [3, 2, 1]), lambda x: x[::3, 1::2]),
    "squeeze": (lambda ops, x: ops.squeeze(ops.slice(x, [0, 2, 0], [4, 3, 8]), [1]), lambda x: x[:, 2]),
    "expand": (lambda ops, x: ops.expand(x, [2, -1, -1, -1]), lambda x: x.expand(2, -1, -1, -1)),
}
MOVES = {
    **VIEWS,
    "permute_then_reshape": (
        lambda ops, x: ops.reshape(ops.permute(x, [2, 1, 0]), [3, -1]),
        lambda x: x.permute(2, 1, 0).reshape(3, -1),
    ),
    "pad": (lambda ops, x: ops.pad(x, [1, 2, 0, 3]), lambda x: pad(x, [1, 2, 0, 3])),
    "pad_trimming": (lambda ops, x: ops.pad(x, [-2, 4, 1, -1], 7), lambda x: pad(x, [-2, 4, 1, -1], value=7)),
    "pad_twice": (
        lambda ops, x: ops.pad(ops.pad(x, [1, 1], 5), [2, 0], 6),
        lambda x: pad(pad(x, [1, 1], value=5), [2, 0], value=6),
    ),
    "cat_first_axis": (lambda ops, x: ops.cat([x, ops.neg(x), x]), lambda x: torch.cat([x, -x, x])),
    "rotate_half": (
        lambda ops, x: ops.cat([ops.neg(ops.slice(x, [0, 0, 3], [4, 6, 8])), ops.slice(x, [0, 0, 0], [4, 6, 3])], -1),
        lambda x: torch.cat([-x[..., 3:], x[..., :3]], -1),
    ),
    "cat_with_empty": (
        lambda ops, x: ops.cat([ops.slice(x, [0, 9, 0], [4, 9, 8]), x], 1),
        lambda x: torch.cat([x[:, 9:], x], 1),
    ),
}


@on_both_evaluators
@pytest.mark.parametrize("name", MOVES)
def test_move_between_arithmetic(name, evaluate):
    move, torch_move = MOVES[name]
    x = sample(4, 6, 8)
    assert_equal(evaluate(lambda ops, x: ops.abs(move(ops, ops.add(x, 1))), [x]), torch_move(x + 1).abs())


@pytest.mark.parametrize("name", MOVES)
def test_move_of_a_strided_input_into_a_reduction(name):
    move, torch_move = MOVES[name]
    x = sample(8, 4, 7, dtype=torch.int64).permute(1, 2, 0)[:, 1:]
    assert_equal(run(lambda ops, x: ops.sum(move(ops, x), [-1]), [x], kernels=1), torch_move(x).sum(-1))


@pytest.mark.parametrize("name", VIEWS)
def test_a_view_of_an_input_needs_no_kernel(name):
    move, torch_move = VIEWS[name]
    x = sample(5, 6, 8)[1:]
    (output,) = run(move, [x], kernels=0)
    assert_equal(output, torch_move(x))
    assert output.data_ptr() == torch_move(x).data_ptr()


def test_a_reshape_that_cannot_be_a_view_is_copied():
    x = sample(4, 6).t()
    assert_equal(run(lambda ops, x: ops.reshape(x, [-1]), [x], kernels=1), x.reshape(-1))


def test_an_input_may_be_an_output():
    x = sample(4, 6)
    assert run(lambda ops, x: x, [x], kernels=0)[0].data_ptr() == x.data_ptr()


def test_repeated_outputs_and_views_of_outputs():
    def body(ops, x):
        negated = ops.neg(x)
        return [negated, x, negated, ops.neg(x), ops.permute(negated, [1, 0]), ops.slice(negated, [1, 1], [3, 4])]

    x = sample(4, 6)
    assert_equal(run(body, [x]), [-x, x, -x, -x, -x.t(), -x[1:3, 1:4]])


def test_scalar_inputs_may_decide_shapes():
    x = sample(12)
    fd = define(lambda ops, x, n: ops.pad(ops.reshape(ops.slice(x, [n], [12]), [2, -1]), [n, 0]), [x, 0])
    for n in (2, 4, 2):
        assert_equal(execute(fd, [x, n]), pad(x[n:].reshape(2, -1), [n, 0]))
    from_end = define(lambda ops, x, start: ops.neg(ops.slice(x, [start], [12])), [x, 0])
    assert_equal(execute(from_end, [x, -5]), -x[-5:])


@on_both_evaluators
@pytest.mark.parametrize("dim", [0, -1])
def test_gather_ops(device, dim, evaluate):
    x = sample(5, 8)
    smaller = torch.randint(5, (3, 4), device=device)
    stretched = torch.randint(5, (3, 1) if dim == 0 else (1, 3), device=device)
    flat = torch.tensor([4, 0, 4, 2], dtype=torch.int32, device=device)

    def body(ops, x, smaller, stretched, flat):
        x = ops.neg(x)
        return [ops.gather(x, smaller, dim), ops.take_along_axis(x, stretched, dim), ops.index_select(x, flat, dim)]

    expected = [x.gather(dim, smaller), x.take_along_dim(stretched, dim), x.index_select(dim, flat)]
    assert_equal(evaluate(body, [x, smaller, stretched, flat]), [-each for each in expected])


def test_gather_from_a_reduction_and_with_computed_indices(device):
    x, index = sample(6, 9, dtype=torch.int64), torch.tensor([5, 0, 2], device=device)
    outputs = run(lambda ops, x, index: ops.index_select(ops.sum(x, [1]), ops.sub(5, index), 0), [x, index])
    assert_equal(outputs, x.sum(1)[5 - index])


def test_an_index_that_is_sliced_away_or_padded_over_is_not_checked(device):
    x, index = sample(4), torch.tensor([3, 1, 99], device=device)
    outputs = run(lambda ops, x, index: ops.pad(ops.slice(ops.gather(x, index, 0), [0], [2]), [2, 2]), [x, index])
    assert_equal(outputs, pad(x[index[:2]], [2, 2]))


def test_slices_of_a_padded_tensor_share_the_loads_of_its_small_operands():
    def slices(ops, x, scale):
        padded = ops.pad(ops.mul(x, ops.broadcast(scale, [True, False])), [0, 0, 1, 1])
        above, below = (ops.slice(padded, [start, 0], [start + 6, 5]) for start in (0, 2))
        return ops.sub(above, below)

    x, scale = sample(6, 5), sample(5)
    padded = pad(x * scale, [0, 0, 1, 1])
    assert_close(run(slices, [x, scale]), padded[:6] - padded[2:])
    (kernel,) = define(slices, [x, scale]).compile_for([x, scale]).kernels
    assert sorted(kernel._text.count(f"in_{number}[") for number in (0, 1)) == [1, 2]


def test_an_index_out_of_range_is_an_error():
    # In a process of its own, because a device assert costs the CUDA context.
    finished = run_python("""
        import torch
        from support import DEVICE, run, sample
        (output,) = run(lambda ops, x, i: ops.gather(x, i, 0), [sample(4), torch.tensor([0, 4], device=DEVICE)])
        output.cpu()
    """)
    assert finished.returncode == 1
    assert "an index is out of range" in finished.stdout + finished.stderr


@on_both_evaluators
def test_full_casts_its_value(evaluate):
    outputs = evaluate(lambda ops, n, value: [ops.full([n, 3], value, each) for each in DATA_TYPES.values()], [5, 2.7])
    assert_equal(outputs, [torch.full((5, 3), 2.7, dtype=torch.float64).to(dtype) for dtype in DATA_TYPES])


@on_both_evaluators
def test_iota(evaluate):
    def body(ops, length):
        return [
            ops.iota(length),
            ops.iota(length, 2**40, -3),
            ops.iota(length, 5, 2, DataType.Int32),
            ops.iota(length, 0.5, 0.25, DataType.Float),
            ops.iota(0),
        ]

    counts = torch.arange(300)
    expected = [counts, 2**40 - 3 * counts, (5 + 2 * counts).int(), 0.5 + counts / 4, counts[:0]]
    assert_equal(evaluate(body, [300]), expected)


def test_a_causal_mask_from_iota_fuses():
    def body(ops, x):
        rows, columns = ops.broadcast(ops.iota(x.size(0)), [False, True]), ops.iota(x.size(1))
        return ops.where(ops.ge(rows, columns), x, 0.0)

    x = sample(7, 12)
    assert_equal(run(body, [x], kernels=1), x.tril())


@on_both_evaluators
def test_a_scalar_output_is_a_tensor_of_rank_0(evaluate):
    x = sample(7, 3)
    outputs = evaluate(lambda ops, x, k: [ops.neg(x), ops.mul(x.size(0), k)], [x, 0.5])
    assert_equal(outputs, [-x, torch.tensor(3.5, dtype=torch.float64)])


@on_both_evaluators
def test_whole_floats_serve_as_sizes(evaluate):
    def body(ops, x, rows):
        half = ops.div(ops.cast(ops.size(x, 0), DataType.Float), 2)
        return [
            ops.reshape(x, [rows, 4.0]),
            ops.reshape(x, [half, -1.0]),
            ops.broadcast_in_dim(x, [rows, 12], [1]),
            ops.slice(x, [rows], [half]),
            ops.pad(x, [rows, 0]),
            ops.full([rows], 2.0, DataType.Float),
            ops.iota(rows),
        ]

    x = sample(12)
    padded, twos = torch.cat([x.new_zeros(3), x]), torch.full([3], 2.0)
    expected = [x.view(3, 4), x.view(6, 2), x.expand(3, 12), x[3:6], padded, twos, torch.arange(3)]
    assert_equal(evaluate(body, [x, 3.0]), expected)
    for rows in 3.5, float("nan"), 1e30:
        with pytest.raises(RuntimeError, match="a size must be a whole number"):
            evaluate(body, [x, rows])
