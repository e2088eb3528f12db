"""`execute_with_dtensors`: the results, their placements, and what is sent for them."""

import contextlib
import datetime
import math
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from support import DATA_TYPES, DEVICE, assert_close, assert_equal, counting, define, sample
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn import functional

from nvfuser import DataType, FusionDefinition
from nvfuser._distributed import agreement, runner, strategies
from nvfuser_direct import execute_with_dtensors

from .placing import R, assert_holds, check, line, part_of, placed, ranks, square, traffic, without_kernels
from .ranks import on_ranks

everywhere = on_ranks(1, 2, 4)


def kernels(count):
    """Each rank compiles its own for the emulator, so four ranks do without."""
    return count if ranks() < 4 else None


@everywhere
def a_norm_of_sharded_rows_is_one_kernel_and_sends_nothing():
    x, weight, residual = sample(5, 16), sample(16), sample(5, 16)
    check(
        lambda ops, x, w, r, k: ops.add(ops.layer_norm(x, [-1], w), ops.mul(r, k)),
        lambda x, w, r, k: functional.layer_norm(x, [16], w) + r * k,
        [(x, 0), (weight, R), (residual, R), 0.5],
        gives=[0],
        sends=[],
        kernels=1,
    )


@everywhere
def reductions_send_only_their_results():
    for columns in (7, 1):  # uneven, and with empty shards
        x = sample(3, columns)
        check(lambda ops, x: ops.mean(x, [1]), lambda x: x.mean(1), [(x, 1)], gives=[R], sends=[("all_reduce", 12)])
        check(lambda ops, x: ops.prod(x, [1]), lambda x: x.prod(1), [(x, 1)], gives=[R], sends=[("all_reduce", 12)])
        check(lambda ops, x: ops.sum(x, [0]), lambda x: x.sum(0), [(x, 1)], gives=[0], sends=[])
    x = sample(3, 50)
    twice = [("all_reduce", 24), ("all_reduce", 12)]  # the mean is summed in Double
    check(
        lambda ops, x: ops.var_mean(x, [1]), lambda x: torch.var_mean(x, 1), [(x, 1)], sends=twice, kernels=kernels(3)
    )
    check(
        lambda ops, x: ops.softmax(x),
        lambda x: x.softmax(1),
        [(x, 1)],
        gives=[1],
        sends=["all_reduce"] * 2,
        kernels=kernels(4),
    )
    check(lambda ops, x: ops.sum(ops.sum(x, [1])), torch.sum, [(x, 1)], sends=[("all_reduce", 4)])


@everywhere
def extrema_keep_nan_and_every_dtype_reduces():
    x = sample(3, 9)
    x[0, 0], x[1, -1], x[2] = math.nan, math.nan, -math.inf
    check(
        lambda ops, x: [ops.max(x, [1]), ops.min(x, [1])],
        lambda x: [x.amax(1), x.amin(1)],
        [(x, 1)],
        kernels=kernels(4),
    )
    for dtype in (torch.bool, torch.int16, torch.int32, torch.bfloat16):
        x = sample(2, 9, dtype=dtype)
        check(lambda ops, x: [ops.max(x, [1]), ops.sum(x, [1])], lambda x: [x.amax(1), x.sum(1)], [(x, 1)])
    x = sample(2, 9, dtype=torch.complex64)
    check(lambda ops, x: [ops.sum(x, [1]), ops.prod(x, [1])], lambda x: [x.sum(1), x.prod(1)], [(x, 1)])


@on_ranks(1, 2)
def a_value_that_two_stages_compute_has_the_same_bits():
    def body(ops, x, k):
        scaled = ops.mul(x, k)
        return ops.max(ops.sub(scaled, ops.max(scaled, [1], True)), [1])

    check(body, lambda x, k: x.new_zeros(16), [(sample(16, 40), 1), 0.37], kernels=5, rtol=0, atol=0)


@everywhere
def sizes_and_positions_are_those_of_the_whole():
    def body(ops, x):
        position = ops.broadcast(ops.iota(ops.size(x, 0)), [False, True])
        return ops.add(ops.mul(ops.triu(x), ops.size(x, 0)), position), ops.size(x, 0)

    def expected(x):
        return x.triu() * 5 + torch.arange(5, device=DEVICE)[:, None], torch.tensor(5)

    check(body, expected, [(sample(5, 6), 0)], gives=[0, R], sends=[], kernels=kernels(2))


@everywhere
def views_keep_shards_where_they_are():
    x, weight = sample(5, 3, 8), sample(6, 8)

    def heads(ops, x):
        return ops.neg(ops.permute(ops.reshape(ops.slice(x, [1, 0, 0], [4, 3, 8]), [3, 3, 4, 2]), [2, 0, 1, 3]))

    check(heads, lambda x: -x[1:4].view(3, 3, 4, 2).permute(2, 0, 1, 3), [(x, 2)], gives=[0], sends=[])

    def flattened(ops, x, w):
        return ops.reshape(ops.linear(ops.reshape(x, [-1, 8]), w), [5, 3, 6])

    check(flattened, lambda x, w: x @ w.T, [(x, 0), (weight, R)], gives=[0], sends=[])
    # Rows of 3 are cut elsewhere than 15 are, so a few change ranks.
    check(lambda ops, x: ops.reshape(x, [15, 8]), lambda x: x.view(15, 8), [(x, 0)], gives=[0], sends=["all_to_all"])
    turning = define(lambda ops, x: ops.permute(x, [2, 0, 1]), [x])
    (view,) = execute_with_dtensors(turning, [given := placed(x, 2)])
    assert view.to_local().data_ptr() == given.to_local().data_ptr()
    (view,) = execute_with_dtensors(turning, [placed(x, 0)])
    assert_equal(view.contiguous().view(8, 5, 3, 1).full_tensor(), x.permute(2, 0, 1)[..., None])


@everywhere
def elements_shift_along_a_sharded_axis():
    x, y = sample(2, 11), sample(2, 6)
    shift = {"gives": [1], "sends": ["all_to_all"]}
    check(lambda ops, x: ops.slice(x, [0, 5], [2, 11], [1, 2]), lambda x: x[:, 5::2], [(x, 1)], **shift)
    check(lambda ops, x: ops.pad(x, [7, -2], 1.5), lambda x: functional.pad(x, [7, -2], value=1.5), [(x, 1)], **shift)
    check(
        lambda ops, *xs: ops.cat(xs, 1), lambda *xs: torch.cat(xs, 1), [(x, 1), (y, 1)], gives=[1], kernels=kernels(3)
    )
    check(lambda ops, x: ops.select(x, -2, 1), lambda x: x[:, -2], [(x, 1)], sends=[("all_reduce", 8)])


@everywhere
def products_follow_their_operands():
    x, weight, bias = sample(3, 5, 7), sample(6, 7), sample(6)
    linear = lambda ops, *xs: ops.linear(*xs), functional.linear
    check(*linear, [(x, 1), (weight, R), (bias, R)], gives=[1], sends=[])
    check(*linear, [(x, R), (weight, 0), (bias, 0)], gives=[2], sends=[])
    check(*linear, [(x, 2), (weight, 1), (bias, R)], gives=[R], sends=[("all_reduce", 4 * 3 * 5 * 6)])
    check(*linear, [(x, 0), (weight, 0), (bias, R)], gives=[0], sends=["all_gather"])
    shapes = [((3, 5, 7), (7, 2)), ((7,), (3, 7, 2)), ((1, 5, 3), (3, 3, 2)), ((3,), (3,)), ((5, 1), (1,))]
    for a, b in ((sample(*a), sample(*b)) for a, b in shapes):
        for left, right in ((i, j) for i in (R, *range(a.ndim)) for j in (R, *range(b.ndim))):
            check(lambda ops, a, b: ops.matmul(a, b), torch.matmul, [(a, left), (b, right)])
    offsets, experts = torch.tensor([2, 5], device=DEVICE), sample(2, 7, 6)
    grouped = lambda ops, *xs: ops.grouped_mm(*xs), lambda x, w, _: torch.cat([x[:2] @ w[0], x[2:] @ w[1]])
    check(*grouped, [(x[0], R), (experts, 2), (offsets, R)], gives=[1], sends=[])
    check(*grouped, [(x[0], 0), (experts, 0), (offsets, 0)])
    by_columns = grouped[0], lambda a, b, _: torch.cat([a[0] @ b[:, :2], a[1] @ b[:, 2:]], 1)
    check(*by_columns, [(x[:2], 1), (sample(7, 5), R), (offsets, R)], gives=[0], sends=[])
    by_depth = grouped[0], lambda a, b, _: torch.stack([a[:, :2] @ b[:2], a[:, 2:] @ b[2:]])
    check(*by_depth, [(sample(6, 5), R), (sample(5, 7), 1), (offsets, R)], gives=[2], sends=[])


@everywhere
def narrow_sums_and_products_are_rounded_once():
    """The parts cancel. In 16 bits, they would overflow or lose what is left."""
    for dtype, large in (torch.bfloat16, 2048.0), (torch.float16, 60000.0):
        x = torch.tensor([large, large, 1, 0, 0, 2, -large, -large], dtype=dtype, device=DEVICE).repeat(2, 3, 1)
        ones, offsets = x.new_ones(2, 8, 4), torch.tensor([1, 3], device=DEVICE)
        matmul = lambda ops, a, b: ops.matmul(a, b), lambda a, b: (a.double() @ b.double()).to(a.dtype)
        for a, b in (
            (x, ones),
            (x, ones[0]),
            (x[0], ones),
            (x[0, 0], ones),
            (x, ones[0, :, 0]),
            (x[0, 0], ones[0, :, 0]),
        ):
            check(*matmul, [(a, a.ndim - 1), (b, max(b.ndim - 2, 0))])
        weight, bias = x.new_ones(4, 8), x.new_ones(4)
        linear = lambda ops, *xs: ops.permute(ops.linear(*xs), [1, 0, 2]), lambda x, *_: x.new_full((3, 2, 4), 4)
        check(*linear, [(x, 2), (weight, 1), (bias, R)], sends=[("all_reduce", 4 * 24)])
        check(*linear, [(x, 2, 2), (weight, 1, 1), (bias, R, R)], kernels=kernels(2))
        grouped = lambda ops, *xs: ops.grouped_mm(*xs), lambda x, *_: x.new_full((3, 4), 3)
        check(*grouped, [(x[0], 1), (ones, 1), (offsets, R)])
        check(
            lambda ops, x, kind=DATA_TYPES[dtype]: ops.sum(x, [2], dtype=kind),
            lambda x: x.new_full((2, 3), 3),
            [(x, 2)],
        )


@on_ranks(4)
@without_kernels()
def narrow_partial_inputs_are_combined_in_float():
    cases = {"sum": ([60000, 60000, -60000, -59968], 32), "product": ([2**-14, 2**-14, 2**14, 2**15], 2)}
    for op, (parts, whole) in cases.items():
        local = torch.full((2, 4), parts[dist.get_rank()], dtype=torch.float16)
        for mesh, placement in (line(), R), (line(), 1), (square(), R):
            given = DTensor.from_local(local, mesh, [Partial(op)] * mesh.ndim)
            with FusionDefinition() as fd:
                fd.add_output(fd.ops.permute(fd.from_pytorch(local), [1, 0]), fd.from_pytorch(local.T.contiguous()))
            execute_with_dtensors(fd, [given, written := placed(local.T * 0, *[placement] * mesh.ndim)])
            assert_holds(written, torch.full_like(local.T, whole))


@on_ranks(2, 4)
@without_kernels()
def ranks_that_disagree_all_get_an_error():
    is_last = dist.get_rank() == ranks() - 1
    x = sample(4, 6)
    fd = define(lambda ops, x, k, rows: ops.sum(ops.reshape(x * k, [rows, -1]), [0]), [x, 1.0, 1])
    disagreements = [
        (r"input 0: rank 0 has torch.float32 of whole sizes \[4, 6\].* but rank . has .* \[6, 4\]", x.T, 0, 2),
        ("input 0: .* has torch.float64", x.double(), 0, 2),
        (r"input 0: .*axis=0.* but .*axis=1", x, 1, 2),
        ("input 2: rank 0 has the number 2, but rank . has the number 4", x, 0, 4),
    ]
    for message, other, placement, rows in disagreements:
        inputs = [placed(other, placement), 1.0, rows] if is_last else [placed(x, 0), 1.0, 2]
        with traffic() as calls, pytest.raises(RuntimeError, match=f"the ranks disagree on {message}"):
            execute_with_dtensors(fd, inputs)
        assert not calls
    # One rank plans again for inputs that all have agreed on, since its number has another type.
    for k in 1.0, 1 if is_last else 1.0:
        assert_holds(*execute_with_dtensors(fd, [placed(x, 0), k, 2]), x.view(2, -1).sum(0))


@on_ranks(2)
@without_kernels()
def a_rank_that_alone_has_new_inputs_sends_nothing():
    x = sample(4, 6)
    fd = define(lambda ops, x: ops.sum(ops.cos(x), [0]), [x])
    execute_with_dtensors(fd, [placed(x, 0)])
    if dist.get_rank() == 1:  # while the other waits in its all-reduce, which has as many bytes
        with store_timeout(0.1), traffic() as calls, pytest.raises(RuntimeError, match=r"ranks \[0\] did not report"):
            execute_with_dtensors(fd, [placed(sample(8, 6), 0)])
        assert not calls
    assert_holds(*execute_with_dtensors(fd, [placed(x, 0)]), x.cos().sum(0))
    assert_holds(*execute_with_dtensors(fd, [placed(x[:2], 0)]), x[:2].cos().sum(0))


@contextlib.contextmanager
def store_timeout(seconds):
    store = dist.group.WORLD.get_group_store()
    timeout = store.timeout
    store.set_timeout(datetime.timedelta(seconds=seconds))
    yield
    store.set_timeout(timeout)


@on_ranks(2, 4)
@without_kernels()
def signatures_that_were_each_agreed_before_are_still_compared():
    # Each sends as many bytes, so that a collective would pair them.
    wholes = [sample(rows, 6) for rows in (4, 8, 12)]
    fd = define(lambda ops, x: ops.sum(ops.tanh(x), [0]), wholes[:1])
    is_last = dist.get_rank() == ranks() - 1

    def call(x):
        assert_holds(*execute_with_dtensors(fd, [placed(x, 0)]), x.tanh().sum(0))

    for x in [*wholes, wholes[2]]:
        call(x)
    if is_last:  # the others bring what was predicted, and wait in their all-reduce
        with store_timeout(0.1), traffic() as calls, pytest.raises(RuntimeError, match="did not report the same"):
            call(wholes[0])
        assert not calls
    call(wholes[2])
    with traffic() as calls, pytest.raises(RuntimeError, match=r"disagree on input 0: .*\[4, 6\].* but .*\[8, 6\]"):
        call(wholes[is_last])
    assert not calls
    call(wholes[1])


@on_ranks(2)
@without_kernels()
def a_rank_that_has_run_ahead_is_not_taken_to_agree():
    x, y = sample(4, 6), sample(8, 6)
    fd = define(lambda ops, x: ops.erf(x), [x])
    execute_with_dtensors(fd, [placed(x, 0)])
    if dist.get_rank() == 0:  # it sends nothing, so the host goes on as it would past a collective on a GPU
        execute_with_dtensors(fd, [placed(x, 0)])
    with pytest.raises(RuntimeError, match="rank 0 has made 2 calls on this mesh, but rank 1 has made 1"):
        execute_with_dtensors(fd, [placed(y, 0)])
    for each in y, x, y:
        assert_holds(*execute_with_dtensors(fd, [placed(each, 0)]), each.erf())


@on_ranks(2)
@without_kernels()
def a_loop_over_several_signatures_stops_meeting():
    queries, keys, other = (placed(sample(rows, 6), 0) for rows in (8, 2, 4))
    norm, gate = (define(body, [sample(4, 6)]) for body in (lambda ops, x: ops.cosh(x), lambda ops, x: ops.sinh(x)))

    def meetings_in_a_step():
        with mock.patch.object(agreement, "_exchanged", wraps=agreement._exchanged) as exchanged:
            for fd, x in [(norm, queries), (norm, keys), (norm, keys), (gate, other), (norm, other)] * 4:
                execute_with_dtensors(fd, [x])
        return exchanged.call_count

    first, _, *later = (meetings_in_a_step() for _ in range(4))
    assert first >= 4
    assert later == [0, 0]


@on_ranks(1, 2)
@without_kernels()
def a_loss_through_a_fusion_raises_at_backward():
    x = sample(4, 6)
    given = placed(x, 0).requires_grad_()
    (tripled,) = execute_with_dtensors(define(lambda ops, x: x * 3, [x]), [given])
    assert_holds(tripled.detach(), x * 3)
    with pytest.raises(RuntimeError, match="has no backward pass"):
        (tripled + given).sum().backward()


@on_ranks(1, 2)
@without_kernels()
def a_repro_script_places_its_inputs():
    inputs = [placed(sample(5, 4), 1), placed(torch.tensor([4, 0, 2], device=DEVICE), R)]
    namespace = {}
    exec(
        define(lambda ops, x, i: ops.index_select(x, i, 0), [each.full_tensor() for each in inputs]).repro_script_for(
            inputs
        ),
        namespace,
    )
    for ours, theirs in zip(namespace["inputs"], inputs, strict=True):
        assert (ours.shape, ours.dtype, ours.placements) == (theirs.shape, theirs.dtype, theirs.placements)


@everywhere
def a_sum_that_is_wanted_in_shards_is_scattered():
    def block(ops, x, up, down):
        hidden = ops.gelu(ops.linear(ops.rms_norm(x, [-1], eps=1e-5), up))
        return ops.add(x, ops.mul(ops.linear(hidden, down), 0.5))

    def expected(x, up, down):
        return x + functional.gelu(functional.rms_norm(x, [16], eps=1e-5) @ up.T) @ down.T * 0.5

    inputs = [(sample(2, 7, 16), 1), (sample(64, 16) / 4, 0), (sample(16, 64) / 4, 1)]
    check(block, expected, inputs, gives=[1], sends=["all_gather", "reduce_scatter"], kernels=kernels(6))


@everywhere
def partial_inputs_are_reduced_once():
    x, y = sample(4, 3), sample(4, 3)
    check(lambda ops, x, y: ops.add(x, y), torch.add, [(x, Partial()), (y, Partial())], gives=[R], sends=["all_reduce"])
    check(lambda ops, x: [ops.exp(x), ops.sum(x)], lambda x: [x.exp(), x.sum()], [(x, Partial())], sends=["all_reduce"])
    check(lambda ops, x, y: ops.mul(x, y), torch.mul, [(x, Partial()), (y, 1)], gives=[1], sends=["reduce_scatter"])
    for op in ("sum", "avg", "product", "max", "min"):
        check(lambda ops, x, y: [x, ops.mul(x, y)], lambda x, y: [x, x * y], [(x, Partial(op)), (y, 0)], gives=[R, 0])


@everywhere
def nothing_but_a_linear_op_sees_the_parts_of_a_sum():
    parts = sample(ranks(), 4, 3)  # unlike those of `placed`, none is zero
    given = DTensor.from_local(parts[dist.get_rank()], line(), [Partial()])
    for name in "relu", "abs", "tanh", "sin", "neg":
        fd = define(lambda ops, x, name=name: ops.sum(getattr(ops, name)(x)), [parts[0]])
        with without_kernels():
            assert_holds(*execute_with_dtensors(fd, [given]), getattr(parts.sum(0), name)().sum(), rtol=1e-4, atol=1e-4)


@everywhere
@without_kernels()
def an_average_overflows_nothing_and_integers_truncate_once():
    def given(parts):
        return DTensor.from_local(parts[dist.get_rank()], line(), [Partial("avg")])

    for dtype, large in (torch.float16, 60000), (torch.int8, 127), (torch.int32, 2**31 - 1):
        parts, zeros = torch.full((ranks(), 5), large, dtype=dtype, device=DEVICE), sample(5).zero_().to(dtype)
        fd = define(lambda ops, x, y: ops.maximum(x, y), [zeros, zeros])
        for placement in R, 0:
            (average,) = execute_with_dtensors(fd, [given(parts), placed(zeros, placement)])
            assert_holds(average, parts[0].to(average.dtype))
    parts = torch.zeros(ranks(), 4, dtype=torch.int64, device=DEVICE)
    parts[0] = torch.tensor([ranks() - 1, 2 * ranks() - 1, 3 * ranks() - 1, -1])
    whole = parts.sum(0).div(ranks(), rounding_mode="trunc")
    for body, expected in (lambda ops, x: ops.add(x, x), 2 * whole), (lambda ops, x: ops.sum(x), whole.sum()):
        assert_holds(*execute_with_dtensors(define(body, [whole]), [given(parts)]), expected)
    with pytest.raises(RuntimeError, match="input 0: a DTensor of bools has no average"):
        execute_with_dtensors(define(lambda ops, x: ops.logical_not(x), [whole > 0]), [given(parts > 0)])


@everywhere
def a_picked_zero_keeps_its_sign():
    def body(ops, x):
        first, last = ops.select(x, 0, 0), ops.select(x, -1, 0)
        return ops.neg(first), ops.sub(first, last), ops.add(first, last)

    x = torch.zeros(6, 4, device=DEVICE)
    x[0, :2] = x[-1, ::2] = -0.0
    for position, expected in enumerate([-x[0], x[0] - x[-1], x[0] + x[-1]]):
        (result,) = check(lambda ops, x, i=position: body(ops, x)[i], lambda x, y=expected: y, [(x, 0)])
        assert_equal(result.to_local().signbit(), expected.signbit())


@everywhere
def the_ranks_agree_on_the_strides_of_a_result():
    for rows in 1, ranks() + 1, 2 * ranks():
        x = sample(rows, 3, 4)
        (result,) = check(lambda ops, x: ops.permute(x, [0, 2, 1]), lambda x: x.permute(0, 2, 1), [(x, 0)])
        strides = [None] * ranks()
        dist.all_gather_object(strides, result.stride())
        assert len(set(strides)) == 1, strides


@everywhere
def a_sharded_vocabulary_is_never_gathered():
    table, tokens = sample(301, 4), torch.tensor([[0, 300, 7], [150, 151, 76]], device=DEVICE)
    embedding = lambda ops, i, w: ops.embedding_fwd(i, w), functional.embedding
    check(*embedding, [(tokens, R), (table, 0)], gives=[R], sends=[("all_reduce", 4 * 6 * 4)], kernels=kernels(1))
    check(*embedding, [(tokens, 0), (table, R)], gives=[0], sends=[])
    check(*embedding, [(tokens, R), (table, 1)], gives=[2], sends=[])
    check(*embedding, [(tokens, 1), (table, 0)])

    def loss(ops, scores, labels):
        return ops.neg(ops.mean(ops.take_along_axis(ops.log_softmax(scores), labels, 1)))

    inputs = [(sample(6, 301), 1), (tokens.view(6, 1), R)]
    check(loss, lambda x, y: functional.cross_entropy(x, y[:, 0]), inputs, sends=["all_reduce"] * 3)
    if DEVICE == "cpu":  # on a GPU it would cost the context
        with pytest.raises(RuntimeError, match="out of"):
            check(*embedding, [(tokens + 1, R), (table, 0)])


@everywhere
def other_ops_get_whole_what_they_need_whole():
    x, index = sample(5, 6), torch.rand(5, 6, device=DEVICE).argsort(1)
    for axis, sends in ((0, []), (1, None)):
        check(lambda ops, x: ops.cumsum(x, 1), lambda x: x.cumsum(1), [(x, axis)], sends=sends)
        check(lambda ops, x: ops.argsort(x, 1), lambda x: x.argsort(1), [(x, axis)], sends=sends)
        check(lambda ops, x: ops.topk(x, 2, 1, True, True), lambda x: [*x.topk(2, 1)], [(x, axis)], sends=sends)
        scatter = lambda ops, x, i: ops.scatter(x, i, ops.neg(x), 1), lambda x, i: x.scatter(1, i, -x)
        check(*scatter, [(x, axis), (index, axis)], sends=sends)
    a, b, one = (
        sample(*shape).to(dtype)
        for shape, dtype in (((5, 16), torch.float8_e4m3fn), ((16, 16), torch.float8_e4m3fn), ((), torch.float32))
    )
    check(
        lambda ops, a, b, s: ops.scaled_mm(a, b, s, s, dtype=DataType.Float)[0],
        lambda a, b, s: a.float() @ b.float() * s * s,
        [(a, 0), (b, 1), (one, R)],
        gives=[R],
        rtol=2e-2,
        atol=2e-2,
    )


def _attention(ops, q, k, v, grad, dropout, is_causal, bias=None):
    output, logsumexp, *state = ops.sdpfa_fwd(q, k, v, bias=bias, dropout_p=dropout, is_causal=is_causal)
    return output, *ops.sdpfa_bwd(grad, q, k, v, output, logsumexp, dropout, is_causal, *state, bias=bias)


def _attention_by_torch(q, k, v, grad, dropout, is_causal, bias=None):
    with torch.enable_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        operands = [each.clone().requires_grad_() for each in (q, k, v)]
        output = functional.scaled_dot_product_attention(*operands, bias, dropout, is_causal, enable_gqa=True)
        return output.detach(), *torch.autograd.grad(output, operands, grad)


@everywhere
def attention_divides_batches_heads_and_queries():
    def attend(heads, for_query, for_keys, is_causal, *bias, **expectations):
        q, grad, k, v = sample(3, 8, 5, 4), sample(3, 8, 5, 4), sample(3, heads, 5, 4), sample(3, heads, 5, 4)
        inputs = [(q, for_query), (k, for_keys), (v, for_keys), (grad, for_query), 0.0, is_causal, *bias]
        check(_attention, _attention_by_torch, inputs, **expectations)

    attend(8, 0, 0, True, gives=[0] * 4, sends=[])
    attend(4, 1, 1, True, gives=[1] * 4, sends=[])
    attend(8, 1, 1, False, (sample(8, 1, 5), R), gives=[1] * 4, sends=[])
    attend(1, 1, R, True, gives=[1, 1, R, R], sends=["all_reduce"] * 2)
    attend(8, 2, R, False, (sample(5, 5), 0), gives=[2, 2, R, R], sends=["all_reduce"] * 2)
    attend(2, 1, 1, True)
    attend(8, 2, 2, True)
    attend(8, 3, 2, False)


@on_ranks(2)
def attention_that_may_be_causal_keeps_its_queries_together():
    q, k, v = (sample(1, 2, 6, 4) for _ in range(3))
    # The core computes the first condition on the host, and leaves the second to a kernel.
    for condition in lambda ops, x: ops.gt(x, 1.0), lambda ops, x: ops.isfinite(x):
        check(
            lambda ops, q, k, v, x, is_causal=condition: ops.sdpfa_fwd(q, k, v, is_causal=is_causal(ops, x))[0],
            lambda q, k, v, _: torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True),
            [(q, 2), (k, R), (v, R), 2.0],
        )


@everywhere
def attention_drops_the_same_weights_on_every_rank_and_in_both_passes():
    q, k, grad = sample(2, 4, 6, 6), sample(2, 4, 6, 6), sample(2, 4, 6, 6)
    v = torch.eye(6, device=DEVICE).expand(2, 4, 6, 6).contiguous()
    inputs = [*(placed(each, 1) for each in (q, k, v, grad)), 0.5, False]
    torch.manual_seed(dist.get_rank())
    fd = define(_attention, [q, k, v, grad, 0.5, False])
    weights, _, _, grad_v = (each.full_tensor() for each in execute_with_dtensors(fd, inputs))
    assert 0.3 < (weights == 0).float().mean() < 0.7
    assert_close(weights, (q @ k.mT / 6**0.5).softmax(-1) * 2 * (weights != 0))
    assert_close(grad_v, weights.mT @ grad)
    assert_equal(weights, distribute_tensor(weights.clone(), line(), [R]).to_local())
    assert not torch.equal(weights, execute_with_dtensors(fd, inputs)[0].full_tensor())


@everywhere
def random_numbers_are_those_of_one_process():
    def dropout(ops, x):
        is_kept = ops.lt(ops.uniform(0, 1, ops.shape(x)), 0.5)
        return ops.mul(x, is_kept), is_kept, ops.add(x, ops.randn_like(x))

    x = sample(7, 6)
    fd = define(dropout, [x])
    with without_kernels():
        torch.manual_seed(5)
        expected = [*fd.execute([x]), *fd.execute([x])]
    torch.manual_seed(5)
    with traffic() as calls:
        actual = [*execute_with_dtensors(fd, [placed(x, 1)]), *execute_with_dtensors(fd, [placed(x, 1)])]
    assert not calls
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.placements == (Shard(1),)
        assert_holds(ours, theirs)
    # Replicas agree even if the ranks' generators do not.
    torch.manual_seed(5 + dist.get_rank())
    with without_kernels():
        for ours, theirs in zip(execute_with_dtensors(fd, [placed(x, R)]), expected, strict=False):
            assert_holds(ours, theirs)


@everywhere
def updates_are_written_last_and_in_the_layout_of_their_input():
    x, total = sample(5, 4), sample(4)
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(total)
        summed = fd.ops.sum(a, [0])
        fd.add_output(fd.ops.permute(a, [1, 0]))
        fd.add_output(fd.ops.sub(a, summed), alias_input=a)
        fd.add_output(new := fd.ops.add(b, summed), alias_input=b)
        fd.add_output(new)
        fd.add_output(a)
    for placement in (0, R, Partial()):
        inputs = [placed(x, 0), placed(total, placement)]
        versions = [each._version for each in inputs]
        with mock.patch.dict({}) if placement == 0 and ranks() < 4 else without_kernels():
            old, returned, updated = execute_with_dtensors(fd, inputs)
        assert returned is inputs[1]
        assert updated is inputs[0]
        assert all(each._version > before for each, before in zip(inputs, versions, strict=True))
        for actual, expected in zip([old, *inputs], [x.T, x - x.sum(0), total + x.sum(0)], strict=True):
            assert_holds(actual, expected)

    mean, var = torch.zeros_like(total), torch.ones_like(total)
    inputs = [placed(x, 0), placed(mean, R), placed(var, R)]
    fd = define(lambda ops, x, *stats: ops.batch_norm(x, None, None, *stats, 0.1, 1e-5, True)[0], [x, mean, var])
    with without_kernels():
        assert_holds(*execute_with_dtensors(fd, inputs), functional.batch_norm(x, mean, var, training=True))
    assert_close([each.to_local() for each in inputs[1:]], [mean, var])


@on_ranks(4)
def two_dimensions():
    x, weight = sample(5, 7), sample(6, 7)
    linear = lambda ops, x, w: ops.linear(x, w), functional.linear
    check(*linear, [(x, 0, R), (weight, R, 0)], gives=[[0, 1]], sends=[])
    check(*linear, [(x, 0, 1), (weight, R, 1)], gives=[[0, R]], sends=["all_reduce"])
    check(lambda ops, x: ops.exp(x), torch.exp, [(x, 0, 0)], gives=[[0, 0]], sends=[])
    check(lambda ops, x: ops.mean(x), torch.mean, [(x, 0, 1)], sends=[("all_reduce", 4)] * 2)
    # Torch cuts as we do, and gathers what we have no placement for.
    given = distribute_tensor(x, square(), [Shard(0), Shard(0)])
    assert_equal(given.to_local(), part_of(x, square(), given.placements))
    x = sample(8, 3)
    strided = distribute_tensor(x, square(), [_StridedShard(0, split_factor=2), Shard(0)])
    with without_kernels():
        assert_holds(*execute_with_dtensors(define(lambda ops, x: ops.cumsum(x, 0), [x]), [strided]), x.cumsum(0))
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(target := fd.from_pytorch(x)), alias_input=target)
    with pytest.raises(RuntimeError, match=r"input 0: a DTensor placed as .* cannot be written"):
        execute_with_dtensors(fd, [strided])


@on_ranks(2)
def a_dimension_of_one_rank_and_a_rank_outside_the_mesh_send_nothing():
    x = sample(4, 6)
    check(lambda ops, x: ops.softmax(x), lambda x: x.softmax(1), [(x, 1, 0)], gives=[[1, 0]], sends=[], kernels=1)
    given = distribute_tensor(x, DeviceMesh(DEVICE, [1]), [Shard(0)])
    with without_kernels():
        (total,) = execute_with_dtensors(define(lambda ops, x: ops.sum(x, [0]), [x]), [given])
    assert total.shape == (6,)
    assert_close(total.to_local(), x.sum(0) if dist.get_rank() else x.new_empty(0))


@on_ranks(1, 2)
def a_warm_call_plans_nothing_and_few_plans_are_kept():
    def body(ops, x, k, rows):
        return ops.mul(ops.sum(ops.slice(x, [0, 0], [rows, 64]), [1]), k)

    x = sample(9, 64)
    given = placed(x, 1)
    with mock.patch.object(runner, "_PLANS_KEPT", 2):
        fd = define(body, [x, 1.0, 1])
        with mock.patch.object(strategies, "shard", wraps=strategies.shard) as planning:
            for k, rows, plans in ((1.0, 8, 1), (2.0, 8, 1), (3.0, 6, 2), (4.0, 8, 2), (5.0, 7, 3), (6.0, 6, 4)):
                with counting() as counts:
                    assert_holds(
                        *execute_with_dtensors(fd, [given, k, rows]), x[:rows].sum(1) * k, rtol=1e-4, atol=1e-4
                    )
                assert planning.call_count == plans
    assert counts["emulator_compiles"] == counts["nvrtc_compiles"] == 0


@on_ranks(1, 2)
def bad_inputs_are_refused_before_anything_is_sent():
    x = sample(4, 6)
    fd = define(lambda ops, x, y: ops.sum(ops.add(x, y)), [x, x])
    good = placed(x, 0)
    ragged = DTensor.from_local(x[:3], line(), [Shard(0)], shape=x.shape, stride=x.stride())
    refusals = [
        (TypeError, "no input is a DTensor", [x, x]),
        (TypeError, "input 1: expected a DTensor, but got a plain tensor", [good, x]),
        (TypeError, "input 1: expected a tensor or a number, but got str", [good, "x"]),
        (TypeError, "inputs must be a list or a tuple", good),
        (RuntimeError, "expected 2 inputs, but got 1", [good]),
        (RuntimeError, "input 1: expected a tensor, but got the number", [good, 1.0]),
        (RuntimeError, "input 1: expected rank 2", [good, placed(x[0], 0)]),
        (RuntimeError, "input 1: expected dtype Float", [good, placed(x.double(), 0)]),
        (RuntimeError, r"add: operand 1 has sizes \[3, 6\]", [good, placed(x[:3], 0)]),
        (RuntimeError, "input 1: expected a DTensor on", [good, placed(x, 0, R)]),
        (RuntimeError, r"input 1: expected this rank's shard to have sizes .* but got \[3, 6\]", [good, ragged]),
    ]
    with traffic() as calls:
        for kind, message, inputs in refusals:
            with pytest.raises(kind, match=message):
                execute_with_dtensors(fd, inputs)
    assert not calls
    with without_kernels():
        assert_holds(*execute_with_dtensors(fd, [good, good.redistribute(placements=[R], async_op=True)]), 2 * x.sum())
