"""Tensors beyond 32-bit offsets, and grids beyond 65,535 blocks. Without a GPU, the same tests run on small tensors."""

import fcntl
import math

import pytest
import torch
from support import DEVICE, assert_equal, define, execute
from test_schedulers import define as define_directly
from test_schedulers import edited
from test_updates import update

from nvfuser import DataType
from nvfuser_direct import ops as direct_ops

MOST_BYTES = 30 << 30
SLABS = 32


@pytest.fixture(autouse=True)
def _alone_on_the_gpu(tmp_path_factory):
    if DEVICE != "cuda":
        yield
        return
    # The workers of one run have this folder in common.
    with (tmp_path_factory.getbasetemp().parent / "huge_tensors.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        torch.cuda.empty_cache()
        if torch.cuda.mem_get_info()[0] < MOST_BYTES:
            pytest.skip("needs 30 GiB of free GPU memory")
        torch.cuda.reset_peak_memory_stats()
        yield
        torch.cuda.empty_cache()
        assert torch.cuda.max_memory_allocated() < MOST_BYTES


@pytest.fixture(params=[31, 32] if DEVICE == "cuda" else [16], ids="above 2^{}".format)
def elements(request):
    return 2**request.param


def matrix(elements, columns):
    x = torch.empty(elements // columns + 3, columns, dtype=torch.int8, device=DEVICE)
    for slab in x.chunk(SLABS):
        slab.random_(-60, 60)
    return x


def assert_rows(actual, expected_of, x):
    """A slab at a time, so that torch's own kernels and temporaries stay small."""
    assert len(actual) == len(x)
    for number, (rows, slab) in enumerate(zip(actual.chunk(SLABS), x.chunk(SLABS), strict=True)):
        assert torch.equal(rows, expected_of(slab)), f"slab {number} differs"


def run(body, *inputs):
    (output,) = execute(define(body, inputs), inputs)
    return output


ROW_BY_ROW = {
    "pointwise": (lambda ops, x: ops.neg(x), torch.neg),
    "reduction": (lambda ops, x: ops.sum(x, [1]), lambda x: x.sum(1)),
    "normalization": (lambda ops, x: ops.sub(x, ops.max(x, [1], True)), lambda x: x - x.amax(1, True)),
    "scan": (lambda ops, x: ops.cumsum(x, 1), lambda x: x.cumsum(1).to(torch.int8)),
    "cat_and_pad": (
        lambda ops, x: ops.pad(ops.cat([x, ops.slice(x, [0, 1], [x.size(0), 6])], 1), [2, 0]),
        lambda x: torch.nn.functional.pad(torch.cat([x, x[:, 1:6]], 1), [2, 0]),
    ),
    "transposition": (lambda ops, x: ops.stride_order(x, [0, 1]), lambda x: x),
}


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_rows(elements, name):
    body, expected_of = ROW_BY_ROW[name]
    for columns in (4096, 1021) if DEVICE == "cuda" else (1021,):
        x = matrix(elements, columns)
        assert_rows(run(body, x), expected_of, x)
        del x


def test_sums_of_columns_and_of_everything(elements):
    x = matrix(elements, 4096)
    totals = sum(slab.sum(0) for slab in x.chunk(SLABS))
    assert_equal(run(lambda ops, x: ops.sum(x, [0]), x), totals)
    assert_equal(run(lambda ops, x: ops.sum(x), x), totals.sum())


def test_one_row_is_normalized(elements):
    x = matrix(elements, 1).view(-1)
    x[-2] = 61
    assert_rows(run(lambda ops, x: ops.sub(x, ops.max(x, [0], True)), x), lambda slab: slab - 61, x)


def test_a_few_elements_that_lie_far_apart(elements):
    x = matrix(elements, 4096)
    flat, places = x.view(-1), [0, elements // 2 + 1, elements - 1, elements, x.numel() - 1]
    index = torch.tensor(places, device=DEVICE)
    assert run(lambda ops, x, i: ops.index_select(x, i, 0), flat, index).tolist() == [flat[i].item() for i in places]
    ends = x[:: len(x) - 1]
    assert_equal(run(lambda ops, x: ops.neg(x), ends), -torch.stack([x[0], x[-1]]))


def test_small_inputs_make_a_huge_output(elements):
    side = math.isqrt(elements) + 3
    column, row = matrix(side - 3, 1), matrix(side - 3, 1).view(-1)
    assert_rows(run(lambda ops, a, b: ops.add(a, b), column, row), lambda slab: slab + row, column)


def test_an_update_through_a_temporary(elements):
    x = matrix(elements, 4096)
    before = x.clone()
    update(lambda ops, x: ops.pad(x, [1, -1]), [x], kernels=2)
    assert_rows(x, lambda slab: torch.nn.functional.pad(slab, [1, -1]), before)


def test_random_numbers_do_not_wrap_round(elements):
    def body(ops, length):
        return ops.cast(ops.uniform(0.0, 100.0, [length]), DataType.Char)

    drawn = run(body, elements + 4096)
    assert 0 < (drawn[:4096] == drawn[-4096:]).sum() < 100
    assert 47 < drawn[-4096:].float().mean() < 52


@pytest.mark.parametrize("is_flipped", [False, True])
def test_a_grid_too_tall_for_y_goes_on_in_z(is_flipped):
    if DEVICE != "cuda" and is_flipped:
        pytest.skip("too long for the emulator")
    x = matrix(0, 70_001 * 32) if is_flipped else matrix(70_001, 1).expand(-1, 2).contiguous()
    fd = define_directly(direct_ops.neg, [x])
    params = edited(fd, [x], {"break_point": 1, "flip_grid_binding": True} if is_flipped else {"break_point": 1})
    params.vectorization_factor = params.unroll_factor_inner = 1
    params.lparams.bdimx = 32
    assert_equal(fd.manual_execute([x], params), -x)
    assert " x 2, 32 threads in" in fd.ke._runner.get_most_recent_scheduled_ir()


def test_a_grid_that_no_gpu_takes_is_refused():
    x = torch.empty(1, device="meta").expand(2**46)
    with pytest.raises(RuntimeError, match=r"too large: a kernel would need a grid of \d+ x 1 x 1 blocks"):
        define(lambda ops, x: ops.add(x, ops.iota(x.size(0))), [x]).compile_for([x])
