"""`FusionDefinition.execute` inside `torch.compile`."""

from unittest import mock

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, sample
from torch._dynamo.testing import CompileCounterWithBackend

import nvfuser
import nvfuser_direct
from nvfuser import DataType
from nvfuser._frontend import traced_writes

from .comparing import leaf

pytestmark = pytest.mark.usefixtures("on_reference")
each_backend = pytest.mark.parametrize("backend", ["nvfuser", "aot_eager", "inductor"])


def whole(function, backend="aot_eager", **options):
    """The compiled function, and what counts its graphs."""
    counter = CompileCounterWithBackend(backend)
    return torch.compile(function, backend=counter, fullgraph=True, **options), counter


def defined(write, module=nvfuser, rank=2):
    with module.FusionDefinition() as fd:
        for output in write(fd, fd.define_tensor([-1] * rank)) or ():
            fd.add_output(output)
    return fd


def scaling(factor, module=nvfuser):
    return defined(lambda fd, x: [fd.ops.mul(x, factor)], module)


@each_backend
@pytest.mark.parametrize("module", [nvfuser, nvfuser_direct])
def test_it_is_one_graph_for_all_sizes(backend, module, monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "emulate")
    fd = defined(lambda fd, x: [fd.ops.sum(x, [1]), fd.ops.mul(x, fd.define_scalar(dtype=DataType.Int))], module)
    function, counter = whole(lambda x: fd.execute([x.t(), x.shape[0]]), backend, dynamic=True)
    for x in sample(3, 4), sample(6, 5):
        with counting() as counts:
            results = function(x)
        assert_close(results, [x.sum(0), x.t() * len(x)])
        assert results[1].stride() == x.t().stride()
        assert counts["kernel_launches"] > 0
    assert counter.frame_count == 1


def sized(fd, x):
    rows, columns = x.size(0), x.size(1)
    wide = fd.ops.cat([x, fd.ops.pad(x, [1, 2])], 1)
    return [
        fd.ops.reshape(wide, [-1]),
        fd.ops.slice(x, [1, 0], [rows, columns - 1], [2, 1]),
        fd.ops.broadcast_in_dim(fd.ops.max(x, [1]), [2, rows, columns * 3 / 2], [1]),
        fd.ops.matmul(x, fd.ops.permute(x, [1, 0])),
        fd.ops.index_select(fd.ops.cumsum(x, 1), fd.ops.iota(rows - 1), 0),
        fd.ops.squeeze(fd.ops.sum(x, [0], keepdim=True), [0]),
        fd.ops.stride_order(x + 1, [0, 1]),
        fd.ops.select(x, fd.define_scalar(1), 0),
        rows * columns,
    ]


def sized_by_the_core(fd, x):
    return [fd.ops.iota(fd.ops.cast(fd.ops.ceil(fd.ops.log2(x.size(0))), DataType.Int))]


@pytest.mark.parametrize(("write", "graphs"), [(sized, 1), (sized_by_the_core, 3)])
def test_later_ops_know_the_sizes_and_strides_of_results(write, graphs):
    fd = defined(write)
    function, counter = whole(lambda x: [(y, y.shape, y.stride()) for y in fd.execute([x])], dynamic=True)
    for x in sample(6, 7), sample(9, 5), sample(17, 8):
        for (result, shape, strides), expected in zip(function(x), fd.execute([x]), strict=True):
            assert_close(result, expected)
            assert (shape, strides) == (result.shape, result.stride())
    assert counter.frame_count == graphs


@each_backend
def test_a_write_is_seen_by_the_caller_and_by_later_ops(backend):
    def step(fd, x):
        doubled = x * 2
        fd.add_output(doubled, alias_input=x)
        return [doubled, x, (before := fd.ops.neg(x)), before]

    fd = defined(step)

    def function(x):
        fd.execute([x[1:]])
        return fd.execute([x])

    ours = sample(3, 4)
    theirs = ours.clone()
    results = whole(function, backend)[0](ours)
    assert_equal([*results, ours], [*function(theirs), theirs])
    assert results[0].data_ptr() == results[1].data_ptr() == ours.data_ptr()


@each_backend
def test_each_call_draws_anew(backend):
    fd = defined(lambda fd, x: [fd.ops.uniform(fd.define_scalar(0.0), fd.define_scalar(1.0), x.shape())])

    def function(x, weight):
        first, second = (fd.execute([x])[0] for _ in range(2))
        return first @ weight, second @ weight

    fast, x, weight = whole(function, backend)[0], sample(4, 4), torch.eye(4, device=DEVICE, requires_grad=True)
    torch.manual_seed(1)
    results = [*fast(x, weight), *fast(x, weight)]
    assert len({each.sum().item() for each in results}) == 4
    torch.manual_seed(1)
    assert_close(sum(results[:2]), sum(function(x, weight)))
    gradient = torch.autograd.grad(results[:2], weight, [x, x])
    assert_close(gradient, [sum(results[:2]).t() @ x])


@pytest.mark.parametrize("backend", ["nvfuser", "aot_eager"])
def test_a_float_that_changes_is_compiled_for_once_more(backend):
    fd, x = defined(lambda fd, x: [x * fd.define_scalar()]), sample(2, 3)
    function, counter = whole(lambda x, rate: fd.execute([x, rate]), backend)
    for rate in 0.5, 0.25, -3.0, 0.1:
        assert_close(function(x, rate), [x * rate])
    assert counter.frame_count == 2


@each_backend
def test_no_cache_serves_one_definition_to_another(backend):
    function, x = torch.compile(lambda fd, x: fd.execute([x]), backend=backend, fullgraph=True), sample(2, 3)
    for factor, resets in (2.0, False), (3.0, True), (2.0, False), (4.0, False):
        assert_close(function(scaling(factor), x), [x * factor])
        if resets:
            torch.compiler.reset()


def test_equal_definitions_share_a_graph_even_before_their_first_use():
    class Doubling(nvfuser.FusionDefinition):
        def definition(self):
            self.add_output(self.define_tensor([-1, -1]) * 2.0)

    for make in Doubling, lambda: scaling(2.0, nvfuser_direct):
        (function, counter), x = whole(lambda fd, x: fd.execute([x])), sample(2, 3)
        for _ in range(3):
            assert_close(function(make(), x), [x * 2])
        assert counter.frame_count == 1


def test_a_schedule_and_options_are_kept():
    fd, x, scheduled = scaling(2.0), sample(2, 3), []
    function, _ = whole(lambda x, override: fd.execute([x], override_user_schedule=override))
    function(x, False)
    fd.schedule = lambda: scheduled.append(True)
    for override in True, False:
        assert_close(function(x, override), [x * 2])
        assert scheduled == [True] * (not override)


# Torch 2.10 cannot trace a backward pass that finds an object in its closure.
SINE = defined(lambda fd, x: [fd.ops.sin(x)])
GRADIENT_OF_SINE = defined(lambda fd, x: [fd.ops.cos(x) * fd.define_tensor([-1, -1])])


class Sine(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return SINE.execute([x])[0]

    @staticmethod
    def backward(context, gradient):
        return GRADIENT_OF_SINE.execute([*context.saved_tensors, gradient])[0]


@each_backend
def test_it_may_be_both_passes_of_a_function(backend):
    x, gradient = leaf(3, 4), sample(3, 4)
    result = whole(lambda x: Sine.apply(x), backend)[0](x)
    assert_close([result, *torch.autograd.grad(result, x, gradient)], [x.sin(), x.cos() * gradient])


@pytest.mark.parametrize("backend", ["nvfuser", "aot_eager"])
def test_a_gradient_through_it_is_refused_when_it_is_asked_for(backend):
    fd, x = scaling(2.0), leaf(2, 3)
    function, _ = whole(lambda x: (fd.execute([x])[0], x * 3), backend)
    assert_close(function(x), [x * 2, x * 3])
    assert_close(torch.autograd.grad(function(x)[1].sum(), x), [torch.full_like(x, 3)])
    with pytest.raises(RuntimeError, match="has no backward pass"):
        function(x)[0].sum().backward()


def test_a_parameter_may_be_written_but_no_tensor_with_a_history():
    fd, x = defined(lambda fd, x: fd.add_output(x * 2, alias_input=x)), leaf(2, 3)
    expected = x.detach() * 2
    whole(lambda x: fd.execute([x]), "nvfuser")[0](x)
    assert_close(x, expected)
    with pytest.raises(Exception, match="cannot come to need a gradient"):
        whole(lambda x: fd.execute([x + 1]))[0](x)


def test_bad_inputs_and_reports_are_named():
    fd, x = scaling(2.0), sample(2, 3)
    for call, message in (
        (lambda: fd.execute([x[0]]), "expected rank 2"),
        (lambda: fd.execute([x, x]), "expected 1 input, but got 2"),
        (lambda: fd.execute([x], save_repro_inputs=True), "only outside a graph"),
    ):
        with pytest.raises(Exception, match=message):
            whole(call)[0]()


@each_backend
def test_a_written_view_of_an_input_that_starts_within_its_storage(backend):
    def step(fd, x):
        for each in x, fd.define_tensor([-1, -1]):
            fd.add_output(each + 1, alias_input=each)

    fd = defined(step)

    def function(x, y):
        fd.execute([x[:2], y[:, 1:]])
        fd.execute([y[:, :2], y[:, 2:]])

    fast = whole(function, backend, dynamic=False)[0]
    for start in 2, 1:
        ours = sample(8, 4)
        theirs, other = ours.clone(), sample(3, 4)
        function(theirs[start : start + 6], expected := other.clone())
        fast(ours[start : start + 6], other)
        assert_equal([ours, other], [theirs, expected])
    with pytest.raises(Exception, match="inputs 0 and 1 are both written in place, but they overlap"):
        whole(lambda x: fd.execute([x[:, :3], x[:, 2:]]), backend)[0](other)


@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_a_clone_of_an_input_that_starts_within_its_storage(dynamic):
    fd, x = defined(lambda fd, x: fd.add_output(x + 1, alias_input=x)), sample(8, 4)[2:]

    def function(x):
        fd.execute([copy := x[:3].clone()])
        return copy

    assert_equal(whole(function, "inductor", dynamic=dynamic)[0](x), x[:3] + 1)


def test_fuse_says_that_it_cannot_trace_execute():
    fd = scaling(2)
    with pytest.raises(RuntimeError, match="input 0 has no data, because it is being traced"):
        nvfuser.fuse(lambda x: fd.execute([x]))(sample(3, 4))


@pytest.mark.parametrize("start", [0, 1])
def test_inductor_copies_a_written_input_only_if_an_offset_could_mislead_it(start):
    fd, x = defined(lambda fd, x: fd.add_output(x + 1, alias_input=x)), sample(8, 4)[start:].detach()
    function = whole(lambda x: fd.execute([x]), "inductor")[0]
    function(x)
    with mock.patch.object(traced_writes, "copyable", wraps=traced_writes.copyable) as copying:
        function(x)
    assert copying.call_count == start


def viewed(fd, x):
    rows, columns = x.size(0), x.size(1)
    return [
        fd.ops.permute(x, [1, 0]),
        x + 1,
        fd.ops.reshape(x, [-1]),
        fd.ops.squeeze(fd.ops.slice(x, [1, 0], [2, columns - 1], [1, 2]), [0]),
        fd.ops.broadcast_in_dim(fd.ops.select(x, rows - 1, 0), [2, columns], [1]),
        fd.ops.stride_order(x, [1, 0]),
    ]


@pytest.mark.parametrize("backend", ["eager", "nvfuser", "aot_eager"])
def test_a_view_of_an_input_stays_one(backend):
    fd = defined(viewed)

    def function(x):
        results = fd.execute([x])
        results[0][0] += 1
        x *= 2
        return results

    fast, counter = whole(function, backend, dynamic=True)
    for ours in sample(4, 6), sample(5, 9):
        theirs = ours.clone()
        results = fast(ours), function(theirs)
        assert_equal([*results[0], ours.neg_()], [*results[1], theirs.neg_()])
    assert counter.frame_count == 1


@each_backend
def test_a_view_shows_the_old_values_of_memory_that_is_written(backend):
    def step(fd, x):
        fd.add_output(x + 1, alias_input=x)
        return [fd.ops.permute(each, [1, 0]) for each in (x, fd.define_tensor([-1, -1]))]

    fd, x = defined(step), sample(3, 4)
    before = x.clone()
    results = whole(lambda x: fd.execute([x, x[1:]]), backend)[0](x)
    assert_equal([*results, x], [before.t(), before[1:].t(), before + 1])
