"""`segment` cuts a definition into definitions that, run in order, do what the whole does."""

import pytest
import torch
from support import assert_close, define, sample

from nvfuser import FusionDefinition


def scalars_sizes_and_a_write(fd):
    a, k, state = fd.define_tensor([-1, -1], True), fd.define_scalar(), fd.define_tensor([-1], True)
    peak = fd.ops.segment_set(fd.ops.max(a * k, [1], keepdim=True))
    total = fd.ops.sum(a - peak, [1]) / a.size(1)
    fd.add_output(total)
    fd.add_output(state + total, alias_input=state)
    return [sample(4, 8), 2.0, sample(4)]


def outputs_that_no_kernel_stores_by_name(fd):
    x = fd.define_tensor([-1, -1], True)
    waves = fd.ops.sin(x)
    product = fd.ops.matmul(waves, x)
    fd.add_output(fd.ops.permute(waves, [1, 0]))
    fd.add_output(product, stride_order=[0, 1])
    fd.add_output(x)
    return [sample(8, 8)]


def a_view_of_a_written_input(fd):
    x = fd.define_tensor([-1, -1], True)
    waves = fd.ops.sin(x)
    fd.add_output(fd.ops.permute(x, [1, 0]))
    fd.add_output(fd.ops.matmul(waves, waves) + 1, alias_input=x)
    return [sample(8, 8)]


def running_statistics(fd):
    x, mean, variance = fd.define_tensor([-1, -1], True), fd.define_tensor([-1], True), fd.define_tensor([-1], True)
    y, batch_mean, scale = fd.ops.batch_norm(fd.ops.segment_set(-x), None, None, mean, variance, 0.1, 1e-5, True)
    fd.add_output(-fd.ops.segment_set(y))
    fd.add_output(fd.ops.sum(fd.ops.segment_set(batch_mean)) + scale)
    return [sample(8, 4), sample(4), sample(4).abs()]


@pytest.mark.parametrize(
    "body",
    [scalars_sizes_and_a_write, outputs_that_no_kernel_stores_by_name, a_view_of_a_written_input, running_statistics],
)
def test_segments_in_order_do_what_the_whole_does(body):
    with FusionDefinition() as fd:
        inputs = body(fd)
    copies = [each.clone() if isinstance(each, torch.Tensor) else each for each in inputs]
    values = dict(zip(fd.inputs(), copies, strict=True))
    segments = fd.segment(inputs)
    assert len(segments) >= 2
    for segment in segments:
        results = segment.execute([values[segment.original_indices[index]] for index in segment.inputs()])
        values.update(zip([segment.original_indices[index] for index in segment.outputs()], results, strict=True))
    assert_close([values[index] for index in fd.outputs()], fd.execute(inputs))
    for copy, given in zip(copies, inputs, strict=True):
        if isinstance(given, torch.Tensor):
            assert_close(copy, given)


def test_one_step_has_no_segments():
    x = sample(8)
    assert define(lambda ops, x: ops.neg(x), [x]).segment([x]) == []


def test_inputs_are_checked():
    with pytest.raises(RuntimeError, match="expected 1 input, but got 0"):
        define(lambda ops, x: ops.neg(x), [sample(8)]).segment([])
