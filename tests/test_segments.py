"""`segment` cuts a definition into definitions that, run in order, do what the whole does."""

from unittest import mock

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
    copies, others = ([each.clone() if torch.is_tensor(each) else each for each in inputs] for _ in range(2))
    values = dict(zip(fd.inputs(), copies, strict=True))
    segments = fd.segment(inputs)
    assert len(segments) >= 2
    for segment in segments:
        results = segment.execute([values[segment.original_indices[index]] for index in segment.inputs()])
        values.update(zip([segment.original_indices[index] for index in segment.outputs()], results, strict=True))
    for definition, given in ((FusionDefinition(id=fd.id()), inputs), (fd, others)):
        assert_close([values[index] for index in fd.outputs()], definition.execute(given))
        assert_close(copies, given)


def test_the_definition_keeps_its_segments_and_runs_them():
    with FusionDefinition() as fd:
        x, sizes = fd.define_tensor([-1, -1], True), fd.define_vector(2)
        negated = fd.ops.segment_set(-x)
        fd.add_output(total := fd.ops.reshape(negated + x * 3, sizes))
    assert (fd.segments, fd.segment_index_space_maps, fd.map_value_to_last_used_segment) == ([], {}, {})
    first, second = fd.segment([sample(1, 6), [2, 3]])
    assert fd.segments == [first, second]
    assert sorted(fd.segment_index_space_maps[first].values()) == [x.index, negated.index]
    assert fd.segment_index_space_maps[second][second.outputs()[0]] == total.index
    assert fd.map_value_to_last_used_segment == dict.fromkeys([*fd.inputs(), negated.index], 1)
    for rows, has_same_unit_axes in ((1, True), (2, False)):
        given = sample(rows, 8)
        with mock.patch.object(first, "execute", wraps=first.execute) as spy:
            assert_close(fd.execute([given, [2 * rows, 4]]), 2 * given.view(-1, 4))
        assert spy.called == has_same_unit_axes
        assert fd.last_cuda_code().count("__global__") == 2


def test_one_step_has_no_segments():
    x = sample(8)
    assert define(lambda ops, x: ops.neg(x), [x]).segment([x]) == []


def test_inputs_are_checked():
    with pytest.raises(RuntimeError, match="expected 1 input, but got 0"):
        define(lambda ops, x: ops.neg(x), [sample(8)]).segment([])
