"""Writing complex arithmetic, as in rotary embeddings, on real tensors whose last axis has the two parts.

Only values that end in `view_as_real` are rewritten. One that torch or the caller needs as a complex tensor stays.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from ..common.rewriting import insert_traced
from ..common.tensors import estimate, example, laid_out_like, runs_kernels, transposed

aten = torch.ops.aten

# What the partitioner knows of a node must hold for the nodes that replace it.
_MARKS = "recompute", "ac_graph_id", "partitioner_tag"


class _Pairs:
    """A complex tensor while tracing. As in torch, taking the conjugate only sets a flag, and so is a view."""

    def __init__(self, stored: Tensor, is_conjugate: bool = False) -> None:
        self.stored = stored
        self.is_conjugate = is_conjugate
        self.ndim = stored.ndim - 1

    def axis(self, dim: int) -> int:
        return dim % self.ndim

    def resolved(self) -> Tensor:
        return _joined(*_parts(self, self.stored.dtype)) if self.is_conjugate else self.stored


def _parts(value: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    """The real and imaginary parts. Like torch, we multiply by a real value's zero, so infinities act alike."""
    if isinstance(value, _Pairs):
        real, imaginary = (value.stored.select(-1, part).to(dtype) for part in (0, 1))
        return real, -imaginary if value.is_conjugate else imaginary
    if isinstance(value, complex):
        return value.real, value.imag
    return value.to(dtype) if isinstance(value, Tensor) else value, 0.0


def _joined(real: Tensor, imaginary: Tensor) -> Tensor:
    return torch.cat([part.unsqueeze(-1) for part in aten.broadcast_tensors([real, imaginary])], -1)


def _pairs(value: Any, dtype: torch.dtype) -> Tensor:
    """A tensor's pairs, whether it is complex or real."""
    if isinstance(value, _Pairs):
        return value.resolved().to(dtype)
    return _joined(value.to(dtype), torch.zeros((), dtype=dtype, device=value.device))


def _size(value: Any) -> int:
    tensor = value.stored if isinstance(value, _Pairs) else value
    return math.prod(map(estimate, tensor.shape)) if isinstance(tensor, Tensor) else -1


def _mul(dtype: torch.dtype, *factors: Any) -> Tensor:
    """`x * y` as `x * y.real + 1j * x * y.imag`.

    The larger factor is then read as it lies in memory, so the kernel follows that order and loads whole vectors.
    """
    x, y = sorted(factors, key=_size, reverse=True)
    pairs = _pairs(x, dtype)
    turned = _joined(-pairs.select(-1, 1), pairs.select(-1, 0))
    is_conjugate = isinstance(y, _Pairs) and y.is_conjugate
    parts = _parts(_Pairs(y.stored) if is_conjugate else y, dtype)
    real, imaginary = (part.unsqueeze(-1) if isinstance(part, Tensor) else part for part in parts)
    return pairs * real - turned * imaginary if is_conjugate else pairs * real + turned * imaginary


def _add(op: Callable[[Any, Any], Tensor], dtype: torch.dtype, x: Any, y: Any, alpha: Any = 1) -> Tensor:
    if not isinstance(y, _Pairs | Tensor):
        return _joined(*map(op, _parts(_Pairs(_pairs(x, dtype)), dtype), _parts(y * alpha, dtype)))
    return op(_pairs(x, dtype), _pairs(y, dtype) if alpha == 1 else _mul(dtype, y, alpha))


def _copy(dtype: torch.dtype, x: _Pairs, **_: Any) -> Tensor:
    return x.resolved().to(dtype, copy=True)


def _sum(dtype: torch.dtype, x: _Pairs, dims: list[int] | None = None, keepdim: bool = False, **_: Any) -> Tensor:
    return x.resolved().sum([x.axis(dim) for dim in dims or range(x.ndim)], keepdim, dtype=dtype)


def _slice_scatter(_dtype: torch.dtype, x: _Pairs, source: _Pairs, dim: int = 0, *bounds: Any) -> Any:
    return aten.slice_scatter(x.resolved(), source.resolved(), x.axis(dim), *bounds)


def _among_zeros(scatter: Any, dtype: torch.dtype, x: _Pairs, sizes: list[int], dim: int, *place: Any) -> Any:
    """The gradient of a slice."""
    return scatter(
        torch.zeros([*sizes, 2], dtype=dtype, device=x.stored.device), x.resolved(), dim % len(sizes), *place
    )


def _select_scatter(zeros: Tensor, x: Tensor, dim: int, index: int) -> Any:
    return aten.slice_scatter(zeros, x.unsqueeze(dim), dim, index, None if index == -1 else index + 1)


def _permuted(x: _Pairs, dims: list[int]) -> Tensor:
    return x.stored.permute([*map(x.axis, dims), x.ndim])


_VIEWS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.alias.default, aten.detach.default, aten._conj.default), lambda x: aten.alias(x.stored)),
    **dict.fromkeys((aten.view.default, aten._unsafe_view.default), lambda x, size: x.stored.view([*size, 2])),
    aten.expand.default: lambda x, size, implicit=False: x.stored.expand([*size, 2]),
    aten.permute.default: _permuted,
    aten.t.default: lambda x: _permuted(x, transposed(x.ndim)),
    aten.transpose.int: lambda x, *dims: _permuted(x, transposed(x.ndim, *dims)),
    aten.unsqueeze.default: lambda x, dim: x.stored.unsqueeze(dim % (x.ndim + 1)),
    aten.squeeze.dim: lambda x, dim: x.stored.squeeze(x.axis(dim)),
    aten.squeeze.dims: lambda x, dims: x.stored.squeeze([*map(x.axis, dims)]),
    aten.select.int: lambda x, dim, index: x.stored.select(x.axis(dim), index),
    aten.slice.Tensor: lambda x, dim=0, *bounds: aten.slice(x.stored, x.axis(dim), *bounds),
}

# Each function of the next three tables takes the dtype of the result's parts, and then the op's arguments.
_ELEMENTWISE: dict[Any, Callable[..., Tensor]] = {
    aten.mul.Tensor: _mul,
    aten.mul.Scalar: _mul,
    **dict.fromkeys((aten.add.Tensor, aten.add.Scalar), partial(_add, operator.add)),
    **dict.fromkeys((aten.sub.Tensor, aten.sub.Scalar), partial(_add, operator.sub)),
    aten.polar.default: lambda _, length, angle: _joined(length * angle.cos(), length * angle.sin()),
    aten.complex.default: lambda _, real, imaginary: _joined(real, imaginary),
}
_OF_COMPLEX_OPERANDS: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys((aten.clone.default, aten._to_copy.default), _copy),
    **dict.fromkeys((aten.sum.default, aten.sum.dim_IntList), _sum),
    aten.neg.default: lambda _, x: -x.resolved(),
    aten.cat.default: lambda _, xs, dim=0: torch.cat([x.resolved() for x in xs], xs[0].axis(dim)),
    aten.repeat.default: lambda _, x, repeats: x.resolved().repeat([*repeats, 1]),
    aten.slice_scatter.default: _slice_scatter,
    aten.slice_backward.default: partial(_among_zeros, aten.slice_scatter),
    aten.select_backward.default: partial(_among_zeros, _select_scatter),
    aten.zeros.default: lambda dtype, size, device, **_: torch.zeros([*size, 2], dtype=dtype, device=device),
}
_GATHERS: dict[Any, Callable[..., Tensor]] = {
    aten.index.Tensor: lambda _, x, indices: aten.index(x.resolved(), indices),
    aten.index_select.default: lambda _, x, dim, index: x.resolved().index_select(x.axis(dim), index),
}
_COMPUTED = _ELEMENTWISE | _OF_COMPLEX_OPERANDS | _GATHERS


def _number(node: Any) -> complex | None:
    """The value of a node that conjugates a Python number, as the gradient of `z * 1j` does."""
    if not isinstance(node, Node):
        return node if isinstance(node, complex) else None
    if node.target not in (aten._conj.default, aten.clone.default) or (number := _number(node.args[0])) is None:
        return None
    return number.conjugate() if node.target is aten._conj.default else number


def _operands(node: Node) -> list[Node]:
    return [each for each in node.all_input_nodes if _number(each) is None]


def _is_complex(node: Node) -> bool:
    return getattr(example(node), "dtype", None) in (torch.complex64, torch.complex128)


def _can_rewrite(node: Node) -> bool:
    if _number(node) is not None:
        return True
    if not _is_complex(node) or not runs_kernels(example(node).device):
        return False
    operands = [x for x in map(example, _operands(node)) if isinstance(x, Tensor)]
    is_plain = (x.layout == torch.strided and x.device == example(node).device and not x.is_neg() for x in operands)
    if not all(is_plain) or any(x.dtype == torch.complex32 for x in operands):
        return False
    if node.target in _ELEMENTWISE or node.target is aten.view_as_complex.default:
        return node.args[0] in _operands(node) and isinstance(example(node.all_input_nodes[0]), Tensor)
    if len(_operands(node)) < len(node.all_input_nodes):
        return False
    if node.target is aten.clone.default and node.all_input_nodes[0].op == "placeholder":
        return False  # it may keep an input that is overwritten later; see `save_copies_of_inputs`
    # Torch lets a tensor without axes name axis 0, and lets `cat` skip an empty vector.
    if any(x.ndim == 0 and x.is_complex() for x in operands):
        return False
    if node.target is aten.cat.default and len({x.ndim for x in operands}) > 1:
        return False
    if node.target in _OF_COMPLEX_OPERANDS:
        return all(x.is_complex() for x in operands)
    return node.target in _VIEWS or node.target in _GATHERS


def _only_resolves_conjugate(node: Node) -> bool:
    """Torch copies a conjugate before it computes with it, and the forward graph would save that copy."""
    is_copy = node.target is aten.clone.default and example(node.all_input_nodes[0]).is_conj()
    return is_copy and all(user.target in _ELEMENTWISE for user in node.users)


class _Rewriter:
    def __init__(self) -> None:
        self._stored: dict[Node, Node] = {}

    def stored(self, node: Node) -> Node:
        """The node's pairs, without the conjugation that its flag may ask for."""
        if node.target is aten.view_as_complex.default:
            return node.all_input_nodes[0]
        if node not in self._stored:
            after = node.next
            while after.op == "placeholder":
                after = after.next
            view = lambda z: torch.view_as_real(z.conj() if z.is_conj() else z)  # noqa: E731
            self._stored[node] = _insert_for(node, after, view, node)
        return self._stored[node]

    def rewrite(self, node: Node) -> None:
        operands = _operands(node)

        def compute(*values: Any) -> Any:
            given: dict[Node, Any] = {
                each: _Pairs(value, example(each).is_conj()) if _is_complex(each) else value
                for each, value in zip(operands, values, strict=True)
            }
            given |= {each: _number(each) for each in node.all_input_nodes if each not in given}
            args, kwargs = map_arg((node.args, node.kwargs), given.__getitem__)
            if node.target in _VIEWS:
                return _VIEWS[node.target](*args, **kwargs)
            with disable_proxy_modes_tracing():
                model = torch.view_as_real(example(node))
            kwargs = {name: value for name, value in kwargs.items() if name != "dtype"}
            return laid_out_like(model, _COMPUTED[node.target](model.dtype, *args, **kwargs))

        with example(node).fake_mode:
            given = [self.stored(each) if _is_complex(each) else each for each in operands]
            self._stored[node] = _insert_for(node, node, compute, *given)


def _insert_for(node: Node, before: Node, function: Callable[..., Any], *operands: Node) -> Node:
    added = before.prev
    result: Node = insert_traced(before, function, *operands)
    while (added := added.next) is not before:
        added.meta |= {key: node.meta[key] for key in _MARKS if key in node.meta}
    return result


def split_complex_values(graph: Graph) -> None:
    ends = [node for node in graph.nodes if node.target is aten.view_as_real.default]
    if not ends:
        return
    rewritten: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if _can_rewrite(node) and all(
            user in rewritten or user.target is aten.view_as_real.default for user in node.users
        ):
            rewritten[node] = None
    rewriter = _Rewriter()
    for node in reversed(rewritten):
        if _only_resolves_conjugate(node):
            node.replace_all_uses_with(node.all_input_nodes[0])
        elif node.target is not aten.view_as_complex.default and _number(node) is None:
            rewriter.rewrite(node)
    for end in ends:
        if (operand := end.all_input_nodes[0]) in rewritten:
            end.target, end.args = aten.alias.default, (pairs := rewriter.stored(operand),)
            end.meta["val"] = aten.alias(example(pairs))
    for node in rewritten:
        graph.erase_node(node)
