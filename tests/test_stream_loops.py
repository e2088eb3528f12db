"""`ParallelType.stream` cuts the work into chunks, each on a stream of its own, and changes no result."""

import contextlib
import weakref

import pytest
import torch
from support import DEVICE, as_list, assert_close, assert_equal, counting, sample

import nvfuser_direct
from nvfuser import _library
from nvfuser._streams import runner
from nvfuser_direct import DataType, FusionDefinition, ParallelType


def cut(tensor, axis, count):
    tensor.outer_split(axis, count)
    tensor.axis(axis).parallelize(ParallelType.stream)
    return tensor


def uncut(tensor, axis, count):
    return tensor


def define(body, inputs, bind=cut):
    with FusionDefinition() as fd:
        values = [fd.from_pytorch(each) if torch.is_tensor(each) else fd.define_scalar() for each in inputs]
        for output in as_list(body(fd, fd.ops, bind, *values)):
            fd.add_output(output)
    return fd


def products_of(fd, inputs):
    """The outputs, and the shapes of the operands and the result of each product."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        outputs = fd.execute(inputs, _enable_options=["host_ir_lowering"], _disable_options=["infer_contiguity"])
    return outputs, [event.input_shapes for event in profile.events() if event.name == "aten::mm"]


@pytest.mark.parametrize(("columns", "widths"), [(6, [2, 2, 2]), (7, [3, 3, 1]), (4, [2, 2])])
def test_a_product_is_a_call_for_each_chunk_which_writes_its_part(columns, widths):
    x, w = inputs = [sample(5, 7), sample(7, columns)]
    outputs, shapes = products_of(define(lambda fd, ops, cut, x, w: cut(ops.matmul(x, w), 1, 3), inputs), inputs)
    assert shapes == [[[5, 7], [7, width], [5, width]] for width in widths]
    assert_close(outputs, x @ w)


def test_ops_that_are_cut_alike_share_a_loop():
    x, w, v = inputs = [sample(6, 2), sample(2, 4), sample(4, 5)]
    fd = define(lambda fd, ops, cut, x, w, v: ops.matmul(ops.matmul(cut(x, 0, 3), w), v), inputs)
    outputs, shapes = products_of(fd, inputs)
    assert shapes == [[[2, 2], [2, 4], [2, 4]], [[2, 4], [4, 5], [2, 5]]] * 3
    assert_close(outputs, x @ w @ v)


@pytest.mark.parametrize("shape", [(12, 8), (2, 6, 8)])
def test_a_cut_that_transform_like_takes_back_through_a_reshape(shape):
    x, w = inputs = [sample(*shape), sample(8, 5)]
    with FusionDefinition() as fd:
        rows = cut(fd.ops.reshape(fd.ops.neg(fd.from_pytorch(x, static_sizes=True)), [4, 3, 8]), 0, 2)
        fd.add_output(fd.ops.matmul(rows, fd.from_pytorch(w)))
        fd.sched.transform_like(rows)
        fd.sched.parallelize_like(rows)
    outputs, shapes = products_of(fd, inputs)
    assert shapes == [[[6, 8], [8, 5], [6, 5]]] * 2
    assert_close(outputs, -x.view(4, 3, 8) @ w)


def test_an_rfactor_that_leaves_a_reduced_axis_whole():
    def body(fd, ops, cut, x):
        total = ops.sum(cut(x, 0, 2), [1, 2])
        total.rfactor([1])
        return total

    x = sample(4, 6, 8)
    assert_close(define(body, [x]).execute([x]), x.sum((1, 2)))


def test_another_axis_starts_another_loop_and_the_weights_cut_wins():
    x, w, v = inputs = [sample(6, 2), sample(2, 4), sample(4, 5)]

    def body(fd, ops, cut, x, w, v):
        return cut(ops.matmul(ops.matmul(cut(x, 0, 3), cut(w, 1, 2)), v), 0, 3)

    outputs, shapes = products_of(define(body, inputs), inputs)
    assert shapes == [[[6, 2], [2, 2], [6, 2]]] * 2 + [[[2, 4], [4, 5], [2, 5]]] * 3
    assert_close(outputs, x @ w @ v)


@pytest.mark.filterwarnings("error:An output with one or more elements was resized")
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ([4], [4, 6]),
        ([6, 4], [4]),
        ([4], [3, 4, 6]),
        ([3, 6, 4], [4, 5]),
        ([3, 6, 4], [3, 4, 5]),
        ([6, 4], [2, 3, 4, 5]),
    ],
)
def test_products_of_any_ranks_along_each_axis(left, right):
    x, w = inputs = [sample(*left), sample(*right)]
    for axis in range((x @ w).ndim):
        fd = define(lambda fd, ops, cut, x, w, axis=axis: cut(ops.matmul(x, w), axis, 2), inputs)
        assert_close(fd.execute(inputs), x @ w)


def test_a_generated_kernel_serves_every_trip():
    x = sample(12, 8)
    fd = define(lambda fd, ops, cut, x: cut(ops.softmax(ops.mul(x, 1.75), 1), 0, 3), [x])
    with counting() as counts:
        assert_close(fd.validate([x]), (x * 1.75).softmax(1))
    assert counts["kernel_launches"] == 3
    assert counts["emulator_compiles"] + counts["nvrtc_compiles"] <= 1


def mlp(fd, ops, cut, x, w, bias, k):
    hidden = ops.relu(ops.linear(ops.reshape(cut(x, 0, 2), [2, 3, 4]), w, bias))
    return ops.mul(ops.linear(hidden, w), ops.add(k, x.size(0))), hidden, ops.add(k, 1.0)


def reduced_along_the_cut(fd, ops, cut, x, w, bias, k):
    y = cut(ops.sub(x, ops.max(x, [0], keepdim=True)), 0, 4)
    return ops.sum(y, [0]), ops.cumsum(y, 0), ops.slice(y, [1, 0], [5, 4]), ops.permute(y, [1, 0]), y, y


def positions(fd, ops, cut, x, w, bias, k):
    rows = ops.broadcast(ops.iota(x.size(0)), [False, True])
    return cut(ops.add(ops.add(x, rows), ops.rand_like(x)), 0, 3)


def layouts_and_views(fd, ops, cut, x, w, bias, k):
    return cut(ops.stride_order(ops.matmul(x, w), [0, 1]), 1, 2), ops.permute(cut(x, 0, 2), [1, 0]), bias


def each_position_a_chunk(fd, ops, cut, x, w, bias, k):
    y = ops.linear(x, w, bias)
    if cut is not uncut:
        y.axis(1).parallelize(ParallelType.stream)
    return ops.topk(y, 2, 0, sorted=True)


def written_in_place(fd, ops, cut, x, w, bias, k):
    y = cut(ops.matmul(x, w), 0, 3)
    fd.add_output(y, alias_input=x)
    fd.add_output(ops.neg(w), alias_input=w)
    return ops.permute(x, [1, 0]), y, w


@pytest.mark.parametrize("enabled", ["emulate", ""])
@pytest.mark.parametrize(
    "body", [mlp, reduced_along_the_cut, positions, layouts_and_views, each_position_a_chunk, written_in_place]
)
def test_nothing_changes(body, enabled, monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", enabled)

    def seen(bind):
        torch.manual_seed(1)
        inputs = [sample(6, 4), sample(4, 4), sample(4), 0.5]
        tensors = [*define(body, inputs, bind).execute(inputs), *inputs[:3]]
        memory = [each.untyped_storage().data_ptr() for each in tensors]
        return tensors, [memory.index(each) for each in memory]

    (tensors, sharing), (expected, expected_sharing) = seen(cut), seen(uncut)
    assert_close(tensors, expected)
    assert sharing == expected_sharing
    assert body is not layouts_and_views or tensors[0].stride() == (1, 6)


def test_autotune_keeps_the_loop():
    inputs = [sample(6, 4), sample(4, 5)]
    with counting() as counts:
        define(lambda fd, ops, cut, x, w: cut(ops.matmul(x, w), 0, 3), inputs).execute(inputs, autotune=True)
    assert counts["library_calls"] == 3


def test_new_sizes_and_empty_tensors():
    fd = define(lambda fd, ops, cut, x, w: cut(ops.matmul(x, w), 0, 3), [sample(6, 4), sample(4, 5)])
    for rows, depth in ((6, 4), (1, 4), (0, 4), (100, 3), (6, 0)):
        x, w = sample(rows, depth), sample(depth, 5)
        assert_close(fd.execute([x, w]), x @ w)
    with pytest.raises(RuntimeError, match="input 1: expected dtype Float"):
        fd.execute([x, w.double()])


def test_printed_and_told_apart():
    def body(fd, ops, cut, x):
        return cut(ops.neg(x), 0, 2).swizzle1d(0, ParallelType.mesh_x)

    x = sample(4)
    fd, scope = define(body, [x]), {**vars(nvfuser_direct)}
    exec(repr(fd), scope)
    with FusionDefinition() as again:
        scope["nvfuser_fusion"](again)
    assert "swizzle1d(0, ParallelType.mesh_x)" in repr(again)
    assert again.fusion == fd.fusion != define(body, [x], uncut).fusion
    assert_equal(again.execute([x]), -x)


def bound_inner(tensor, axis, count):
    tensor.split(axis, count).axis(axis).parallelize(ParallelType.stream)
    return tensor


@pytest.mark.parametrize(
    ("message", "body", "method"),
    [
        ("the outer part of its split", lambda fd, ops, cut, x: bound_inner(ops.neg(x), 0, 2), "execute"),
        ("two of its loops", lambda fd, ops, cut, x: cut(cut(ops.neg(x), 1, 2), 0, 2), "execute"),
        ("Float4", lambda fd, ops, cut, x: cut(ops.cast(x, DataType.Float4_e2m1fn), 0, 2), "execute"),
        ("which execute runs", lambda fd, ops, cut, x: cut(ops.neg(x), 0, 2), "manual_execute"),
        ("runs as several", lambda fd, ops, cut, x: cut(ops.neg(x), 0, 2), "compile_for"),
        ("expected mesh_x", lambda fd, ops, cut, x: x.swizzle1d(0, ParallelType.block_x), "execute"),
    ],
)
def test_mistake_is_named(message, body, method):
    inputs = [sample(4, 4)]
    with pytest.raises(RuntimeError, match=message):
        getattr(define(body, inputs), method)(inputs)


class Timeline:
    """Stands in for the CPU's streams, which do nothing, and notes what would happen on a GPU's."""

    def __init__(self, monkeypatch, fails_at):
        self.events, self.names = [], iter(range(100))
        self.current = self.caller = self.new_stream("caller")
        multiply_into, empty_permuted = _library.multiply_into, torch.empty_permuted

        def multiply(*arguments):
            self.events.append(f"product on {self.current.name}")
            if self.current.name == fails_at:
                raise torch.OutOfMemoryError("planted")
            multiply_into(*arguments)

        def allocate(*arguments, **options):
            self.events.append(f"allocate on {self.current.name}")
            weakref.finalize(tensor := empty_permuted(*arguments, **options), self.events.append, "free")
            return tensor

        monkeypatch.setattr(runner, "_side_streams", runner._SideStreams())
        monkeypatch.setattr(torch.cpu, "Stream", lambda: self.new_stream(next(self.names)))
        monkeypatch.setattr(torch.cpu, "current_stream", lambda device: self.current)
        monkeypatch.setattr(torch.cpu, "stream", self.using)
        monkeypatch.setattr(torch, "empty_permuted", allocate)
        monkeypatch.setattr(_library, "multiply_into", multiply)

    def new_stream(self, name):
        def wait_stream(other):
            self.events.append(f"{name} waits for {other.name}")

        return type("Stream", (), {"name": name, "wait_stream": staticmethod(wait_stream)})

    @contextlib.contextmanager
    def using(self, stream):
        before, self.current = self.current, stream
        try:
            yield
        finally:
            self.current = before


@pytest.mark.parametrize("fails_at", [None, 1])
def test_trips_fork_from_the_callers_stream_and_join_it_before_memory_is_freed(monkeypatch, fails_at):
    def body(fd, ops, cut, x, w):
        fd.add_output(ops.cumsum(cut(ops.matmul(x, w), 0, 3), 0), alias_input=x)
        return []

    monkeypatch.setenv("NVFUSER_ENABLE", "")
    x, w = inputs = [torch.randn(6, 4), torch.randn(4, 4)]
    fd, before, timeline = define(body, inputs), x.clone(), Timeline(monkeypatch, fails_at)
    with pytest.raises(torch.OutOfMemoryError) if fails_at else contextlib.nullcontext():
        fd.execute(inputs)
    trips = range(2 if fails_at else 3)
    forks = [event for trip in trips for event in (f"{trip} waits for caller", f"product on {trip}")]
    joins = [f"caller waits for {trip}" for trip in trips]
    assert timeline.events[: 1 + 3 * len(trips)] == ["allocate on caller", *forks, *joins]
    assert timeline.current is timeline.caller
    assert_close(x, before if fails_at else (before @ w).cumsum(0))
    assert fails_at or timeline.events[-1] == "free"


def two_loops(fd, ops, cut, x, w):
    return cut(ops.tanh(ops.matmul(cut(ops.relu(ops.matmul(x, w)), 0, 4), w)), 1, 4)


@pytest.mark.gpu
def test_memory_that_streams_share_is_not_reused_too_soon():
    w = sample(2048, 2048) / 45
    fd, results = define(two_loops, [w, w]), []
    with torch.cuda.stream(own := torch.cuda.Stream()):
        own.wait_stream(torch.cuda.default_stream())
        for step in range(20):
            torch.cuda._sleep(1_000_000)  # the trips must wait for their input
            results.append(fd.execute([torch.full_like(w, step / 20), w])[0].clone())
            for _ in range(3):  # this takes the memory that the call has just freed
                torch.full_like(w, torch.nan)
    own.synchronize()
    for step, result in enumerate(results):
        assert_close(result, ((torch.full_like(w, step / 20) @ w).relu() @ w).tanh(), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_a_cuda_graph_captures_the_loops():
    x, w = inputs = [sample(64, 128), sample(128, 128) / 11]
    fd, graph = define(two_loops, inputs), torch.cuda.CUDAGraph()
    fd.execute(inputs)
    with torch.cuda.graph(graph):
        (result,) = fd.execute(inputs)
    for _ in range(2):
        x.normal_()
        graph.replay()
        assert_close(result, ((x @ w).relu() @ w).tanh(), rtol=1e-3, atol=1e-3)


@pytest.mark.gpu
def test_each_trip_has_a_stream_of_its_own():
    x = sample(64, 128)
    fd = define(lambda fd, ops, cut, x: cut(ops.neg(x), 0, 4), [x])
    with nvfuser_direct.PythonProfiler() as profiler:
        assert_equal(fd.execute([x], device=DEVICE), -x)
    assert len({each.kernel_profiles[0].stream for each in profiler.profiles}) == 4
