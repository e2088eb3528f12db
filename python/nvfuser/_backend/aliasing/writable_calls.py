"""Other spellings of the calls whose writes, or writes through whose results, functionalization gets wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_base
from torch._subclasses.functional_tensor import FunctionalTensor, disable_functional_mode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.utils._pytree import tree_map

from ..common.dynamo_graphs import is_custom_write, works_in_place
from ..common.memory import overloads
from ..common.rewriting import STANDS_FOR_VIEW, traced_node
from ..common.tensors import is_always, memory_order, storage_id
from .traced_views import steps_to

_EXPANDING = {"expand", "expand_as", "broadcast_to"}
# The functional forms of these are contiguous, whatever their operand.
_CONTIGUOUS = ("cum", "tri", "masked_", "index_add", "index_copy", "index_fill", "index_reduce", "scatter")
# Functionalization would stretch the base by the view's new elements.
RESIZES_VIEW = "nvfuser: cannot trace an `out=` or a `resize_` that resizes a view; give the view its final shape"

writes_so_far = torch._functionalize_mutation_counter


def traced_operands(args: Any, kwargs: Any) -> list[FunctionalTensor]:
    groups = (each if isinstance(each, list | tuple) else (each,) for each in (*args, *kwargs.values()))
    return [x for group in groups for x in group if isinstance(x, FunctionalTensor) and x.layout == torch.strided]


def is_dense(x: Tensor) -> bool:
    with disable_proxy_modes_tracing():
        return memory_order(x) is not None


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


def _fill_diagonal(x: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """Torch's goes through `as_strided`, which would tie the trace to the offset of `x` in its storage."""
    wraps = wrap and x.ndim == 2 and x.shape[0] > x.shape[1] + 1
    if wraps and x.is_contiguous():
        x.view(-1)[:: x.shape[1] + 1].fill_(fill_value)
        return x
    if wraps or x.ndim < 2 or (x.ndim > 2 and any(size != x.shape[0] for size in x.shape)):
        return Tensor.fill_diagonal_(x, fill_value, wrap)
    diagonal = x
    while diagonal.ndim > 1:
        diagonal = diagonal.diagonal()
    diagonal.fill_(fill_value)
    return x


_RESPELT: dict[Any, Callable[..., Any]] = {Tensor.unfold: _tiles}
_RESPELT |= dict.fromkeys(
    (Tensor.fill_diagonal_, torch.ops.aten.fill_diagonal_, torch.ops.aten.fill_diagonal_.default), _fill_diagonal
)


def _call_custom(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call a custom op that writes, giving it copies of the views that it writes.

    Torch finds a written view by its offset in the storage, which is wrong unless its base starts that storage and has
    its first value.
    """
    schema = next(op._schema for op in overloads(function) if op._schema.is_mutable)
    given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
    targets = traced_operands([given.get(each.name) for each in schema.arguments if each.is_write], {})
    storages = [storage_id(x) for x in {id(x): x for x in targets}.values()]
    moved = [x for x in targets if steps_to(x) and storages.count(storage_id(x)) == 1]
    # Views that are written together may overlap, and so must stay in their base.
    for x in (x for x in targets if storages.count(storage_id(x)) > 1):
        base = get_base(x)  # type: ignore[no-untyped-call]
        if base is not None and (base.storage_offset() != 0 or (writes_so_far(x.elem) and not is_dense(base))):
            raise RuntimeError(
                f"nvfuser: cannot trace {schema.name}, which writes several views of an input that is itself part of "
                "a larger tensor; clone the input first"
            )
    copies = {id(x): x.clone() for x in moved}
    for node in filter(None, map(traced_node, copies.values())):
        node.meta[STANDS_FOR_VIEW] = True
    if copies:
        args, kwargs = tree_map(lambda each: copies.get(id(each), each), (args, kwargs))
    result = function(*args, **kwargs)
    for x in moved:
        x.copy_(copies[id(x)])
    return result


def call_writably(function: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    """Call an op so that a view which it writes keeps its strides.

    Functionalization undoes a `view` on the new value, which it can do only if that has the strides of the old.
    """
    function = _RESPELT.get(function, function)
    if is_custom_write(function):
        return _call_custom(function, args, kwargs)
    if name in _EXPANDING and args and isinstance(args[0], FunctionalTensor):
        return _unless_repeating(args[0], function(*args, **kwargs))
    is_in_place = args and works_in_place(name) and name.startswith(_CONTIGUOUS)
    x = args[0] if is_in_place else kwargs.get("out")
    is_viewed = isinstance(x, FunctionalTensor) and any(takes(x, kind) for kind in ("view", "_unsafe_view"))
    if not is_viewed or x.is_contiguous():
        return function(*args, **kwargs)
    copy = x.clone()
    return x.copy_(function(copy, *args[1:], **kwargs) if is_in_place else function(*args, **kwargs | {"out": copy}))


def resize_outs(function: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Give each `out=` the shape that the op will, which a trial run finds.

    Functionalization would go on showing the old shape.
    """
    outs = traced_operands([kwargs["out"]], {})
    trials: dict[int, Any] = {id(x): x.new_empty(x.shape) for x in outs}
    function(*args, **kwargs | {"out": tree_map(lambda each: trials.get(id(each), each), kwargs["out"])})
    for x in outs:
        with disable_functional_mode():
            shape = torch._from_functional_tensor(trials[id(x)].elem).shape
        if shape != x.shape:
            if not x.is_base_tensor():
                raise RuntimeError(RESIZES_VIEW)
            x.resize_(shape)


def takes(x: Tensor, view: str) -> bool:
    """Whether an op of this name is on the way to `x` from its base."""
    return any(type(step).__name__.startswith(view) for step in steps_to(x))
