"""Defining and executing, in both modules."""

import sys

import numpy as np
import pytest
import torch
from support import DEVICE, assert_close, assert_equal, counting, define, execute, run_python, sample

import nvfuser
import nvfuser_direct
from nvfuser import DataType, FusionDefinition, Scalar, Tensor
from nvfuser_direct import _C_DIRECT

both_modules = pytest.mark.parametrize("module", [nvfuser, nvfuser_direct], ids=lambda module: module.__name__)


def multiply_add(module, x):
    with module.FusionDefinition() as fd:
        t = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(fd.ops.mul(t, t), 0.75))
    return fd


def test_version_compares_as_a_version():
    version = nvfuser.version()
    assert version is nvfuser_direct.version() is nvfuser.__version__
    assert str(version).startswith("0.2.36+git")
    assert len(version) == len("0.2.36+git") + 7
    assert "0.2.9" < version < "0.2.100"
    assert version == "0.2.36" == nvfuser.nvfuser_version.Version("0.2.36.0")
    assert version > "0.2.36.dev0"
    assert version != "0.2.35"
    assert version != "latest"
    with pytest.raises(ValueError, match="cannot compare"):
        _ = version < "latest"


def test_both_modules_load_together_without_a_warning():
    finished = run_python("import warnings, torch; warnings.simplefilter('error'); import nvfuser, nvfuser_direct")
    assert finished.returncode == 0, finished.stderr


def test_data_types():
    assert nvfuser_direct.DataType is DataType
    assert DataType.Index == DataType.Int


def test_layout_helpers():
    assert nvfuser.compute_tensor_descriptor((5, 7), (1, 5)) == ([True, True], [0, 1])
    assert nvfuser.compute_contiguity((5, 1, 7), (1, 5, 5)) == [False, None, False]
    with pytest.raises(RuntimeError, match="one stride for each size"):
        nvfuser.compute_contiguity((5, 7), (1,))


@pytest.mark.parametrize("module", [nvfuser.pytorch_utils, nvfuser_direct.pytorch_utils])
def test_pytorch_utils(module):
    assert module.torch_dtype_to_nvfuser_dtype(torch.int64) == DataType.Int
    assert module.torch_dtype_to_nvfuser_dtype(float) == DataType.Double
    assert module.python_scalar_to_nvfuser_dtype(True) == DataType.Bool
    with pytest.raises(KeyError):
        module.torch_dtype_to_nvfuser_dtype(torch.qint8)
    properties = module.DEVICE_PROPERTIES
    assert properties is None if DEVICE == "cpu" else properties["gpu_peak_bandwidth_gbps"] > 10


def test_a_test_that_runs_out_of_memory_gets_a_second_try():
    outcomes = iter([torch.OutOfMemoryError(), "passed"])

    @nvfuser.pytorch_utils.retry_on_oom_or_skip_test
    def attempt():
        if isinstance(outcome := next(outcomes), Exception):
            raise outcome
        return outcome

    assert attempt() == "passed"


@both_modules
def test_vector_and_scalar_inputs(module):
    with module.FusionDefinition() as fd:
        x, shape, k = fd.define_tensor([-1], True), fd.define_vector(2), fd.define_scalar(None, dtype=DataType.Float)
        fd.add_output(fd.ops.mul(fd.ops.reshape(x, shape), k))
        fd.add_output(fd.ops.full([shape[-1], x.size(0)], fd.define_scalar(0, DataType.Float), DataType.Int))
    x = sample(12)
    assert_equal(execute(fd, [x, (3, 4), 2.0]), [x.view(3, 4) * 2, torch.zeros(4, 12, dtype=torch.int64)])


@both_modules
def test_in_place_output_is_returned_only_if_asked_for(module):
    with module.FusionDefinition() as fd:
        a, b = fd.define_tensor([-1]), fd.define_tensor([-1])
        total = fd.ops.add(a, b)
        fd.add_output(fd.ops.neg(b), alias_input=b)
        fd.add_output(total, a)
        fd.add_output(total)
    x, y = sample(9), sample(9)
    expected = [x + y, -y]
    (returned,) = execute(fd, [x, y])
    assert_equal([x, y], expected)
    assert returned.data_ptr() == x.data_ptr()


def test_output_with_a_stride_order():
    with FusionDefinition() as fd:
        t = -fd.define_tensor([-1, -1, -1], True)
        fd.add_output(t, [0, 2, 1])
        with pytest.raises(RuntimeError, match="must not be negative"):
            fd.add_output(t, stride_order=[-1, 0, 1])
    x = sample(2, 3, 4)
    (result,) = execute(fd, [x])
    assert_equal(result, -x)
    assert result.stride() == (1, 8, 2)


def test_operators():
    def formulas(a, b):
        arithmetic = [-a, abs(a), a + b, 3 - a, np.int64(2) * a, a**2, 2 ** (b & 3), ~a, a | b, 5 ^ a, a << 2, 64 >> b]
        return [*arithmetic, a < b, a <= 1, a > b, 2 >= a, a == 3, a != 3]  # noqa: SIM300

    x, y = sample(32, dtype=torch.int64), sample(32, dtype=torch.int64).abs() + 1
    with FusionDefinition() as fd:
        a, b = fd.from_pytorch(x), fd.from_pytorch(y)
        for output in [*formulas(a, b), a / b, a % b]:
            fd.add_output(output)
    assert_equal(execute(fd, [x, y]), [*formulas(x, y), x.div(y, rounding_mode="trunc"), x.fmod(y)])


def test_handles():
    with FusionDefinition() as fd:
        a, b, s = fd.define_tensor([-1, 4]), fd.define_tensor([-1]), fd.define_constant(2)
        shape = a.shape()
        assert [repr(a), repr(s), repr(shape)] == [
            "Tensor(index=0, ndim=2)",
            "Scalar(index=2)",
            "Vector(index=3, size=2)",
        ]
        assert a != b
        assert {a: 1, b: 2}[b] == 2
        assert isinstance(a == s, Tensor)
        assert isinstance(shape[-1] * 2, Scalar)
        with pytest.raises(RuntimeError, match="out of range for a vector of size 2"):
            shape.at(2)
        with pytest.raises(RuntimeError, match="integers of -1 or more"):
            fd.define_vector([-2, s])
        with pytest.raises(TypeError, match="unsupported operand"):
            a + "one"
        fd.add_output(b)
    assert (fd.inputs(), fd.outputs(), fd.extents()) == ([0, 1], [1], [-1, -2, -3])


def test_subclass_is_defined_at_its_first_run():
    class Negation(FusionDefinition):
        def definition(self):
            self.add_output(-self.define_tensor([-1]))

    fd, x = Negation(), sample(5)
    assert fd.id() is None
    assert_equal(execute(fd, [x]), -x)
    assert fd.id() is not None


def test_max_length():
    with pytest.raises(RuntimeError, match="3 records, but its max_length is 2"), FusionDefinition(max_length=2) as fd:
        fd.add_output(-fd.define_tensor([-1]))


def test_keywords_that_only_upstreams_nvfuser_module_has():
    x, index = sample(4, 4), sample(4, 4, dtype=torch.int64).abs() % 4
    with FusionDefinition() as fd:
        t, i = fd.from_pytorch(x), fd.from_pytorch(index)
        fd.add_output(fd.ops.gather(arg1=t, index=i, dim=1))
        with pytest.raises(TypeError, match="given twice"):
            fd.ops.gather(arg1=t, arg=t, index=i, dim=1)
    assert_equal(execute(fd, [x, index]), x.gather(1, index))


def test_labels_masked_with_a_float_zero_still_index():
    x, labels = sample(3, 5), torch.tensor([[4], [-100], [2]], device=DEVICE)
    with nvfuser_direct.FusionDefinition() as fd:
        t, i = fd.from_pytorch(x), fd.from_pytorch(labels)
        masked = fd.ops.where(fd.ops.ne(i, -100), i, fd.define_scalar(0, dtype=DataType.Float))
        fd.add_output(fd.ops.take_along_axis(t, masked, dim=1))
    assert_equal(execute(fd, [x, labels]), x.gather(1, labels.clamp(min=0)))


@both_modules
def test_attention_takes_its_scalars_straight_after_the_value(module):
    q = sample(1, 2, 8, 16, dtype=torch.bfloat16)
    with module.FusionDefinition() as fd:
        t = fd.from_pytorch(q)
        dropout = None if module is nvfuser else fd.define_scalar(0.0)
        output, logsumexp, seed, offset = fd.ops.sdpfa_fwd(t, t, t, dropout, None, fd.define_scalar(0.5))
        fd.add_output(output)
        rest = {"dropout_p": None, "is_causal": None, "philox_seed": seed, "philox_offset": offset, "scale": 0.5}
        assert len(fd.ops.sdpfa_bwd(t, t, t, t, output, log_sumexp=logsumexp, **rest)) == 3
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, scale=0.5)
    assert_close(fd.execute([q]), expected, atol=2e-2, rtol=2e-2)


@both_modules
def test_options_apply_to_one_call(module):
    x = sample(64)
    fd = multiply_add(module, x)

    def is_contracted(**options):
        assert_close(fd.execute([x], **options), x * x + 0.75)
        return "fma" in fd._runner._last_cuda_code(False)

    assert is_contracted(_enable_options=["id_model_extra_validation"], _disable_options=["kernel_reuse"])
    assert not is_contracted(_disable_options=["fma"])
    assert is_contracted()
    with pytest.raises(RuntimeError, match="_enable_options: 'warp_speed' is not one of"):
        fd.execute([x], _enable_options=["warp_speed"])
    with pytest.raises(RuntimeError, match="in both"):
        fd.execute([x], _enable_options=["fma"], _disable_options=["fma"])


def test_emulating_one_call(monkeypatch):
    monkeypatch.setenv("NVFUSER_ENABLE", "")
    x = torch.randn(64)
    fd = multiply_add(nvfuser, x)
    for options, launches in [(["emulate"], 1), ([], 0)]:
        with counting() as counts:
            assert_close(fd.execute([x], _enable_options=options), x * x + 0.75)
        assert counts["kernel_launches"] == launches


@both_modules
def test_a_warm_call_enters_no_other_python_of_ours(module):
    x = sample(64)
    fd = multiply_add(module, x)
    fd.execute([x])
    frames = []
    sys.setprofile(lambda frame, event, _: event == "call" and frames.append(frame.f_code.co_name))
    fd.execute((x,), device=x.device.index, save_repro_inputs=None, _enable_options=[], _disable_options=[])
    sys.setprofile(None)
    assert frames == ["execute", "is_dynamo_compiling"]


def test_dumps_are_printed_once_or_captured(monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "python_definition,cuda_kernel")
    x = sample(64)
    fd = multiply_add(nvfuser, x)
    assert fd.debug_output() is None
    fd.execute([x], capture_debug_output=True)
    assert fd.debug_output().startswith(f"{fd!r}\n")
    assert fd.last_cuda_code() in fd.debug_output()
    fd.execute([x])
    assert capsys.readouterr().out == ""
    fd.execute([sample(32)])
    assert fd.last_cuda_code() in capsys.readouterr().out


@both_modules
def test_a_definition_is_dumped_once(module, monkeypatch, capsys):
    monkeypatch.setenv("NVFUSER_DUMP", "python_definition")
    x = sample(64)
    fd = multiply_add(module, x)
    for _ in range(2):
        fd.execute([x])
    assert capsys.readouterr().out == f"{fd!r}\n"


def test_dumps_of_arguments_and_machine_code(monkeypatch, tmp_path):
    disassembler = tmp_path / "bin" / "nvdisasm"
    disassembler.parent.mkdir()
    disassembler.write_text('#!/bin/sh\necho "disassembled $(head -c 4 "$2" | tail -c 3)"\n')
    disassembler.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    monkeypatch.setenv("NVFUSER_DUMP", "ptx,sass,kernel_args")
    inputs = [sample(3, 20), 2.0]
    fd = define(lambda ops, x, k: ops.mean(x * k, [1]), inputs)
    fd.execute(inputs, capture_debug_output=True)
    for expected in (
        ".entry nvfuser_reduction_",
        "disassembled ELF",
        "const float* in_0 = input 0, Float[3, 20] with strides [20, 1]\n",
        "float* out_0 = buffer 0, Float[3] with strides [1]\n",
        "const Index stride0 = 20\n",
        "const float constant0 = 20\n",
        "const float scalar0 = input 1\n",
    ):
        assert expected in fd.debug_output()


def test_no_output_is_sharded():
    assert (
        nvfuser_direct.FusionExecutorCache(multiply_add(nvfuser_direct, sample(4)).fusion).get_output_shardings() == []
    )


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_repro_script_keeps_offsets_in_order(is_saved):
    offsets = torch.arange(8, 136, 8, dtype=torch.int32, device=DEVICE)
    inputs = [sample(128, 8, dtype=torch.bfloat16), sample(16, 8, 8, dtype=torch.bfloat16), offsets]
    fd = define(lambda ops, *each: ops.grouped_mm(*each), inputs)
    fd.execute(inputs, save_repro_inputs=True)
    names = {}
    exec(fd.last_repro_script() if is_saved else fd.repro_script_for(inputs), names)
    assert (names["inputs"][2].diff() >= 0).all()


def test_generated_text():
    x = sample(64)
    fd = multiply_add(nvfuser, x)
    before = fd.cuda_code_for([x]), fd.scheduled_fusion_ir_for([x])
    execute(fd, [x])
    assert "__global__" in before[0]
    assert before[1]
    assert fd.cuda_code_for([x]) == fd.last_cuda_code() != fd.last_cuda_code(intrinsic_code=True)
    assert fd.scheduled_fusion_ir_for([x]) == fd.last_scheduled_fusion_ir()


def test_enums_and_native_modules():
    assert nvfuser._C.FusionDefinition is FusionDefinition
    assert _C_DIRECT.Fusion is nvfuser_direct.Fusion
    assert getattr(nvfuser.MemoryType, "global") == _C_DIRECT.MemoryType["global"] != nvfuser.CacheOp["global"]
    assert nvfuser.SchedulerType.pointwise != nvfuser_direct.SchedulerType.reduction
    assert nvfuser.ParallelType.tma != nvfuser.LoadStoreOpType.tma


def test_print_kernel_makes_up_inputs_that_fit():
    with nvfuser_direct.FusionDefinition() as fd:
        x = fd.define_tensor([-1, 3, -1], contiguity=[None, True, True], stride_order=[0, 2, 1])
        factor = fd.ops.mul(fd.define_tensor([], is_cpu=True), fd.define_scalar())
        fd.add_output(fd.ops.sum(fd.ops.mul(x, factor), [0]))
    assert "__global__" in fd.fusion.print_kernel()
    with nvfuser_direct.FusionDefinition() as fd:
        fd.add_output(fd.ops.reshape(fd.define_tensor([-1, 2]), [7]))
    with pytest.raises(RuntimeError, match="none of those that it made up will do: reshape"):
        fd.fusion.print_kernel()


def test_direct_definition_needs_outputs():
    fd = nvfuser_direct.FusionDefinition()
    assert not fd.validate_definition()[0]
    with fd:
        fd.define_tensor([-1])
    with pytest.raises(NotImplementedError, match="has no outputs"):
        fd.execute([sample(2)])
    with pytest.raises(RuntimeError, match="neg: no fusion is active"):
        fd.ops.neg(fd.fusion.inputs()[0])


def test_fusion_under_a_guard():
    fusion = nvfuser_direct.Fusion()
    with nvfuser_direct.FusionGuard(fusion):
        t, k = nvfuser_direct.define_tensor([-1, -1], True), nvfuser_direct.define_scalar()
        with nvfuser_direct.FusionGuard(nvfuser_direct.Fusion()), pytest.raises(RuntimeError, match="another fusion"):
            nvfuser_direct.ops.neg(t)
        scaled = nvfuser_direct.ops.mul(t, k)
        nvfuser_direct.ops.sin(t)
    fusion.add_input(k)
    fusion.add_input(t)
    fusion.add_output(scaled)
    assert scaled.is_tensor()
    assert k.is_symbolic()
    assert scaled.definition() in t.uses()
    assert "sin" not in fusion.print_math()
    assert "sin" in fusion.print_math(from_outputs_only=False)

    executor, inputs = nvfuser_direct.FusionExecutorCache(fusion), [2.0, sample(3, 5)]
    assert not executor.is_compiled(inputs)
    assert_equal(executor.execute(inputs), inputs[1] * 2)
    assert executor.is_compiled(inputs)
    assert executor.fusion() == fusion
    assert "__global__" in executor.get_cuda_kernel(inputs)

    namespace = dict(vars(nvfuser_direct))
    exec(nvfuser_direct.translate_fusion(fusion), namespace)
    with nvfuser_direct.FusionDefinition() as fd:
        namespace["nvfuser_fusion"](fd)
    assert fd.fusion == fusion


@both_modules
def test_validate_runs_kernels_on_cpu_tensors_too(module, monkeypatch):
    monkeypatch.delenv("NVFUSER_ENABLE")
    x = sample(64).cpu()
    with counting() as counts:
        multiply_add(module, x).validate([x])
    assert counts["kernel_launches"] == 1


@both_modules
def test_validate(module):
    x = sample(64)
    fd = multiply_add(module, x)
    fd.validate([x])
    fd.validate([x], [x.double() ** 2 + 0.75])
    for wrong, message in [([x * x + 0.751], "output 0 is wrong"), ([x[1:]], "has shape"), ([], "expected 0")]:
        with pytest.raises(RuntimeError, match=message):
            fd.validate([x], wrong)
    with pytest.raises(RuntimeError, match="expected rank 1"):
        fd.validate([x[None]])


def test_validate_writes_an_input_once():
    with nvfuser_direct.FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1])
        fd.add_output(fd.ops.add(t, 1), t)
        fd.add_output(fd.ops.sum(t, [1]))
    x = sample(4, 8)
    before = x.clone()
    assert_close(fd.validate([x]), before.sum(1))
    assert_equal(x, before + 1)


def test_validate_draws_the_random_numbers_of_the_run():
    with nvfuser_direct.FusionDefinition() as fd:
        fd.add_output(fd.ops.sum(fd.ops.uniform(0.0, 1.0, [4, 16]), [1]))
    torch.manual_seed(1)
    validated = fd.validate([])
    torch.manual_seed(1)
    assert_equal(validated, fd.execute([]))


def test_tolerances_follow_the_narrowest_type_and_the_longest_sum():
    with FusionDefinition() as fd:
        t = fd.define_tensor([-1, -1])
        for output in (-t, fd.ops.sum(t, [0]), fd.ops.sum(t, [1]), -fd.ops.cast(t, DataType.Half), t > 0):
            fd.add_output(output)
    plain, short, long, narrow, exact = fd.getValTolerances([sample(2, 4096)])
    assert plain[0] < short[0] < long[0] < 1e-4 < narrow[0]
    assert exact == (0, 0)


def test_validating_outputs_after_the_run():
    x = sample(64)
    fd = multiply_add(nvfuser_direct, x)
    nvfuser_direct.validate_with_auto_inferred_outputs(fd.fusion, fd.execute([x]), [x])
    with pytest.raises(RuntimeError, match="output 0 is wrong"):
        nvfuser_direct.validate_with_auto_inferred_outputs(fd.fusion, [x], [x])
