"""torch.compile(backend="nvfuser") on small programs."""

import copy
import weakref
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, run_python, sample
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser
from nvfuser import _C
from nvfuser._backend.lowering.precompile import Precompiler

from .comparing import Watching, assert_like_eager, compiled, leaf, left_to_torch, outcome, traced_graphs


def block(x, gain, bias, weight):
    return functional.gelu(functional.layer_norm(x, x.shape[-1:], gain, bias) @ weight) + x


def block_inputs(*batch, width=16):
    return [leaf(*batch, width), leaf(width), leaf(width), leaf(width, width)]


@torch.library.custom_op("nvfuser_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, grad: grad * 2)


@torch.library.custom_op("nvfuser_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x.add_(1)


def test_all_but_the_products_is_fused():
    report = assert_like_eager(block, block_inputs(3, 5))
    assert [(graph.kind, graph.fusions) for graph in report.graphs] == [("forward", 2), ("backward", 2)]
    assert left_to_torch(report) == {"aten.mm"}
    assert report.graphs[0].fused["aten.gelu"] == 1


def test_the_report_says_why_an_op_is_left():
    def function(x):
        return doubled(x.sin()).to(torch.complex64).abs()

    text = str(assert_like_eager(function, [sample(8)]))
    assert "1 nvfuser_tests.doubled, because nvfuser has no such op" in text
    assert "1 aten.abs, because it uses torch.complex64" in text
    assert "fused: 1 aten.sin" in text


def test_a_region_reaches_around_a_torch_call():
    def function(x, weight):
        gate = functional.silu(x @ weight)
        return gate * (x @ weight.t())

    with torch.no_grad():
        assert_like_eager(function, [sample(8, 16), sample(16, 16)], kernels=1)


def test_identical_layers_share_kernels():
    def layers(count):
        def function(x, *parameters):
            for _ in range(count):
                x = block(x, *parameters)
            return x

        inputs = [each.detach() for each in block_inputs(7, width=24)]
        with counting() as counts:
            compiled(function)(*inputs)
        return counts["nvrtc_compiles"] + counts["emulator_compiles"]

    assert layers(2) > 0
    assert layers(5) == 0


def test_kernels_are_compiled_ahead_for_a_gpu_that_no_target_is_named_after(monkeypatch):
    orin = _C.Target("sm_86")
    orin.architecture = 87
    monkeypatch.setattr(_C, "target_of", {0: orin}.get)
    regions, start = [], Precompiler.start
    monkeypatch.setattr(Precompiler, "start", lambda _, region: regions.append(region))
    compiled(lambda x: x.sin() + 87)(leaf(87).detach())

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    (region,) = regions
    with counting() as counts, Precompiler() as precompiler:
        start(precompiler, SimpleNamespace(**vars(region) | {"device": torch.device("cuda", 0)}))
    assert counts["nvrtc_compiles"] == 1


def test_sizes_and_floats_become_arguments():
    def function(x, gain, bias, weight, scale):
        y = block(x, gain, bias, weight)[:, 1:] * scale
        return torch.cat([y, y.new_ones(y.shape[0], 1, 16)], 1).flatten(1) + torch.arange(x[0].numel(), device=x.device)

    dynamic = compiled(function, dynamic=True)
    for batch, length, scale in (3, 5, 0.5), (4, 9, 2.0), (7, 3, -1.25):
        assert_like_eager(function, [*block_inputs(batch, length), scale], wrap=lambda _: dynamic, rtol=1e-4, atol=1e-4)
    assert traced_graphs() == 1


def test_sizes_that_depend_on_data():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        function = lambda x: (x[x > 0][:, None] * x).exp().sum(0) + x.sum().item()  # noqa: E731
        assert_like_eager(function, [sample(20)], wrap=lambda f: compiled(f, fullgraph=True), rtol=1e-4, atol=1e-4)


def test_graph_breaks_and_control_flow():
    def function(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return torch.cond(y.sum() > 0, torch.cos, torch.tanh, (y * torch.tensor([1.0, 2.0, 3.0], device=x.device),))

    assert len(assert_like_eager(function, [sample(5, 3)]).graphs) == 2


def test_autocast():
    def function(*inputs):
        with torch.autocast(DEVICE, torch.bfloat16):
            return block(*inputs).softmax(-1)

    assert_like_eager(function, block_inputs(3, 5), rtol=0.05, atol=0.02)


def test_narrow_floats_are_rounded_where_it_shows():
    def function(x):
        third = x / 3
        return third > 1.0, third.floor(), third.to(torch.int32), (x.float() / 3).bfloat16().float() * 256

    assert_like_eager(function, [torch.arange(2.9, 3.1, 1 / 256, device=DEVICE).bfloat16() + 0], rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradient_of_a_maximum_finds_it(dtype):
    x, y = leaf(64, 33, dtype=dtype), leaf(64, 33, dtype=dtype)
    compiled(lambda x, y, z: (y * y.exp() + x + z).amax(1).sum())(x, y, sample(33, dtype=dtype)).backward()
    assert_close(x.grad.float().sum(1), torch.ones(64), rtol=0, atol=0.01)


MUTATIONS = {
    "update": lambda a, b: a.mul_(b).sum(),
    "swap": lambda a, b: (old := a.clone(), a.copy_(b), b.copy_(old))[0],
    "read by a product first": lambda a, b: (a @ b.t(), a.add_(1))[0] + 1,
    "read through a view": lambda a, b: (b.copy_(a.t().reshape(4, 6)), a.zero_(), b * 2)[2],
    "part": lambda a, b: a[1:3].add_(b[:2]) + 1,
    "widened before": lambda a, b: (wide := a.double(), a.sub_(b), wide @ b.double().t())[2],
    "transposed in place": lambda a, b: a.t_().add_(1) + b.t(),
    "by a custom op": lambda a, b: (c := a + b, increment(a), c * a)[2],
}


@pytest.mark.parametrize("name", MUTATIONS)
def test_inputs_are_mutated(name):
    assert_like_eager(MUTATIONS[name], [sample(4, 6), sample(4, 6)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x, b: (x * (b * 2), b.add_(1))[0],
        lambda x, b: (x * b[1:2].clone(), b.zero_())[0],
        lambda x, b: b.mul_(x.detach()).clone() * x,
        lambda x, b: (x * (b.abs() + 1).rsqrt(), b.lerp_(x.detach(), 0.5))[0],
    ],
)
def test_gradients_use_an_input_as_it_was_before_its_update(function):
    assert_like_eager(function, [leaf(4, 6), sample(4, 6)])


@pytest.mark.parametrize("wrap", [compiled, nvfuser.fuse], ids=["compile", "fuse"])
def test_a_graph_can_be_retained(wrap):
    function, x, weight = wrap(lambda x, weight: (x @ weight).sin() @ weight), leaf(4, 4), leaf(4, 4)
    expected = torch.autograd.grad(function(x, weight).sum(), x)
    total = function(x, weight).sum()
    assert_equal([torch.autograd.grad(total, x, retain_graph=True) for _ in range(2)], [expected] * 2)


def test_empty_operands_that_torch_does_not_check():
    def function(x, vector, matrix):
        return x + 1, torch.cat([vector, vector], 1), matrix.gather(0, x.new_zeros(0, 1).long())

    assert_like_eager(function, [sample(3), sample(0), sample(0, 0)])


def test_an_update_is_written_by_the_kernel_that_computes_it():
    assert not left_to_torch(assert_like_eager(lambda a, b: a.mul_(b).add_(1), [sample(40), sample(40)], kernels=1))


def test_overlapping_inputs_see_each_others_updates():
    def function(a, b):
        a.add_(1)
        return b * 2

    ours, theirs = torch.arange(9.0, device=DEVICE), torch.arange(9.0, device=DEVICE)
    assert_equal([compiled(function)(ours[:6], ours[3:]), ours], [function(theirs[:6], theirs[3:]), theirs])


def test_results_that_are_views_stay_views():
    def function(x):
        y = x + 1
        return y, y[1:].t(), x[0]

    x = sample(4, 6)
    y, part, row = compiled(function)(x)
    assert part.data_ptr() == y[1:].data_ptr()
    assert row.data_ptr() == x.data_ptr()


def test_channels_last_stays_channels_last():
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.0))
    model.to(DEVICE, memory_format=torch.channels_last)
    x = sample(2, 4, 9, 9).contiguous(memory_format=torch.channels_last).requires_grad_()
    report = assert_like_eager(model, [x], rtol=1e-4, atol=1e-4)
    assert left_to_torch(report) == {"aten.convolution", "aten.convolution_backward"}


@pytest.mark.parametrize(
    "options",
    [(3, 2, 1), (2, 2, 0), (3, 1, 1), ((2, 3), (3, 1), (1, 0)), (3, 2, 1, 1, True), (2, 3, 0, 1, True)],
    ids=str,
)
@pytest.mark.parametrize("trains", [True, False])
def test_max_pooling_picks_what_torch_picks(options, trains):
    x = sample(2, 3, 8, 7, dtype=torch.int32).float()  # with many ties
    x[0, 0], x[0, 1, 3, 2:4] = -torch.inf, torch.nan
    report = assert_like_eager(lambda x: functional.max_pool2d(x, *options), [x.requires_grad_(trains)])
    assert not left_to_torch(report)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=["nchw", "nhwc"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x: functional.interpolate(x, scale_factor=2),
        lambda x: functional.interpolate(x, size=(6, 28), mode="nearest-exact"),
        lambda x: functional.avg_pool2d(x, (3, 2)),
        lambda x: functional.adaptive_avg_pool2d(x, 1),
        lambda x: x[..., 1::2] * x[..., -7:6:2] + x[:, :, 1::9, ::3],
    ],
    ids=["nearest", "nearest_exact", "average", "global_average", "steps"],
)
def test_resampling_is_fused_in_both_directions(layer, layout):
    x = sample(2, 4, 6, 7).contiguous(memory_format=layout).requires_grad_()
    assert not left_to_torch(assert_like_eager(lambda x: layer(x.sin()).cos(), [x]))


@pytest.mark.parametrize(
    ("options", "wrap"),
    [
        ({"scale_factor": 1.7}, compiled),
        ({"scale_factor": 3}, nvfuser.fuse),
        ({"scale_factor": (1.7, 2.3), "mode": "bilinear", "recompute_scale_factor": True}, nvfuser.fuse),
        ({"size": (9, 5), "mode": "bilinear", "align_corners": True}, lambda f: compiled(f, dynamic=True)),
    ],
)
def test_the_gradient_of_other_upsampling_is_one_call_of_torch(options, wrap):
    def resized(x):
        return functional.interpolate(x.sin(), **options)

    report = assert_like_eager(resized, [leaf(2, 3, 6, 7)], wrap=wrap, rtol=1e-4, atol=1e-4)
    assert {op for op in left_to_torch(report) if "index" in op or "backward" in op} == {"nvfuser.interpolate_backward"}


@pytest.mark.parametrize(("scale", "mode"), [(2.3, "nearest"), (1.1, "bilinear")])
def test_upsampling_to_about_once_or_twice_the_size_has_the_gradient_of_its_result(scale, mode):
    x = leaf(1, 2, 3, 3)
    y = compiled(lambda x: functional.interpolate(x, scale_factor=scale, mode=mode))(x)
    weights = sample(*y.shape)
    assert_close((y * weights).sum(), (x * torch.autograd.grad(y, x, weights)[0]).sum(), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("options", [{"scale_factor": 2}, {"size": (4, 7), "mode": "bilinear"}])
def test_a_gradient_penalty_through_upsampling(options):
    def penalty(x):
        total = functional.interpolate(x, **options).sin().sum()
        return torch.autograd.grad(total, x, create_graph=True)[0].square()

    assert_like_eager(penalty, [leaf(1, 2, 3, 3)], wrap=nvfuser.fuse, rtol=1e-4, atol=1e-4)


def test_as_strided_reads_the_storage_that_it_is_given():
    def restrided(x):
        return x.as_strided((4,), (1,), 0) * 2 + x.sin().as_strided((2, 2), (1, 2)).flatten()

    whole, function = sample(8), compiled(restrided)
    assert_close([function(whole[:4]), function(whole[4:])], [restrided(whole[:4]), restrided(whole[4:])])


def test_a_huge_step_of_a_slice():
    assert_like_eager(lambda x: x[:, :: 2**62].sin(), [leaf(5, 7)])


@pytest.mark.skipif(torch.__version__ < "2.11", reason="AOTAutograd checks the version of all that it saves")
def test_a_view_that_a_function_keeps_unchecked_stays_so():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.turned = weight.t()
            return x @ weight

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.turned, None

    def gradient(function):
        x = leaf(3, 4)
        result = function(x, weight)
        weight.mul_(1)
        return torch.autograd.grad(result.sum(), x)[0]

    weight = sample(4, 4)
    assert_close(gradient(compiled(lambda *both: Product.apply(*both) * 2)), gradient(Product.apply) * 2)


@pytest.mark.parametrize("run", [lambda f, x: f(x), lambda f, x: checkpoint(f, x, use_reentrant=False)], ids=["", "ac"])
def test_dropout_uses_one_mask_for_both_directions(run):
    x = torch.ones(100, 100, device=DEVICE, requires_grad=True)
    function = compiled(lambda x: run(lambda x: functional.dropout(x * x, 0.25) * x, x), fullgraph=True)
    with nvfuser.report() as report:
        first = function(x)
        assert_close(torch.autograd.grad(first.sum(), x), 3 * first)
    assert all("rng_state" in op for op in left_to_torch(report))
    assert_close(first.unique(), torch.tensor([0, 4 / 3]))
    assert 0.23 < (first == 0).float().mean() < 0.27
    torch.manual_seed(1)
    second = function(x)
    torch.manual_seed(1)
    assert_equal(function(x), second)
    assert not torch.equal(first, second)


def test_checkpointing_a_compiled_function_replays_its_dropout():
    x = torch.ones(40, 50, device=DEVICE, requires_grad=True)
    y = checkpoint(compiled(lambda x: functional.dropout(x, 0.5) * x), x, use_reentrant=False)
    assert_close(torch.autograd.grad(y.sum(), x), 2 * y)


def test_the_loss_saves_only_its_narrow_logits():
    logits, labels = leaf(6, 1003, dtype=torch.bfloat16), torch.tensor([5, -100, 0, 1002, 7, 7], device=DEVICE)

    def loss(logits, labels):
        return functional.cross_entropy(logits.float(), labels)

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        result = compiled(loss)(logits, labels)
    assert [each.data_ptr() for each in saved if each.numel() > 6] == [logits.data_ptr()]
    with counting() as counts, nvfuser.report() as report:
        result.backward(torch.tensor(-0.5, device=DEVICE))  # as `outcome` weighs it
    assert counts["kernel_launches"] == 1
    assert "aten.sum" not in report.graphs[0].fused
    assert_close([[result], [logits.grad]], outcome(loss, [logits, labels])[:2])


def test_a_norm_has_one_pass_for_all_its_gradients():
    inputs = [leaf(2000, 64), leaf(64), leaf(64)]
    # One kernel forward, one backward, and one that adds up the blocks' partial sums.
    assert_like_eager(lambda x, *rest: functional.layer_norm(x, [64], *rest), inputs, kernels=3, rtol=1e-3, atol=1e-3)


def test_torch_makes_only_the_views_that_its_own_ops_need():
    def layer(x, gain, weight):
        x = functional.batch_norm(x, None, None, gain, training=True)
        return functional.linear(x.flatten(2).flatten(0, 1), weight)

    inputs, views = [leaf(2, 3, 4, 4), leaf(3), leaf(5, 16)], []
    assert_like_eager(layer, inputs)
    run = compiled(layer)
    with Watching(lambda op, *_: op.is_view and op is not torch.ops.aten.detach.default and views.append(op)):
        result = run(*inputs)
        torch.autograd.grad(result, inputs, torch.ones_like(result))
    # An operand of each of the three products, and the rows of `x` and of the gradient of `weight`.
    assert len(views) <= 5, views


def test_an_odd_side_of_a_large_product_is_padded():
    def note_pitches(op, args, result):
        if op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            pitches.extend(max(each.stride()) for each in (*args[-2:], result))

    inputs = [
        sample(*shape, dtype=torch.int32).remainder(2).half().requires_grad_()
        for shape in [(264, 259), (301, 259), (301,)]
    ]
    function, pitches = compiled(lambda *inputs: functional.linear(*inputs)), []
    assert_like_eager(functional.linear, inputs, wrap=lambda _: function)
    with Watching(note_pitches):
        outcome(function, inputs)
    assert len(pitches) == 9
    assert all(pitch % 8 == 0 for pitch in pitches)


def test_the_gradient_of_odd_logits_is_stored_once():
    def loss(x, weight, bias, labels):
        return functional.cross_entropy(functional.linear(x, weight, bias), labels)

    inputs = [(sample(*shape) / 8).half().requires_grad_() for shape in [(512, 256), (1001, 256), (1001,)]]
    inputs.append(torch.arange(512, device=DEVICE))
    function = compiled(loss)
    assert_like_eager(loss, inputs, wrap=lambda _: function, rtol=1e-2, atol=1e-3)
    with nvfuser.PythonProfiler() as profiler:
        outcome(function, inputs)
    written = [kernel.output_bytes for call in profiler.profiles for kernel in call.kernel_profiles]
    # The logits and their gradient, both in float16.
    assert [size // (512 * 1001) for size in written if size >= 512 * 1001 * 2] == [2, 2]


def test_arithmetic_on_sizes_is_not_reported():
    def function(x):
        y = functional.conv1d(x, x[:1, :, :2], stride=2)
        return y.view(y.shape[0] * y.shape[2]).sin()

    report = assert_like_eager(function, [sample(2, 3, 11)], wrap=lambda each: compiled(each, dynamic=True))
    assert left_to_torch(report) == {"aten.convolution"}


def test_intermediates_are_freed_at_their_last_use():
    seen, alive = [], []

    @torch.library.custom_op("nvfuser_tests::watch", mutates_args=())
    def watch(x: torch.Tensor) -> torch.Tensor:
        alive.append(sum(each() is not None for each in seen))
        seen.append(weakref.ref(x.untyped_storage()))
        return x.clone()

    watch.register_fake(torch.empty_like)
    compiled(lambda x: watch(watch(watch(x + 1).sin()).cos()))(sample(10))
    assert alive == [0, 0, 0]


OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, 0.01, foreach=True, capturable=DEVICE == "cuda"),
    "adam": lambda parameters: torch.optim.Adam(parameters, 0.01, foreach=False, capturable=DEVICE == "cuda"),
    "sgd": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, weight_decay=0.1, foreach=True),
    "rmsprop": lambda parameters: torch.optim.RMSprop(parameters, 0.01, centered=True, foreach=True),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer_steps(name):
    ours = [nn.Parameter(sample(*shape)) for shape in [(8, 16), (16,), (8, 16), (16,), (3,)]]
    theirs = copy.deepcopy(ours)
    our_step, their_step = compiled(OPTIMIZERS[name](ours).step), OPTIMIZERS[name](theirs).step
    for _ in range(3):
        for a, b in zip(ours, theirs, strict=True):
            a.grad = sample(*a.shape)
            b.grad = a.grad.clone()
        their_step()
        with nvfuser.report() as report, counting() as counts:
            our_step()
    assert_close(ours, theirs, rtol=1e-4, atol=1e-5)
    assert not left_to_torch(report)
    assert 0 < counts["kernel_launches"] <= len(ours) + 1


@pytest.mark.gpu
def test_reduce_overhead_replays_cuda_graphs():
    ours = nn.Sequential(nn.Linear(32, 64), nn.BatchNorm1d(64), nn.GELU(), nn.Linear(64, 8), nn.Softmax(1)).cuda()
    theirs, fast = copy.deepcopy(ours), compiled(ours, mode="reduce-overhead")
    for _ in range(5):
        x = sample(16, 32)
        with counting() as counts:
            for model in fast, theirs:
                model.zero_grad()
                model(x).square().sum().backward()
        assert_close(*([each.grad for each in model.parameters()] for model in (ours, theirs)), rtol=1e-3, atol=1e-4)
    assert_close(list(ours.buffers()), list(theirs.buffers()))
    assert counts["kernel_launches"] == 0


@pytest.mark.gpu
def test_replayed_dropout_draws_afresh():
    function, x = compiled(lambda x: functional.dropout(x, 0.5), mode="reduce-overhead"), sample(1000)
    assert len({function(x).sum().item() for _ in range(6)}) == 6


def test_a_cpu_graph_runs_as_it_is(monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    report = assert_like_eager(lambda x: x.sin() + 1, [torch.randn(5, requires_grad=True)], kernels=0)
    assert "no tensor of the graph is on a GPU" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "fastest"}, "mode must be one of .* 'fastest'"),
        ({"options": {"tile": 1}}, "no option 'tile'. The options are .*hardware_math"),
        ({"options": {"autotuned": True}}, "no option 'autotuned'. Did you mean 'autotune'"),
        ({"options": {"fma": "off"}}, "'fma' must be True or False, but got 'off'"),
    ],
)
def test_unknown_settings_are_refused(options, message):
    with pytest.raises(Exception, match=message):
        compiled(lambda x: x + 1, **options)(sample(3))


def test_options_reach_the_kernels_of_both_graphs_and_no_other_model(monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "cuda_kernel")

    def kernels_with_fma(**settings):
        x = leaf(64)
        compiled(lambda x: (x * x.roll(1) + x).sum(), **settings)(x).backward()
        return ["fma" in kernel for kernel in capsys.readouterr().out.split("__global__")[1:]]

    assert kernels_with_fma(options={"fma": False}) == [False, False]
    assert kernels_with_fma() == [True, True]


def test_a_new_process_reuses_graphs_and_kernels(tmp_path):
    script = f"""
        import torch
        x = torch.ones(4, 8, device="{DEVICE}", requires_grad=True)
        torch.compile(lambda x: (x * x).cumsum(1).sum(), backend="nvfuser")(x).backward()
        assert x.grad[0].tolist() == list(range(16, 0, -2))
        import nvfuser
        counts = nvfuser.stats()
        hits = torch._dynamo.utils.counters["aot_autograd"]["autograd_cache_hit"]
        print(hits, counts["nvrtc_compiles"] + counts["emulator_compiles"] > 0, counts["kernel_launches"] > 0)
    """
    caches = {"NVFUSER_CACHE_DIR": str(tmp_path / "kernels"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "graphs")}
    if DEVICE == "cuda":
        caches["PATH"] = ""  # no host compiler
    runs = [run_python(script, **caches) for _ in range(2)]
    assert [run.stdout for run in runs] == ["0 True True\n", "1 False True\n"], runs[-1].stderr
