"""Scripts that run a fusion again, on random inputs like the ones that it was given."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode

from .. import _C
from .._support.values import mapped
from ..nvfuser_version import version
from .fusion import Fusion
from .printing import source_of, source_with_handles
from .record import literal

#: The failures that are ours or a compiler's, and not the caller's.
OUR_FAULTS = _C.CompileError, _C.InternalError
_DTENSOR_IMPORTS = """
from nvfuser_direct import execute_with_dtensors
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor"""


def without_data(inputs: Sequence[Any]) -> list[Any]:
    mode = FakeTensorMode()
    return list(mapped(lambda each: mode.from_tensor(each.detach()) if torch.is_tensor(each) else each, inputs))


def _is_sorted(vector: torch.Tensor) -> bool:
    return bool((vector[:-1] <= vector[1:]).all())


def _random_like(tensor: torch.Tensor, device: str | None = None) -> str:
    sizes, strides, offset = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
    is_plain = tensor.is_contiguous() and offset == 0
    last = offset + sum((size - 1) * stride for size, stride in zip(sizes, strides, strict=True))
    stored = sizes if is_plain else (last + 1 if tensor.numel() else offset,)
    place = f"device={device or ('cuda:0' if tensor.device.type == 'meta' else str(tensor.device))!r}"
    if tensor.dtype == torch.float4_e2m1fn_x2:  # torch converts nothing to it
        drawn_as = tensor.dtype
        text = f"torch.randint(256, {stored}, dtype=torch.uint8, {place}).view({drawn_as})"
    elif tensor.is_floating_point() or tensor.is_complex():
        drawn_as = torch.float32 if tensor.element_size() == 1 else tensor.dtype
        text = f"torch.randn({stored}, dtype={drawn_as}, {place})"
    else:
        # Integers may be indices, so they keep to the range that they had.
        has_values = tensor.numel() and not (tensor.is_meta or isinstance(tensor, FakeTensor))
        low, high = map(int, tensor.long().aminmax()) if has_values else (0, 1)
        drawn_as = torch.int64
        text = f"torch.randint({min(low, 2**63 - 2)}, {min(high + 1, 2**63 - 1)}, {stored}, {place})"
        # They may also be the offsets of groups, which must not fall.
        if tensor.ndim == 1 and tensor.dtype != torch.bool and (not has_values or _is_sorted(tensor.long())):
            text += ".sort().values"
    text += f".to({tensor.dtype})" if drawn_as != tensor.dtype else ""
    return text if is_plain else f"{text}.as_strided({sizes}, {strides}, {offset})"


def _distributed_like(given: Any) -> str:
    """A DTensor. Any placement but a plain shard becomes Replicate."""
    local = given.to_local()
    has_range = local.numel() and not local.is_floating_point() and not isinstance(local, FakeTensor)
    whole = torch.empty(given.shape, dtype=given.dtype, device="meta")
    if has_range:
        whole = local.flatten().repeat(-(-given.numel() // local.numel()))[: given.numel()].view(given.shape)
    placements = [
        f"Shard({each.dim})" if type(each).__name__ == "Shard" else "Replicate()" for each in given.placements
    ]
    mesh = f"DeviceMesh({given.device_mesh.device_type!r}, {given.device_mesh.mesh.tolist()})"
    return f"distribute_tensor({_random_like(whole, 'cpu')}, {mesh}, [{', '.join(placements)}])"


def _input_source(given: Any) -> str:
    if isinstance(given, list | tuple):
        return f"[{', '.join(map(_input_source, given))}]"
    if hasattr(given, "device_mesh"):
        return _distributed_like(given)
    return _random_like(given) if isinstance(given, torch.Tensor) else source_of(literal(given))


def script(module: str, function_name: str, function: str, inputs: Sequence[Any] | None) -> str:
    lines = [
        "# CUDA devices:",
        *(f"#  {index}: {torch.cuda.get_device_name(index)}" for index in range(torch.cuda.device_count())),
        f"# torch version: {torch.__version__}",
        f"# cuda version: {torch.version.cuda}",
        f"# nvfuser version: {version()}",
        "import torch",
        f"from {module} import FusionDefinition, DataType",
        f"\n{function.strip()}\n",
        "with FusionDefinition() as fd:",
        f"    {function_name}(fd)",
    ]
    if inputs is not None:
        is_distributed = any(hasattr(each, "device_mesh") for each in inputs)
        lines += [_DTENSOR_IMPORTS] * is_distributed
        lines += ["\ninputs = [", *(f"    {_input_source(each)}," for each in inputs), "]"]
        lines.append("execute_with_dtensors(fd, inputs)" if is_distributed else "fd.execute(inputs)")
    return "\n".join(lines) + "\n"


def add_script(error: Exception, fusion: Fusion, inputs: Sequence[Any]) -> None:
    """Append to the error's message a script that should raise it again."""
    try:
        text = script("nvfuser", "failing_fusion", source_with_handles("failing_fusion", fusion._record()), inputs)
    except RuntimeError as obstacle:
        text = f"# There is none: {obstacle}"
    error.args = (f"{error}\n\nA script that repeats this call, without any schedule of yours:\n\n{text}",)
