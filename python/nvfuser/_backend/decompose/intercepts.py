"""Calls that are traced another way, before autograd and the fake tensors see them.

Torch takes an op's fake result from its decomposition. So where that has the wrong shape or dtype, the op's promise
is wrong too, as is all that AOTAutograd notes before it asks for our decompositions.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from ..._support.devices import is_autocasting
from ..common.tensors import is_always
from .activations import softshrink
from .resampling import keep_upsampling_gradient

aten = torch.ops.aten

_Function = Callable[..., Any]


def _argument(args: Any, kwargs: Any, place: int, *names: str) -> Any:
    return args[place] if place < len(args) else next((kwargs[name] for name in names if name in kwargs), None)


def _changed(change: _Function, args: Any, kwargs: Any, place: int, *names: str) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with one of them changed if it was given."""
    positional = [change(each) if number == place else each for number, each in enumerate(args)]
    return positional, {name: change(each) if name in names else each for name, each in kwargs.items()}


def _norm(place_of_axes: int, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 keeps an axis of size 1 if it is counted from the end."""
    rank = _argument(args, kwargs, 0, "input", "self", "x", "A").ndim
    from_the_front = partial(tree_map_only, int, lambda axis: axis + rank if -rank <= axis < 0 else axis)
    positional, named = _changed(from_the_front, args, kwargs, place_of_axes, "dim", "axis")
    return function(*positional, **named)


def _matrix_norm(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    default = {"dim": (-2, -1)} if len(args) < 3 else {}
    return _norm(2, function, *args, **default | kwargs)


def _weight_norm(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """A vector has no other axes to reduce, which torch 2.11 takes to mean all of them. A column has one."""
    v, g, dim = (_argument(args, kwargs, place, name) for place, name in enumerate(("v", "g", "dim")))
    if dim or v.ndim != 1 or g.ndim != 1:
        return function(*args, **kwargs)
    return tree_map(lambda column: column.squeeze(1), function(v.unsqueeze(1), g.unsqueeze(1), 0))


def _narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Eager writes some losses into a tensor like one operand, where torch's decompositions promote."""
    if not dtype.is_floating_point:
        return x
    return x.to(torch.promote_types(dtype, torch.float32) if is_autocasting(x.device.type) else dtype)


def _loss_of_logits(function: _Function, /, *args: Any, **kwargs: Any) -> Tensor:
    return _narrowed(function(*args, **kwargs), _argument(args, kwargs, 1, "target").dtype)


def _huber_loss(function: _Function, /, *args: Any, **kwargs: Any) -> Tensor:
    x, weight = _argument(args, kwargs, 0, "input", "self"), _argument(args, kwargs, 4, "weight")
    dtype = x.dtype if weight is None else torch.result_type(x, weight)
    return _narrowed(_mean_loss(function, *args, **kwargs), dtype)


def _loss_like_its_input(place: int, name: str, function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch runs these whole, so their fake results must be right: no operand may be wider than the input."""
    dtype = _argument(args, kwargs, 0, "input").dtype
    narrow = partial(tree_map_only, Tensor, lambda x: _narrowed(x, dtype) if x.is_floating_point() else x)
    positional, named = _changed(narrow, args, kwargs, place, name)
    return function(*positional, **named)


def _mean_loss(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch's fake gradient divides by the count of elements in Python, so an empty batch must not reach it."""
    x, target = _argument(args, kwargs, 0, "input", "self"), _argument(args, kwargs, 1, "target")
    if not is_always(x.numel(), 0):
        return function(*args, **kwargs)
    loss = function(*args, **kwargs).detach()
    return loss + (x - target).sum().to(loss.dtype)


def _split(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Eager makes one piece of an empty axis, and torch's fake op none."""
    x, dim = _argument(args, kwargs, 0, "tensor"), _argument(args, kwargs, 2, "dim") or 0
    size = _argument(args, kwargs, 1, "split_size", "split_size_or_sections")
    is_empty = isinstance(size, int) and size > 0 and -x.ndim <= dim < x.ndim and is_always(x.shape[dim], 0)
    return function(x, [0], dim) if is_empty else function(*args, **kwargs)


def _softshrink(function: _Function, /, *args: Any, **kwargs: Any) -> Any:
    """Torch 2.11 differentiates a decomposition that multiplies by 0, which loses signs and makes NaN of infinity."""
    x, width = _argument(args, kwargs, 0, "input", "self"), _argument(args, kwargs, 1, "lambd")
    result = NotImplemented if "out" in kwargs else softshrink(x, 0.5 if width is None else width)
    return function(*args, **kwargs) if result is NotImplemented else result


# The fake results of these may have the wrong shape or dtype.
_MISDESCRIBED: dict[_Function, list[Any]] = {
    partial(_norm, 2): [torch.norm, Tensor.norm, aten.norm],
    partial(_norm, 2): [torch.linalg.norm, torch.linalg.vector_norm, aten.linalg_norm, aten.linalg_vector_norm],
    partial(_norm, 1): [torch.frobenius_norm],
    _matrix_norm: [torch.linalg.matrix_norm, aten.linalg_matrix_norm],
    _weight_norm: [torch._weight_norm, torch._weight_norm_interface, aten._weight_norm, aten._weight_norm_interface],
    _loss_of_logits: [
        functional.binary_cross_entropy_with_logits,
        torch.binary_cross_entropy_with_logits,
        aten.binary_cross_entropy_with_logits,
    ],
    partial(_loss_like_its_input, 1, "target"): [functional.soft_margin_loss],
    partial(_loss_like_its_input, 2, "weight"): [functional.binary_cross_entropy],
    _huber_loss: [functional.huber_loss, aten.huber_loss],
}
# These cannot be traced as they are, or get other values or gradients.
_MISTRACED: dict[_Function, list[Any]] = {
    _split: [torch.split, Tensor.split],
    _mean_loss: [functional.mse_loss, functional.smooth_l1_loss],
    _softshrink: [functional.softshrink, aten.softshrink],
    keep_upsampling_gradient: [functional.interpolate],
}
_SPELLINGS = _MISDESCRIBED | _MISTRACED
_INTERCEPTS = {function: intercept for intercept, functions in _SPELLINGS.items() for function in functions}


def true_description(function: Any) -> _Function | None:
    """If this function's fake results may be wrong, one with the same arguments whose fake results are right."""
    intercept = _INTERCEPTS.get(getattr(function, "overloadpacket", function))
    return partial(intercept, function) if intercept is not None and intercept in _MISDESCRIBED else None


class Intercepting(TorchFunctionMode):
    def __init__(self, others: Mapping[Any, _Function]) -> None:
        """`others` has more intercepts, which would be slower in a mode of their own."""
        super().__init__()
        self._intercepts = {**_INTERCEPTS, **others}

    def __torch_function__(self, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        intercept = self._intercepts.get(getattr(function, "overloadpacket", function))
        return intercept(function, *args, **kwargs or {}) if intercept else function(*args, **kwargs or {})
