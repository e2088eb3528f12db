"""`validate` passes results that differ by a rounding, however that is magnified, and rejects those that are wrong."""

import pytest
import torch
from support import DATA_TYPES, DEVICE, define, sample
from torch.nn import functional

import nvfuser_direct
from nvfuser import DataType


def accepts(fd, inputs, outputs):
    try:
        nvfuser_direct.validate_with_auto_inferred_outputs(fd._fusion, outputs, inputs)
    except RuntimeError as error:
        assert "is wrong" in str(error)  # noqa: PT017
        return False
    return True


def is_within_tolerance(fd, inputs, result, other):
    ((atol, rtol),) = fd.getValTolerances(inputs)
    return torch.allclose(result.double(), other.double(), rtol, atol)


def with_one_changed(result, change):
    result = result.clone()
    result.view(-1)[5] += change
    return result


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_norm_followed_by_a_product(dtype):
    inputs = x, weight, gain = sample(64, 256, dtype=dtype), sample(128, 256, dtype=dtype), sample(256, dtype=dtype)
    fd = define(lambda ops, x, w, g: ops.linear(ops.cast(ops.layer_norm(x, [256], g), DATA_TYPES[dtype]), w), inputs)
    fd.validate(inputs)
    normalized = functional.layer_norm(x.double(), [256], gain.double())
    exact, rounded = normalized @ weight.double().T, normalized.to(dtype) @ weight.T
    assert not is_within_tolerance(fd, inputs, rounded, exact)
    fd.validate(inputs, [exact])
    assert accepts(fd, inputs, [exact.to(dtype)])
    short = normalized[:, 1:] @ weight.double().T[1:]
    for wrong in short.to(dtype), rounded * 1.05, with_one_changed(rounded, 1.5):
        assert not accepts(fd, inputs, [wrong])


def test_a_rounding_to_float8_ahead_of_a_sum():
    x = sample(256, 512) * 8
    fd = define(lambda ops, x: ops.sum(ops.cast(ops.cast(x * 1.1, DataType.Float8_e4m3fn), DataType.Float), [1]), [x])
    assert accepts(fd, [x], [(x * 1.1).sum(1)])
    assert not accepts(fd, [x], [(x * 1.1).sum(1).roll(1)])


STEPS = {
    "floor": (lambda ops, t: ops.floor(t), torch.floor),
    "integer": (lambda ops, t: ops.cast(t, DataType.Int), torch.Tensor.long),
    "comparison": (lambda ops, t: ops.where(t >= 3, t, 0.0), lambda t: t.where(t >= 3, 0)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("step", "in_torch"), STEPS.values(), ids=STEPS)
def test_a_last_bit_ahead_of_a_step(step, in_torch, dtype):
    x = sample(6, 16, dtype=dtype)
    x[0, 0] = torch.tensor(3.0, dtype=dtype).log()
    powers = x.exp()
    fd = define(lambda ops, x: ops.sum(step(ops, ops.exp(x)) * 100, [1]), [x])
    for direction in 0.0, 4.0:
        powers[0, 0] = x.new_tensor(3.0).nextafter(x.new_tensor(direction))
        right = (in_torch(powers) * 100).sum(1)
        assert accepts(fd, [x], [right])
    assert not accepts(fd, [x], [with_one_changed(right, 100)])


def test_exact_arithmetic_ahead_of_a_step_allows_nothing():
    x = torch.arange(12.0, device=DEVICE).view(6, 2)
    fd = define(lambda ops, x: ops.floor(ops.cast(ops.sum(x * 0.5, [1]) * 2, DataType.BFloat16)), [x])
    assert accepts(fd, [x], [x.sum(1)])
    assert not accepts(fd, [x], [with_one_changed(x.sum(1), -1)])


def test_large_terms_that_cancel():
    x = sample(8, 1000) * 1e4
    x = torch.cat([x, -x.flip(1)], 1)
    fd = define(lambda ops, x: ops.sum(x, [1]), [x])
    fd.validate([x], [x.new_zeros(8)])
    assert not accepts(fd, [x], [x.new_full((8,), 10)])


def test_an_index_at_the_edge_stays_in_range():
    table, x = sample(4), torch.tensor([0.1, 0.4, 0.6, 0.7, 0.3, 1.3333332], device=DEVICE)
    fd = define(lambda ops, t, x: ops.index_select(t, ops.cast(x * 3.0000001, DataType.Int), 0), [table, x])
    assert not accepts(fd, [table, x], [table.new_full((6,), 50)])


def test_random_numbers_and_written_inputs_are_those_before_the_run():
    x, weight = sample(32, 256), sample(32, 256, dtype=torch.bfloat16) * 4
    with nvfuser_direct.FusionDefinition() as fd:
        t, w = fd.from_pytorch(x), fd.from_pytorch(weight)
        noisy = fd.ops.add(t, fd.ops.rand_like(t))
        fd.add_output(fd.ops.linear(fd.ops.cast(noisy, DataType.BFloat16), w))
        fd.add_output(noisy, t)
    torch.manual_seed(1)
    fd.execute([updated := x.clone(), weight])
    exact, after = updated.double() @ weight.double().T, torch.rand(1, device=DEVICE)
    torch.manual_seed(1)
    fd.validate([x.clone(), weight], [exact])
    assert torch.rand(1, device=DEVICE) == after
    torch.manual_seed(1)
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        fd.validate([x.clone(), weight], [with_one_changed(exact, 8)])


def test_terms_that_cancel_exactly_in_one_order_need_not_in_another():
    x = torch.tensor([[3e7, -3e7, 0.3, -0.3]], device=DEVICE)
    fd = define(lambda ops, x: ops.sum(x, [1]), [x])
    assert accepts(fd, [x], [x.new_tensor([-0.3])])
    assert not accepts(fd, [x], [x.new_tensor([1000])])
