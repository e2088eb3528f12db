"""Casts and type promotion."""

import itertools

import pytest
import torch
from support import DATA_TYPES, assert_equal, define, dtype_name, edge_values, execute, on_both_evaluators, run, sample

from nvfuser import DataType

F64, F32, F16, BF16 = torch.float64, torch.float32, torch.float16, torch.bfloat16
I64, I32, BOOL = torch.int64, torch.int32, torch.bool


def defined_part(result, source):
    """Casting a float that an integer type cannot hold is undefined."""
    if not source.is_floating_point() or result.is_floating_point() or result.is_complex() or result.dtype == BOOL:
        return result.cpu()
    limits = torch.iinfo(result.dtype)
    return result.cpu()[(source.double() > limits.min) & (source.double() < limits.max)]


@on_both_evaluators
@pytest.mark.parametrize("source", DATA_TYPES, ids=dtype_name)
def test_cast_to_every_type(device, source, evaluate):
    ties = torch.tensor([257, 259, 2049, 2051, 65519, 65520, 2**24 + 1, 2**24 + 3])
    x = torch.cat([edge_values(source), ties.to(source)])
    outputs = evaluate(lambda ops, x: [ops.cast(x, each) for each in DATA_TYPES.values()], [x.to(device)])
    for target, output in zip(DATA_TYPES, outputs, strict=True):
        assert_equal(defined_part(output, x), defined_part(x.to(target), x))
        if target.is_floating_point:
            assert_equal(output.cpu()[x == 0].signbit(), x.to(target)[x == 0].signbit())


@pytest.mark.parametrize("dtype", [F16, BF16], ids=dtype_name)
def test_every_16_bit_value_widens_and_every_tie_rounds_to_even(device, dtype):
    narrow = torch.arange(-(2**15), 2**15, device=device).short().view(dtype)
    ties = (narrow.double() / 2 + narrow.roll(1).double() / 2).float()
    outputs = run(lambda ops, a, b: [ops.cast(a, DataType.Float), ops.cast(b, DATA_TYPES[dtype])], [narrow, ties])
    assert_equal(outputs, [narrow.float(), ties.to(dtype)])


@on_both_evaluators
def test_a_cast_in_the_middle_of_a_fusion_rounds(evaluate):
    x = sample(40) * 100
    stops = [F16, BF16, I32, BOOL]
    outputs = evaluate(lambda ops, x: [ops.cast(ops.cast(x, DATA_TYPES[each]), DataType.Float) for each in stops], [x])
    assert_equal(outputs, [x.to(each).float() for each in stops])


@on_both_evaluators
def test_tensors_promote_as_in_torch_except_that_16_bit_arithmetic_stays_float(evaluate):
    tensors = [sample(5, dtype=dtype) for dtype in DATA_TYPES]
    outputs = evaluate(lambda ops, *xs: [ops.add(a, b) for a, b in itertools.combinations(xs, 2)], tensors)
    for (a, b), output in zip(itertools.combinations(tensors, 2), outputs, strict=True):
        promoted = torch.promote_types(a.dtype, b.dtype)
        promoted = F32 if promoted.is_floating_point and promoted.itemsize < 4 else promoted
        assert_equal(output, a.to(promoted) + b.to(promoted))


# A tensor's dtype, a rank-0 tensor's dtype or a number, and the dtype of their product.
MIXED_TIERS = [
    (F32, F64, F32),
    (F32, 2.5, F32),
    (F16, F64, F32),
    (BF16, 2.5, F32),
    (F64, 3, F64),
    (I32, I64, I32),
    (I32, 3, I32),
    (I32, True, I32),
    (I64, 2.5, F64),
    (I32, F64, F64),
    (I64, F16, F32),
    (BOOL, 3, I64),
    (BOOL, I32, I32),
    (BOOL, True, BOOL),
]


@on_both_evaluators
def test_a_lower_tier_counts_only_if_its_kind_is_higher(evaluate):
    pairs = [
        (sample(5, dtype=first), sample(dtype=second) if isinstance(second, torch.dtype) else second)
        for first, second, _ in MIXED_TIERS
    ]
    outputs = evaluate(lambda ops, *xs: list(map(ops.mul, xs[::2], xs[1::2])), list(itertools.chain(*pairs)))
    expected = [
        a.to(dtype) * torch.as_tensor(b, dtype=dtype, device=a.device)
        for (a, b), (*_, dtype) in zip(pairs, MIXED_TIERS, strict=True)
    ]
    assert_equal(outputs, expected)


@on_both_evaluators
def test_where_keeps_16_bit_types_and_gives_double_for_two_numbers(evaluate):
    mask, half, brain = sample(9, dtype=BOOL), sample(9, dtype=F16), sample(9, dtype=BF16)
    outputs = evaluate(
        lambda ops, mask, half, brain: [ops.where(mask, *pair) for pair in [(half, 0.1), (half, brain), (1.0, 0.5)]],
        [mask, half, brain],
    )
    assert_equal(outputs, [torch.where(mask, half, 0.1), torch.where(mask, half, brain), mask.double() / 2 + 0.5])


@on_both_evaluators
def test_comparisons_promote_first(device, evaluate):
    whole = torch.tensor([2, 3, 2**24 + 1], device=device)
    half = torch.tensor([2048.0], dtype=F16, device=device)
    outputs = evaluate(lambda ops, a, b: [ops.lt(a, 2.5), ops.eq(a, 2.0**24), ops.lt(b, 2048.5)], [whole, half])
    assert [output.tolist() for output in outputs] == [[True, False, False], [False] * 3, [True]]


@pytest.mark.parametrize("other", [torch.bfloat16, torch.float16], ids=str)
def test_a_rounding_is_skipped_only_where_it_changes_nothing(other):
    def body(ops, a, b):
        larger = ops.maximum(ops.cast(a, DataType.Float), ops.neg(ops.permute(ops.cast(b, DataType.Float), [1, 0])))
        return ops.add(ops.cast(ops.cast(larger, DataType.BFloat16), DataType.Float), 1.0)

    a, b = sample(8, 8, dtype=torch.bfloat16), sample(8, 8, dtype=other)
    fd = define(body, [a, b])
    assert_equal(execute(fd, [a, b]), torch.maximum(a.float(), -b.float().t()).bfloat16().float() + 1)
    assert ("const BFloat16 cast" in fd.last_cuda_code()) == (other != torch.bfloat16), fd.last_cuda_code()
