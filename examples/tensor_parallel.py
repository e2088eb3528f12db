"""A transformer's MLP as one definition, with its weights and its sequence sharded over the ranks.

torchrun --standalone --nproc-per-node 2 examples/tensor_parallel.py
"""

from __future__ import annotations

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
from torch.nn import functional

import nvfuser
from nvfuser_direct import FusionDefinition, execute_with_dtensors

LENGTH, WIDTH = 101, 64


def define_mlp() -> FusionDefinition:
    """The definition says nothing of ranks: the inputs' placements lead to an all-gather and a reduce-scatter."""
    with FusionDefinition() as fd:
        x, up, down = (fd.define_tensor([-1, -1]) for _ in range(3))
        hidden = fd.ops.gelu(fd.ops.linear(fd.ops.layer_norm(x, [WIDTH]), up))
        fd.add_output(fd.ops.add(x, fd.ops.linear(hidden, down)))
    return fd


def main() -> None:
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    device, backend = ("cuda", "nccl") if has_gpus else ("cpu", "gloo")
    if has_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    else:
        os.environ["NVFUSER_ENABLE"] = "emulate"
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    mesh = init_device_mesh(device, (dist.get_world_size(),))

    torch.manual_seed(0)
    x = torch.randn(LENGTH, WIDTH, device=device)
    up, down = torch.randn(4 * WIDTH, WIDTH, device=device) / 8, torch.randn(WIDTH, 4 * WIDTH, device=device) / 16
    inputs = [distribute_tensor(each, mesh, [Shard(axis)]) for each, axis in ((x, 0), (up, 0), (down, 1))]
    (y,) = execute_with_dtensors(define_mlp(), inputs)

    expected = x + functional.gelu(functional.layer_norm(x, [WIDTH]) @ up.T) @ down.T
    torch.testing.assert_close(y.full_tensor(), expected, rtol=1e-4, atol=1e-4)
    rows, launches = len(y.to_local()), nvfuser.stats()["kernel_launches"]
    print(f"rank {dist.get_rank()} has {rows} of {LENGTH} rows, from {launches} kernels; they match PyTorch")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
