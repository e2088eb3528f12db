"""Compiling real cubins, which needs no GPU, and reading the generated code."""

import re

import pytest
import torch
from norms import layer_norm, rms_norm, softmax, softmax_backward
from support import DATA_TYPES, assert_close, counting, define, dtype_name, execute, run_python, sample

from nvfuser import DataType

TARGETS = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def only_kernel(body, inputs, target="sm_90"):
    (kernel,) = define(body, inputs).compile_for(inputs, target).kernels
    return kernel


def test_compile_for_takes_any_tensor_and_runs_nothing(device):
    x = torch.ones(64, 256)
    fd = define(softmax, [x])
    with counting() as counts:
        programs = [fd.compile_for([x.to(place)]) for place in ("cpu", "meta", device)]
    assert counts["kernel_launches"] == 0
    assert len({program.kernels[0].source for program in programs}) == 1
    (kernel,) = programs[0].kernels
    assert "__global__" in kernel.source
    assert "#include" not in kernel.source
    assert re.search(f"1 kernel\n.*64 rows of 256 elements.*{kernel.registers} registers", str(programs[0]), re.DOTALL)


def test_every_target_gets_a_cubin_of_its_own():
    # Rows this long are shared by a cluster, where the target has clusters.
    kernels = [only_kernel(lambda ops, x: ops.sum(x, [1]), [meta(64, 2**17)], target) for target in TARGETS]
    assert all(kernel.cubin.startswith(b"\x7fELF") and 0 < kernel.registers <= 255 for kernel in kernels)
    assert len({kernel.cubin for kernel in kernels}) == len(TARGETS)


COMMON_NORMS = {
    "softmax": (softmax, [(32768, 1024)]),
    "softmax_backward": (softmax_backward, [(32768, 1024)] * 2),
    "layer_norm_768": (layer_norm, [(32768, 768), (768,), (768,)]),
    "layer_norm_4096": (layer_norm, [(8192, 4096), (4096,), (4096,)]),
    "rms_norm": (rms_norm, [(8192, 8192), (8192,)]),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=dtype_name)
@pytest.mark.parametrize("name", COMMON_NORMS)
def test_common_norms_keep_rows_in_registers_and_move_16_bytes_at_once(name, dtype):
    norm, shapes = COMMON_NORMS[name]
    inputs = [meta(*shape, dtype=dtype) for shape in shapes]
    program = define(lambda ops, *xs: ops.cast(norm(ops, *xs), DATA_TYPES[dtype]), inputs).compile_for(inputs)
    (kernel,) = program.kernels
    assert kernel.spill_bytes == 0
    assert "rows stay in registers" in str(program)
    accesses = re.findall(r"(load|store)_vector<(\d+)>", kernel._text)
    assert {int(width) * dtype.itemsize for _, width in accesses} == {16}
    assert [kind for kind, _ in accesses].count("load") >= len(inputs)
    assert [kind for kind, _ in accesses].count("store") >= 1


@pytest.mark.parametrize("body", [lambda ops, x: ops.abs(x), lambda ops, x: ops.max(x, [1])], ids=["abs", "max"])
def test_indices_are_64_bit_only_when_they_must_be(body):
    assert "int64" not in only_kernel(body, [meta(2**15, 2**10)])._text
    assert "int64" in only_kernel(body, [meta(2**21 + 1, 2**10)])._text


def test_a_small_view_with_huge_strides_gets_64_bit_indices():
    assert "int64" in only_kernel(lambda ops, x: ops.abs(x), [meta(4, 2**30)[:, :8]])._text


def test_last_cuda_code_follows_the_latest_call():
    x = sample(8, 64)
    fd = define(lambda ops, x: softmax(ops, ops.add(x, 0.8125)), [x])  # equal definitions share their latest call
    with pytest.raises(RuntimeError, match="has not run as a kernel yet"):
        fd.last_cuda_code()
    execute(fd, [x])
    vectorized = fd.last_cuda_code()
    assert vectorized.count("__global__") == 1
    assert vectorized in fd.last_cuda_code(intrinsic_code=True)
    assert len(vectorized) < len(fd.last_cuda_code(intrinsic_code=True))
    execute(fd, [sample(8, 63)])
    assert fd.last_cuda_code() != vectorized
    execute(fd, [x])
    assert fd.last_cuda_code() == vectorized


@pytest.mark.parametrize(
    ("dtype", "disabled", "uses_hardware"),
    [
        (torch.bfloat16, "", True),
        (torch.bfloat16, "hardware_math", False),
        (torch.bfloat16, "fma hardware_math\r", False),
        (torch.float32, "", False),
    ],
    ids=dtype_name,
)
def test_hardware_math_serves_only_16_bit_inputs_and_can_be_disabled(monkeypatch, dtype, disabled, uses_hardware):
    monkeypatch.setenv("NVFUSER_DISABLE", disabled)
    x = sample(512, dtype=dtype) * 4
    names = ["exp", "tanh", "sigmoid", "rsqrt", "reciprocal"]
    fd = define(lambda ops, x: [ops.cast(getattr(ops, name)(x), DATA_TYPES[dtype]) for name in names], [x])
    assert_close(execute(fd, [x]), [getattr(torch, name)(x) for name in names])
    assert bool(re.search("hardware_|approximate_", fd.last_cuda_code())) == uses_hardware


def test_hardware_math_does_not_move_a_value_across_a_step(device):
    divisors = torch.arange(1, 200, device=device).half()
    inputs = [divisors * 3, divisors]
    fd = define(lambda ops, a, b: ops.cast(ops.floor(ops.div(a, b)), DataType.Half), inputs)
    assert execute(fd, inputs)[0].tolist() == [3] * len(divisors)


def test_importing_defining_and_compiling_do_not_start_cuda():
    finished = run_python(
        """
        import torch, nvfuser
        with nvfuser.FusionDefinition() as fd:
            fd.add_output(fd.ops.neg(fd.define_tensor([-1])))
        assert fd.compile_for([torch.ones(4)]).kernels[0].cubin
        assert fd.execute([torch.ones(2)])[0].tolist() == [-1, -1]
        assert nvfuser.stats()["kernel_launches"] == 0
        assert not torch.cuda.is_initialized()
        """,
        CUDA_VISIBLE_DEVICES="",
        NVFUSER_ENABLE="",
    )
    assert finished.returncode == 0, finished.stderr
