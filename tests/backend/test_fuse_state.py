"""`fuse` follows what a function reads besides its arguments, or refuses it with the reason."""

import collections
import contextlib
import contextvars
import ctypes
import dataclasses
import datetime
import enum
import functools
import gc
import itertools
import logging
import math
import operator
import os
import pathlib
import random
import sys
import threading
import time
import types
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, sample
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nvfuser

from .comparing import leaf
from .counting_runs import counting_runs

SCALE = 2.0
COUNT = 0


def assert_follows(function, change):
    """With each state, twice: once as it is traced and once warm. The first state's trace must serve again."""
    (fused, runs), x = counting_runs(function), sample(8)
    results = []
    for value in 2.0, 3.0, 2.0:
        change(value)
        for _ in range(2):
            before = runs()
            with counting() as counts:
                results.append(fused(x))
            assert_close(results[-1], function(x))
            assert counts["kernel_launches"] == 1
        assert runs() == before
    assert not torch.equal(results[0], results[2])


def scaled(x):
    return x * SCALE


def importing(x):
    from . import test_fuse_state

    return x * test_fuse_state.SCALE


def importing_the_name(x):
    from .test_fuse_state import SCALE

    return x * SCALE


@torch.fx.wrap
def wrapped_for_fx(x):
    return x * SCALE


class Scaler:
    def __call__(self, x):
        return x * SCALE


class Heir(Scaler):
    def __call__(self, x):
        return super().__call__(x) + 1


@pytest.mark.parametrize(
    "function",
    [
        scaled,
        importing,
        importing_the_name,
        Heir(),
        lambda x: wrapped_for_fx(x) * math.sqrt(2),
        torch.no_grad()(scaled),
        nvfuser.fuse(scaled),
        functools.partial(lambda f, x: f(x), scaled),
        lambda x: Scaler()(x),
        lambda x: sum(x * SCALE for _ in range(2)),
        lambda x: x * globals()["SCALE"],
        lambda x: checkpoint(lambda y: y * SCALE, x, use_reentrant=False),
    ],
)
def test_a_global_is_followed(function, monkeypatch):
    assert_follows(function, lambda value: monkeypatch.setitem(globals(), "SCALE", value))


@dataclasses.dataclass
class Config:
    scale: float = 2.0
    step: int = 0

    @property
    def twice(self):
        return 2 * self.scale

    def apply(self, x):
        return x * self.scale


def matched(config):
    match config:
        case Config(scale=scale):
            return scale


@pytest.mark.parametrize(
    "read",
    [
        lambda c: c.scale,
        lambda c: c.twice,
        lambda c: c.apply(1),
        lambda c: [c][0].scale,
        lambda c: (lambda: c)().scale,
        lambda c: getattr(c, "scale", 1),
        lambda c: getattr(c, "sca" + str.lower("LE")),
        lambda c: vars(c)["scale"],
        lambda c: operator.attrgetter("scale")(c),
        matched,
        lambda c: dataclasses.asdict(c)["scale"],
        lambda c: dataclasses.replace(c, step=1).scale,
    ],
)
def test_an_attribute_is_followed(read):
    config = Config()
    assert_follows(lambda x: x * read(config), lambda value: setattr(config, "scale", value))


class Slotted:
    __slots__ = ("scale",)


class Lookup(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


@pytest.mark.parametrize(
    "make", [Slotted, Lookup, types.SimpleNamespace, threading.local, nn.Module, lambda: type("Class", (), {})]
)
def test_each_way_to_keep_an_attribute_is_followed(make):
    owner = make()
    assert_follows(lambda x: x * owner.scale, lambda value: setattr(owner, "scale", value))


@pytest.mark.parametrize(
    ("container", "read"),
    [
        ({0: 1.0}, lambda c: c[0]),
        ({0: 1.0}, lambda c: c.get(0, 5)),
        ({0: 1.0}, lambda c: sum(c.values())),
        ([1.0, None], lambda c: c[0]),
        ([1.0, 1.0], max),
        (collections.OrderedDict(), lambda c: c[0]),
        (collections.deque([1.0]), lambda c: next(iter(c))),
        (np.ones(2), lambda c: float(c.sum())),
    ],
)
def test_an_item_is_followed(container, read):
    nested = {"inner": [container]}
    assert_follows(lambda x: x * read(nested["inner"][0]), functools.partial(container.__setitem__, 0))


def test_cells_and_defaults_are_followed():
    cell = 0.0

    def change_cell(value):
        nonlocal cell
        cell = value

    def defaulted(x, a=1.0, *, b=1.0):
        return x * a * b

    assert_follows(lambda x: x * cell, change_cell)
    assert_follows(defaulted, lambda value: setattr(defaulted, "__defaults__", (value,)))
    assert_follows(defaulted, lambda value: defaulted.__kwdefaults__.update(b=value))


def test_state_in_other_places_is_followed(monkeypatch):
    class Base:
        scale = 1.0

    class Derived(Base):
        pass

    instance, variable, config, holder = Derived(), contextvars.ContextVar("scale"), Config(), []
    mode, cached = enum.Enum("Mode", "A B"), functools.cache(Config)
    assert_follows(lambda x: x * instance.scale, lambda value: setattr(Base, "scale", value))
    assert_follows(lambda x: x * instance.scale, lambda value: value == 3 and setattr(instance, "scale", value))
    assert_follows(config.apply, lambda value: setattr(config, "scale", value))
    assert_follows(lambda x: x * variable.get(), variable.set)
    assert_follows(lambda x: x * cached().scale, lambda value: setattr(cached(), "scale", value))
    assert_follows(lambda x: x * len(holder), lambda value: holder.append(value))
    assert_follows(lambda x: x * (2 if holder[0] is mode.A else 3), lambda value: holder.insert(0, mode(value - 1)))
    assert_follows(lambda x: x * holder[0].shape[0], lambda value: holder.insert(0, torch.ones(int(value))))
    assert_follows(lambda x: x * float(os.environ["SCALE"]), lambda value: monkeypatch.setenv("SCALE", str(value)))


def test_a_scheduler_and_a_flag_of_a_backend_are_followed(monkeypatch):
    scheduler, cudnn = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([leaf(1)]), 1), torch.backends.cudnn
    assert_follows(
        lambda x: x * scheduler.get_last_lr()[0], lambda value: scheduler.load_state_dict({"_last_lr": [value]})
    )
    assert_follows(
        lambda x: x * (2 + cudnn.benchmark), lambda value: monkeypatch.setattr(cudnn, "benchmark", value > 2)
    )


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_a_cached_result_is_followed(cache):
    table, config = cache(lambda _name: {"scale": 1.0}), Config()
    scale = cache(lambda: config.scale)
    assert_follows(lambda x: x * table("main")["scale"], lambda value: table("main").update(scale=value))
    assert_follows(lambda x: x * scale(), lambda value: (setattr(config, "scale", value), scale.cache_clear()))


def test_a_field_of_a_compiled_class_and_a_scaler_are_followed():
    shared, scaler = ctypes.c_double(), torch.amp.GradScaler("cpu")
    assert_follows(lambda x: x * shared.value, lambda value: setattr(shared, "value", value))
    assert_follows(lambda x: x * scaler.get_growth_factor(), scaler.set_growth_factor)


def test_state_may_be_changed_for_a_while():
    state, scales = {"depth": 0}, [1.0]

    @contextlib.contextmanager
    def nested():
        state["depth"] += 1
        scales.append(scales[-1] * 2)
        yield
        state["depth"] -= 1
        scales.pop()

    def function(x):
        with nested():
            return x * state["depth"] * scales[-1]

    assert_follows(function, lambda value: state.update(depth=value))
    assert_follows(function, lambda value: operator.setitem(scales, 0, value))


def test_a_module_can_be_called_with_parameters_that_are_arguments():
    class Model(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x) + sum(self.parameters())

    model, x = Model(8), sample(4, 8)
    fused, runs = counting_runs(lambda y, parameters: torch.func.functional_call(model, parameters, (y,)))
    for model.eps in 1e-5, 1.0, 1e-5:
        weight, bias, before = leaf(8), leaf(8), runs()
        expected = functional.layer_norm(x, (8,), weight, bias, model.eps) + weight + bias
        assert_close(fused(x, {"weight": weight, "bias": bias}), expected)
    assert runs() == before
    assert type(model.weight) is nn.Parameter


def test_dropout_stops_after_eval():
    model, x = nn.Sequential(nn.ReLU(), nn.Dropout(0.5)), torch.ones(256, device=DEVICE)
    for function in model.forward, lambda y: model(y), lambda y: functional.dropout(y, 0.5, model[1].training):
        fused = nvfuser.fuse(function)
        for is_training in True, False, True:
            model.train(is_training)
            assert bool((fused(x) == 0).any()) == is_training


def test_the_parts_of_a_module_are_followed():
    model, x = nn.Module(), sample(8)
    model.inner, model.activation = nn.Linear(2, 2), nn.ReLU()
    model.inner.scale = 2.0

    def function(y):
        return model.activation(y.to(model.inner.weight.dtype)) * model.inner.scale

    fused = nvfuser.fuse(function)
    for change in (
        model.train,
        model.double,
        lambda: setattr(model.inner, "scale", 3.0),
        lambda: setattr(model, "activation", nn.Tanh()),
        lambda: model.activation.register_forward_hook(lambda _module, _inputs, result: -result),
    ):
        change()
        assert_close(fused(x), function(x))


def test_a_function_that_seeds_does_so_at_every_call():
    @nvfuser.fuse
    def noisy(x, seed):
        torch.manual_seed(seed + 1)
        return x + torch.rand_like(x)

    x, unseeded = sample(8), nvfuser.fuse(lambda y: y + torch.rand_like(y))
    for seed in 0, 1, 0, 0:
        result = noisy(x, seed)
        torch.manual_seed(seed + 1)
        assert_equal(result, unseeded(x))


def test_a_custom_gradient_and_a_hook_follow_their_state():
    config = Config()

    class Reversal(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            return x + 1

        @staticmethod
        def backward(_ctx, gradient):
            return -config.scale * gradient

    def hooked(x):
        y = x + 1
        y.register_hook(lambda gradient: -config.scale * gradient)
        return y + 1

    x = leaf(4)
    for fused in nvfuser.fuse(Reversal.apply), nvfuser.fuse(hooked):
        for config.scale in 2.0, 3.0:
            assert_equal(torch.autograd.grad(fused(x).sum(), x), torch.full_like(x, -config.scale))


def test_what_is_not_read_may_change_without_a_new_trace():
    config, table, x = Config(), {"scale": 2.0, "step": 0}, sample(8)
    fused, runs = counting_runs(lambda y: config.apply(y) * table["scale"] * table.get("shift", 1))
    fused(x)
    before = runs()
    config.step = table["step"] = 1
    config.scale = float("2")
    assert_close(fused(x), x * 4)
    assert runs() == before


def test_a_value_that_keeps_changing_is_named(caplog):
    config, x = Config(), sample(8)
    fused = nvfuser.fuse(lambda y: y.view(-1) if config.step else y)
    for config.step in range(10):
        fused(x)
    assert ["config.step" in each.getMessage() for each in caplog.records if each.name == "nvfuser"] == [True]


def test_a_trace_keeps_nothing_alive_that_the_program_let_go_of():
    holder, x = {"model": nn.Sequential(nn.ReLU())}, sample(8)
    fused = nvfuser.fuse(lambda y: holder["model"](y))
    fused(x)
    references = [weakref.ref(each) for each in (holder.pop("model")[0], x)]
    del x
    gc.collect()
    assert [each() for each in references] == [None, None]


@pytest.mark.filterwarnings("ignore:traced")
def test_caches_may_be_filled_and_messages_written():
    memo, cached = {}, functools.cache(lambda n: n**-0.5)

    def function(x):
        logging.getLogger(__name__).warning("traced")
        warnings.warn("traced", stacklevel=1)
        print("traced", file=sys.stderr)
        if len(x) not in memo:
            memo[len(x)] = 1 / len(x)
        return x * memo[len(x)] * cached(len(x)) * random.Random(0).random()

    fused = nvfuser.fuse(function)
    for x in [sample(4), sample(8)] * 2:
        assert_close(fused(x), function(x))


def test_a_function_may_print_to_a_stream_that_is_written_in_python():
    class Console:
        def __init__(self):
            self.lines = []

        def write(self, text):
            self.lines.append((time.time(), text))

    x = sample(4)
    with contextlib.redirect_stdout(Console()) as console:
        assert_close(nvfuser.fuse(lambda y: print("traced") or y * SCALE)(x), x * SCALE)
    assert console.lines[0][1] == "traced"


def test_a_file_may_be_read_into_a_cache():
    size, x = functools.cache(lambda: len(pathlib.Path(__file__).read_bytes())), sample(4)
    assert_close(nvfuser.fuse(lambda y: y / size())(x), x / size())


def count_globally(x):
    global COUNT
    COUNT += 1
    return x + 1


def first_time_only(seen):
    return lambda x: x + 1 if seen else seen.append(1) or x + 2


def without_tf32(x):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=not torch.backends.cudnn.allow_tf32):
        return functional.conv1d(x.view(1, 1, 4), x.view(1, 1, 4))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (count_globally, "changes COUNT each time"),
        (lambda x, log=[]: log.append(1) or x + 1, "changes .* each time"),
        (lambda x, c=Config(): setattr(c, "step", c.step + 1) or x + 1, r"changes .*\.step each time"),  # noqa: B008
        (first_time_only([]), "does something else each time"),
        (lambda x: x * random.random(), "draws from random.random"),
        (lambda x: x * np.random.rand(), "draws from np.random.rand"),
        (lambda x: x * np.random.default_rng().random(), "draws random bytes"),
        (lambda x, steps=itertools.count(): x * next(steps), "uses the iterator"),  # noqa: B008
        (lambda x: x * (time.time() > 0), "reads a clock"),
        (lambda x: x * len(pathlib.Path(__file__).read_bytes()), "opens a file each time"),
        (lambda x: x * datetime.datetime.now().year, "reads a clock"),
        (lambda x: (torch.rand_like(x), torch.manual_seed(0))[0], "calls manual_seed after"),
        (lambda x: torch.set_rng_state(None), "calls set_rng_state"),
        (lambda x: torch.default_generator.manual_seed(0) and torch.rand_like(x), "Generator"),
        (lambda x: setattr(x, "seen", True) or x + 1, "sets the attribute seen of an argument"),
        (lambda x: x.register_hook(torch.neg) and x + 1, "registers a hook on an argument"),
        (lambda x: x.sum().backward(), "calls backward"),
        (lambda x: x + (type(x) is torch.Tensor), "use isinstance"),
        (lambda x: x + (x.__class__ in (nn.Parameter, torch.Tensor)), "use isinstance"),
        (lambda x, w=torch.ones(1): x * w.tolist()[0], "not one of its arguments"),  # noqa: B008
        (lambda x, w=torch.ones(()): x + torch.tensor([w], device=DEVICE), "not one of its arguments"),  # noqa: B008
        (without_tf32, "changes the precision of conv1d"),
    ],
)
def test_what_a_trace_would_not_repeat_is_refused(function, message):
    tracer, fused = sys.gettrace(), nvfuser.fuse(function)
    with pytest.raises(RuntimeError, match=f"fuse: the function .*{message}|fuse: the function {message}"):
        fused(leaf(4))
    assert sys.gettrace() is tracer


def test_a_setting_that_is_left_changed_is_refused():
    try:
        with pytest.raises(RuntimeError, match="leaves a setting of torch changed"):
            nvfuser.fuse(lambda x: torch.set_default_dtype(torch.float64) or x + 1)(sample(4))
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_stored_tensor_is_refused_and_taken_out_again():
    kept, table, config = [1], {}, Config()
    for store in kept.append, lambda y: table.update(y=y), lambda y: setattr(config, "scale", (y, y)):
        with pytest.raises(RuntimeError, match="stores a tensor outside itself"):
            nvfuser.fuse(lambda x, store=store: store(x * 2) or x + 1)(sample(4))
    assert (kept, table, config) == ([1], {}, Config())
    ones = functools.cache(lambda: torch.ones(4, device=DEVICE))
    with pytest.raises(RuntimeError, match="stores a tensor outside itself"):
        nvfuser.fuse(lambda x: x + ones())(sample(4))
    assert type(ones()) is torch.Tensor


@pytest.mark.parametrize(
    "read",
    [
        lambda p: isinstance(p, nn.Parameter),
        lambda p: getattr(p, "no_decay", False),
        lambda p: hasattr(p, "no_decay"),
        lambda p: hasattr([p][0], "no_" + str.lower("DECAY")),
        lambda p: p.is_leaf,
        lambda p: p.grad_fn is None,
    ],
)
def test_an_argument_keeps_its_class_and_attributes(read):
    def function(p):
        return p * (1 + read(p))

    fused, marked = nvfuser.fuse(function), nn.Parameter(sample(8))
    marked.no_decay = True
    for p in [leaf(8), marked, nn.Parameter(sample(8)), leaf(8) + 1] * 2:
        assert_close(fused(p), function(p))


@pytest.mark.parametrize(
    "is_float",
    [lambda s: type(s) is float, lambda s: set(map(type, [s])) == {float}, lambda s: hasattr(s, "is_integer")],
)
def test_a_float_that_changes_is_still_a_float(is_float):
    fused, x = nvfuser.fuse(lambda y, s: y * s if is_float(s) else y + 0), sample(8)
    assert_close([fused(x, 2.0), fused(x, 3.0)], [x * 2, x * 3])


def test_a_mode_of_the_programs_sees_every_call():
    class Doubling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, _types, args=(), kwargs=None):
            return function(*args, **kwargs or {}) * (2 if function is torch.sin else 1)

    fused, x = nvfuser.fuse(torch.sin), sample(8)
    fused(x)
    with Doubling():
        result = fused(x)
    assert_close(result, 2 * x.sin())
