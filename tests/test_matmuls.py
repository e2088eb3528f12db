"""Large products are generated kernels on Hopper. Operands are small whole numbers, so every order of adding is exact.

The plans are for a GPU of four SMs, so that blocks take several tiles and their rings wrap around.
"""

import pytest
import torch
from norms import rms_norm
from support import (
    DATA_TYPES,
    DEVICE,
    assert_close,
    assert_equal,
    counting,
    define,
    dtype_name,
    execute,
    plan_of,
    run_on_reference,
    sample,
    shrunken_target,
)
from test_candidates import fixed
from test_products import BF16, linear, meta, narrow, whole

from nvfuser import DataType, FusionDefinition

pytestmark = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs sm_90")

SMALL_GPU = shrunken_target(sm_count=4, bytes_per_second=10**10)
FORCED = {"matmul_expr_eval": False, "target": SMALL_GPU}
ROUNDED = {"rtol": 1e-2, "atol": 1e-2}


def check(body, inputs, *, kernels=1, calls=0, options=FORCED, **tolerances):
    """Compare with the reference evaluator, and return the plan."""
    fd = define(body, inputs, **options)
    with counting() as counts:
        outputs = execute(fd, inputs, kernels=kernels)
    assert counts["library_calls"] == calls
    assert "nvfuser_matmul" in plan_of(fd)
    assert_close(outputs, run_on_reference(body, inputs), **(tolerances or {"rtol": 0, "atol": 0}))
    return plan_of(fd)


def matrix(*shape, transposed=False, dtype=BF16):
    """Its rows start on multiples of 16 bytes, and what lies between them is NaN."""
    *outer, inner = (*shape[:-2], shape[-1], shape[-2]) if transposed else shape
    padded = torch.full((*outer, inner + 8 - inner % 8), torch.nan, dtype=dtype, device=DEVICE)[..., :inner]
    padded.copy_(whole(*outer, inner, dtype=dtype))
    return padded.mT if transposed else padded


def matmul(ops, a, b):
    return ops.matmul(a, b)


def spread(ops, x, like, axes):
    return ops.broadcast_in_dim(x, like.shape(), axes)


# ---- The product


@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=dtype_name)
@pytest.mark.parametrize("second", [False, True], ids=["n", "t"])
@pytest.mark.parametrize("first", [False, True], ids=["n", "t"])
def test_every_layout(first, second, dtype):
    check(matmul, [matrix(264, 136, transposed=first, dtype=dtype), matrix(136, 280, transposed=second, dtype=dtype)])


@pytest.mark.parametrize(("rows", "columns", "depth"), [(65, 1, 1), (129, 7, 65), (200, 130, 3), (67, 260, 530)])
@pytest.mark.parametrize("transposed", [False, True], ids=["n", "t"])
def test_ragged_sizes(rows, columns, depth, transposed):
    check(
        linear,
        [matrix(rows, depth, transposed=transposed), matrix(columns, depth, transposed=transposed), whole(columns)],
    )


@pytest.mark.parametrize(
    "operands",
    [
        lambda: [matrix(3, 70, 40), matrix(3, 40, 72)],
        lambda: [matrix(2, 2, 70, 40, transposed=True), matrix(2, 2, 40, 72, transposed=True)],
        lambda: [matrix(70, 40), matrix(3, 40, 72)],
        lambda: [matrix(3, 70, 40), matrix(40, 72)],
        lambda: [matrix(70, 3, 40).transpose(0, 1), matrix(40, 72)],
        lambda: [matrix(5, 90, 56)[1:4, 3:73, 8:48], matrix(1, 40, 72)],
    ],
    ids=["batch", "two axes", "shared first", "shared second", "interleaved", "sliced"],
)
def test_batches(operands):
    check(matmul, operands())


def bias_and_residual(ops, x, w, bias, residual):
    y = ops.add(ops.linear(x, w, bias), residual)
    return narrow(ops, y), ops.sum(y, [0])


@pytest.mark.parametrize("cluster", [(1, 1), (2, 1), (1, 2)], ids=str)
@pytest.mark.parametrize("warps", [0, 4, 8])
def test_every_candidate_is_right(warps, cluster):
    transposed = cluster == (2, 1)
    inputs = [
        matrix(600, 72, transposed=transposed),
        matrix(264, 72, transposed=transposed),
        whole(264),
        whole(600, 264),
    ]
    candidates = define(bias_and_residual, inputs, **FORCED)._executor.candidates(inputs, SMALL_GPU)
    chosen = [
        each
        for each in candidates
        if (each.epilogue_warps, (each.cluster_down, each.cluster_across)) == (warps, cluster)
    ]
    assert chosen
    for choices in chosen:
        plan = check(bias_and_residual, inputs, kernels=2, options=FORCED | {"constraints": fixed(choices)})
        assert f"x {choices.columns}, in 2 steps" in plan


@pytest.mark.parametrize("depth", [40, 4096])
def test_ptxas_pipelines_every_candidate_without_spills(depth):
    """The tests make an error of any note in which ptxas says that it waits between the products."""
    inputs = [meta(600, depth), meta(264, depth), meta(264), meta(600, 264)]
    for choices in define(bias_and_residual, inputs, **FORCED)._executor.candidates(inputs, SMALL_GPU):
        if choices.cluster_across == 1:
            fd = define(bias_and_residual, inputs, constraints=fixed(choices), **FORCED)
            assert fd._executor.compile_for(inputs, SMALL_GPU).kernels[0].spill_bytes == 0, choices


def test_sizes_stay_out_of_the_text():
    fd = define(bias_and_residual, [whole(9, 8), whole(8, 8), whole(8), whole(9, 8)], matmul_expr_eval=False)
    sizes = (8192, 3072, 4096), (12288, 1536, 5000)
    plans = [fd.compile_for([meta(m, k), meta(n, k), meta(n), meta(m, n)], target="sm_90") for m, n, k in sizes]
    assert plans[0].kernels[0].source == plans[1].kernels[0].source


# ---- Epilogues


def test_several_outputs_and_side_inputs():
    def body(ops, x, w, bias, by_row, by_column, whole_tile, scale):
        y = ops.linear(x, w, bias)
        z = ops.mul(ops.add(ops.mul(y, spread(ops, by_row, y, [0])), spread(ops, by_column, y, [1])), scale)
        return y, ops.where(whole_tile, z, 0.0), ops.gt(z, 3.0), narrow(ops, ops.relu(z))

    check(
        body,
        [
            whole(150, 64),
            whole(200, 64),
            whole(200),
            whole(150),
            whole(200).float(),
            sample(150, 200, dtype=torch.bool),
            0.5,
        ],
    )


@pytest.mark.parametrize("columns", [136, 100, 75])
def test_an_activation(columns):
    def body(ops, x, w, bias):
        y = ops.mul(ops.linear(x, w, bias), 0.1)
        return narrow(ops, ops.mul(y, ops.add(ops.erf(y), 1.0)))

    check(body, [whole(2, 70, 64), whole(columns, 64), whole(columns)], **ROUNDED)


@pytest.mark.parametrize("keeps_both", [False, True])
def test_a_gate_is_one_kernel(keeps_both):
    def body(ops, x, gate, up, bias):
        sides = ops.linear(x, gate), ops.linear(x, up, bias)
        return narrow(ops, ops.mul(ops.relu(sides[0]), sides[1])), *(sides if keeps_both else ())

    assert "in 2 panels" in check(body, [whole(150, 72), whole(200, 72), whole(200, 72), whole(200)])


@pytest.mark.parametrize("transposed", [False, True], ids=["n", "t"])
def test_a_gate_of_one_weight(transposed):
    def body(ops, x, w, bias):
        y = ops.linear(x, w, bias)
        gate, up = (ops.slice(y, [0, first], [150, first + 136]) for first in (0, 136))
        return narrow(ops, ops.mul(ops.relu(gate), up)), y

    assert "in 2 panels" in check(body, [whole(150, 72), matrix(272, 72, transposed=transposed), whole(272)])


def heads_of(ops, x, w, width):
    return ops.reshape(ops.linear(x, w), [2, 70, -1, width])


def halves_swapped(ops, heads, width):
    low, high = (ops.slice(heads, [0, 0, 0, first], [2, 70, 9, first + width // 2]) for first in (0, width // 2))
    return ops.cat([ops.neg(high), ops.cast(low, DataType.Float)], 3)


def neighbours_swapped(ops, heads, width):
    even, odd = (ops.slice(heads, [0, 0, 0, first], [2, 70, 9, width], [1, 1, 1, 2]) for first in (0, 1))
    pairs = [ops.broadcast(each, [False] * 4 + [True]) for each in (ops.neg(odd), ops.cast(even, DataType.Float))]
    return ops.reshape(ops.cat(pairs, 4), [2, 70, -1, width])


@pytest.mark.parametrize("width", [32, 64, 128])
@pytest.mark.parametrize("swapped", [halves_swapped, neighbours_swapped])
def test_a_rotation_into_heads(swapped, width):
    def body(ops, x, w, cos, sin):
        heads = heads_of(ops, x, w, width)
        cos, sin = (spread(ops, each, heads, [1, 3]) for each in (cos, sin))
        turned = narrow(ops, ops.add(ops.mul(heads, cos), ops.mul(swapped(ops, heads, width), sin)))
        return ops.stride_order(ops.permute(turned, [0, 2, 1, 3]), [3, 2, 1, 0])

    check(body, [whole(2, 70, 64), whole(3 * width, 64), whole(70, width), whole(70, width)])


def test_a_rotation_across_tiles_has_its_own_kernel():
    def body(ops, x, w):
        heads = heads_of(ops, x, w, 96)
        return ops.add(heads, halves_swapped(ops, heads, 96))

    check(body, [whole(2, 70, 64), whole(6 * 96, 64)], kernels=2)


@pytest.mark.parametrize(("heads", "width"), [(5, 16), (3, 64), (3, 128), (1, 100)])
def test_a_norm_of_each_head(heads, width):
    def body(ops, x, w, gain):
        y = ops.cast(heads_of(ops, x, w, width), DataType.Float)
        scale = ops.rsqrt(ops.add(ops.sum(ops.mul(y, y), [3], keepdim=True), 1.0))
        return narrow(ops, ops.mul(ops.mul(y, scale), gain))

    check(body, [whole(2, 70, 64), whole(heads * width, 64), whole(width)], **ROUNDED)


def test_a_norm_of_long_rows_has_its_own_kernel():
    def body(ops, x, w, gain):
        return rms_norm(ops, ops.linear(x, w), gain)

    check(body, [whole(70, 64), whole(520, 64), whole(520)], kernels=2, **ROUNDED)


def test_a_sum_of_products():
    def body(ops, a, b, c, d, e, f, bias):
        low_rank = ops.mul(ops.matmul(c, d), 2.0)
        return narrow(ops, ops.add(ops.add(ops.linear(a, b, bias), low_rank), ops.matmul(e, f)))

    operands = [whole(150, 72), whole(136, 72), whole(150, 8), whole(8, 136), matrix(150, 130, transposed=True)]
    small = [each.clamp(-1, 1) if each.is_contiguous() else each for each in (*operands, whole(130, 136))]
    assert "in 6 steps" in check(body, [*small, whole(136)])


@pytest.mark.parametrize("axes", [[2], [0, 1], [0, 1, 2]], ids=["rows", "columns", "all"])
@pytest.mark.parametrize("reduction", ["sum", "max", "min"])
@pytest.mark.parametrize("columns", [264, 131])
def test_a_product_that_is_only_reduced_is_never_stored(reduction, axes, columns):
    def body(ops, a, b, shift):
        return getattr(ops, reduction)(ops.sub(shift, ops.matmul(a, b)), axes)

    # What lies beyond the edges is zero, which would be the largest or the smallest.
    shift = whole(columns).float() + (-1000 if reduction == "max" else 1000 if reduction == "min" else 1)
    plan = check(body, [matrix(2, 70, 40), matrix(2, 40, columns), shift], kernels=2)
    assert "nvfuser_matmul_sub" in plan


def losses(ops, x, w, bias, labels, words=None):
    logits = ops.cast(ops.linear(x, w, bias), DataType.Float)
    logits = ops.slice(logits, [0, 0], [150, words]) if words else logits
    shifted = ops.sub(logits, ops.max(logits, [1], keepdim=True))
    logs = ops.sub(shifted, ops.log(ops.sum(ops.exp(shifted), [1], keepdim=True)))
    return ops.take_along_axis(logs, labels, 1)


@pytest.mark.parametrize("words", [None, 595], ids=["whole", "padded"])
def test_a_loss_holds_no_logits(words):
    bias = whole(600)
    bias[128:400] = -torch.inf  # whole tiles are masked
    inputs = [whole(150, 64), whole(600, 64), bias, torch.randint(595, (150, 1), device=DEVICE)]
    check(lambda *given: losses(*given, words), inputs, kernels=3, rtol=1e-5, atol=1e-4)
    fd = define(losses, inputs)
    plan = fd.compile_for(
        [meta(8192, 2048), meta(128256, 2048), meta(128256), meta(8192, 1, dtype=torch.int64)], target="sm_90"
    )
    assert "writes 98.5 MB" in str(plan)


@pytest.mark.parametrize(
    ("first_step", "rows", "columns"),
    [
        (lambda ops, y, labels: ops.take_along_axis(y, labels, 1), 150, 96),
        (lambda ops, y, labels: ops.sum(ops.slice(y, [0, 0], [150, 93]), [1]), 150, 96),
        (lambda ops, y, labels: ops.sum(y, [0]), 32, 264),
    ],
    ids=["pick", "padded row", "column"],
)
def test_a_lone_partial_result_that_is_reduced_again(first_step, rows, columns):
    def body(ops, a, b, labels):
        found = first_step(ops, ops.cast(ops.matmul(a, b), DataType.Float), labels)
        return found, ops.min(found)

    labels = torch.randint(columns, (rows, 1), device=DEVICE)
    check(body, [matrix(rows, 40), matrix(40, columns), labels], kernels=None)


def test_a_side_input_whose_offsets_differ_only_inside_their_digits():
    def body(ops, a, b, side):
        return ops.add(ops.permute(ops.matmul(a, b), [2, 1, 0]), ops.reshape(side, [100, 200, 2]))

    check(body, [matrix(2, 200, 8), matrix(2, 8, 100), whole(2, 200, 100)])


def test_a_pick_does_not_read_what_a_scatter_has_overwritten():
    x, w, base = whole(150, 64), whole(128, 64), whole(150, 128).float()
    index = torch.zeros(150, 1, dtype=torch.int64, device=DEVICE)
    before = (x.float() @ w.float().T).amax(0) + base
    with FusionDefinition() as fd:
        for name, value in FORCED.items():
            setattr(fd._options, name, value)
        ops, (own, weight, updated, zeros) = fd.ops, map(fd.from_pytorch, (x, w, base, index))
        total = ops.add(ops.max(ops.linear(own, weight), [0], keepdim=True), updated)
        scattered = ops.scatter(updated, zeros, 0.0, 1)
        fd.add_output(scattered, updated)
        fd.add_output(total)
        fd.add_output(ops.gather(total, ops.cast(ops.slice(scattered, [0, 0], [150, 1]), DataType.Int), 1))
    assert_equal(execute(fd, [x, w, base, index]), [before, before[:, :1]])
    assert "nvfuser_matmul" in plan_of(fd)


def rolled(ops, x):
    for cut in range(1, 20):
        pieces = [ops.slice(x, [0, cut], [150, 128]), ops.slice(x, [0, 0], [150, cut])]
        x = ops.sign(ops.add(x, ops.cat(pieces, 1)))
    return x


def shuffled(ops, x):
    for shape in [[25, 768], [3, 6400], [96, 200]] * 8:
        x = ops.neg(ops.reshape(ops.permute(ops.reshape(x, shape), [1, 0]), [150, 128]))
    return x


def counted_down(ops, x):
    for _ in range(6000):
        x = ops.abs(ops.sub(x, 1.0))
    return x


@pytest.mark.parametrize("follows", [False, True], ids=["beside", "after"])
@pytest.mark.parametrize("chain", [rolled, shuffled, counted_down])
def test_a_chain_that_no_kernel_could_evaluate_whole(chain, follows):
    """To try would take exponential time, or overflow the stack."""

    def body(ops, x, w, side):
        return chain(ops, ops.linear(x, w)) if follows else ops.add(ops.linear(x, w), chain(ops, side))

    inputs = [meta(150, 64), meta(128, 64), meta(150, 128)]
    assert define(body, inputs, **FORCED)._executor.library_products(inputs, SMALL_GPU) == {}


@pytest.mark.parametrize("reads_it", [False, True])
def test_an_update_in_place(reads_it):
    x, w, total = whole(150, 136), whole(136, 136), whole(150, 136)
    expected = total + torch.nn.functional.linear((total if reads_it else x).float(), w.float()).to(BF16)
    with FusionDefinition() as fd:
        for name, value in FORCED.items():
            setattr(fd._options, name, value)
        own, weight, updated = map(fd.from_pytorch, (x, w, total))
        fd.add_output(narrow(fd.ops, fd.ops.add(updated, fd.ops.linear(updated if reads_it else own, weight))), updated)
    execute(fd, [x, w, total], kernels=2 if reads_it else 1)
    assert_equal(total, expected)


def test_kernels_that_need_each_others_results():
    def body(ops, x, first, second):
        a = ops.linear(x, first)
        hidden = narrow(ops, ops.sign(a))
        b = ops.linear(hidden, second)
        return (
            ops.add(a, ops.abs(b)),
            ops.sum(ops.mul(hidden, 2.0), [0]),
            ops.sub(a, spread(ops, ops.max(b, [1]), a, [0])),
        )

    check(body, [whole(150, 64), whole(136, 64), whole(136, 136)], kernels=None)


# ---- What is left to the library


def with_relu(ops, x, w):
    return narrow(ops, ops.relu(ops.linear(x, w)))


@pytest.mark.parametrize(
    ("body", "inputs", "target", "reason"),
    [
        (linear, [meta(8192, 4096), meta(4096, 4096)], "sm_90", "the library is as quick alone"),
        (with_relu, [meta(512, 4096), meta(512, 4096)], "sm_90", "too few tiles"),
        (with_relu, [meta(3072, 65536), meta(768, 65536)], "sm_90", "expected to be quicker"),
        (with_relu, [meta(8192, 1020), meta(4096, 1020)], "sm_90", "multiples of 16 bytes"),
        (
            with_relu,
            [meta(8192, 1024, dtype=torch.float32), meta(4096, 1024, dtype=torch.float32)],
            "sm_90",
            "not 16-bit",
        ),
        (with_relu, [meta(2**31, 8), meta(8, 8)], "sm_90", "32-bit coordinates"),
        (with_relu, [meta(8192, 1024), meta(4096, 1024)], "sm_100", "only for Hopper"),
        (with_relu, [meta(8192, 1024), meta(4096, 1024)], "sm_80", "only for Hopper"),
    ],
)
def test_the_plan_says_why_the_library_runs_a_product(body, inputs, target, reason):
    assert reason in str(define(body, inputs).compile_for(inputs, target=target))


def test_a_residual_fuses_before_a_norm_only_if_that_saves_traffic():
    def block(ops, x, w, residual):
        total = ops.cast(ops.add(ops.linear(x, w), residual), DATA_TYPES[dtype])
        return total, narrow(ops, ops.softmax(total, 1))

    for dtype, fuses in (BF16, True), (torch.float32, False):
        inputs = [meta(25216, 1536), meta(384, 1536), meta(25216, 384, dtype=dtype)]
        assert ("nvfuser_matmul" in str(define(block, inputs).compile_for(inputs))) == fuses


@pytest.mark.parametrize(("words", "depth"), [(32000, 4096), (50304, 2048), (152064, 8192)])
def test_by_default_logits_that_are_only_reduced_are_not_stored(words, depth):
    def log_sum_exp(ops, x, w):
        logits = ops.cast(ops.linear(x, w), DataType.Float)
        peak = ops.max(logits, [1], keepdim=True)
        return ops.add(ops.log(ops.sum(ops.exp(ops.sub(logits, peak)), [1], keepdim=True)), peak)

    inputs = [meta(8192, depth), meta(words, depth)]
    assert "library call" not in str(define(log_sum_exp, inputs).compile_for(inputs))


def test_a_product_of_many_tiles_shares_its_operands_in_a_cluster():
    inputs = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in ((8192, 2048), (128256, 2048))]
    fd = define(lambda ops, x, w: ops.max(ops.linear(x, w), [1]), inputs)
    assert "a cluster of 2 shares" in str(fd.compile_for(inputs, "H100"))


def test_the_default_and_its_switch(monkeypatch):
    inputs = [meta(8192, 1024), meta(4096, 1024)]
    assert "nvfuser_matmul_relu" in str(define(with_relu, inputs).compile_for(inputs, target="sm_90"))
    monkeypatch.setenv("NVFUSER_DISABLE", "fuse_matmul")
    assert "an option leaves" in str(define(with_relu, inputs).compile_for(inputs, target="sm_90"))
