"""Faults that the fuzzer found, each cut down to a few ops."""

import pytest
from support import assert_equal, execute, sample

from nvfuser import FusionDefinition


@pytest.mark.parametrize("y_shape", [(4, 4), (3, 4, 4)])
def test_an_update_through_a_temporary_beside_one_that_reads_its_target(y_shape):
    a, b = sample(4, 4), sample(*y_shape)
    expected = [-a.t(), a + b]
    with FusionDefinition() as fd:
        x, y = fd.from_pytorch(a), fd.from_pytorch(b)
        fd.add_output(fd.ops.neg(fd.ops.permute(x, [1, 0])), alias_input=x)
        fd.add_output(fd.ops.add(x, y), alias_input=y)
    execute(fd, [a, b])
    assert_equal([a, b], expected)
