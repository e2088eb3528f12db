"""The arguments that `fuse` takes, and the signature by which it looks up their traces."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .objects import is_object

_TENSORS = {Tensor, torch.nn.Parameter}
CONSTANTS = {bool, int, str, type(None), type(...), torch.dtype, torch.device, torch.memory_format, torch.Size}
_NUMBERS = {bool, int, float, complex}
_NO_OBJECTS = _TENSORS | CONSTANTS | _NUMBERS
_HAVE_NATIVE_KEYS = _TENSORS | {bool, int, float, type(None)}


def require_dense(tensor: Tensor) -> None:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "a nested one" if tensor.is_nested else f"one with layout {tensor.layout}"
        raise TypeError(f"fuse: a tensor argument must be dense, but got {kind}") from None


def _without_numpy(leaf: Any) -> Any:
    return leaf.item() if type(leaf).__module__ == "numpy" and not hasattr(leaf, "__len__") else leaf


def _signature(leaves: Sequence[Any]) -> list[Hashable] | None:
    """The leaves' signature, or None if one is of a kind that cannot be a leaf. Floats' values come later."""
    parts: list[Any] = []
    for leaf in leaves:
        kind = type(leaf)
        if kind in _TENSORS:
            try:
                parts.append((leaf.shape, leaf.stride(), dtype := leaf.dtype, leaf.device, leaf.requires_grad))
            except RuntimeError:
                require_dense(leaf)
                raise
            if dtype.is_complex:
                parts.append(leaf.is_conj())
        elif kind is float:
            parts.append(float)
        elif kind in CONSTANTS:
            parts.append((kind, leaf))
        elif kind is complex:
            parts.append(repr(leaf))  # equality overlooks the sign of a zero
        elif _is_object_leaf(kind):
            parts.append((object, id(kind)))  # guards check it, and can do so without keeping it alive
        else:
            return None
    return parts


def _is_object_leaf(kind: type) -> bool:
    return kind not in pytree.SUPPORTED_NODES and is_object(kind)


def signature_of_held(values: Sequence[Any]) -> list[Hashable] | None:
    """None unless all are still tensors that can be inputs."""
    if not _TENSORS.issuperset(map(type, values)):
        return None
    try:
        return _signature(values)
    except TypeError:
        return None


def signature_without_sizes(leaves: Sequence[Any]) -> list[Hashable]:
    """Parameters keep their sizes, which tell one layer from another and do not change."""
    parts: list[Hashable] = []
    for leaf in leaves:
        if type(leaf) in _TENSORS:
            sizes = leaf.shape if type(leaf) is torch.nn.Parameter else leaf.ndim
            parts.append((sizes, leaf.dtype, leaf.device, leaf.requires_grad, leaf.is_conj()))
        else:
            parts += [int] if type(leaf) is int else _signature([leaf]) or ()
    return parts


def has_objects(leaves: Sequence[Any]) -> bool:
    return not _NO_OBJECTS.issuperset(map(type, leaves))


def may_have_shortcut(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Native code takes any object for one whose guards say all, even one that is opened into leaves here."""
    return all(kind in _HAVE_NATIVE_KEYS or _is_object_leaf(kind) for kind in map(type, (*args, *kwargs.values())))


def flatten_arguments(args: Any, kwargs: Any) -> tuple[list[Any], pytree.TreeSpec]:
    return pytree.tree_flatten((args, kwargs), is_leaf=lambda each: type(each) is torch.Size)


def described(args: Any, kwargs: Any) -> tuple[Sequence[Any], pytree.TreeSpec | None, list[Hashable]]:
    """The leaves, their structure unless they are the positional arguments, and their signature."""
    if not kwargs and (signature := _signature(args)) is not None:
        return args, None, signature
    leaves, structure = flatten_arguments(args, kwargs)
    leaves = [_without_numpy(leaf) for leaf in leaves]
    if (signature := _signature(leaves)) is None:
        kind = next(torch.typename(type(leaf)) for leaf in leaves if _signature([leaf]) is None)
        raise TypeError(
            "fuse: an argument must be a tensor, a number, a module, an object of a class of your own, or a list or "
            f"dict of those, but got {kind}"
        )
    return leaves, structure, signature
