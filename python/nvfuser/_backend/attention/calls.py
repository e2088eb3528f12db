"""A call of `scaled_dot_product_attention`, and finding out what torch would run for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.backends import cuda
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from ..._support.biases import ALIGNMENT, MOST_BLOCKS
from ..._support.devices import is_autocasting
from ..common.tensors import estimate, is_always

ATTENTION = torch._C._nn.scaled_dot_product_attention


@dataclass(frozen=True)
class Call:
    """The fields have the names and the order of torch's parameters."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def tensors(self) -> dict[str, Tensor]:
        return {name: each for name, each in vars(self).items() if isinstance(each, Tensor)}

    def mapped(self, change: Callable[[Tensor], Tensor]) -> Call:
        changed: dict[str, Any] = {name: change(each) for name, each in self.tensors().items()}
        return replace(self, **changed)

    def run(self) -> Tensor:
        return ATTENTION(**vars(self))


@dataclass(frozen=True)
class Trial:
    kernel: Any
    """The ATen op of a fused kernel, or None for the formula."""
    result: Tensor


class _Spy(TorchDispatchMode):  # type: ignore[no-untyped-call]
    kernel: Any = None

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.scaled_dot_product_attention.default:  # only in inference mode does it come whole
            with self:
                return op.decompose(*args, **kwargs or {})
        if (
            op.__name__.startswith("_scaled_dot_product")
            and op.__name__ != "_scaled_dot_product_attention_math.default"
        ):
            self.kernel = op
        return op(*args, **kwargs or {})


def is_under_saving_hooks() -> bool:
    """Activation checkpointing works through those."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


@contextmanager
def outside_the_trace() -> Iterator[None]:
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with (
        torch._C.DisableTorchFunction(),
        _disable_current_modes(),
        own_hooks if is_under_saving_hooks() else nullcontext(),
    ):
        yield


def _stand_in(x: Tensor) -> Tensor:
    """It has all that torch's choice of a kernel depends on."""
    if is_always(x.storage_offset(), 0):
        made = torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device)
    else:
        last = x.storage_offset() + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
        made = torch.empty(last + 1, dtype=x.dtype, device=x.device).as_strided(x.shape, x.stride(), x.storage_offset())
    return made.requires_grad_() if x.requires_grad and torch.is_grad_enabled() else made


def try_out(attend: Callable[[Call], Tensor], call: Call, fake_mode: FakeTensorMode) -> Trial:
    """Torch's rules differ by version, GPU and settings, so we watch it choose, on tensors that leave no trace."""
    with outside_the_trace(), fake_mode, _Spy() as spy:  # type: ignore[no-untyped-call]
        result = attend(call.mapped(_stand_in))
    return Trial(spy.kernel, result)


def autocast_dtype(x: Tensor) -> torch.dtype:
    is_cast = is_autocasting(x.device.type) and x.is_floating_point() and x.dtype != torch.float64
    return torch.get_autocast_dtype(x.device.type) if is_cast else x.dtype


def hazard(call: Call) -> str | None:
    """Why a kernel might fail on this call as it runs, though torch would choose it."""
    mask = call.attn_mask
    if torch.is_grad_enabled() and [name for name, x in call.tensors().items() if x.requires_grad] == ["attn_mask"]:
        return "only its bias needs a gradient"  # no logsumexp is then kept
    if mask is not None and autocast_dtype(mask) not in (torch.bool, autocast_dtype(call.query)):
        return f"its bias is {mask.dtype} and its query {call.query.dtype}"
    if mask is not None and call.is_causal:
        return "it has both a mask and is_causal"
    if call.dropout_p >= 1 or (call.scale is not None and call.scale <= 0):
        return "it drops every weight, or its scale is not positive"
    return None


def fits_the_grid(call: Call) -> bool:
    return all(guard_or_false(size <= MOST_BLOCKS) for size in call.query.shape[:-2])


def why_formula(call: Call) -> str:
    """Torch gives its own reasons only as warnings, and only for sizes that are constants."""
    query, key, value, mask = call.query, call.key, call.value, call.attn_mask
    shapes = [[estimate(size) for size in each.shape] for each in (query, key, value)]
    has_bias_gradient = mask is not None and mask.requires_grad
    is_on = cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()  # type: ignore[no-untyped-call]
    if not any(is_on if query.is_cuda else is_on[:1]):
        return "torch's fused kernels are switched off"
    if {len(shape) for shape in shapes} not in ({3}, {4}):
        return "query, key and value do not all have 3 axes, or all 4"
    if len({tuple(shape[: -3 if call.enable_gqa else -2]) for shape in shapes}) > 1:
        return "query, key and value are broadcast along the batch or the heads"
    if query.is_cuda and query.dtype == torch.float64:
        return "no fused kernel takes float64"
    if reason := hazard(call):
        return reason
    if not query.is_cuda and (call.dropout_p or has_bias_gradient):
        return "the CPU's kernel has no dropout, and no gradient for a bias"
    widths = shapes[0][-1], shapes[2][-1]
    if query.is_cuda and any(width % ALIGNMENT for width in widths):
        return f"the widths of its heads, {widths[0]} and {widths[1]}, are not both multiples of {ALIGNMENT}"
    masked = "" if mask is None else " with a bias that needs a gradient" if has_bias_gradient else " with a mask"
    return f"no fused kernel that is switched on takes {query.dtype} of sizes {', '.join(map(str, shapes))}{masked}"
