"""A definition as text, as a file and as a cache entry is the same definition."""

import gc
import math
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from support import DEVICE, assert_equal, define, execute, run_python, sample, shrunken_target

import nvfuser
import nvfuser_direct
from nvfuser import DataType, FusionCache, FusionDefinition

both_modules = pytest.mark.parametrize("module", [nvfuser, nvfuser_direct], ids=lambda module: module.__name__)

CONSTANTS = [0.1 + 0.2, 1e22, 123456.0, 5e-324, -0.0, -math.inf, -math.nan, complex(-0.0, math.inf), 2**63 - 1, True]


@pytest.fixture(autouse=True)
def cache():
    FusionCache.reset()
    yield FusionCache.get()
    FusionCache.get(max_fusions=16384)


def varied(module):
    with module.FusionDefinition() as fd:
        x = fd.define_tensor(sizes=[3, 1, 5], strides=[1, 1, 3], dtype=DataType.Double)
        expanded = fd.define_tensor([4, -1], [None, True])
        host = fd.define_tensor([], [], is_cpu=True)
        shape, k = fd.define_vector(2), fd.define_scalar(DataType.Int32)
        for constant in CONSTANTS:
            fd.add_output(fd.ops.add(x, constant))
        var, mean = fd.ops.var_mean(x, range(2), correction=np.int64(0))
        fd.add_output(fd.ops.mul(var, fd.define_scalar(0.1, DataType.Float)))
        fd.add_output(fd.ops.reshape(fd.ops.cat((mean, mean)), shape))
        fd.add_output(fd.ops.broadcast_in_dim(host, [*x.shape(), expanded.size(0), k], []))
        fd.add_output(fd.ops.full(fd.ops.shape(expanded), np.float32(1.5), DataType.Half))
        fd.add_output(fd.ops.neg(x), alias_input=x)
    return fd


def rebuilt(module, source):
    namespace = {"FusionDefinition": module.FusionDefinition, "DataType": DataType}
    exec(source, namespace)
    with module.FusionDefinition() as fd:
        next(each for name, each in namespace.items() if name.startswith("nvfuser_fusion"))(fd)
    return fd


def scaling(module=nvfuser, factor=0.25):
    with module.FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([-1], True), fd.define_scalar(factor)))
    return fd


def test_repr_with_handles():
    assert repr(scaling()) == (
        "\ndef nvfuser_fusion_id0(fd : FusionDefinition) -> None :\n"
        "    T0 = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float, is_cpu=False)\n"
        "    S1 = fd.define_scalar(0.250000, dtype=DataType.Double)\n"
        "    T2 = fd.ops.mul(T0, S1)\n"
        "    fd.add_output(T2)\n\n"
    )


def test_direct_repr():
    assert repr(scaling(nvfuser_direct)) == (
        "def nvfuser_fusion(fd : FusionDefinition) -> None :\n"
        "    tv0 = fd.define_tensor(shape=[-1], contiguity=[True], dtype=DataType.Float, is_cpu=False)\n"
        "    tv1 = fd.ops.mul(tv0, 0.250000)\n"
        "    fd.add_output(tv1)\n"
    )


def test_a_shape_list_and_its_ints_use_up_indices():
    with FusionDefinition() as fd:
        assert fd.ops.reshape(fd.define_tensor([6]), [2, 3]).index == 4


@both_modules
def test_repr_rebuilds_the_fusion_exactly(module):
    fd = varied(module)
    again = rebuilt(module, repr(fd))
    assert again._fusion == fd._fusion
    assert repr(again) == repr(fd)


@pytest.mark.parametrize(("a", "b"), [(0.0, -0.0), (math.nan, -math.nan), (1, 1.0), (1, True), (0.3, 0.1 + 0.2)])
def test_constants_that_differ_in_any_way_make_other_fusions(a, b):
    assert scaling(factor=a).id() == scaling(factor=a).id() != scaling(factor=b).id()


def test_declarations_and_layouts_make_other_fusions():
    def copying(shape=(-1, -1), output_order=None, **declared):
        with FusionDefinition() as fd:
            fd.add_output(-fd.define_tensor(shape, **declared), stride_order=output_order)
        return fd.id()

    variants = [{}, {"contiguity": True}, {"stride_order": [0, 1]}, {"shape": [-1, 4]}, {"dtype": DataType.Double}]
    variants += [{"shape": []}, {"shape": [], "is_cpu": True}, {"output_order": [0, 1]}, {"output_order": [1, 0]}]
    assert [copying(**variant) for variant in variants] == list(range(len(variants)))


def test_equal_definitions_share_an_executor_unless_their_options_differ(cache):
    assert scaling()._executor is scaling(nvfuser_direct)._executor
    assert cache.num_fusions() == 1
    assert "Cache Hits: 1" in cache.stats()
    options = [{}, {"fma": False}, {"target": shrunken_target(sm_count=2)}, {"target": shrunken_target(sm_count=4)}]
    executors = [define(lambda ops, x: ops.neg(x), [sample(4)], **each)._executor for each in options]
    assert len(set(executors)) == len(options)


def test_the_least_recently_used_fusion_is_forgotten_and_still_runs():
    cache = FusionCache.get(max_fusions=2)
    _, second, _, _ = (scaling(factor=factor) for factor in (1, 2, 1, 3))
    assert cache.num_fusions() == 2
    assert FusionDefinition(id=0).id() == 0
    with pytest.raises(RuntimeError, match="no fusion with id 1"):
        FusionDefinition(id=1)
    x = sample(4)
    assert_equal(execute(second, [x]), x * 2)


@both_modules
def test_a_definition_is_freed(module):
    fusion = weakref.ref(varied(module)._fusion)
    gc.collect()
    assert fusion() is None


def test_clone():
    original, copy = varied(nvfuser), FusionDefinition()
    nvfuser.clone(original, copy)
    assert repr(copy) == repr(original)
    with pytest.raises(RuntimeError, match="defined already"):
        nvfuser.clone(original, copy)


def test_lru_cache():
    cache, x = nvfuser_direct.LRUCache(max_fusions=1), sample(4)
    fd = scaling(nvfuser_direct)
    assert not hasattr(fd, "fec")
    fd.fec = cache.cache_compile(fd.fusion)
    del fd._fusion
    assert_equal(execute(fd, [x]), x / 4)
    assert repr(fd) == repr(scaling(nvfuser_direct))
    assert cache.cache_compile(scaling(nvfuser_direct).fusion) is fd.fec
    assert cache.cache_compile(scaling(nvfuser_direct, 2).fusion) is not fd.fec
    assert cache.num_fusions() == 1


def test_lru_fusion_cache():
    cached = nvfuser_direct.LruFusionCache(max_fusions=4)(scaling)
    assert cached(nvfuser_direct).fec is cached(nvfuser_direct).fec is not cached(nvfuser_direct, 2).fec
    assert cached.num_fusions() == 2
    assert "Cache Lookups: 3" in cached.stats()


def test_serialized_fusions_come_back_with_their_ids(cache, tmp_path):
    originals = [scaling(), varied(nvfuser)]
    cache.serialize(tmp_path / "saved")
    with pytest.raises(RuntimeError, match="holds fusions already"):
        cache.deserialize(tmp_path / "saved")
    FusionCache.reset()
    cache.deserialize(tmp_path / "saved")
    assert [repr(FusionDefinition(id=each)) for each in (0, 1)] == list(map(repr, originals))
    assert (varied(nvfuser).id(), scaling(factor=3).id()) == (1, 2)


FORMAT_1 = Path(__file__).with_name("data") / "fusions_format_1.json"


def test_format_1_still_loads(cache):
    cache.deserialize(FORMAT_1)
    x = sample(4)
    assert_equal(execute(FusionDefinition(id=0), [x]), x / 4)
    assert varied(nvfuser).id() == 1


def test_automatic_serialization_reaches_the_next_process(tmp_path):
    script = """
        import nvfuser
        nvfuser.enable_automatic_serialization()
        print(nvfuser.FusionCache.get().num_fusions())
        with nvfuser.FusionDefinition() as fd:
            fd.add_output(-fd.define_tensor([-1]))
    """
    (tmp_path / "fusions.json").write_text("damaged")
    first, second = (run_python(script, NVFUSER_CACHE_DIR=str(tmp_path)) for _ in range(2))
    assert "starting with an empty FusionCache" in first.stderr
    assert (first.stdout, second.stdout, second.stderr) == ("0\n", "1\n", "")


@both_modules
def test_repro_script_runs_on_inputs_of_the_same_layout(module):
    inputs = [sample(6, 9)[1:, ::2], torch.tensor([4, 0, 2], device=DEVICE), sample(5).bfloat16().expand(3, 5), 0.5]
    with module.FusionDefinition() as fd:
        x, index, y = map(fd.from_pytorch, inputs[:3])
        fd.add_output(fd.ops.lerp(fd.ops.index_select(x, index, 0), y, fd.define_scalar()))
    with pytest.raises(RuntimeError, match="save_repro_inputs=True"):
        fd.last_repro_script()
    fd.execute(inputs, save_repro_inputs=True)

    def layouts(given):
        return [(each.shape, each.stride(), each.storage_offset(), each.dtype, each.device) for each in given[:3]]

    assert layouts(fd.fake_inputs) == layouts(inputs)
    for script in (fd.last_repro_script(), fd.repro_script_for(inputs)):
        namespace = {}
        exec(script, namespace)
        assert layouts(namespace["inputs"]) == layouts(inputs)
        assert namespace["fd"]._executor is fd._executor
