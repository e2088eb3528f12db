"""`fuse` follows state that only compiled code reads, or refuses it with the reason."""

# ruff: noqa: B008

import collections
import copy
import copyreg
import cProfile
import ctypes
import dataclasses
import datetime
import decimal
import fractions
import functools
import importlib
import io
import json
import logging
import math
import operator
import os
import pickle
import platform
import queue
import random
import re
import statistics
import struct
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import sympy
import torch
from support import assert_close, sample
from torch import nn

import nvfuser

from .test_fuse_state import Config, assert_follows


class Partial(functools.partial):
    pass


@pytest.mark.parametrize(
    "make",
    [
        lambda c: functools.partial(getattr, c, "scale"),
        lambda c: Partial(Config.apply, c, 1),
        lambda c: functools.partial(operator.attrgetter("scale"), c),
        lambda c: functools.partial(operator.methodcaller("__getattribute__", "scale"), c),
        lambda c: functools.partial(c.__getattribute__, "scale"),
        lambda c: lambda: sum(map(getattr, [c], ["scale"])),
        lambda c, key=operator.attrgetter("scale"), pair=Config(2.5): lambda: 1 + (max([c, pair], key=key) is c),
        lambda c, text="{0.scale}".format: lambda: float(text(c)),
        lambda c: (
            lambda n=types.SimpleNamespace(inner=Config(Config(c))): operator.attrgetter("inner.scale.scale.scale")(n)
        ),
        lambda c: lambda a=np.array([c]): a[0].scale,
        lambda c: lambda f=np.frompyfunc(lambda v: v * c.scale, 1, 1): f(1),
        lambda c: lambda f=np.vectorize(lambda v: v * c.scale): float(f(1)),
        lambda c: lambda values=vars(c).values(): sum(values),
    ],
)
def test_an_attribute_that_compiled_code_reads_is_followed(make):
    config = Config()
    read = make(config)
    assert_follows(lambda x: x * read(), lambda value: setattr(config, "scale", value))


@pytest.mark.parametrize(
    "read", [lambda n: float(str(n)[-4:-1]), lambda n: 1 + (n == types.SimpleNamespace(scale=2.0))]
)
def test_a_namespace_that_is_shown_or_compared_is_followed(read):
    namespace = types.SimpleNamespace()
    assert_follows(lambda x: x * read(namespace), lambda value: setattr(namespace, "scale", value))


@pytest.mark.parametrize(
    ("view", "read"),
    [
        (np.asarray, np.mean),
        (np.ma.masked_array, lambda a: a.sum()),
        (lambda a: a.view(np.recarray), np.linalg.norm),
        (np.poly1d, lambda p: p(1.0)),
        (memoryview, sum),
        (lambda a: a.view([("a", float), ("b", float)])[0], lambda record: record["a"]),
    ],
)
def test_the_elements_of_an_array_are_followed(view, read):
    elements = np.ones(2)
    viewed = view(elements)
    assert_follows(lambda x: x * float(read(viewed)), elements.fill)


@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache])
def test_a_cache_is_followed_whatever_its_arguments(cache):
    config = Config()
    scale, table = cache(lambda n: config.scale * n), cache(lambda n: {"scale": n})
    assert_follows(lambda x: x * table(n=x.ndim + 1)["scale"], lambda value: table(n=2).update(scale=value))
    fused, x = nvfuser.fuse(lambda y: y * scale(n=y.ndim + 1)), sample(8)
    for config.scale in 2.0, 3.0:
        scale.cache_clear()
        assert_close([fused(x), fused(x)], [x * 2 * config.scale] * 2)


@pytest.mark.parametrize(
    "expression",
    [
        "getattr(module, 'config' + end).scale",
        "getattr(module, f'table{end}')[0]",
        "getattr(module, 'read' + end)()",
        "vars(module)['config' + end].scale",
        "globals()['config_a'].scale",
        "globals()['config' + end].scale",
        "globals().get('read' + end)()",
        "getattr(Holder, 'config' + end).scale",
        "getattr(Holder(), 'table' + end)[0]",
        "getattr(module, 'CONFIG{}'.format(end).lower()).scale",
        "getattr(module, 'table%s' % str(end))[0]",
        "getattr(Holder, ''.join(['table', end]))[0]",
        "Holder.__dict__['config' + end].scale",
    ],
)
def test_an_object_that_a_computed_name_reaches_is_followed(expression):
    module, config, table = types.ModuleType("program"), Config(), [2.0]
    holder = type("Holder", (), {"config_a": config, "table_a": table})
    vars(module).update(module=module, Holder=holder, end="_a", config_a=config, table_a=table, time=time.time)

    def change(value):
        config.scale, table[0], module.read_a = value, value, lambda: value

    assert_follows(eval(f"lambda x: x * {expression}", vars(module)), change)


@pytest.mark.parametrize(
    "read", [lambda k: k.__dict__["scale"], lambda k: k.__dict__.get("scale"), lambda k: {**vars(k)}["scale"]]
)
def test_the_namespace_of_a_class_is_followed(read):
    holder = type("Holder", (), {"clock": time.localtime})
    assert_follows(lambda x: x * read(holder), lambda value: setattr(holder, "scale", value))


def test_settings_of_the_process_are_followed(monkeypatch, tmp_path):
    def enter(value):
        (folder := tmp_path / str(value)).mkdir(exist_ok=True)
        monkeypatch.chdir(folder)

    logger, number = logging.Logger("own"), decimal.Decimal(3)
    assert_follows(lambda x: x * float(os.getcwd()[-3:]), enter)
    assert_follows(lambda x: x * logger.getEffectiveLevel(), lambda value: logger.setLevel(int(value)))
    with decimal.localcontext() as context:
        assert_follows(lambda x: x * float(1 / number), lambda value: setattr(context, "prec", int(value)))


def test_a_field_of_a_compiled_class_is_followed():
    class Pair(ctypes.Structure):
        _fields_ = (("scale", ctypes.c_double),)

    pair, target = Pair(), nvfuser._C.Target("sm_90")
    assert_follows(lambda x: x * pair.scale, lambda value: setattr(pair, "scale", value))
    assert_follows(lambda x: x * target.sm_count, lambda value: setattr(target, "sm_count", int(value)))


QUEUE, LOCK, STREAM, NUMBERS = queue.SimpleQueue(), threading.Lock(), io.StringIO("2"), (ctypes.c_int * 2)()
CONFIG, LIBC, BOUND = Config(), ctypes.CDLL(None), functools.partial(os.stat, "/")


class Tools:
    stat, file, queue, numbers = os.stat, io.FileIO, QUEUE, NUMBERS
    bound, listed = staticmethod(BOUND), (os.getloadavg,)


class Bound:
    stat = BOUND


PROGRAM = types.ModuleType("program")
PROGRAM.stat, PROGRAM.bound = os.stat, BOUND


def opaque(name):
    return name


def through_a_variable():
    globals().copy()
    (found,) = [each for each in vars(PROGRAM).values() if type(each) is functools.partial]
    return found()


# This module's own globals lead, by pytest's loader, to every object of the test run, which takes minutes to read.
through_a_variable = types.FunctionType(
    through_a_variable.__code__, {"__name__": __name__, "PROGRAM": PROGRAM, "functools": functools}
)


@pytest.mark.parametrize(
    ("read", "message"),
    [
        (lambda: QUEUE.qsize(), "uses QUEUE.qsize, but no guard can see the state of a SimpleQueue"),
        (QUEUE.qsize, "state of a SimpleQueue"),
        (lambda: [QUEUE][0].qsize(), "state of a SimpleQueue"),
        (lambda: sum(map(queue.SimpleQueue.qsize, [QUEUE])), "state of a SimpleQueue"),
        (lambda: LOCK.locked(), "state of a lock"),
        (lambda: STREAM.getvalue(), "state of a StringIO"),
        (lambda: sum(NUMBERS), "uses NUMBERS"),
        (lambda proxy=weakref.proxy(CONFIG): proxy.scale, "state of a Proxy"),
        (lambda: LIBC.getpid(), "state of a _FuncPtr"),
        (lambda: time.localtime().tm_sec, "calls time.localtime, which may read state"),
        (functools.partial(time.strftime, "%S"), "calls time.strftime"),
        (lambda: importlib.import_module("time").gmtime(), "calls time.gmtime"),
        (lambda end="time": getattr(time, "local" + end)(), "calls time.localtime"),
        (lambda end="time": time.__dict__["local" + end](), "calls time.localtime"),
        (lambda end="random": vars(random)[f"{end}"](), "draws from"),
        (lambda end="at": getattr(PROGRAM, "st" + end)("/"), "calls posix.stat"),
        (lambda end="at": getattr(Tools, f"st{end}")("/"), "calls posix.stat"),
        (lambda end="at": getattr(Tools(), f"st{end:2}")("/"), "calls posix.stat"),
        (lambda end="AT": max("/", key=getattr(Tools, "st" + end.lower())), "calls posix.stat"),
        (lambda end="nd": getattr(Tools, "bou" + end)(), "calls posix.stat"),
        (lambda end="le": getattr(Tools, "fi" + end)(__file__).close(), "calls io.FileIO"),
        (lambda end="ue": getattr(Tools, "que" + end).qsize(), "state of a SimpleQueue"),
        (lambda end="ers": sum(Tools.__dict__["numb" + end]), "state of a c_int_Array"),
        (lambda: getattr(time, opaque("localtime"))(), "looks up a computed name in time"),
        (lambda: max("/", key=getattr(PROGRAM, opaque("stat"))), "looks up a computed name in program, whose stat"),
        (lambda: vars(PROGRAM).get(opaque("bound"))(), "looks up a computed name"),
        (lambda: getattr(Tools(), opaque("bound"))(), "looks up a computed name in Tools"),
        (lambda: getattr(Bound, opaque("stat"))(), "looks up a computed name in Bound"),
        (lambda: operator.attrgetter(opaque("stat"))(Tools)("/"), "calls posix.stat"),
        (lambda: object.__getattribute__(Tools(), opaque("queue")).qsize(), "state of a SimpleQueue"),
        (lambda: operator.attrgetter(opaque("listed"))(Tools)[0](*()), "calls posix.getloadavg"),
        (lambda: importlib.import_module(opaque("time")).localtime(), "calls time.localtime"),
        (lambda: sys.modules[opaque("time")].time(), "reads a clock"),
        (through_a_variable, "calls posix.stat"),
        (lambda: os.path.exists("flag"), "calls posix.stat"),
        (lambda: len(pickle.dumps(CONFIG)), "calls pickle.dumps"),
        (lambda: decimal.getcontext().prec, "calls decimal.getcontext"),
        (lambda: io.FileIO(__file__ + "").close(), "calls io.FileIO"),
        (lambda: np.fromfile(__file__, np.uint8)[0], "opens a file each time"),
        (lambda now=datetime.datetime.now: now().year, "reads a clock"),
        (lambda: np.datetime64("now"), "reads a clock"),
        (functools.partial(random.random), "draws from"),
        (functools.partial(next, iter(range(9))), "uses the iterator"),
        (lambda: random.Random().random(), "draws random bytes"),
        (lambda: np.random.RandomState().rand(), "draws random bytes"),
        (lambda: np.random.RandomState(seed=CONFIG.__dict__.get("seed")).rand(), "draws random bytes"),
        (lambda: np.random.RandomState(0).seed(), "draws random bytes"),
    ],
)
def test_state_that_no_guard_can_see_is_refused(read, message):
    with pytest.raises(RuntimeError, match=f"fuse: the function .*{message}"):
        nvfuser.fuse(lambda x: x + (read() is None))(sample(4))


def test_a_profiler_keeps_running_and_lets_no_value_be_frozen():
    holder, x = type("Holder", (), {"queue": queue.SimpleQueue()}), sample(4)
    fused = nvfuser.fuse(lambda y: y * getattr(opaque(holder), opaque("queue")).qsize())
    with cProfile.Profile():
        hook = sys.getprofile()
        for size in 1, 2:
            holder.queue.put(None)
            if sys.version_info >= (3, 12):
                with pytest.raises(RuntimeError, match="state of a SimpleQueue"):
                    fused(x)
            else:
                assert_close(fused(x), x * size)
        assert sys.getprofile() is hook


PATTERN, PACKER, POINT = re.compile(r"\d"), struct.Struct("b"), collections.namedtuple("Point", "x")(2)


def with_lock():
    with LOCK:
        return 2


@pytest.mark.parametrize(
    "read",
    [
        lambda: np.random.RandomState(0).rand(),
        lambda: np.random.RandomState(seed=len("a") + 1).rand(),
        lambda: np.random.default_rng(0).random(),
        lambda: math.gamma(2.5) + statistics.mean([1, 2]) + statistics.NormalDist().inv_cdf(0.7),
        lambda: float(fractions.Fraction(1, 3)) + datetime.timedelta(days=1).days,
        lambda: json.loads(json.dumps({"a": 2}))["a"],
        lambda: copy.deepcopy(CONFIG).scale + len(repr(dataclasses.replace(CONFIG))),
        lambda: int(PATTERN.search("a2")[0]) + PACKER.size + len(PACKER.pack(1)) + POINT.x,
        lambda: torch.finfo(torch.float16).eps + np.finfo(np.float32).eps + np.exp(1.0),
        lambda: 2 + isinstance(QUEUE, queue.SimpleQueue) + isinstance(2, (io.FileIO, queue.SimpleQueue)),
        lambda held={"queue": QUEUE, "lock": LOCK, "stream": STREAM, "generator": random.Random()}: len(held),
        with_lock,
        lambda: dataclasses.make_dataclass("Local", ["a"])(2).a,
        lambda: len(platform.system()),
        lambda end="rt": getattr(math, "sq" + end)(2) + hasattr(os, "stat") + getattr(operator, f"{end[:0]}abs")(2),
        lambda: float(sympy.sqrt(7)),
        functools.cache(lambda: len(os.listdir(os.path.dirname(__file__)))),
        functools.cache(os.getloadavg).__call__,
    ],
)
def test_compiled_code_without_hidden_state_may_be_used(read):
    fused, x = nvfuser.fuse(lambda y: y * float(np.sum(read()))), sample(8)
    assert_close([fused(x), fused(x)], [x * float(np.sum(read()))] * 2)


def test_copying_is_not_refused_for_a_compiled_class_that_is_only_registered(monkeypatch):
    monkeypatch.setitem(copyreg.dispatch_table, io.TextIOWrapper, repr)
    x = sample(8)
    assert_close(nvfuser.fuse(lambda y: y * copy.deepcopy(CONFIG).scale)(x), x * CONFIG.scale)


@pytest.mark.parametrize("wrap", [functools.partial(torch.compile, backend="nvfuser"), nvfuser.fuse])
def test_a_compiled_or_fused_helper_joins_the_trace(wrap):
    config = Config()
    helper = wrap(lambda y: y.sin() * config.scale)
    for fused in nvfuser.fuse(lambda y: helper(y) + 1), nvfuser.fuse(lambda y: wrap(config.apply)(y.sin()) + 1):
        for config.scale in 2.0, 3.0:
            x = sample(8)
            with nvfuser.report() as report:
                assert_close(fused(x), x.sin() * config.scale + 1)
            assert [graph.fusions for graph in report.graphs] == [1]


def test_a_compiled_module_joins_the_trace():
    module, x = nn.LeakyReLU(), sample(8)
    compiled = torch.compile(module, backend="nvfuser", fullgraph=True)
    fused = nvfuser.fuse(lambda y: compiled(y) + 1)
    for module.negative_slope in 0.5, 0.25:
        assert_close(fused(x), module(x) + 1)
    with nvfuser.report() as report:
        torch.compile(lambda y: y.exp() + 1, backend="nvfuser")(x)
    assert len(report.graphs) == 1, "torch.compile has stopped compiling"
