"""The strided copy behind in-place write-back: on the emulator or a GPU, from what nvcc built or through NVRTC."""

from pathlib import Path

import pytest
import torch
from support import DEVICE, assert_equal, execute, plan_of, run_python, sample

from nvfuser import _C, FusionDefinition

FATBIN = (0xBA55ED50).to_bytes(4, "little")


def rolling(x):
    """Moves x by one along its last axis, in place, which needs a temporary."""
    with FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(fd.ops.pad(given, [1, -1]), alias_input=given)
    return fd


def check_write_back(whole, part):
    expected = whole.clone()
    part(expected).copy_(torch.constant_pad_nd(part(whole), [1, -1]))
    fd = rolling(part(whole))
    execute(fd, [part(whole)], kernels=2)
    assert_equal(whole, expected)
    return fd


# The shape and type of a tensor, the part of it that is written, and how many bytes move at once.
TARGETS = {
    "dense": ((70, 64), torch.float32, lambda x: x, 16),
    "dense_with_a_tail": ((67, 131), torch.int8, lambda x: x, 16),
    "only_a_tail": ((3,), torch.float32, lambda x: x, 16),
    "transposed": ((33, 70), torch.float64, lambda x: x.t(), 16),
    "aligned_rows": ((5, 9, 48), torch.float32, lambda x: x[::2, 1:8, 4:40], 16),
    "stepped_bytes": ((40, 61), torch.int8, lambda x: x[:, 1::2], 1),
    "stepped_halves": ((40, 61), torch.bfloat16, lambda x: x[:, 1::2], 2),
    "four_axes": ((5, 7, 9, 23), torch.float32, lambda x: x[::2, ::2, ::2, ::3].permute(2, 0, 3, 1), 4),
    "stepped_doubles": ((1300,), torch.float64, lambda x: x[::2], 8),
    "stepped_complex": ((1300,), torch.complex128, lambda x: x[::2], 16),
}
LEFT_TO_THE_PLANNER = {
    "misaligned": ((300,), lambda x: x[1:]),
    "odd_rows": ((9, 48), lambda x: x[:, :37]),
    "odd_row_starts": ((9, 47), lambda x: x[:, :36]),
    "five_axes": ((3, 3, 3, 3, 5), lambda x: x[::2, ::2, ::2, ::2, ::3]),
}


@pytest.mark.parametrize(("shape", "dtype", "part", "width"), TARGETS.values(), ids=TARGETS)
def test_the_fixed_copy_writes_its_target_and_nothing_else(shape, dtype, part, width):
    fd = check_write_back(sample(*shape, dtype=dtype), part)
    assert "1: strided_copy\n" in plan_of(fd)
    assert f"written back {width} bytes at a time" in plan_of(fd)


@pytest.mark.parametrize(("shape", "part"), LEFT_TO_THE_PLANNER.values(), ids=LEFT_TO_THE_PLANNER)
def test_other_layouts_get_a_planned_copy(shape, part):
    assert "strided_copy" not in plan_of(check_write_back(sample(*shape), part))


@pytest.mark.parametrize("target", ["sm_75", "sm_90"])
def test_nvrtc_compiles_the_fixed_copy(target):
    x = torch.empty(64, 64)
    copy = rolling(x).compile_for([x], target=target).kernels[1]
    assert (copy.name, copy.cubin[:4], copy.spill_bytes) == ("strided_copy", b"\x7fELF", 0)
    assert 0 < copy.registers <= 32, "with more, an SM cannot fill with its threads"


def image_of_the_copy(x):
    return check_write_back(x, lambda x: x)._executor.last_program().kernels[1].cubin


@pytest.mark.gpu
def test_the_gpu_runs_what_nvcc_built():
    major, minor = torch.cuda.get_device_capability()
    if f"sm_{major}{minor}" not in _C.embedded_architectures().split():
        pytest.skip("nvcc built nothing for this GPU")
    assert image_of_the_copy(sample(70, 64)).startswith(FATBIN)


@pytest.mark.gpu
def test_nvrtc_takes_over_from_a_fatbin_that_the_driver_refuses(tmp_path):
    if not _C.embedded_architectures():
        pytest.skip("the build had no nvcc")
    library = (Path(_C.__file__).parent / "lib" / "libnvfuser_codegen.so").read_bytes()
    assert library.count(FATBIN) == 1
    # Without its magic number it is read as PTX, and is not valid.
    (tmp_path / "damaged.so").write_bytes(library.replace(FATBIN, b"bad\0"))
    result = run_python(f"""
        import ctypes, torch
        ctypes.CDLL("{tmp_path / "damaged.so"}")  # it has the soname that the module asks for
        from test_fixed_kernels import image_of_the_copy, sample
        print(image_of_the_copy(sample(70, 64))[1:4])
    """)
    assert result.stdout.strip() == "b'ELF'", result.stderr


@pytest.mark.gpu
def test_the_copy_waits_for_the_kernel_before_it():
    x = torch.arange(1.0, 4099 * 2051 + 1, device=DEVICE).view(4099, 2051)
    expected = torch.constant_pad_nd(x, [20, -20])
    fd = rolling(x)
    for _ in range(20):
        fd.execute([x])
    assert "strided_copy" in plan_of(fd)
    assert_equal(x, expected)
