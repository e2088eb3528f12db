"""`==`, `!=` and truth on a definition's values: elementwise or an error, while lists and dicts still find them."""

import operator

import numpy as np
import pytest
import torch
from support import DEVICE, assert_equal, execute

import nvfuser
import nvfuser_direct
from nvfuser import DataType

both_modules = pytest.mark.parametrize("module", [nvfuser, nvfuser_direct], ids=lambda module: module.__name__)
UNKNOWN = "neither true nor false|was tested for truth|cannot work on the elements"


@both_modules
def test_equality_as_an_operand_compares_elements(module):
    def conditions(a, b, s, t):
        pairs = [(a, b), (a, a), (a, s), (s, b), (a, 3), (2.0, a), (np.float32(3), b), (s, t), (s, 3), (a == b, a == 3)]
        return [compare(*pair) for pair in pairs for compare in (operator.eq, operator.ne)]

    x, y = torch.tensor([[0, 2, 3, torch.nan], [0, 5, 3, 1]], device=DEVICE)
    with module.FusionDefinition() as fd:
        a, b, s, t = fd.from_pytorch(x), fd.from_pytorch(y), fd.define_scalar(), fd.define_scalar()
        for condition in conditions(a, b, s, t):
            fd.add_output(fd.ops.where(condition, fd.ops.add(a, 10.0), b))
        fd.add_output(a == b)
    on_host = conditions(x.cpu().numpy(), y.cpu().numpy(), 3.0, 4.0)
    expected = [torch.where(torch.as_tensor(each, device=DEVICE), x + 10, y) for each in on_host]
    assert_equal(execute(fd, [x, y, 3.0, 4.0]), [*expected, x == y])


def test_a_comparison_is_a_handle_and_is_built_once():
    with nvfuser.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        same = a == b
        assert (isinstance(same, nvfuser.Tensor), same.ndim) == (True, 1)
        assert isinstance(a.size(0) != b.size(0), nvfuser.Scalar)
        fd.add_output((same & (a != 0)) + ~same * 2)
    assert repr(fd).count("ops.eq(") == 1
    x, y = torch.tensor([[0.0, 2, 3], [0, 5, 3]], device=DEVICE)
    assert execute(fd, [x, y])[0].tolist() == [0, 2, 1]


@both_modules
def test_lists_and_dicts_find_values_and_add_nothing(module):
    with module.FusionDefinition() as fd:
        a, b, s = fd.define_tensor([-1]), fd.define_tensor([-1]), fd.define_scalar()
        fd.add_output(a)
        before = repr(fd)
        assert ([s, a, None, "b", b].index(b), b in [a, s], s in (a, b, s), b in [a == b]) == (4, False, True, False)
        assert [a, b] == [a, b] != [b, a]
        assert ({a: 1, b: 2, s: 3}[b], len({a, b, a})) == (2, 2)
        assert repr(fd) == before
    assert a == a
    assert a != b
    assert [a, b].index(b) == 1


UNDECIDABLE = {
    "if": lambda ops, a, b, s: a if a else b,
    "not": lambda ops, a, b, s: ops.where(not ops.gt(a, 0), a, b),
    "and": lambda ops, a, b, s: ops.gt(a, 0) and ops.gt(b, 0),
    "or of tests for numbers": lambda ops, a, b, s: (a == 0) or (a == 1),
    "and of tests for tensors": lambda ops, a, b, s: (a == b) and ops.gt(a, 0),
    "chained equality": lambda ops, a, b, s: a == b == s,
    "a scalar": lambda ops, a, b, s: a if s else b,
    "a size": lambda ops, a, b, s: a if a.size(0) == 1 else b,
    "a shape": lambda ops, a, b, s: a if a.shape() == [3] else b,
    "an operand's truth": lambda ops, a, b, s: [same := a == b, ops.logical_not(same), bool(same)][0],
}


@both_modules
@pytest.mark.parametrize("body", UNDECIDABLE.values(), ids=UNDECIDABLE)
def test_what_only_a_run_could_decide_is_refused(module, body):
    with pytest.raises(TypeError, match=UNKNOWN), module.FusionDefinition() as fd:
        fd.add_output(body(fd.ops, fd.define_tensor([-1]), fd.define_tensor([-1]), fd.define_scalar()))


@pytest.mark.parametrize("formula", [lambda t: 0 < t < 1, lambda t: max(t, -t), lambda t: sorted([t, -t])[0]])
def test_chained_comparisons_and_pythons_max_are_refused(formula):
    with pytest.raises(TypeError, match=UNKNOWN), nvfuser.FusionDefinition() as fd:
        fd.add_output(formula(fd.define_tensor([-1])))


@both_modules
@pytest.mark.parametrize("data", [torch.ones(3), np.ones(3)], ids=["torch", "numpy"])
def test_equality_with_an_array_is_refused(module, data):
    with module.FusionDefinition() as fd:
        a = fd.define_tensor([-1])
        for condition in a == data, data != a:
            with pytest.raises(TypeError, match="must be a tensor, a scalar or a number"):
                fd.ops.where(condition, a, 0.0)
        fd.add_output(a)


@both_modules
def test_a_constant_has_its_own_truth(module):
    with module.FusionDefinition() as fd:
        zero, two = fd.define_scalar(0), fd.define_scalar(2, DataType.Int32)
        assert [*map(bool, (zero, two, two == 2, two == 3, two != 3))] == [False, True, True, False, True]
        fd.add_output(two)


def test_axes_compare_as_plain_objects():
    with nvfuser_direct.FusionDefinition() as fd:
        first, second = fd.define_tensor([-1, -1]).get_loop_domain()
    assert all((first, second))
    assert (first == second) is False


@both_modules
def test_and_or_and_not_of_an_equality_are_refused(module):
    with module.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        other = fd.ops.gt(a, 2.0)
        for condition in lambda: (a == b) or other, lambda: (a != b) and other, lambda: not (a == b):  # noqa: SIM201
            with pytest.raises(TypeError, match="cannot work on the elements"):
                condition()
        assert (bool(a == b) or a in [b, a]) is True
