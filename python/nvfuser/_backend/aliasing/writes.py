"""Keeping writes in place true to eager, where functionalization turns them into new tensors.

The new tensor has whatever strides the op's functional form gives. So a later `reshape` or `contiguous` might view what
eager copies, or the reverse. Some writes it cannot express at all, and those are refused.
"""

from __future__ import annotations

import inspect
import traceback
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode

from ..common.dynamo_graphs import is_custom_write, reshapes_in_place, works_in_place
from ..common.tensors import is_always, laid_out_like, storage_id
from .traced_views import is_taken_from, view_of
from .writable_calls import RESIZES_VIEW, call_writably, is_dense, resize_outs, takes, traced_operands, writes_so_far

_COPYING_IF_NEEDED = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_READING_STRIDES = {*_COPYING_IF_NEEDED, "view", "view_as", "as_strided", "stride", "is_contiguous"}


def _restore_strides(base: FunctionalTensor) -> bool:
    """Give the value behind `base` the strides that `base` has always shown. Return whether it had others."""
    with disable_functional_mode(), torch.no_grad():
        value = base.from_functional()
        with disable_proxy_modes_tracing():
            axes = zip(base.shape, base.stride(), value.stride(), strict=True)
            is_same = all(is_always(size, 1) or is_always(ours, theirs) for size, ours, theirs in axes)
            if is_same or any(is_always(size, 0) for size in base.shape):
                return False
        if is_dense(base):
            base.replace_(laid_out_like(base, value))
        else:
            room = torch.empty_strided(base.shape, base.stride(), dtype=base.dtype, device=base.device)
            base.replace_(torch.ops.aten.copy(room, value))
        base.commit_update()
    return True


def _is_replacing_an_input() -> bool:
    """To trace the gradient of a write to an input, AOTAutograd runs the program on a clone of it."""
    callers = traceback.walk_stack(inspect.currentframe())
    return any(frame.f_code.co_name == "maybe_to_fresh_input" for frame, _ in callers)


class FaithfulWrites(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._bases: dict[int, FunctionalTensor] = {}
        self._restored: set[int] = set()
        self._replaced: dict[int, FunctionalTensor] = {}
        """The input with gaps that a dense storage stands for."""
        self._reshaped_views: list[FunctionalTensor] = []
        self._reshaped_bases: list[FunctionalTensor] = []

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").partition(".")[0]
        # Most calls are torch's own questions about its fake tensors.
        if name == "__get__" or not (operands := traced_operands(args, kwargs)):
            return function(*args, **kwargs)
        for x in operands:
            if x.is_base_tensor():
                self._bases.setdefault(storage_id(x), x)
        if self._reshaped_bases and torch.is_grad_enabled():
            self._require_true_histories(operands)
        if name in _READING_STRIDES and args and operands[0] is args[0]:
            if name == "as_strided" and (*args[3:], kwargs.get("storage_offset"))[0] is not None:
                self._require_true_offsets(args[0])
            args = self._with_true_strides(args[0]), *args[1:]
        if kwargs.get("out") is not None:
            resize_outs(function, args, kwargs)
        counts = [writes_so_far(x.elem) for x in operands]
        sizes = [x.numel() for x in operands[:1] if name.startswith("resize") and not x.is_base_tensor()]
        # Or torch would record the write when it copies it into an input, though it went through a detached alias.
        with torch.no_grad() if self._writes_behind_autograd(function, name, operands, kwargs) else nullcontext():
            result = call_writably(function, name, args, kwargs)
        if sizes and operands[0].numel() > sizes[0]:
            raise RuntimeError(RESIZES_VIEW)
        if name == "clone" and not is_dense(operands[0]) and _is_replacing_an_input():
            self._bases[storage_id(result)], self._replaced[storage_id(result)] = result, operands[0]
        if name in _COPYING_IF_NEEDED and args and storage_id(result) in self._replaced:
            return self._copied_as_in_eager(result, operands[0], lambda x: function(x, *args[1:], **kwargs))
        written = [x for x, count in zip(operands, counts, strict=True) if writes_so_far(x.elem) != count]
        if name.startswith("_foreach_"):
            torch.autograd.graph.increment_version(written)  # as their kernels do, so that views renew their history
        if reshapes_in_place(name):
            self._reshaped_views += (x for x in operands[:1] if x._base is not None)
            self._reshaped_bases += (x for x in operands[:1] if x._base is None)
            return result
        by_storage = defaultdict(list)
        for x in written:
            by_storage[storage_id(x)].append(x)
        for aliases in by_storage.values():
            self._require_traceable(aliases)
            # A fusion stores a dense value in any order for nothing. Gaps take a copy, so they wait until they matter.
            if (base := self._base_of(aliases[0])) is not None and is_dense(base):
                _restore_strides(base)
        return result

    def _copied_as_in_eager(self, result: Tensor, x: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
        base, model = self._base_of(x), self._replaced[storage_id(x)]
        view = None if base is None else view_of(base, x, 0)
        if view is None:
            return result
        with_gaps = view.take([model.new_empty_strided(model.shape, model.stride())])
        copy = function(with_gaps)
        return result if storage_id(copy) == storage_id(with_gaps) else laid_out_like(copy, result.clone())

    def _require_traceable(self, aliases: list[FunctionalTensor]) -> None:
        """Refuse a write to one of these aliases if functionalization would get it wrong."""
        if all(takes(x, "unfold") for x in aliases):
            # Functionalization would put zeros between the windows, and sums where they overlap.
            raise RuntimeError("nvfuser: cannot trace a write through `unfold` unless its size and step are equal")
        if all(takes(x, "expand") for x in aliases):
            # Functionalization would add the change to the old value, which rounds and turns an infinity into NaN.
            raise RuntimeError("nvfuser: cannot trace a write through `expand`; write to the tensor that was expanded")
        if any(x.requires_grad and storage_id(x) == storage_id(aliases[0]) for x in self._reshaped_views):
            # Autograd would renew the view's history by taking it again, as it was at first.
            raise RuntimeError(
                "nvfuser: cannot trace the gradient of a write to a view that changed its shape in place, or to its "
                "base; use `t` for `t_`, `squeeze` for `squeeze_`, and so on"
            )

    def _require_true_histories(self, operands: list[FunctionalTensor]) -> None:
        """Autograd would renew the history of an earlier view by taking it again, from its base's new shape."""
        for base in self._reshaped_bases:
            if any(x._base is base and x.requires_grad and not is_taken_from(base, x) for x in operands):
                raise RuntimeError(
                    "nvfuser: cannot trace the gradient of a view whose base has since changed its shape in place; use "
                    "`t` for `t_`, `squeeze` for `squeeze_`, and so on"
                )

    def _writes_behind_autograd(self, function: Any, name: str, operands: list[FunctionalTensor], kwargs: Any) -> bool:
        if not (works_in_place(name) or "out" in kwargs or is_custom_write(function)):
            return False
        bases = (base for base in map(self._base_of, operands) if base is not None)
        return any(base.requires_grad for base in bases) and not any(x.requires_grad for x in operands)

    def _base_of(self, x: Tensor) -> FunctionalTensor | None:
        base = self._bases.get(storage_id(x))
        return base if base is not None and base.is_base_tensor() else None

    def _require_true_offsets(self, x: FunctionalTensor) -> None:
        base = self._base_of(x)
        if base is not None and writes_so_far(x.elem) and base.storage_offset() != 0:
            raise RuntimeError(
                "nvfuser: cannot trace `as_strided` at an offset in the storage of an input that has been written and "
                "does not start that storage; slice the input, and leave the offset out"
            )

    def _with_true_strides(self, x: FunctionalTensor) -> Tensor:
        base = self._base_of(x)
        if base is None or not writes_so_far(x.elem):
            return x
        if _restore_strides(base):
            self._restored.add(storage_id(x))
        view = view_of(base, x, 0) if storage_id(x) in self._restored else None
        return x if view is None else view.take([base])
