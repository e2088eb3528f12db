"""A residual add and an RMS norm, as between the layers of a transformer, in one kernel."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable

import torch

from nvfuser import DataType, FusionDefinition

EPSILON = 1e-6


def define() -> FusionDefinition:
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
        residual = fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16)
        weight = fd.define_tensor([-1], contiguity=True, dtype=DataType.BFloat16)

        total = fd.ops.add(x, residual)  # arithmetic on 16-bit floats gives Float
        squares = fd.ops.sum(fd.ops.mul(total, total), dims=[1], keepdim=True)
        mean_square = fd.ops.div(squares, fd.ops.size(x, 1))
        scale = fd.ops.rsqrt(fd.ops.add(mean_square, EPSILON))
        normed = fd.ops.mul(fd.ops.mul(total, scale), fd.ops.broadcast(weight, [True, False]))

        fd.add_output(fd.ops.cast(normed, DataType.BFloat16))
        fd.add_output(fd.ops.cast(total, DataType.BFloat16))
    return fd


def eager(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> list[torch.Tensor]:
    total = x + residual
    return [torch.nn.functional.rms_norm(total, weight.shape, weight, EPSILON), total]


def microseconds(call: Callable[[], object], calls: int = 20, rounds: int = 7) -> float:
    """The median time of a call on the GPU."""
    times = []
    for _ in range(rounds):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(calls):
            call()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / calls)
    return statistics.median(times)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    if not has_gpu:
        os.environ["NVFUSER_ENABLE"] = "emulate"
    device, rows, columns = ("cuda", 8192, 4096) if has_gpu else ("cpu", 64, 4096)
    torch.manual_seed(0)
    shapes = [(rows, columns), (rows, columns), (columns,)]
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes]

    fd = define()
    outputs = fd.execute(inputs)
    print(fd.last_cuda_code())

    if not has_gpu:
        program = fd.compile_for(inputs, target="sm_90")
        print(program)
        print(f"There is no GPU here. NVRTC compiled a cubin of {len(program.kernels[0].cubin)} bytes for sm_90,")
        print("and the same source ran on the emulator.")

    # The kernel rounds once, at the end, so it is held to PyTorch's float32 result.
    expected = eager(*(tensor.float() for tensor in inputs))
    torch.testing.assert_close(outputs, [tensor.bfloat16() for tensor in expected])
    print(f"Both outputs match PyTorch on {rows} x {columns} bfloat16.")

    if has_gpu:
        moved = sum(tensor.nbytes for tensor in inputs + outputs)
        print(f"On {torch.cuda.get_device_name()}:")
        for name, call in {"nvfuser": lambda: fd.execute(inputs), "eager": lambda: eager(*inputs)}.items():
            time = microseconds(call)
            print(f"  {name:8} {time:7.1f} us  {moved / time / 1000:6.0f} GB/s of inputs and outputs")


if __name__ == "__main__":
    main()
