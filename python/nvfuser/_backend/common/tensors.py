"""Questions about a traced graph's example tensors. None of the answers adds a guard."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.multiprocessing.reductions import StorageWeakRef

from ... import _C
from ..._support.devices import is_cpu_scalar

SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)

_NARROW_FLOATS = {torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2}
_INTEGERS = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
_DTYPES = {torch.float32, torch.float64, *_NARROW_FLOATS, *_INTEGERS}
_UNKNOWN_SIZE = 64


def example(node: Node) -> Any:
    return node.meta.get("val")


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in _NARROW_FLOATS else dtype


#: The types of device that are compiled for as if they were a GPU, while a profile is estimated.
stand_ins: list[str] = []


def really_runs_kernels(device: torch.device) -> bool:
    return device.type == "cuda" or (device.type == "cpu" and _C.is_emulating())


def runs_kernels(device: torch.device) -> bool:
    return really_runs_kernels(device) or device.type in stand_ins


def objection(result: Tensor, operands: Iterable[Tensor]) -> str | None:
    """Why no kernel of ours can make this result from these operands, whatever the op."""
    if not runs_kernels(result.device):
        return f"its result is on the {result.device.type} device"
    for tensor in (result, *operands):
        if tensor.device != result.device and not is_cpu_scalar(tensor):
            return "it crosses between devices"
        if tensor.dtype not in _DTYPES:
            return f"it uses {tensor.dtype}"
        if tensor.layout != torch.strided:
            return f"it uses the layout {tensor.layout}"
    return None


def is_always(size: int | torch.SymInt, value: int | torch.SymInt) -> bool:
    return statically_known_true(size == value)


def estimate(number: Any) -> Any:
    """The value that a size or scalar had while tracing."""
    if not isinstance(number, SYMBOLS):
        return number
    return _UNKNOWN_SIZE if number.node.hint is None else number.node.hint


def bytes_of(node: Node) -> int:
    value = example(node)
    if not isinstance(value, Tensor):
        return 0
    total = value.dtype.itemsize
    for size in value.shape:
        total *= estimate(size)
    return total


def is_view(node: Node) -> bool:
    """`_unsafe_view` is one too, though it hides that from autograd."""
    return node.target is torch.ops.aten._unsafe_view.default or getattr(node.target, "is_view", False)


def base_of(node: Node) -> Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node


def _is_resize(node: Node) -> bool:
    """Whether the call frees or allocates its operand's storage, though its schema does not say so."""
    return str(node.target).startswith("inductor.resize_storage_bytes_")


def written_by(node: Node) -> list[Node]:
    if _is_resize(node):
        return node.all_input_nodes[:1]
    schema = getattr(node.target, "_schema", None) if isinstance(node.target, torch._ops.OpOverload) else None
    if schema is None or not schema.is_mutable:
        return []
    given = dict(zip((each.name for each in schema.arguments), node.args, strict=False)) | dict(node.kwargs)
    written: list[Node] = []
    torch.fx.map_arg([given.get(each.name) for each in schema.arguments if each.is_write], written.append)
    return written


def storage_id(tensor: Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def storage_of(node: Node) -> StorageWeakRef | None:
    value = example(node)
    is_strided = isinstance(value, Tensor) and value.layout == torch.strided
    return StorageWeakRef(value.untyped_storage()) if is_strided else None  # type: ignore[no-untyped-call]


def memory_order(tensor: Tensor) -> list[int] | None:
    """The axes, outermost first, if the tensor has neither gaps nor repeats."""
    sizes, strides = tensor.shape, tensor.stride()
    if any(is_always(size, 0) for size in sizes):
        return list(range(tensor.ndim))
    units = [axis for axis in reversed(range(tensor.ndim)) if is_always(sizes[axis], 1)]
    left = units + [axis for axis in reversed(range(tensor.ndim)) if axis not in units]
    order: list[int] = []
    # Torch writes a stride over a size that might be 0 with max(size, 1).
    spans: tuple[Any, Any] = 1, 1
    while left:
        axis = next((each for each in left if any(is_always(strides[each], span) for span in spans)), None)
        if axis is None:
            return left[::-1] + order if set(left) <= set(units) else None
        left.remove(axis)
        order.insert(0, axis)
        spans = spans[0] * sizes[axis], spans[1] * torch.sym_max(sizes[axis], 1)  # type: ignore[no-untyped-call]
    return order


def is_laid_out(tensor: Tensor, order: list[int]) -> bool:
    """Whether it is dense with its axes in this order, outermost first. Those of size 1 may be anywhere."""
    own, long = memory_order(tensor), {axis for axis, size in enumerate(tensor.shape) if not is_always(size, 1)}
    return own is not None and [axis for axis in own if axis in long] == [axis for axis in order if axis in long]


def is_laid_out_as(ours: Tensor, theirs: Tensor) -> bool:
    """Whether they have the same dtype, sizes and strides."""
    if ours.dtype != theirs.dtype or ours.ndim != theirs.ndim:
        return False
    axes = zip(ours.shape, theirs.shape, ours.stride(), theirs.stride(), strict=True)
    return all(is_always(size, other) and (is_always(size, 1) or is_always(a, b)) for size, other, a, b in axes)


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def transposed(ndim: int, dim0: int = 0, dim1: int = -1) -> list[int]:
    """The argument that `permute` would take in place of `t` or `transpose`."""
    order = list(range(ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return order


def laid_out_like(model: Any, result: Any) -> Any:
    """While tracing: `result`, copied if it is a tensor whose strides are not in the order of the model's."""
    if not isinstance(model, Tensor) or not isinstance(result, Tensor) or model.ndim != result.ndim:
        return result
    with disable_proxy_modes_tracing():
        order = memory_order(model)
        strides = zip(model.shape, model.stride(), result.stride(), strict=True)
        if order is None or all(is_always(size, 1) or is_always(ours, theirs) for size, theirs, ours in strides):
            return result
    return result.permute(order).clone(memory_format=torch.contiguous_format).permute(inverse(order))
