"""`fuse` on modules and methods, whose tensors become inputs of the trace."""

import copy
import dataclasses
import enum
import functools
import gc
import io
import pickle
import threading
import weakref

import pytest
import torch
from support import DEVICE, assert_close, counting, sample
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import nvfuser

from .comparing import compiled, leaf, traced_graphs
from .test_fuse import takes_the_shortcut

pytestmark = pytest.mark.usefixtures("on_reference")


class Scale(nn.Module):
    def __init__(self, power=1):
        super().__init__()
        self.weight, self.power = nn.Parameter(sample(4)), power

    def forward(self, x):
        return (x * self.weight) ** self.power


class FusedScale(Scale):
    @nvfuser.fuse
    def forward(self, x):
        return super().forward(x)


def gradients(model):
    return [each.grad for each in model.parameters()]


def assert_step_like(fused, model, x):
    """One step of training on each, which leaves the two alike."""
    results = []
    with nvfuser.report() as report:
        for each in fused, model:
            each.zero_grad()
            results.append(each(x))
            (results[-1] * x.cos()).sum().backward()
    assert report.graphs
    assert_close([results[0], *gradients(fused)], [results[1], *gradients(model)], rtol=1e-4, atol=1e-4)
    assert_close(list(fused.state_dict().values()), list(model.state_dict().values()), rtol=1e-4, atol=1e-4)


def test_a_module_trains_in_kernels(monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "emulate")
    model, x = Scale(2), sample(3, 4)
    fused = nvfuser.fuse(copy.deepcopy(model))
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (fused, model)]
    for _ in range(3):
        with counting() as counts:
            assert_step_like(fused, model, x)
        assert counts["kernel_launches"] >= 2
        for each in optimisers:
            each.step()
    assert takes_the_shortcut(lambda: fused(x))


def test_a_module_follows_each_change_of_its_state():
    def tie(model):
        model[3].weight = model[0].bias

    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), Scale(), Scale()).to(DEVICE)
    inner, x = copy.deepcopy(model), sample(5, 4)
    fused, state = nvfuser.fuse(inner), copy.deepcopy(model.state_dict())
    assert isinstance(fused, nn.Sequential)
    assert list(fused.state_dict()) == list(state)
    for change in (
        lambda m: None,
        lambda m: None,
        lambda m: m.eval(),
        lambda m: m.load_state_dict(state),
        lambda m: m.load_state_dict(copy.deepcopy(state), assign=True),
        lambda m: setattr(m[2], "weight", nn.Parameter(m[2].weight.detach() + 1)),
        tie,
        lambda m: setattr(m[0], "bias", None),
        lambda m: m[2].requires_grad_(False),
        lambda m: m.__setitem__(1, nn.Tanh()),
        lambda m: m.double(),
    ):
        change(inner)
        change(model)
        assert_step_like(fused, model, x.to(model[0].weight.dtype))


def test_layers_of_one_class_share_a_trace_unless_they_differ():
    layers, x = [FusedScale() for _ in range(10)], sample(3, 4)
    layers[0](x)
    before = traced_graphs()
    for layer in layers:
        assert_close(layer(x), x * layer.weight)
    assert not takes_the_shortcut(lambda: layers[0](sample(4)))
    before = traced_graphs()
    layers[5].power = 2
    for layer in layers:
        assert_close(layer(x), (x * layer.weight) ** layer.power)
    assert traced_graphs() == before


def test_a_function_that_tells_modules_apart_gets_a_trace_for_each():
    first, second, x = nn.ReLU(), nn.ReLU(), sample(4)
    by_module, by_id = {first: 2, second: 3}, {id(first): 2, id(second): 3}
    cached = functools.cache(lambda module: by_module[module])
    for scale in lambda m: 2 + (m is second), by_module.get, lambda m: by_id[id(m)], lambda m: cached(*[m]):
        fused = nvfuser.fuse(lambda module, y, scale=scale: y * scale(module))
        assert_close([fused(each, x) for each in (first, second, first)], [x * 2, x * 3, x * 2])
    count = nvfuser.fuse(lambda module, y: y * len(list(module.children())))
    assert_close([count(nn.Sequential(first, each), x) for each in (second, first)], [x * 2, x])


@dataclasses.dataclass(slots=True)
class Slotted:
    bias: torch.Tensor


class Plain:
    scale = 2
    Mode = enum.Enum("Mode", "UP DOWN")

    def __init__(self):
        self.layer, self.pair, self.others = Scale(), (leaf(4), 2.0), [{"slotted": Slotted(leaf(4))}]
        self.history = []

    def tensors(self):
        return [self.layer.weight, self.pair[0], self.others[0]["slotted"].bias]

    def __call__(self, x):
        return self.layer(x) * self.pair[0] * self.pair[1] + self.others[0]["slotted"].bias

    method = nvfuser.fuse(__call__)

    @classmethod
    @nvfuser.fuse
    def of_class(cls, x, mode):
        return x * cls.scale * mode.value

    @nvfuser.fuse
    @classmethod
    def of_class_outside(cls, x):
        return x * cls.scale

    @nvfuser.fuse
    @staticmethod
    def static(x):
        return x + 1


@pytest.mark.parametrize("get", [lambda each: each.method, nvfuser.fuse], ids=["method", "callable"])
def test_a_plain_object_holds_tensors_anywhere(get):
    plain, x = Plain(), sample(4)
    fused = get(plain)
    for plain.pair in (leaf(4), 2.0), (leaf(4), 3.0):
        tensors = plain.tensors()
        assert_close(*([(y := each(x)), *torch.autograd.grad(y.sum(), tensors)] for each in (fused, plain)))
        assert all(a is b for a, b in zip(tensors, plain.tensors(), strict=True))


def test_a_tensor_that_is_not_read_costs_no_trace():
    plain, x = Plain(), sample(4)
    plain.history.append(sample(2))
    plain.method(x)
    plain.history[:] = [sample(3, 3), sample(1)]
    assert takes_the_shortcut(lambda: plain.method(x))


def test_class_methods_and_static_methods():
    class Heir(Plain):
        scale = 3

    x = sample(4)
    for owner in Plain, Heir, Heir(), Plain:
        assert_close([owner.of_class(x, mode) for mode in Plain.Mode], [x * owner.scale, x * owner.scale * 2])
        assert_close([owner.of_class_outside(x), owner.static(x)], [x * owner.scale, x + 1])


def test_modules_are_arguments_at_any_depth():
    def function(x, layers, *, last):
        return last["layer"](layers[1](layers[0](x)))

    a, b, x = Scale(), Scale(2), sample(4)
    fused = nvfuser.fuse(function)
    for layers, last in ([a, b], a), ([b, a], a), ([a, a], b):
        results = [each(x, layers, last={"layer": last}) for each in (fused, function)]
        assert_close(*([y, *torch.autograd.grad(y.sum(), [a.weight, b.weight])] for y in results))


def test_the_hooks_of_a_fused_module_run_at_each_call():
    fused, x, seen = nvfuser.fuse(Scale()), sample(4), []
    fused.register_forward_hook(lambda _module, _inputs, result: seen.append(result))
    fused.register_full_backward_hook(lambda _module, _inputs, results: seen.append(results[0]))
    fused.weight.register_hook(seen.append)
    for _ in range(3):
        fused(x.requires_grad_()).sum().backward()
    assert len(seen) == 9


def test_the_hooks_of_inner_modules_are_traced_or_refused():
    model, x, seen = nn.Sequential(Scale(), Scale()), sample(3, 4), []
    inner = copy.deepcopy(model)
    fused = nvfuser.fuse(inner)
    for register in (
        lambda m: m[1].register_forward_hook(lambda _module, _inputs, result: -result),
        lambda m: m[1].register_full_backward_hook(lambda _module, inputs, _results: (inputs[0] * 3,)),
    ):
        handles = register(model), register(inner)
        assert_step_like(fused, model, x)
        for handle in handles:
            handle.remove()
    assert_step_like(fused, model, x)
    for register in inner[1].register_forward_hook, inner[1].register_full_backward_hook:
        with register(lambda *given: seen.append(given[-1])), pytest.raises(RuntimeError, match="stores a tensor"):
            fused(x)
    assert seen == []


@pytest.mark.parametrize("reparametrize", [parametrizations.weight_norm, parametrizations.spectral_norm])
def test_a_parametrization_is_followed(reparametrize):
    model, x = nn.Sequential(reparametrize(nn.Linear(4, 4))).to(DEVICE), sample(3, 4)
    fused = nvfuser.fuse(copy.deepcopy(model))
    for is_training in True, False:
        for each in fused, model:
            each.train(is_training)
            torch.manual_seed(0)
            nn.init.normal_(list(each.parameters())[-1])
        assert_step_like(fused, model, x)


def test_an_encoder_layer_under_checkpointing():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)

        def forward(self, x):
            return checkpoint(self.layer, x, use_reentrant=False)

    model = Model().to(DEVICE)
    assert_step_like(nvfuser.fuse(copy.deepcopy(model)), model, sample(2, 3, 4))


class Replacing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", sample(4))

    def forward(self, x):
        self.mean = 0.5 * (self.mean + x)
        return self.mean


class Keeping(Scale):
    def forward(self, x):
        self.last = x * self.weight
        return self.last


class StartingFromData(Scale):
    is_started = False

    def forward(self, x):
        if not self.is_started:
            self.is_started = True
            self.weight.detach().copy_(x)
        return x * self.weight


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Replacing, "replaces the tensor 0.mean of an argument"),
        (Keeping, "stores a tensor"),
        (StartingFromData, "does something else each time"),
        (lambda: prune.identity(Scale(), "weight"), "replaces the tensor 0.weight"),
        (lambda: torch.jit._script.script(nn.Dropout()), "ScriptModule"),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_what_a_module_would_lose_is_refused_and_undone(make, message):
    model = nn.Sequential(make())
    before = [*model.parameters(), *model.buffers()]
    with pytest.raises(RuntimeError, match=message):
        nvfuser.fuse(model)(sample(4))
    assert all(a is b for a, b in zip(before, [*model.parameters(), *model.buffers()], strict=True))
    assert not hasattr(model[0], "last")
    assert type(model(sample(4))) is torch.Tensor


def test_a_module_that_cannot_have_a_twin_is_refused():
    patched = Scale()
    patched.forward = patched.forward
    for module, message in (nn.LazyLinear(2), "call it once first"), (patched, r"fuse\(module.forward\)"):
        with pytest.raises(TypeError, match=message):
            nvfuser.fuse(module)


def through_a_file(module):
    torch.save(module, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False)


def with_fused_forward():
    module = Scale()
    module.forward = nvfuser.fuse(module.forward)
    return module


@pytest.mark.parametrize(
    ("make", "duplicate"),
    [
        (lambda: nvfuser.fuse(Scale()), copy.deepcopy),
        (lambda: nvfuser.fuse(Scale()), through_a_file),
        (FusedScale, lambda module: pickle.loads(pickle.dumps(module))),
        (with_fused_forward, copy.deepcopy),
    ],
)
def test_a_copy_is_fused_and_has_its_own_parameters(make, duplicate):
    module, x = make(), sample(4)
    module(x)
    other = duplicate(module)
    nn.init.constant_(other.weight, 2)
    with nvfuser.report() as report:
        assert_close([other(x), module(x)], [x * 2, x * module.weight])
    assert takes_the_shortcut(lambda: other(x))
    assert report.graphs


@pytest.mark.parametrize("duplicate", [copy.deepcopy, through_a_file])
def test_a_module_and_its_twin_that_are_copied_together_stay_twins(duplicate):
    module, x = nn.Dropout(), sample(40)
    first = nvfuser.fuse(module)
    plain, fused = duplicate((module, first))
    shallow = copy.copy(fused)
    plain.eval()
    assert_close(fused(x), x)
    assert [each.training for each in (module, first, shallow)] == [True] * 3
    assert type(fused) is type(shallow) is type(first)


def test_a_profile_on_the_meta_device_leaves_no_kernels_for_later_calls():
    fused, x = nvfuser.fuse(Scale().to("meta")), torch.empty(3, 4, device="meta")
    for _ in range(2):
        assert "generated" in str(nvfuser.profile(fused, x)).splitlines()[-1]
        result = fused(x)
        assert (result.shape, result.device) == (x.shape, x.device)


@pytest.mark.parametrize("make", [FusedScale, lambda: nvfuser.fuse(nn.Sequential(Scale()))])
def test_no_trace_keeps_a_module_or_its_parameters_alive(make):
    module, survivor = make(), make()
    for rows in 6, 7:
        module(sample(rows, 4)).sum().backward()
    references = [weakref.ref(each) for each in (*module.modules(), *module.parameters())]
    del module
    gc.collect()
    assert [each() for each in references] == [None] * len(references)
    x = sample(7, 4)
    assert takes_the_shortcut(lambda: survivor(x))


@pytest.mark.parametrize("wrap", [nvfuser.fuse, functools.partial(compiled, fullgraph=True)], ids=["fuse", "compile"])
def test_a_fused_module_joins_an_outer_trace(wrap):
    inner, x = Scale(), sample(4)
    outer = wrap(nn.Sequential(nvfuser.fuse(inner), nn.Tanh()))
    for inner.power in 1, 2:
        assert_close(outer(x), inner(x).tanh())


def test_a_thread_waits_while_another_has_lent_the_module_examples():
    fused, results = nvfuser.fuse(nn.Sequential(Scale(3))), {}
    inputs = [sample(4), sample(2, 4), sample(2, 2, 4)]
    threads = [threading.Thread(target=lambda x=x: results.update({x.ndim: fused(x)})) for x in inputs]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert_close([results[x.ndim] for x in inputs], [(x * fused[0].weight) ** 3 for x in inputs])


class Twice(torch.nn.Module):
    factor = 2

    def forward(self, x):
        return x * 2


class Thrice(Twice):
    factor = 3

    def forward(self, x):
        return x * 3


@pytest.mark.parametrize("caller", ["eager", "compiled function", "compiled parent", "fused function"])
def test_a_twin_refuses_to_run_once_its_module_has_another_class(caller):
    model, x = Twice(), torch.ones(8, device=DEVICE)
    twin = nvfuser.fuse(model)
    call = {
        "eager": twin,
        "compiled function": torch.compile(lambda x: twin(x), backend="nvfuser"),
        "compiled parent": torch.compile(torch.nn.Sequential(twin), backend="nvfuser"),
        "fused function": nvfuser.fuse(lambda x: twin(x)),
    }[caller]
    assert torch.equal(call(x), x * 2)
    model.__class__ = Thrice
    with pytest.raises(RuntimeError, match="this Twice has become a Thrice"):
        call(x)
    assert torch.equal(nvfuser.fuse(model)(x), x * 3)


@pytest.mark.parametrize(
    "use",
    [lambda held, x: held(x), lambda held, x: x * held.factor, lambda held, x: x * (2 + isinstance(held, Thrice))],
    ids=["call", "attribute", "isinstance"],
)
def test_a_function_follows_an_object_that_it_holds_into_another_class(use):
    held, x = Twice(), torch.ones(8, device=DEVICE)
    fused = nvfuser.fuse(lambda x: use(held, x))
    assert torch.equal(fused(x), x * 2)
    held.__class__ = Thrice
    assert torch.equal(fused(x), x * 3)


def test_a_deep_copy_of_a_parametrized_twin_has_only_its_own_state():
    model, x = (
        torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(4, 4)).to(DEVICE),
        torch.ones(4, device=DEVICE),
    )
    copied = copy.deepcopy(nvfuser.fuse(model))
    assert list(copied.state_dict()) == list(model.state_dict())
    torch.testing.assert_close(copied(x), model(x))


def test_a_replica_does_not_take_the_original_of_a_child_for_its_own():
    class Forwarding(torch.nn.Module):
        def __init__(self, child):
            super().__init__()
            self.child = child

        def __getattr__(self, name):
            return super().__getattr__(name) if name == "child" else getattr(self.child, name)

        def forward(self, x):
            return self.child(x)

    x = torch.ones(8, device=DEVICE)
    assert torch.equal(nvfuser.fuse(Forwarding(nvfuser.fuse(Twice())))._replicate_for_data_parallel()(x), x * 2)


@pytest.mark.parametrize("skips_guards", [False, True])
def test_a_compiled_model_follows_a_child_into_another_class(skips_guards):
    models, x = [torch.nn.Sequential(Twice(), Twice()) for _ in range(2)], torch.ones(8, device=DEVICE)
    compiled = torch.compile(lambda model, x: model(x), backend="nvfuser")
    with torch._dynamo.config.patch(use_recursive_dict_tags_for_guards=skips_guards):
        for model in 2 * models:
            assert torch.equal(compiled(model, x), x * 4)
        models[1][1].__class__ = Thrice
        assert torch.equal(compiled(models[1], x), x * 6)
        assert torch.equal(compiled(models[0], x), x * 4)
