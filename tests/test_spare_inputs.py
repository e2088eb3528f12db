"""A result is written over a spare input only when no other block, task or kernel still reads that."""

import pytest
import torch
from norms import rms_norm
from support import DEVICE, assert_equal, define, execute, plan_of, sample

from nvfuser import DataType

BF16 = torch.bfloat16
needs_products = pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() < (9, 0), reason="sm_90")


def whole(*shape, dtype=torch.float32):
    return torch.randint(-3, 4, shape, device=DEVICE).to(dtype)


def overwrite(body, inputs, kernels):
    """Compare with a run that keeps its inputs. Returns the input that each output took over, and the plan."""
    expected = execute(define(body, inputs), inputs)
    fd = define(body, inputs, spare_inputs=range(len(inputs)))
    found = execute(fd, inputs, kernels=kernels)
    assert_equal(found, expected)
    places = {x.data_ptr(): position for position, x in enumerate(inputs)}
    return [places.get(x.data_ptr()) for x in found], plan_of(fd)


def test_each_task_of_a_launch_takes_over_an_input():
    inputs = [sample(64), sample(16, 24), sample(1000)]
    taken, plan = overwrite(lambda ops, *xs: [ops.neg(x) for x in xs], inputs, kernels=1)
    assert taken == [0, 1, 2]
    assert "3 independent tasks" in plan


def test_a_task_that_takes_over_shares_a_launch_with_one_that_cannot():
    inputs = [sample(64), sample(1004)[4:].view(10, 100)[:, :96], sample(128)]
    assert overwrite(lambda ops, *xs: [ops.neg(x) for x in xs], inputs, kernels=1)[0] == [0, None, 2]


def test_a_write_waits_for_the_launch_that_reads_the_input():
    def body(ops, x, y):
        return ops.neg(ops.slice(x, [0], [2048])), ops.neg(ops.slice(y, [0], [4096]))

    assert overwrite(body, [whole(4096), whole(8192)], kernels=2)[0] == [None, 0]


def narrow(ops, x):
    return ops.cast(x, DataType.BFloat16)


PRODUCTS = {
    "input": (lambda ops, x, w: ops.linear(x, w), [(4, 64), (64, 64)]),
    "weight": (lambda ops, x, w: ops.linear(x, w), [(32, 32), (32, 32)]),
    "residual": (lambda ops, x, w: narrow(ops, ops.add(ops.linear(x, w), x)), [(4, 64), (64, 64)]),
    "norm": (lambda ops, x, g, w: ops.linear(narrow(ops, rms_norm(ops, x, g)), w), [(4, 64), (64,), (64, 64)]),
}


@needs_products
@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_keeps_what_its_other_blocks_read(name):
    body, shapes = PRODUCTS[name]
    assert overwrite(body, [whole(*shape, dtype=BF16) for shape in shapes], kernels=1)[0] == [None]


@needs_products
def test_a_product_takes_over_the_input_of_an_earlier_one():
    inputs = [whole(*shape, dtype=BF16) for shape in [(4, 64), (32, 64), (64, 32)]]
    assert overwrite(lambda ops, x, up, down: ops.linear(ops.linear(x, up), down), inputs, kernels=2)[0] == [0]


@needs_products
def test_a_product_waits_for_a_sibling_whose_weight_it_takes_over():
    inputs = [whole(*shape, dtype=BF16) for shape in [(16, 32), (16, 32), (32, 32)]]
    taken, _ = overwrite(lambda ops, x, *weights: [ops.linear(x, w) for w in weights], inputs, kernels=2)
    assert taken == [None, 1]
