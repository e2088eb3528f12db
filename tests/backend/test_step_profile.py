"""`nvfuser.profile`: what it finds in a step, how it joins the GPU's records to that, and what it writes."""

import gc
import html.parser
import inspect
import os
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, counting
from torch import nn
from torch._C._autograd import DeviceType
from torch._dynamo.utils import counters
from torch.nn import functional

import nvfuser
from nvfuser._profile.activity import Launch, busy_ms, launches_in, timed_rows
from nvfuser._profile.records import Row
from nvfuser._profile.tracing import RANGE_PREFIX

from .comparing import compiled

ROWS, WIDTH = 4096, 1024


class Gate(nn.Module):
    def forward(self, x):
        return x * x.sigmoid() + 1


class Net(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.linear = nn.Linear(width, width, bias=False)
        self.gate = Gate()

    def forward(self, x):
        return self.gate(self.linear(x))


GATE_LINE = inspect.getsourcelines(Gate.forward)[1] + 1


def on_meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_eager_ops_have_their_bytes_and_places():
    with torch.no_grad():
        profile = nvfuser.profile(Net().to("meta"), on_meta(ROWS, WIDTH))
    size = 4 * ROWS * WIDTH
    assert [(row.name, row.kind, row.bytes, row.module) for row in profile.rows] == [
        ("aten.mm", "eager", 2 * size + 4 * WIDTH**2, "Net.linear"),
        ("aten.sigmoid", "eager", 2 * size, "Net.gate"),
        ("aten.mul", "eager", 3 * size, "Net.gate"),
        ("aten.add", "eager", 2 * size, "Net.gate"),
    ]
    assert profile.rows[0].flops == 2 * ROWS * WIDTH**2
    assert profile.rows[1].source == f"{__file__}:{GATE_LINE}"
    assert profile.peak_bytes == 4 * size + 4 * WIDTH**2
    assert profile.is_estimate
    assert profile.host_ms is None
    assert "not measured" in str(profile)
    assert profile.step_ms == pytest.approx(sum(row.time_ms for row in profile.rows))
    products, unfused = profile.losses
    assert "bfloat16" in products.remedy
    assert "3 ops outside compiled graphs" in unfused.cause
    assert products.time_ms > unfused.time_ms > 0


def test_a_compiled_training_step_on_the_meta_device():
    model = Net().to("meta")
    fast, optimizer = compiled(model), torch.optim.SGD(model.parameters())

    def step(x):
        fast(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    profile = nvfuser.profile(step, on_meta(ROWS, WIDTH))
    generated = [row for row in profile.rows if row.kind == "generated"]
    assert [(row.phase, row.module, row.line) for row in generated] == [
        ("forward", "Net.gate", GATE_LINE),
        ("backward", "Net.gate", GATE_LINE),
    ]
    assert generated[0].bytes == 2 * 4 * ROWS * WIDTH
    assert [row.phase for row in profile.rows if row.name == "aten.mm"] == ["forward", "backward"]
    assert profile.rows[-1].phase == "optimizer"
    assert counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(
    "function",
    [
        lambda x: functional.pad(x[:, 3:], (1, 2), value=0.5).reshape(-1).exp(),
        lambda x: functional.dropout(x) + torch.arange(x.shape[1], device=x.device),
        lambda x: torch.full_like(x, 2.0),
        lambda x: x.mul_(2).sum(0),
    ],
    ids=["sizes", "random", "scalars alone", "in place"],
)
def test_fusions_need_no_values(function):
    profile = nvfuser.profile(compiled(function), on_meta(256, 64))
    assert "generated" in {row.kind for row in profile.rows}


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_attention_is_estimated_as_a_gpu_runs_it(wrap, mode):
    query = on_meta(4, 8, 2048, 64, dtype=torch.bfloat16)
    with mode():
        profile = nvfuser.profile(wrap(lambda x: functional.scaled_dot_product_attention(x, x, x)), query)
    assert [(row.name, row.flops) for row in profile.rows] == [
        ("aten._scaled_dot_product_flash_attention", 4 * 4 * 8 * 2048**2 * 64)
    ]


@pytest.mark.parametrize(
    "loss_of",
    [
        lambda x: functional.cross_entropy(x, x.argmax(1)),
        lambda x: functional.relu6(x).std(),
        lambda x: functional.scaled_dot_product_attention(*[x[None, None]] * 3, x @ x.T > 0).sum(),
        lambda x: functional.linear(x, x).exp().sum(),
    ],
    ids=["cross entropy", "composite ops", "masked attention", "a library call in a fusion"],
)
def test_a_compiled_backward_pass_is_estimated(loss_of):
    x = on_meta(1024, 64, dtype=torch.bfloat16).requires_grad_()
    fast = compiled(loss_of)
    profile = nvfuser.profile(lambda: torch.autograd.grad(fast(x), x))
    assert ("backward", "generated") in {(row.phase, row.kind) for row in profile.rows}
    assert torch._C.DispatchKey.AutogradMeta not in torch.ops.aten.nll_loss.default.py_kernels


@pytest.mark.parametrize("is_cut", [False, True])
def test_a_graph_break_is_pointed_out(is_cut):
    def loss_of(x):
        x = x.exp()
        if is_cut:
            torch._dynamo.graph_break()
        return x.sin().sum()

    fast, x = torch.compile(loss_of, backend="nvfuser"), on_meta(256, 64).requires_grad_()
    profile = nvfuser.profile(lambda: torch.autograd.grad(fast(x), x))
    assert [each.kind for each in profile.graphs] == ["forward"] * (1 + is_cut) + ["backward"] * (1 + is_cut)
    assert ("The forward pass is 2 graphs" in str(profile)) == is_cut


def test_the_peak_does_not_wait_for_the_garbage_collector():
    def step(x):
        for _ in range(4):
            x = x.exp()

    x = on_meta(ROWS, WIDTH)
    gc.disable()
    try:
        assert nvfuser.profile(step, x).peak_bytes == 3 * x.nbytes
    finally:
        gc.enable()


@pytest.mark.parametrize("wrap", [lambda function: function, compiled], ids=["eager", "compiled"])
def test_a_value_that_is_read_on_the_meta_device_is_zero_and_is_named(wrap, caplog):
    seen, loss_of = [], wrap(lambda x: x.exp().sum())

    def step(x):
        seen.append((loss_of(x).item(), bool((x > 0).all()), int(x.argmax())))

    nvfuser.profile(step, on_meta(256, 64))
    assert repr(seen) == repr([(0.0, False, 0)] * 3)
    assert caplog.text.count(f"test_step_profile.py:{inspect.getsourcelines(step)[1] + 1} reads a value") == 1
    with pytest.raises(RuntimeError, match="meta"):
        on_meta().item()


def test_modules_keep_their_names_under_a_decorator():
    class Wrapped(Net):
        def forward(*args, **kwargs):
            return Net.forward(*args, **kwargs)

    profile = nvfuser.profile(compiled(Wrapped().to("meta")), on_meta(ROWS, WIDTH))
    assert [row.module for row in profile.rows] == ["Wrapped.linear", "Wrapped.gate"]


def test_a_slower_target_takes_longer():
    times = [nvfuser.profile(torch.exp, on_meta(ROWS, WIDTH), target=name).step_ms for name in ("sm_90", "sm_75")]
    assert times[1] > 4 * times[0]


def test_the_step_keeps_its_effects_and_later_calls_are_right():
    total, fast = torch.zeros(64, device=DEVICE), compiled(lambda x: x.add_(1).sin())
    calls = []
    nvfuser.profile(lambda: calls.append(fast(total)))
    assert len(calls) == (12 if DEVICE == "cuda" else 3)
    with counting() as counted:
        result = fast(total)
    assert counted["kernel_launches"] == 1
    torch.testing.assert_close(result, torch.full_like(total, len(calls) + 1).sin())


def test_a_step_that_raises_leaves_nothing_behind():
    calls = []

    def step():
        calls.append(on_meta(8).exp())
        if len(calls) == 3:
            raise KeyError("the user's")

    with pytest.raises(KeyError, match="the user's"):
        nvfuser.profile(step)
    assert torch._C._len_torch_dispatch_stack() == 0
    assert len(nvfuser.profile(torch.exp, on_meta(8)).rows) == 1


def test_bad_requests_are_named():
    with pytest.raises(TypeError, match="a function or a module"):
        nvfuser.profile(on_meta(3))
    with pytest.raises(RuntimeError, match="ran no op"):
        nvfuser.profile(lambda: None)
    with pytest.raises(RuntimeError, match="sm_1x"):
        nvfuser.profile(torch.exp, on_meta(3), target="sm_1x")
    with torch.profiler.profile(), pytest.raises(RuntimeError, match="only one at a time"):
        nvfuser.profile(torch.exp, on_meta(3))


class Tags(html.parser.HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        self.text += data


def test_names_stay_text_in_a_page_that_needs_nothing_else(tmp_path):
    name = '"onload="a()"></td><script>b()</script><img src=c>$title'
    model = nn.Sequential()
    model.add_module(name, nn.ReLU())
    nvfuser.profile(model, on_meta(ROWS, WIDTH)).save(tmp_path / "page.html")
    page = Tags((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert name in page.text
    assert page.tags.count("script") == 1
    assert not {"src", "href", "onload"} & page.attributes


def event(name, start, end, own=0, link=0, device=DeviceType.CPU):
    values = {"name": name, "start_ns": start, "end_ns": end, "correlation_id": own, "linked_correlation_id": link}
    values |= {"device_type": device, "device_resource_id": 7, "is_user_annotation": False}
    return SimpleNamespace(**{key: lambda value=value: value for key, value in values.items()})


def test_a_kernel_belongs_to_the_innermost_work_that_launched_it():
    events = [
        event(f"{RANGE_PREFIX}0", 0, 100, own=1),
        event(f"{RANGE_PREFIX}1", 10, 50, own=2),
        event("aten::mm", 20, 40, own=3),
        event("cudaLaunchKernel", 25, 30, own=1, link=3),
        event("cudaMemsetAsync", 120, 130, own=2),
        event("ours", 300, 310, link=1, device=DeviceType.CUDA),
        event("gemm", 200, 250, link=3, device=DeviceType.CUDA),
        event("Memset", 400, 401, device=DeviceType.CUDA),
    ]
    assert [(each.name, each.work) for each in launches_in(events)] == [("gemm", 1), ("ours", 0), ("Memset", None)]


def test_rows_take_their_times_from_the_undisturbed_run():
    rows = [Row("aten.mm", "library"), Row("idle", "eager"), Row("ours", "generated")]
    followed = [Launch("gemm", 0, 0, 7, 0), Launch("split", 0, 0, 7, 0), Launch("ours", 0, 0, 7, 2)]
    spans = ("copy", 0, 1), ("gemm", 2, 5), ("split", 5, 6), ("ours", 5, 9)
    timed = [Launch(name, start * 10**6, end * 10**6, 7) for name, start, end in spans]
    found = timed_rows(rows, followed, timed)
    assert [(row.name, row.kind, row.start_ms, row.time_ms) for row in found] == [
        ("copy", "unknown", 0, 1),
        ("aten.mm", "library", 2, 4),
        ("ours", "generated", 6, 3),
    ]
    assert busy_ms(timed) == 8


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_measured_step_accounts_for_its_kernels(mode):
    model = Net().cuda()
    fast, x = compiled(model, mode=mode), torch.randn(ROWS, WIDTH, device="cuda")

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        fast(x).sum().backward()
        model.zero_grad()

    profile = nvfuser.profile(step)
    assert not profile.is_estimate
    assert sum(row.time_ms for row in profile.rows) == pytest.approx(profile.gpu_ms, rel=0.02)
    generated = [(row.phase, os.path.basename(row.file), row.line) for row in profile.rows if row.kind == "generated"]
    assert generated == [(phase, os.path.basename(__file__), GATE_LINE) for phase in ("forward", "backward")]
    assert [row.phase for row in profile.rows if row.name == "aten.mm"] == ["forward", "backward"]
    assert profile.peak_bytes >= 3 * x.nbytes
