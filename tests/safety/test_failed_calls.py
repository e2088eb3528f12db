"""What a call that is refused, or that fails midway, leaves behind."""

from unittest import mock

import pytest
import torch
from support import DEVICE, assert_equal, define, execute, sample
from test_updates import define_updates, whole_numbers
from torch.utils._python_dispatch import TorchDispatchMode

from nvfuser import _library


def test_a_refused_call_draws_no_random_numbers():
    x = sample(4, 6)
    fd = define(lambda ops, x, y: ops.add(ops.rand_like(x), y), [x, x])
    generator = torch.cuda.default_generators[0] if DEVICE == "cuda" else torch.default_generator
    refused = [x, x.double()], [x, x[0]], [x, sample(4, 5)], [x, x.T.contiguous().T], [x, 1.0]
    for _ in ("cold", "warm"):
        before = generator.get_state()
        for inputs in refused:
            with pytest.raises(RuntimeError):
                fd.execute(inputs)
            assert torch.equal(generator.get_state(), before)
        execute(fd, [x, x])
        assert not torch.equal(generator.get_state(), before)


class Steps:
    """Multiplies matrices, and then makes three sums in two launches. The second updates x and y."""

    def __init__(self):
        self.inputs = whole_numbers(7, 40), whole_numbers(9, 30), whole_numbers(5, 5)

        def returns(ops, x, y, w, new_x, new_y):
            product = ops.matmul(w, w)
            return [ops.sum(new_x, [1]), ops.sum(new_y, [1]), ops.sum(product, [1])]

        self.fd = define_updates(lambda ops, x, y, w: [ops.add(x, 1), ops.add(y, 1)], self.inputs, returns=returns)

    def written_before(self, error):
        """How many inputs a call wrote before it failed, having checked that just their versions rose."""
        before = [(each.clone(), each._version) for each in self.inputs]
        with pytest.raises(error, match="planted"):
            self.fd.execute(self.inputs)
        changes = [not torch.equal(each, old) for each, (old, _) in zip(self.inputs, before, strict=True)]
        assert [each._version > old for each, (_, old) in zip(self.inputs, before, strict=True)] == changes
        return sum(changes)

    def check_next_call(self):
        x, y, w = self.inputs
        expected = [(x + 1).sum(1), (y + 1).sum(1), (w @ w).sum(1)]
        assert_equal(execute(self.fd, self.inputs, kernels=2), expected)


class FailingAllocation(TorchDispatchMode):
    def __init__(self, fatal=None, error=None):
        super().__init__()
        self.count, self.fatal, self.error, self.bytes = 0, fatal, error, []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in (torch.ops.aten.empty_strided.default, torch.ops.aten.mm.default):
            self.count += 1
            if self.count == self.fatal:
                raise self.error("planted")
        result = function(*args, **kwargs or {})
        self.bytes += [result.nbytes] if function is torch.ops.aten.empty_strided.default else []
        return result


@pytest.mark.skipif(DEVICE == "cuda", reason="allocation on a GPU skips the dispatcher")
@pytest.mark.parametrize("error", [torch.OutOfMemoryError, KeyboardInterrupt])
def test_wherever_an_allocation_fails_nothing_has_been_written(error):
    steps, written = Steps(), []
    with FailingAllocation() as allocations:
        steps.fd.execute(steps.inputs)
    for number in range(allocations.count):
        with FailingAllocation(number + 1, error):
            written.append(steps.written_before(error))
        steps.check_next_call()
    assert written == [0] * 4


def test_intermediates_after_the_first_write_take_turns_in_one_allocation():
    x = whole_numbers(300, 400)

    def returns(ops, x, value):
        for _ in range(5):
            value = ops.segment_set(ops.add(value, 1))
        return ops.neg(value)

    old = x.clone()
    fd = define_updates(lambda ops, x: ops.add(x, 1), [x], returns=returns)
    assert_equal([*execute(fd, [x], kernels=6), x], [-(old + 6), old + 1])
    if DEVICE == "cpu":  # allocation on a GPU skips the dispatcher
        with FailingAllocation() as allocations:
            fd.execute([x])
        assert allocations.bytes == [
            2 * x.nbytes,
            x.nbytes,
            x.nbytes,
        ]  # with what the first kernel makes, and the output


def test_ctrl_c_in_a_library_call_has_changed_no_input():
    steps = Steps()
    with mock.patch.dict(_library.FUNCTIONS, matmul=mock.Mock(side_effect=KeyboardInterrupt("planted"))):
        assert steps.written_before(KeyboardInterrupt) == 0
    steps.check_next_call()
