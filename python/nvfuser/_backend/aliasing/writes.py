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
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from ..common.dynamo_graphs import is_custom_write, reshapes_in_place, works_in_place
from ..common.memory import overloads
from ..common.tensors import is_always, laid_out_like, memory_order, storage_id
from .traced_views import steps_to, view_of

_COPYING_IF_NEEDED = {"contiguous", "reshape", "reshape_as", "flatten", "ravel"}
_READING_STRIDES = {*_COPYING_IF_NEEDED, "view", "view_as", "as_strided", "stride", "is_contiguous"}
_EXPANDING = {"expand", "expand_as", "broadcast_to"}
# The functional forms of these are contiguous, whatever their operand.
_CONTIGUOUS = ("cum", "tri", "masked_", "index_add", "index_copy", "index_fill", "index_reduce", "scatter")
# Functionalization would stretch the base by the view's new elements.
_RESIZES_VIEW = "nvfuser: cannot trace an `out=` or a `resize_` that resizes a view; give the view its final shape"

_writes_so_far = torch._functionalize_mutation_counter


def _traced_operands(args: Any, kwargs: Any) -> list[FunctionalTensor]:
    groups = (each if isinstance(each, list | tuple) else (each,) for each in (*args, *kwargs.values()))
    return [x for group in groups for x in group if isinstance(x, FunctionalTensor) and x.layout == torch.strided]


def _tiles(x: Tensor, dimension: int, size: int, step: int) -> Any:
    """`unfold` of windows that touch, as views that can be written and fused."""
    if not x.ndim or not is_always(size, step) or is_always(size, 0) or size > x.shape[dimension]:
        return Tensor.unfold(x, dimension, size, step)
    count = x.shape[dimension] // size
    tiles = torch.unflatten(x.narrow(dimension, 0, count * size), dimension, (count, size))
    return tiles.movedim(dimension % x.ndim + 1, -1)


def _unless_repeating(x: Tensor, expanded: Tensor) -> Any:
    """An `expand` that repeats nothing, as views that can be written."""
    added = expanded.ndim - x.ndim
    if not all(map(is_always, expanded.shape, (1,) * added + tuple(x.shape))):
        return expanded
    return x[(None,) * added] if added else torch.ops.aten.alias.default(x)


def _call_custom(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a custom op that writes, giving it copies of the views that it writes.

    Torch finds a written view by its offset in the storage, which is wrong unless its base starts that storage and has
    its first value.
    """
    schema = next(op._schema for op in overloads(function) if op._schema.is_mutable)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    targets = _traced_operands([given.get(each.name) for each in schema.arguments if each.is_write], {})
    storages = [storage_id(x) for x in {id(x): x for x in targets}.values()]
    moved = [x for x in targets if steps_to(x) and storages.count(storage_id(x)) == 1]
    # Views that are written together may overlap, and so must stay in their base.
    for x in (x for x in targets if storages.count(storage_id(x)) > 1):
        base = get_base(x)  # type: ignore[no-untyped-call]
        if base is not None and (base.storage_offset() != 0 or (_writes_so_far(x.elem) and not _is_dense(base))):
            raise RuntimeError(
                f"nvfuser: cannot trace {schema.name}, which writes several views of an input that is itself part of "
                "a larger tensor; clone the input first"
            )
    copies = {id(x): x.clone() for x in moved}
    if copies:
        args, kwargs = tree_map(lambda each: copies.get(id(each), each), (args, kwargs))
    result = function(*args, **kwargs)
    for x in moved:
        x.copy_(copies[id(x)])
    return result


def _call(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Call an op so that a view which it writes keeps its strides.

    Functionalization undoes a `view` on the new value, which it can do only if that has the strides of the old.
    """
    if is_custom_write(function):
        return _call_custom(function, args, kwargs)
    if name in _EXPANDING and args and isinstance(args[0], FunctionalTensor):
        return _unless_repeating(args[0], function(*args, **kwargs))
    is_in_place = args and works_in_place(name) and name.startswith(_CONTIGUOUS)
    x = args[0] if is_in_place else kwargs.get("out")
    is_viewed = isinstance(x, FunctionalTensor) and any(_takes(x, kind) for kind in ("view", "_unsafe_view"))
    if not is_viewed or x.is_contiguous():
        return function(*args, **kwargs)
    copy = x.clone()
    return x.copy_(function(copy, *args[1:], **kwargs) if is_in_place else function(*args, **kwargs | {"out": copy}))


def _resize_outs(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Give each `out=` the shape that the op will, which a trial run finds.

    Functionalization would go on showing the old shape.
    """
    outs = _traced_operands([kwargs["out"]], {})
    trials: dict[int, Any] = {id(x): x.new_empty(x.shape) for x in outs}
    function(*args, **kwargs | {"out": tree_map(lambda each: trials.get(id(each), each), kwargs["out"])})
    for x in outs:
        with disable_functional_mode():
            shape = torch._from_functional_tensor(trials[id(x)].elem).shape
        if shape != x.shape:
            if not x.is_base_tensor():
                raise RuntimeError(_RESIZES_VIEW)
            x.resize_(shape)


def _takes(x: Tensor, view: str) -> bool:
    """Whether an op of this name is on the way to `x` from its base."""
    return any(type(step).__name__.startswith(view) for step in steps_to(x))


def _restore_strides(base: FunctionalTensor) -> bool:
    """Give the value behind `base` the strides that `base` has always shown. Return whether it had others."""
    with disable_functional_mode(), torch.no_grad():
        value = base.from_functional()
        with disable_proxy_modes_tracing():
            axes = zip(base.shape, base.stride(), value.stride(), strict=True)
            is_same = all(is_always(size, 1) or is_always(ours, theirs) for size, ours, theirs in axes)
            if is_same or any(is_always(size, 0) for size in base.shape):
                return False
        if _is_dense(base):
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


def _is_dense(x: Tensor) -> bool:
    with disable_proxy_modes_tracing():
        return memory_order(x) is not None


class FaithfulWrites(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._bases: dict[int, FunctionalTensor] = {}
        self._restored: set[int] = set()
        self._replaced: dict[int, FunctionalTensor] = {}
        """The input with gaps that a dense storage stands for."""
        self._reshaped_views: list[FunctionalTensor] = []

    def __torch_function__(self, function: Callable[..., Any], _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "").partition(".")[0]
        operands = [] if name == "__get__" else _traced_operands(args, kwargs)
        for x in operands:
            if x.is_base_tensor():
                self._bases.setdefault(storage_id(x), x)
        if name in _READING_STRIDES and operands and args and operands[0] is args[0]:
            if name == "as_strided" and (*args[3:], kwargs.get("storage_offset"))[0] is not None:
                self._require_true_offsets(args[0])
            args = self._with_true_strides(args[0]), *args[1:]
        if operands and kwargs.get("out") is not None:
            _resize_outs(function, args, kwargs)
        counts = [_writes_so_far(x.elem) for x in operands]
        sizes = [x.numel() for x in operands[:1] if name.startswith("resize") and not x.is_base_tensor()]
        # Or torch would record the write when it copies it into an input, though it went through a detached alias.
        with torch.no_grad() if self._writes_behind_autograd(function, name, operands, kwargs) else nullcontext():
            result = _call(_tiles if function is Tensor.unfold else function, name, args, kwargs)
        if sizes and operands[0].numel() > sizes[0]:
            raise RuntimeError(_RESIZES_VIEW)
        if name == "clone" and operands and not _is_dense(operands[0]) and _is_replacing_an_input():
            self._bases[storage_id(result)], self._replaced[storage_id(result)] = result, operands[0]
        if name in _COPYING_IF_NEEDED and args and operands and storage_id(result) in self._replaced:
            return self._copied_as_in_eager(result, operands[0], lambda x: function(x, *args[1:], **kwargs))
        written = [x for x, count in zip(operands, counts, strict=True) if _writes_so_far(x.elem) != count]
        if name.startswith("_foreach_"):
            torch.autograd.graph.increment_version(written)  # as their kernels do, so that views renew their history
        if reshapes_in_place(name):
            self._reshaped_views += (x for x in operands[:1] if x._base is not None)
            return result
        by_storage = defaultdict(list)
        for x in written:
            by_storage[storage_id(x)].append(x)
        for aliases in by_storage.values():
            self._require_traceable(aliases)
            # A fusion stores a dense value in any order for nothing. Gaps take a copy, so they wait until they matter.
            if (base := self._base_of(aliases[0])) is not None and _is_dense(base):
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
        if all(_takes(x, "unfold") for x in aliases):
            # Functionalization would put zeros between the windows, and sums where they overlap.
            raise RuntimeError("nvfuser: cannot trace a write through `unfold` unless its size and step are equal")
        if all(_takes(x, "expand") for x in aliases):
            # Functionalization would add the change to the old value, which rounds and turns an infinity into NaN.
            raise RuntimeError("nvfuser: cannot trace a write through `expand`; write to the tensor that was expanded")
        if any(x.requires_grad and storage_id(x) == storage_id(aliases[0]) for x in self._reshaped_views):
            # Autograd would renew the view's history by taking it again, as it was at first.
            raise RuntimeError(
                "nvfuser: cannot trace the gradient of a write to a view that changed its shape in place, or to its "
                "base; use `t` for `t_`, `squeeze` for `squeeze_`, and so on"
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
        if base is not None and _writes_so_far(x.elem) and base.storage_offset() != 0:
            raise RuntimeError(
                "nvfuser: cannot trace `as_strided` at an offset in the storage of an input that has been written and "
                "does not start that storage; slice the input, and leave the offset out"
            )

    def _with_true_strides(self, x: FunctionalTensor) -> Tensor:
        base = self._base_of(x)
        if base is None or not _writes_so_far(x.elem):
            return x
        if _restore_strides(base):
            self._restored.add(storage_id(x))
        view = view_of(base, x, 0) if storage_id(x) in self._restored else None
        return x if view is None else view.take([base])
