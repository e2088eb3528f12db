"""Small members of upstream's interface that no other test meets."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import DEVICE, assert_equal, define, sample

import nvfuser_direct as direct
from nvfuser_direct import benchmark_utils


def negation():
    with direct.FusionDefinition() as fd:
        fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
    return fd


@pytest.mark.parametrize("disabled", ["", "early_starts"])
def test_programmatic_dependent_launch(disabled, monkeypatch):
    monkeypatch.setenv("NVFUSER_DISABLE", disabled)
    executor = direct.KernelExecutor()
    assert not executor.is_programmatic_dependent_launch_enabled()
    executor.compile(negation().fusion, [sample(64)], scheduler_type=direct.SchedulerType.pointwise)
    is_hopper = DEVICE == "cpu" or torch.cuda.get_device_capability() >= (9, 0)
    assert executor.is_programmatic_dependent_launch_enabled() == (is_hopper and not disabled)


def test_compile_params_have_a_device_and_paths():
    assert (direct.CompileParams().device, direct.CompileParams().include_paths) == (None, [])
    params = direct.CompileParams(device="cuda:7", include_paths=["headers"])
    assert (params.device, params.include_paths) == (torch.device("cuda", 7), ["headers"])
    x, executor = sample(8), direct.KernelExecutor()
    with pytest.raises(RuntimeError, match="but device is cuda:7"):
        executor.compile(negation().fusion, [x], compile_params=params)
    params.device = x.device
    executor.compile(negation().fusion, [x], compile_params=params)
    assert_equal(executor.run([x]), -x)


@pytest.mark.parametrize(
    ("kind", "field", "value"),
    [(direct.CompileParams, "include_paths", ["a"]), (direct.PointwiseParams, "break_point", 1)],
)
def test_hash_follows_the_fields(kind, field, value):
    changed = kind()
    setattr(changed, field, value)
    assert kind().hash() == kind().hash() != changed.hash()


def test_options_without_effect_are_accepted():
    x, enabled, disabled = sample(8), ["tma_pointwise", "kernel_db", "resize_scheduler"], ["magic_zero", "fallback"]
    assert_equal(negation().execute([x], _enable_options=enabled, _disable_options=disabled), -x)


def test_id_model_lists_its_sets():
    fusion = negation().fusion
    model = direct.idm.IdModel(fusion)
    assert "exact" not in str(model)
    graph = model.maybe_build_graph(direct.IdMappingMode.exact)
    (line,) = str(graph.disjoint_val_sets()).splitlines()[1:-1]
    assert all(f"{tensor.axis(0).name()}: i{{" in line for tensor in fusion.all_tvs())
    assert line in str(graph)
    assert line in str(model).partition("exact")[2]


def test_fields():
    cache = direct.LruFusionCache()
    cache(negation)()
    assert cache.cache.num_fusions() == 1
    params = direct.multidevice.MultiDeviceExecutorParams()
    assert params.number_of_streams == 4
    for flag in ("use_allocation_cache", "offset_stream_indexing_by_rank", "inter_stream_synchronization"):
        assert getattr(params, flag) is False


def test_profiled_tells_of_the_latest_call():
    x = sample(8)
    fd = define(lambda ops, x: ops.neg(x), [x])
    assert not fd.profiled
    for profile in (True, False):
        fd.execute([x], profile=profile)
        assert fd.profiled == profile


def test_cupti_timer_counts_the_kernels_between_two_calls(monkeypatch):
    def event(name, device_type):
        elapsed = SimpleNamespace(elapsed_us=lambda: 250)
        return SimpleNamespace(name=name, device_type=device_type, time_range=elapsed, is_user_annotation=False)

    kinds, session = torch.autograd.DeviceType, mock.Mock()
    session.events.return_value = [event("a", kinds.CUDA), event("Memset (Device)", kinds.CUDA), event("b", kinds.CPU)]
    monkeypatch.setattr(torch.profiler, "supported_activities", set)
    with pytest.raises(RuntimeError, match="no GPU"):
        benchmark_utils.CuptiTimer()
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: {torch.profiler.ProfilerActivity.CUDA})
    monkeypatch.setattr(torch.profiler, "profile", lambda activities: session)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    timer = benchmark_utils.CuptiTimer()
    assert isinstance(timer, benchmark_utils.Timer)
    assert [timer() for _ in range(5)] == [0, 250e-6, 250e-6, 500e-6, 500e-6]
    timer.cleanup()
    assert session.start.call_count == session.stop.call_count == 3


@pytest.mark.gpu
def test_cupti_profiler_sees_our_kernels_and_torchs():
    x, fd, profiler = sample(1 << 20), negation(), benchmark_utils.CuptiProfiler()
    fd.execute([x])
    profiler.start()
    fd.execute([x.sin()])
    (theirs, _), (ours, seconds) = profiler.stop()
    assert (theirs.startswith("nvfuser"), ours.startswith("nvfuser")) == (False, True)
    assert 0 < seconds < 1
