"""The root domains of reshapes, permutes, slices and pads, and what schedules and `IdModel` make of them."""

import math

import pytest
from support import assert_equal
from test_schedules import bind, integers, output, propagate

import nvfuser_direct as direct
from nvfuser import _C
from nvfuser_direct import BroadcastOp, FusionDefinition, Merge, ParallelType, ReshapeOp, Split, SqueezeOp, schedule


def sizes(axes):
    return [axis.extent().value() for axis in axes]


def spelt(axis, start):
    """How an axis comes of the axes `start`, which are a, b, c and so on."""
    if axis in start:
        return "abcde"[start.index(axis)]
    step = axis.definition()
    assert all(step in each.uses() for each in step.inputs())
    if type(step) is Merge:
        assert step.output(0) is axis
        return f"({spelt(step.outer(), start)}*{spelt(step.inner(), start)})"
    assert type(step) is Split
    factor, is_inner = step.attributes()
    return f"{spelt(step.input(0), start)}{'/' if is_inner else ':'}{factor}{'o' if axis is step.outer() else 'i'}"


def ops_between(x, y):
    return [] if y is x else [*ops_between(x, y.definition().input(0)), y.definition()]


@pytest.mark.parametrize(
    ("old", "new", "kinds", "transforms"),
    [
        ([4, 6], [4, -1], [], None),
        ([4, 1, 6], [4, 6], [SqueezeOp], None),
        ([4, 6], [4, 1, 6, 1], [BroadcastOp], None),
        ([1, 4], [4, 1], [SqueezeOp, BroadcastOp], None),
        ([], [1], [BroadcastOp], None),
        ([1, 1], [], [SqueezeOp], None),
        ([4, 6], [24], [ReshapeOp], ["(a*b)"]),
        ([24], [2, 3, 4], [ReshapeOp], ["a:2o", "a:2i:3o", "a:2i:3i"]),
        ([4, 6], [6, 4], [ReshapeOp], ["(a*b):6o", "(a*b):6i"]),
        ([4, 6], [2, 12], [ReshapeOp], ["a:2o", "(a:2i*b)"]),
        ([2, 3, 5, 4], [6, 5, 2, -1], [ReshapeOp], ["(a*b)", "c", "d:2o", "d:2i"]),
        ([1, 6, 1], [1, 2, 3, 1], [ReshapeOp], ["a", "b:2o", "b:2i", "c"]),
        ([4, 1, 6], [2, 1, 12], [SqueezeOp, ReshapeOp, BroadcastOp], ["a:2o", "(a:2i*b)"]),
    ],
)
def test_a_reshape_of_constant_sizes(old, new, kinds, transforms):
    data = integers(math.prod(old)).view(old)
    with FusionDefinition() as fd:
        x = fd.from_pytorch(data, static_sizes=True)
        y = output(fd, fd.ops.reshape(x, new))
    made = ops_between(x, y)
    assert [type(each) for each in made] == kinds
    for expr in made:
        result, root = expr.output(0), expr.output(0).get_root_domain()
        assert result.has_root() == bool(root) == isinstance(expr, ReshapeOp)
        if root:
            assert sizes(root) == sizes(expr.input(0).get_logical_domain())
            assert not set(root) & set(expr.input(0).get_logical_domain())
            assert [spelt(axis, root) for axis in result.get_logical_domain()] == transforms
            assert result.get_loop_domain() == result.get_logical_domain()
    assert sizes(y.get_logical_domain()) == list(data.reshape(new).shape)
    assert_equal(fd.validate([data]), data.reshape(new))


def test_special_operands():
    with FusionDefinition() as fd:
        empty = fd.ops.reshape(fd.define_tensor([0, 4]), [2, 0, 3])
        assert (empty.definition().op_name(), type(empty.definition())) == ("full", direct.Expr)
        assert sizes(empty.get_logical_domain()) == [2, 0, 3]
        x = fd.define_tensor([5, 6])
        assert sizes(fd.ops.reshape(fd.ops.sum(x, [0]), [2, 3]).get_root_domain()) == [6]
        with pytest.raises(RuntimeError, match=r"reshape: sizes \[4, -1\] do not fit the 30 elements"):
            fd.ops.reshape(x, [4, -1])


def test_a_reshape_of_run_time_sizes_has_no_transforms():
    with FusionDefinition() as fd:
        x, known = fd.define_tensor([-1, 1, 6]), fd.define_tensor([4, 6])
        results = fd.ops.reshape(x, [x.size(0), 2, 3]), fd.ops.reshape(known, [x.size(0), -1])
    for operand, y in zip((x, known), results, strict=True):
        assert [type(each) for each in ops_between(operand, y)] == [ReshapeOp]
        assert len(y.get_root_domain()) == operand.ndim
        assert [axis.definition() for axis in y.get_logical_domain()] == [None] * y.ndim


def test_other_ops_that_have_a_root_domain():
    with FusionDefinition() as fd:
        x = fd.define_tensor([4, 5, 6])
        permuted = fd.ops.permute(x, [2, 0, 1])
        resized = fd.ops.slice(x, [0, 1, 0], [4, 3, 6]), fd.ops.pad(x, [0, 0, 1, 2])
        others = fd.ops.neg(x), fd.ops.cat([x, x], 0), fd.ops.sum(x, [0]), x
    assert [spelt(axis, permuted.get_root_domain()) for axis in permuted.get_logical_domain()] == ["c", "a", "b"]
    for y in resized:
        assert sizes(y.get_root_domain()) == [4, 5, 6]
        assert [a is b for a, b in zip(y.get_root_domain(), y.get_logical_domain(), strict=True)] == [True, False, True]
    assert not any(each.has_root() or each.get_root_domain() for each in others)


def test_a_root_domain_is_no_schedule_and_follows_its_op_into_a_cache():
    data = integers(4, 6)
    with FusionDefinition() as fd:
        y = output(fd, fd.ops.permute(fd.ops.reshape(fd.from_pytorch(data, static_sizes=True), [8, 3]), [1, 0]))
        assert not _C.is_scheduled(fd.fusion)
        root = y.get_root_domain()
        assert (y.cache_before().get_root_domain(), y.has_root()) == (root, False)
    assert_equal(fd.manual_execute([data]), data.reshape(8, 3).T)


def test_loops_go_backward_by_the_transforms_of_the_reshape():
    data = integers(10, 21)
    with FusionDefinition() as fd:
        x = fd.from_pytorch(data, static_sizes=True)
        y = output(fd, fd.ops.neg(fd.ops.reshape(x, [5, 3, 14])))
        load, logical = x.cache_after(), x.get_logical_domain()
        # Every split is uneven, and each thread must be seen to read only its own registers.
        propagate(y.split(2, 4).split(1, 2), "grid_x", "block_z", "block_y", "serial", "block_x")
        schedule.inline_at(y, 3)
    rest = "(a:5i*b):3"
    assert [spelt(axis, logical) for axis in x.get_loop_domain()] == [
        "a:5o",
        *(rest + each for each in ("o/2o", "o/2i", "i/4o", "i/4i")),
    ]
    assert (x.get_logical_domain(), x.has_root(), load.get_compute_at_position()) == (logical, False, 3)
    assert_equal(fd.manual_execute([data]), -data.reshape(5, 3, 14))


def test_loops_go_forward_into_an_equal_reshape_and_past_another():
    data = integers(8, 12)
    with FusionDefinition() as fd:
        x = fd.ops.neg(fd.from_pytorch(data, static_sizes=True))
        y, equal, other = (output(fd, fd.ops.reshape(x, shape)) for shape in ([6, 16], [6, 16], [4, 24]))
        propagate(y.split(1, 4), "grid_x", "block_x")
        schedule.inline_most()
    assert [spelt(axis, equal.get_logical_domain()) for axis in equal.get_loop_domain()] == ["a", "b/4o", "b/4i"]
    assert (sizes(other.get_loop_domain()), x.get_compute_at_position()) == ([6, 4, 4], 3)
    assert_equal(fd.manual_execute([data]), [-data.view(6, 16), -data.view(6, 16), -data.view(4, 24)])


def test_the_operand_of_a_reshape_that_is_stretched_shares_the_merged_loops():
    inputs = matrices, row = integers(5, 3, 6), integers(18)
    with FusionDefinition() as fd:
        x, bias = (fd.from_pytorch(each, static_sizes=True) for each in inputs)
        y = output(fd, fd.ops.add(x, fd.ops.broadcast(fd.ops.reshape(bias, [3, 6]), [True, False, False])))
        load = bias.cache_after()
        propagate(y.merge(0).merge(0).split(0, 2).split(0, 4), "grid_x", "block_x")
        load.axis(-1).parallelize(ParallelType.vectorize)
        schedule.inline_most()
    assert load.get_compute_at_position() == 2
    assert_equal(fd.manual_execute(inputs), matrices + row.view(3, 6))


def test_threads_that_a_reshape_mixes_are_refused():
    data = integers(4, 6)
    with FusionDefinition() as fd:
        x = fd.ops.neg(fd.from_pytorch(data, static_sizes=True))
        for tensor in x, output(fd, fd.ops.reshape(x, [6, 4])):
            bind(tensor, "serial").axis(1).parallelize(ParallelType.block_x)
    with pytest.raises(RuntimeError, match="would read it from other threads"):
        fd.manual_execute([data])


def test_id_model_holds_root_and_intermediate_axes():
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([10, 20]) for _ in range(2))
        a, b = (output(fd, fd.ops.reshape(tensor, [20, 10])) for tensor in (x, y))
    graph = direct.idm.IdModel(fd.fusion).maybe_build_graph(direct.IdMappingMode.exact)
    are_mapped = graph.disjoint_val_sets().strict_are_mapped
    assert all(map(are_mapped, x.get_logical_domain(), a.get_root_domain()))
    flats = [each.axis(0).definition().input(0) for each in (a, b)]
    assert [are_mapped(x.axis(0), a.axis(1)), are_mapped(*flats)] == [False, False]
    graph.map_vals(a.get_root_domain()[0], b.get_root_domain()[0])
    graph.map_vals(x.axis(1), y.axis(1))
    assert [are_mapped(x.axis(0), y.axis(0)), are_mapped(*flats), are_mapped(a.axis(1), b.axis(1))] == [True] * 3
