"""`torch.compile(...).aot_compile`, whose saved function carries its kernels."""

import io

import pytest
import torch
from support import DEVICE, assert_close, counting, sample
from torch.nn.attention import SDPBackend, sdpa_kernel

from nvfuser import _C, FusionCache
from nvfuser._backend import saving


@pytest.fixture(autouse=True)
def _with_aot_compile():
    with torch._dynamo.config.patch(enable_aot_compile=True):
        yield
    _C.forget_packs()


def compiled(function, *inputs):
    return torch.compile(function, backend="nvfuser", fullgraph=True).aot_compile((inputs, {}))


def saved(function):
    result = type(function).serialize(function)
    return getattr(result, "serialized_data", result)


def loaded(content):
    return torch.compiler.load_compiled_function(io.BytesIO(content))


def gate(x, weight):
    y = (x * weight).sigmoid() + 41
    return y, y[0], x.t()


def test_a_saved_function_trains_where_nothing_may_be_compiled(tmp_path, monkeypatch):
    x, weight = sample(4, 8), sample(8).requires_grad_()

    def results_of(function):
        outputs = function(x, weight)
        return [*outputs, *torch.autograd.grad(outputs[0].sum(), weight)]

    function = compiled(gate, x, weight)
    results_of(function)
    content = saved(function)
    FusionCache.reset()
    _C.forget_packs()
    _C.forget_kernels(-1 if DEVICE == "cpu" else 0)
    monkeypatch.setenv("NVFUSER_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NVFUSER_DISABLE", "compile")
    with counting() as counts:
        results = results_of(loaded(content))
    assert counts["kernel_launches"] >= counts["disk_cache_hits"] >= 2
    assert_close(results, results_of(gate))
    assert results[2]._base is x


def add_into(a, b):
    a.add_(1)
    return b * 2


def test_what_the_graph_assumes_is_checked_after_loading():
    memory = torch.zeros(12, device=DEVICE)
    function = loaded(saved(compiled(add_into, memory[:8], memory[4:])))
    assert function(memory[:8], memory[4:]).tolist() == [2] * 4 + [0] * 4
    with pytest.raises(RuntimeError, match="the inputs overlap otherwise"):
        function(sample(8), sample(8))
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(RuntimeError, match="a setting of torch changed"):
        function(memory[:8], memory[4:])


def test_damage_and_another_version_are_refused(monkeypatch):
    content = saved(compiled(add_into, sample(8), sample(8)))
    at = content.index(b"nvfuser_kernels.json")
    with pytest.raises(RuntimeError, match="is damaged"):
        loaded(content[:at] + b"N" + content[at + 1 :])
    monkeypatch.setattr(saving, "own_digest", lambda: "another")
    with pytest.raises(RuntimeError, match="another version of nvfuser"):
        loaded(content)


def reshaping(x):
    y = x + 1
    y.unsqueeze_(0)
    return y * y.ndim


def test_a_function_that_dynamo_may_misread_is_refused():
    with pytest.raises(RuntimeError, match="aot_compile cannot take this function"):
        compiled(reshaping, sample(8))
